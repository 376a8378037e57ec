"""The standard pipelines for a posterior and its evidence, by tempering."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sequince.model.densities import LogDensity
from sequince.model.transforms import Transform
from sequince.pipelines.runner import SequentialMonteCarlo
from sequince.proposals.moves import EnsembleMove
from sequince.smc import Callback, CheckpointWriter
from sequince.smc.targets import TemperedPosterior
from sequince.statistics.resamplers import Resampler
from sequince.steps.base import Step
from sequince.steps.log import logging_steps
from sequince.steps.mutation import make_mutation
from sequince.steps.resampling import Resample
from sequince.steps.weighting import AdaptiveTempering, FixedTempering


def make_standard_bayesian_smc(
    log_prior: LogDensity,
    log_likelihood: LogDensity,
    *,
    log_proposal: LogDensity | None = None,
    temperatures: Sequence[float] | None = None,
    target_ess_ratio: float = 0.7,
    weighting_criterion: Literal["ess", "cess"] = "ess",
    resampling: str | Resampler = "systematic",
    resampling_ess_threshold: float | None = None,
    mutation: str | EnsembleMove | Step | None = "adaptive",
    mutation_kwargs: Mapping[str, Any] | None = None,
    particle_transform: Transform | str | None = "auto",
    logging_frequency: int = 0,
    callbacks: Sequence[Callback] = (),
    checkpoint_writers: Sequence[CheckpointWriter] = (),
) -> tuple[SequentialMonteCarlo, TemperedPosterior, dict[str, Any]]:
    """Build temper, resample and mutate. Returns `(smc, target, metadata)`.

    The densities take an (n, d) batch. The run starts from draws of the prior, or of
    `log_proposal` if that is given; both must then be normalised. The temperatures adapt to
    `target_ess_ratio` unless they are listed. Every iteration resamples, unless
    `resampling_ess_threshold` is set. `make_mutation` describes the mutation's options.
    """
    target = TemperedPosterior(log_prior, log_likelihood, log_proposal)
    steps = [
        AdaptiveTempering(target, ess_ratio=target_ess_ratio, criterion=weighting_criterion)
        if temperatures is None
        else FixedTempering(target, temperatures),
        Resample(resampling, ess_threshold=resampling_ess_threshold),
        *make_mutation(mutation, mutation_kwargs, particle_transform, log_prior),
    ]
    smc = SequentialMonteCarlo(
        [*steps, *logging_steps(logging_frequency, steps)],
        callbacks=callbacks,
        checkpoint_writers=checkpoint_writers,
    )
    return smc, target, {"temperature": 0.0}
