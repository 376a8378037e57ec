"""The core's tempering pipeline for staged callbacks.

The core's eager driver runs on NumPy arrays, and calls a compiled iteration. On JAX arrays, each of
the driver's own small operations would be compiled, which takes longer than most runs.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince import (
    ParticleState,
    SequentialMonteCarlo,
    StepContext,
    Target,
    make_standard_bayesian_smc,
    random,
)
from sequince.arrays import backend
from sequince.arrays.records import register_with_jax
from sequince.arrays.types import AnyArray, AnyKey, Array, HostArray, Key
from sequince.arrays.xla.normals import kept_apart
from sequince.errors import ArgumentError, ConfigurationError
from sequince.smc import power
from sequince.steps import Group, Step, StepResult
from sequince.steps.mutation import MarkovKernel, PerChainMutation, Space, Transition
from smcx.parameters.pipelines import call
from smcx.particle.resampling import Scheme
from smcx.tracing import keys
from smcx.tracing.staging import Callback, PyTree, compiled, stage


class Densities(NamedTuple):
    log_prior: Callback
    log_likelihood: Callback

    def tempered(self, temperature: jax.Array, position: jax.Array) -> jax.Array:
        prior, likelihood = (density(position).astype(position.dtype) for density in self)
        return jnp.where(prior == -jnp.inf, prior, prior + power(likelihood, temperature))


def entry(tree: PyTree, name: str) -> PyTree:
    """A key or attribute of a caller's state or info, or None."""
    return tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None)


@dataclass(frozen=True, eq=False)
class _CallbackMutation(PerChainMutation):
    saved_name = "CallbackMutation"

    init: Callback = field(compare=False)
    step: Callback = field(compare=False)

    def kernel(self, space: Space, like: Array) -> MarkovKernel:
        temperature = space.context.metadata["temperature"]

        def step(key: PyTree, state: PyTree) -> Transition:
            state, rate = self.step(jax.random.key_data(key), state, temperature)
            return Transition(state, entry(state, "position"), rate)

        return MarkovKernel(lambda position: self.init(position, temperature), step)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """A pipeline as a PyTree, so that equal runs share one compiled iteration."""

    count: int = field(metadata={"static": True})
    densities: Densities
    resample: Scheme | Callback
    callbacks: tuple[Callback, Callback] | None
    mutation: Any = field(metadata={"static": True})
    num_steps: int | None = field(metadata={"static": True})
    target_ess: float = field(metadata={"static": True})

    def build(self) -> tuple[SequentialMonteCarlo, Target, dict[str, Any]]:
        mutation = self.mutation if self.callbacks is None else _CallbackMutation(*self.callbacks)
        settings = {} if self.num_steps is None else {"num_steps": self.num_steps}
        if settings and callable(mutation):
            if not hasattr(mutation, "num_steps"):
                raise ArgumentError("num_mcmc_steps cannot apply: mutation has no num_steps.")
            mutation, settings = dataclasses.replace(mutation, **settings), {}
        return make_standard_bayesian_smc(
            *(partial(self._evaluate, density) for density in self.densities),
            target_ess_ratio=self.target_ess,
            resampling=self.resample.name if isinstance(self.resample, Scheme) else self._resample,
            mutation=mutation,
            mutation_kwargs=settings,
        )

    def _evaluate(self, density: Callback, particles: Any) -> jax.Array | HostArray:
        if backend.is_traced(particles):
            return _over_cloud(density, particles)
        # NumPy's batches vary in size. Most are half the cloud or less, and all share one shape.
        (size, ndim), half = particles.shape, (self.count + 1) // 2
        blocks = np.resize(particles, (-(-size // half), half, ndim))
        return np.concatenate([_over_cloud(density, block) for block in blocks])[:size]

    def _resample(self, key: AnyKey, weights: AnyArray, count: int) -> tuple[AnyArray, AnyKey]:
        words, key = _draw_words(key, weights)
        # The core's mutations fit one half of the cloud to the other, and need kin together.
        return backend.namespace(weights).sort(call(self.resample, words, weights)), key


@compiled()
def _over_cloud(density: Callback, particles: jax.Array) -> jax.Array:
    return kept_apart(jax.vmap(density), particles)


def _draw_words(key: AnyKey, like: Array) -> tuple[Array, AnyKey]:
    draws, key = random.uniform(key, (2,), like)
    return backend.namespace(like).astype(draws * 2**24, np.uint32), key


def _aimed_at(
    target: Hashable, state: ParticleState, context: StepContext, *rest: PyTree
) -> PyTree:
    """The same run with another target. JAX compares targets by identity, so none may cross jit."""
    return state.replace(cache_owner=target), context.replace(target=target), *rest


def _stage_iteration(recipe: Recipe, *run: PyTree) -> Callback:
    smc, target, _ = recipe.build()

    def iterate(state: ParticleState, context: StepContext, words: jax.Array) -> PyTree:
        run = _aimed_at(target, state, context, keys.wrap(words))
        state, context, _, outputs = Group(smc.config.steps)(*run)
        return _aimed_at(None, state, context, outputs)

    # The core broadcasts as the array API does. The callbacks were traced under the caller's rule.
    with jax.numpy_rank_promotion("allow"):
        return stage("mutation", iterate, *run)


@compiled()
def _iterate(recipe: Recipe, *run: PyTree) -> PyTree:
    return _stage_iteration(recipe, *run)(*run)


def _iteration_of(recipe: Recipe) -> Callable[..., PyTree]:
    if isinstance(recipe.mutation, str):
        return partial(_iterate, recipe)
    staged: list[Callback] = []

    def iterate(*run: PyTree) -> PyTree:
        # A step object can hold any code and data, so each run traces it afresh like a callback.
        staged[:] = staged or [_stage_iteration(recipe, *run)]
        return call(staged[0], *run)

    return iterate


@dataclass(frozen=True, eq=False)
class _Compiled(Group):
    """Keeps the hooks of `steps`, and hands the work to their compiled form."""

    saved_name = "Compiled"

    iterate: Callable[..., PyTree] = field(compare=False)

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        context = context.replace(functional=True)
        return super().initialize_functional_state_and_context(state, context)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        words, key = _draw_words(key, state.particles)
        metadata = dict(context.metadata)
        # These are for the checkpoint, and are not arrays.
        settings = metadata.pop("settings")
        run = _aimed_at(None, state, context.replace(metadata=metadata), words)
        state, context, outputs = _aimed_at(context.target, *jax.device_get(self.iterate(*run)))
        return state, context.with_metadata(settings=settings), key, outputs


def compiled_steps(recipe: Recipe, position: jax.ShapeDtypeStruct) -> Sequence[Step]:
    """The recipe's steps as one compiled step, or as they are if any needs the host."""
    register_with_jax()
    config = recipe.build()[0].config
    state = ParticleState(np.zeros((recipe.count, *position.shape), position.dtype))
    try:
        Group(config.steps).validate_functional_configuration(config, state)
    except ConfigurationError:
        return config.steps
    return [_Compiled(config.steps, _iteration_of(recipe))]
