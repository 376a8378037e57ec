"""Kalman filters, particle filters and tempering in JAX."""

from smcx.gaussian import *  # noqa: F403
from smcx.gaussian.linear import kalman_filter, kalman_smoother
from smcx.gaussian.nonlinear import (
    angular_residual,
    extended_kalman_filter,
    unscented_kalman_filter,
)
from smcx.gaussian.posterior import GaussianFilterPosterior, GaussianSmootherPosterior
from smcx.particle.custom import run_particle_filter
from smcx.particle.filters import (
    LiuWestPosterior,
    auxiliary_filter,
    bootstrap_filter,
    guided_filter,
    liu_west_filter,
)
from smcx.particle.loop import ParticleFilterPosterior, ParticleFilterRecord
from smcx.resampling import (
    ess,
    log_normalize,
    multinomial,
    normalize,
    residual,
    stratified,
    systematic,
)
from smcx.simulation import simulate
from smcx.streaming import Stream
from smcx.summaries import weighted_mean, weighted_quantile, weighted_variance
from smcx.tempering import TemperedPosterior, temper

__all__ = [
    "GaussianFilterPosterior",
    "GaussianSmootherPosterior",
    "LiuWestPosterior",
    "ParticleFilterPosterior",
    "ParticleFilterRecord",
    "Stream",
    "TemperedPosterior",
    "angular_residual",
    "auxiliary_filter",
    "bootstrap_filter",
    "ess",
    "extended_kalman_filter",
    "guided_filter",
    "kalman_filter",
    "kalman_smoother",
    "liu_west_filter",
    "log_normalize",
    "multinomial",
    "normalize",
    "residual",
    "run_particle_filter",
    "simulate",
    "stratified",
    "systematic",
    "temper",
    "unscented_kalman_filter",
    "weighted_mean",
    "weighted_quantile",
    "weighted_variance",
]
