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
    """Build a pipeline that tempers, resamples and mutates (Del Moral, Doucet and Jasra, 2006).

    Args:
        log_prior: From a batch of points, shape (n, d), to their log densities, shape (n,).
        log_likelihood: The same. It is never given a point of zero prior.
        log_proposal: The normalised log density of the initial particles, if they are not draws of
            the prior. The prior must then be normalised too.
        temperatures: An increasing list that ends at one. By default they adapt.
        target_ess_ratio: The part of the effective sample size that each adaptive step keeps.
        weighting_criterion: "ess", or "cess" for the conditional effective sample size.
        resampling: "systematic", "stratified", "multinomial" or "residual".
        resampling_ess_threshold: Resample only below this part of the population, not always.
        mutation: "adaptive", "random-walk", "metropolis", "blackjax", "minipcn", "emcee", "eryn",
            an `EnsembleMove`, a step, or None.
        mutation_kwargs: The settings of a mutation that is given by name or as a move.
        particle_transform: The coordinates to propose in: "auto", "affine", None or a transform.
        logging_frequency: Log to the "sequince" logger every so many iterations; never if zero.
        callbacks: Each is called as `callback(state, context, result)` after every iteration.
        checkpoint_writers: Each keeps a checkpoint folder up to date.

    Returns:
        `(smc, target, metadata)`: the `SequentialMonteCarlo`, its `TemperedPosterior`, and the
        `metadata` to run it with.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> prior = sq.Prior([stats.norm()])
        >>> smc, _, _ = sq.make_standard_bayesian_smc(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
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
