"""Gaussian state-space models: filters, smoothers, forecasts and streams."""

from smcx.fitting import FitResult, fit
from smcx.gaussian.linear import kalman_filter, kalman_forecast, kalman_smoother, kalman_stream
from smcx.gaussian.nonlinear import (
    angular_residual,
    extended_kalman_filter,
    extended_kalman_forecast,
    extended_kalman_smoother,
    extended_kalman_stream,
    unscented_kalman_filter,
    unscented_kalman_forecast,
    unscented_kalman_smoother,
    unscented_kalman_stream,
)
from smcx.gaussian.posterior import (
    GaussianFilterPosterior,
    GaussianForecast,
    GaussianSmootherPosterior,
)
from smcx.gaussian.stationary import stationary_start

__all__ = [
    "FitResult",
    "GaussianFilterPosterior",
    "GaussianForecast",
    "GaussianSmootherPosterior",
    "angular_residual",
    "extended_kalman_filter",
    "extended_kalman_forecast",
    "extended_kalman_smoother",
    "extended_kalman_stream",
    "fit",
    "kalman_filter",
    "kalman_forecast",
    "kalman_smoother",
    "kalman_stream",
    "stationary_start",
    "unscented_kalman_filter",
    "unscented_kalman_forecast",
    "unscented_kalman_smoother",
    "unscented_kalman_stream",
]
