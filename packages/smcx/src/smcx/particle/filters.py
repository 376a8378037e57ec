"""The bootstrap, auxiliary, guided and Liu-West filters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from sequince.arguments import require_between, require_callable, require_count
from sequince.errors import ArgumentError
from smcx import likelihood
from smcx.data import Array, ArrayLike, as_inputs, as_series, with_series
from smcx.keys import stage_cloud, stage_sampler
from smcx.particle import feynman_kac, loop
from smcx.particle.feynman_kac import Criterion
from smcx.particle.loop import ParticleFilterPosterior, SummaryFn
from smcx.particle.models import Bootstrap, Guided, LiuWest, StateAndParams
from smcx.resampling import ResamplingFn, systematic
from smcx.returns import log_density, matching, vectors_of
from smcx.staging import Callback, PyTree, row_spec, stage

Sampler: TypeAlias = Callable[..., PyTree]
LogDensity: TypeAlias = Callable[..., Any]


class LiuWestPosterior(NamedTuple):
    """The fields of `ParticleFilterPosterior`, and each particle's parameters."""

    marginal_loglik: Array
    filtered_particles: PyTree
    filtered_log_weights: Array
    ancestors: Array
    ess: Array
    log_evidence_increments: Array
    summaries: PyTree
    filtered_params: Array

    @property
    def collapse_step(self) -> Array:
        """The first time at which every weight was zero, or -1 if there was none."""
        return likelihood.collapse_step(self.log_evidence_increments)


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

    def model(shapes: _Shapes) -> tuple[Bootstrap, PyTree]:
        initial, state, observation = shapes.start(initial_sampler, log_observation_fn)
        transition = shapes.mover("transition_sampler", transition_sampler, state)
        return Bootstrap(initial, observation, transition, None), initial.output

    return _run(**locals())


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

    def model(shapes: _Shapes) -> tuple[Bootstrap, PyTree]:
        initial, state, observation = shapes.start(initial_sampler, log_observation_fn)
        transition = shapes.mover("transition_sampler", transition_sampler, state)
        auxiliary = shapes.density("log_auxiliary_fn", log_auxiliary_fn, shapes.emission, state)
        return Bootstrap(initial, observation, transition, auxiliary), initial.output

    return _run(**locals())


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

    def model(shapes: _Shapes) -> tuple[Guided, PyTree]:
        initial, state, observation = shapes.start(initial_sampler, log_observation_fn)
        return Guided(
            initial,
            observation,
            shapes.mover("proposal_sampler", proposal_sampler, state, shapes.emission),
            shapes.density("log_proposal_fn", log_proposal_fn, shapes.emission, state, state),
            shapes.density("log_transition_fn", log_transition_fn, state, state),
        ), initial.output

    return _run(**locals())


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
    if (initial_sampler is None) == (param_initial_state_sampler is None):
        raise ArgumentError("Pass one of initial_sampler and param_initial_state_sampler.")

    def model(shapes: _Shapes) -> tuple[LiuWest, PyTree]:
        prior = stage_sampler(
            "param_initial_sampler",
            param_initial_sampler,
            bound=(0, shapes.count),
            check=vectors_of(shapes.count),
        )
        name, sampler = "param_initial_state_sampler", param_initial_state_sampler
        if initial_sampler is not None:
            require_callable("initial_sampler", initial_sampler)
            name, sampler = "initial_sampler", lambda k, n, _, *u: initial_sampler(k, n, *u)
        initial = stage_cloud(name, sampler, shapes.count, prior.output, shapes.input)  # type: ignore[arg-type]
        cloud = StateAndParams(initial.output, prior.output)
        particle = row_spec(cloud)
        return LiuWest(
            prior,
            initial,
            shapes.density("log_observation_fn", log_observation_fn, shapes.emission, *particle),
            shapes.mover("transition_sampler", transition_sampler, *particle),
            shapes.density("log_auxiliary_fn", log_auxiliary_fn, shapes.emission, *particle),
            jnp.asarray(_as_shrinkage(shrinkage), prior.output.dtype),
        ), cloud

    joint = _run(**locals())
    state, params = joint.filtered_particles
    return LiuWestPosterior(*joint._replace(filtered_particles=state), params)


def _as_shrinkage(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return jnp.where((value >= 0) & (value <= 1), value, jnp.nan)
    return require_between("shrinkage", value, 0, 1, closed=True)


@dataclass(frozen=True)
class _Shapes:
    """Stages callbacks on one row of the data, and checks what they return."""

    count: int
    emission: jax.ShapeDtypeStruct
    input: jax.ShapeDtypeStruct | None

    def start(self, sampler: Sampler, density: LogDensity) -> tuple[Callback, PyTree, Callback]:
        """The initial sampler, the shapes of one state, and the observation density."""
        initial = stage_cloud("initial_sampler", sampler, self.count, self.input)
        state = row_spec(initial.output)
        return initial, state, self.density("log_observation_fn", density, self.emission, state)

    def mover(self, name: str, sampler: Sampler, state: PyTree, *others: PyTree) -> Callback:
        check = matching(state, "one initial particle")
        return stage_sampler(name, sampler, state, *others, self.input, check=check)

    def density(self, name: str, function: LogDensity, *examples: PyTree) -> Callback:
        return stage(name, function, *examples, self.input, check=log_density)


def _run(
    model: Callable[[_Shapes], tuple[Any, PyTree]],
    key: jax.Array,
    emissions: ArrayLike,
    num_particles: int,
    resampling_fn: ResamplingFn | str,
    resampling_threshold: float | Criterion,
    inputs: ArrayLike,
    store_history: bool,
    summary_fn: SummaryFn | None,
    **_used_by_model: Any,
) -> ParticleFilterPosterior:
    count = require_count("num_particles", num_particles)

    def run(emissions: Array, inputs: Array) -> ParticleFilterPosterior:
        staged, cloud = model(_Shapes(count, row_spec(emissions), row_spec(inputs)))
        dtype = staged.log_observation.output.dtype
        kernel, record = feynman_kac.build(
            staged, cloud, dtype, resampling_fn, resampling_threshold
        )
        return loop.run(key, kernel, record, emissions, inputs, store_history, summary_fn)

    series = as_series("emissions", emissions)
    return with_series(run, series, as_inputs(inputs, len(series)))
