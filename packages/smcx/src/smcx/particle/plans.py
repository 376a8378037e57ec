"""From the callbacks of a built-in filter to its algorithm, once the data's shapes are known."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sequince.arrays.arguments import require_between, require_callable, require_count
from sequince.errors import ArgumentError
from smcx.particle import feynman_kac
from smcx.particle.feynman_kac import Criterion
from smcx.particle.loop import Algorithm, Plan
from smcx.particle.models import LiuWest, Markov, Proposal, StateAndParams, Transition
from smcx.particle.posterior import ParticleFilterPosterior, ParticleFilterRecord
from smcx.particle.resampling import ResamplingFn
from smcx.particle.simulation import StartBefore
from smcx.tracing.keys import stage_cloud, stage_sampler, stage_vectors
from smcx.tracing.returns import log_density, matching
from smcx.tracing.staging import Callback, PyTree, row_spec, stage

Sampler: TypeAlias = Callable[..., PyTree]
LogDensity: TypeAlias = Callable[..., ArrayLike]
Filter: TypeAlias = Callable[..., ParticleFilterPosterior]
Builder: TypeAlias = Callable[..., tuple[Markov | LiuWest, PyTree]]
"""One of the models below, each of which returns the shapes of its cloud too."""


@dataclass(frozen=True)
class Shapes:
    """Stages callbacks on one row of the data, and checks what they return."""

    count: int
    emission: jax.ShapeDtypeStruct | None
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


def built_in(
    model: Builder,
    callbacks: tuple[object, ...],
    num_particles: int,
    resampling_fn: ResamplingFn | str,
    resampling_threshold: float | Criterion,
) -> Plan:
    count = require_count("num_particles", num_particles)

    def plan(emission: PyTree, input_t: PyTree) -> tuple[Algorithm, ParticleFilterRecord]:
        staged, cloud = model(Shapes(count, emission, input_t), *callbacks)
        dtype = staged.log_observation.output.dtype
        return feynman_kac.build(staged, cloud, dtype, resampling_fn, resampling_threshold)

    return plan


def argument_names(model: Builder) -> list[str]:
    """Those of the arguments that one of the models below takes from its filter."""
    return list(inspect.signature(model).parameters)[1:]


def bootstrap(
    shapes: Shapes,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
) -> tuple[Markov, PyTree]:
    first = initial_sampler
    if isinstance(first, StartBefore) and first.transition is transition_sampler:
        first = first.initial
    initial, state, observation = shapes.start(first, log_observation_fn)
    move = Transition(shapes.mover("transition_sampler", transition_sampler, state))
    first_move = None if first is initial_sampler else move
    return Markov(initial, observation, move, first_move=first_move), initial.output


def auxiliary(
    shapes: Shapes,
    initial_sampler: Sampler,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
) -> tuple[Markov, PyTree]:
    model, cloud = bootstrap(shapes, initial_sampler, transition_sampler, log_observation_fn)
    ahead = shapes.density("log_auxiliary_fn", log_auxiliary_fn, shapes.emission, row_spec(cloud))
    return model._replace(log_auxiliary=ahead), cloud


def guided(
    shapes: Shapes,
    initial_sampler: Sampler,
    proposal_sampler: Sampler,
    log_proposal_fn: LogDensity,
    log_transition_fn: LogDensity,
    log_observation_fn: LogDensity,
) -> tuple[Markov, PyTree]:
    initial, state, observation = shapes.start(initial_sampler, log_observation_fn)
    proposal = Proposal(
        shapes.mover("proposal_sampler", proposal_sampler, state, shapes.emission),
        shapes.density("log_proposal_fn", log_proposal_fn, shapes.emission, state, state),
        shapes.density("log_transition_fn", log_transition_fn, state, state),
    )
    return Markov(initial, observation, proposal), initial.output


def liu_west(
    shapes: Shapes,
    initial_sampler: Sampler | None,
    transition_sampler: Sampler,
    log_observation_fn: LogDensity,
    log_auxiliary_fn: LogDensity,
    param_initial_sampler: Sampler,
    shrinkage: float,
    param_initial_state_sampler: Sampler | None,
) -> tuple[LiuWest, PyTree]:
    if (initial_sampler is None) == (param_initial_state_sampler is None):
        raise ArgumentError("Pass one of initial_sampler and param_initial_state_sampler.")
    prior = stage_vectors("param_initial_sampler", param_initial_sampler, shapes.count)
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


def _as_shrinkage(value: float | jax.Array) -> float | jax.Array:
    if isinstance(value, jax.core.Tracer):
        return jnp.where((value >= 0) & (value <= 1), value, jnp.nan)
    return require_between("shrinkage", value, 0, 1, closed=True)
