"""The standard nested-sampling pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from sequince import SequentialMonteCarlo
from sequince.model.densities import LogDensity
from sequince.model.transforms import Transform
from sequince.proposals.moves import EnsembleMove
from sequince.smc import Callback, CheckpointWriter
from sequince.statistics.resamplers import Resampler
from sequince.steps.base import Step
from sequince.steps.log import logging_steps
from sequince.steps.mutation import make_mutation
from sequince.steps.resampling import Resample
from sequince_ns.nested.schedules import ThresholdSchedule, as_schedule
from sequince_ns.nested.steps import LikelihoodConstrainedPrior, ShellSelection, SurvivorWeighting


def make_nested_sampling_smc(
    log_prior: LogDensity,
    log_likelihood: LogDensity,
    *,
    threshold_schedule: Sequence[float] | ThresholdSchedule | Literal["worst"] | None = None,
    threshold_quantile: float | None = None,
    evidence_tolerance: float | None = 0.01,
    log_likelihood_upper_bound: float | None = None,
    min_log_prior_volume: float | None = None,
    store_shell_particles: bool = True,
    resampling: str | Resampler = "systematic",
    always_resample: bool = True,
    mutation: str | EnsembleMove | Step | None = "adaptive",
    mutation_kwargs: Mapping[str, Any] | None = None,
    particle_transform: Transform | str | None = "auto",
    logging_frequency: int = 0,
    callbacks: Sequence[Callback] = (),
    checkpoint_writers: Sequence[CheckpointWriter] = (),
) -> tuple[SequentialMonteCarlo, LikelihoodConstrainedPrior, dict[str, Any]]:
    """Build select, weight, resample and mutate. Returns `(smc, target, metadata)`.

    Both densities take an (n, d) batch, and the run starts from draws of the prior. By default
    each level discards the fraction `threshold_quantile` (a half) of the particles. Without
    `always_resample`, resampling waits until the ESS is under half the population.

    `ShellSelection` describes the stopping options, and `make_mutation` the mutation's.

    Args:
        log_prior: From shape (n, d) to shape (n,), such as a `sequince.Prior`.
        log_likelihood: Likewise.
        threshold_schedule: In place of a quantile: increasing thresholds, "worst", or a function.
        resampling: The name of a resampler, or a function like one.
        logging_frequency: Log every so many levels; 0 for never.
        callbacks: Each is called after each level, with `(state, context, result)`.
        checkpoint_writers: `sequince.CheckpointWriter` objects, which save the run as it goes.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> smc, target, metadata = ns.make_nested_sampling_smc(prior, log_likelihood)
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, metadata=metadata)
        >>> round(run.as_nested_sampling_result().log_evidence)
        -2
    """
    target = LikelihoodConstrainedPrior(log_prior, log_likelihood)
    steps = [
        ShellSelection(
            target,
            as_schedule(threshold_schedule, threshold_quantile),
            evidence_tolerance=evidence_tolerance,
            log_likelihood_upper_bound=log_likelihood_upper_bound,
            min_log_prior_volume=min_log_prior_volume,
            store_shell_particles=store_shell_particles,
        ),
        SurvivorWeighting(),
        Resample(resampling, ess_threshold=None if always_resample else 0.5),
        *make_mutation(mutation, mutation_kwargs, particle_transform, log_prior),
    ]
    smc = SequentialMonteCarlo(
        [*steps, *logging_steps(logging_frequency, steps)],
        callbacks=callbacks,
        checkpoint_writers=checkpoint_writers,
    )
    return smc, target, {}
