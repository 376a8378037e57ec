"""Kalman filters, time series models, particle filters and tempering.

Each name is imported on first use, so that linear models run without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    from smcx.parameters.estimating import LikelihoodEstimate, log_likelihood
    from smcx.parameters.fitting import FitResult, fit
    from smcx.parameters.iterated import IteratedFilterResult, iterated_filter
    from smcx.parameters.pmmh import pmmh
    from smcx.parameters.posteriors import PMMHPosterior, SMC2Posterior, TemperedPosterior
    from smcx.parameters.smc2 import smc2
    from smcx.parameters.tempering import temper
    from smcx.particle.counts import euler_multinomial, negative_binomial
    from smcx.particle.custom import run_particle_filter
    from smcx.particle.diagnosis import ParticleDiagnosis, diagnose
    from smcx.particle.filters import (
        auxiliary_filter,
        bootstrap_filter,
        guided_filter,
        liu_west_filter,
    )
    from smcx.particle.forecasting import ParticleForecast, particle_forecast
    from smcx.particle.posterior import (
        LiuWestPosterior,
        ParticleFilterPosterior,
        ParticleFilterRecord,
    )
    from smcx.particle.resampling import (
        ess,
        log_normalize,
        multinomial,
        normalize,
        residual,
        stratified,
        systematic,
    )
    from smcx.particle.simulation import simulate, start_before
    from smcx.particle.smoothing import (
        ParticleSmootherPosterior,
        ancestral_smoother,
        backward_smoother,
    )
    from smcx.particle.streams import (
        auxiliary_stream,
        bootstrap_stream,
        guided_stream,
        liu_west_stream,
        particle_stream,
    )
    from smcx.particle.summaries import weighted_mean, weighted_quantile, weighted_variance
    from smcx.streaming import Stream

_HOMES = {
    "gaussian.linear": ("kalman_filter kalman_forecast kalman_smoother kalman_stream"),
    "gaussian.nonlinear": (
        "angular_residual extended_kalman_filter extended_kalman_forecast "
        "extended_kalman_smoother extended_kalman_stream unscented_kalman_filter "
        "unscented_kalman_forecast unscented_kalman_smoother unscented_kalman_stream"
    ),
    "gaussian.posterior": ("GaussianFilterPosterior GaussianForecast GaussianSmootherPosterior"),
    "gaussian.stationary": ("stationary_start"),
    "parameters.fitting": ("FitResult fit"),
    "parameters.estimating": ("LikelihoodEstimate log_likelihood"),
    "parameters.iterated": ("IteratedFilterResult iterated_filter"),
    "parameters.pmmh": ("pmmh"),
    "parameters.posteriors": ("PMMHPosterior SMC2Posterior TemperedPosterior"),
    "parameters.smc2": ("smc2"),
    "parameters.tempering": ("temper"),
    "particle.counts": ("euler_multinomial negative_binomial"),
    "particle.custom": ("run_particle_filter"),
    "particle.diagnosis": ("ParticleDiagnosis diagnose"),
    "particle.filters": ("auxiliary_filter bootstrap_filter guided_filter liu_west_filter"),
    "particle.forecasting": ("ParticleForecast particle_forecast"),
    "particle.posterior": ("LiuWestPosterior ParticleFilterPosterior ParticleFilterRecord"),
    "particle.resampling": (
        "ess log_normalize multinomial normalize residual stratified systematic"
    ),
    "particle.simulation": ("simulate start_before"),
    "particle.smoothing": ("ParticleSmootherPosterior ancestral_smoother backward_smoother"),
    "particle.streams": (
        "auxiliary_stream bootstrap_stream guided_stream liu_west_stream particle_stream"
    ),
    "particle.summaries": ("weighted_mean weighted_quantile weighted_variance"),
    "streaming": ("Stream"),
}


def __getattr__(name: str) -> object:
    if name == "series":
        return import_module("smcx.series")
    for module, names in _HOMES.items():
        if name in names.split():
            found = globals()[name] = getattr(import_module(f"smcx.{module}"), name)
            return found
    raise AttributeError(f"module 'smcx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "FitResult",
    "GaussianFilterPosterior",
    "GaussianForecast",
    "GaussianSmootherPosterior",
    "IteratedFilterResult",
    "LikelihoodEstimate",
    "LiuWestPosterior",
    "PMMHPosterior",
    "ParticleDiagnosis",
    "ParticleFilterPosterior",
    "ParticleFilterRecord",
    "ParticleForecast",
    "ParticleSmootherPosterior",
    "SMC2Posterior",
    "Stream",
    "TemperedPosterior",
    "ancestral_smoother",
    "angular_residual",
    "auxiliary_filter",
    "auxiliary_stream",
    "backward_smoother",
    "bootstrap_filter",
    "bootstrap_stream",
    "diagnose",
    "ess",
    "euler_multinomial",
    "extended_kalman_filter",
    "extended_kalman_forecast",
    "extended_kalman_smoother",
    "extended_kalman_stream",
    "fit",
    "guided_filter",
    "guided_stream",
    "iterated_filter",
    "kalman_filter",
    "kalman_forecast",
    "kalman_smoother",
    "kalman_stream",
    "liu_west_filter",
    "liu_west_stream",
    "log_likelihood",
    "log_normalize",
    "multinomial",
    "negative_binomial",
    "normalize",
    "particle_forecast",
    "particle_stream",
    "pmmh",
    "residual",
    "run_particle_filter",
    "simulate",
    "smc2",
    "start_before",
    "stationary_start",
    "stratified",
    "systematic",
    "temper",
    "unscented_kalman_filter",
    "unscented_kalman_forecast",
    "unscented_kalman_smoother",
    "unscented_kalman_stream",
    "weighted_mean",
    "weighted_quantile",
    "weighted_variance",
]
