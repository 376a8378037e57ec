"""The bootstrap, auxiliary, guided and Liu-West filters."""

import jax

from smcx.data import ArrayLike
from smcx.particle import loop, plans
from smcx.particle.feynman_kac import Criterion
from smcx.particle.loop import SummaryFn
from smcx.particle.plans import LogDensity, Sampler
from smcx.particle.posterior import LiuWestPosterior, ParticleFilterPosterior
from smcx.particle.resampling import ResamplingFn, systematic


def bootstrap_filter(
    key: jax.Array,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """Move particles by the transition, and weigh them by the emission.

    `initial_sampler(key, num_particles)` draws the cloud at the first emission, as any PyTree.
    `transition_sampler(key, state)` and `log_observation_fn(emission, state)` act on one particle.
    With `inputs`, each callback also takes `input_t`, last. A row of NaN emissions is skipped.

    A step resamples if the ESS is below `resampling_threshold` times `num_particles`, or if
    `resampling_threshold(log_weights, ess, time_index)` is true. Without `store_history` only the
    last cloud is kept. What `summary_fn(record)` returns is kept for every time, as `summaries`.
    """
    callbacks = initial_sampler, transition_sampler, log_observation_fn
    plan = plans.built_in(
        plans.bootstrap, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def auxiliary_filter(
    key: jax.Array,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """`bootstrap_filter`, choosing ancestors by how well they predict the next emission.

    `log_auxiliary_fn(emission, state)` approximates the emission's log density given the previous
    state. The resampling criterion sees the weights that include it.
    """
    callbacks = initial_sampler, transition_sampler, log_observation_fn, log_auxiliary_fn
    plan = plans.built_in(
        plans.auxiliary, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def guided_filter(
    key: jax.Array,
    initial_sampler: Sampler,
    proposal_sampler: Sampler,
    log_proposal_fn: LogDensity,
    log_transition_fn: LogDensity,
    log_observation_fn: LogDensity,
    emissions: ArrayLike,
    num_particles: int,
    *,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> ParticleFilterPosterior:
    """`bootstrap_filter`, moving particles by a proposal that sees the emission.

    The callbacks are `proposal_sampler(key, previous, emission)`, `log_proposal_fn(emission, state,
    previous)` and `log_transition_fn(state, previous)`. At a missing emission the proposal gets the
    NaN row if it stays finite on it, and otherwise the last row observed.
    """
    densities = log_proposal_fn, log_transition_fn, log_observation_fn
    callbacks = initial_sampler, proposal_sampler, *densities
    plan = plans.built_in(
        plans.guided, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return loop.run(key, plan, emissions, inputs, store_history, summary_fn)


def liu_west_filter(
    key: jax.Array,
    initial_sampler: Sampler | None,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
    param_initial_sampler: Sampler,
    emissions: ArrayLike,
    num_particles: int,
    *,
    shrinkage: float = 0.95,
    param_initial_state_sampler: Sampler | None = None,
    resampling_fn: ResamplingFn | str = systematic,
    resampling_threshold: float | Criterion = 0.5,
    inputs: ArrayLike = None,
    store_history: bool = True,
    summary_fn: SummaryFn | None = None,
) -> LiuWestPosterior:
    """`auxiliary_filter`, learning fixed parameters along with the state. It is approximate.

    `param_initial_sampler(key, num_particles)` draws unconstrained parameter vectors. The
    per-particle callbacks take `params` after the state and before any input. If the first state
    depends on them, pass None for `initial_sampler`, and `param_initial_state_sampler(key,
    num_particles, params)`. Each step keeps `shrinkage` of a particle's distance from the mean.
    The particles that `summary_fn` sees have the fields `state` and `params`.
    """
    model = initial_sampler, transition_sampler, log_observation_fn, log_auxiliary_fn
    callbacks = *model, param_initial_sampler, shrinkage, param_initial_state_sampler
    plan = plans.built_in(
        plans.liu_west, callbacks, num_particles, resampling_fn, resampling_threshold
    )
    return LiuWestPosterior.of(loop.run(key, plan, emissions, inputs, store_history, summary_fn))
