"""Tempered SMC from per-particle callbacks, on the core's pipeline.

The core's eager driver runs on NumPy arrays, and calls a compiled iteration. On JAX arrays, each of
the driver's own small operations would be compiled, which takes longer than most runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince import ParticleState, SequentialMonteCarlo, SMCResult, StepContext, backend, random
from sequince.arguments import require_between, require_count, require_memory
from sequince.errors import ArgumentError, ConfigurationError
from sequince.moves import EnsembleMove
from sequince.plots import Curves
from sequince.records import register_with_jax
from sequince.steps import Group, Step, StepResult
from sequince.steps.mutation import Space
from sequince.steps.mutation.per_chain import ChainKernel, PerChainMutation, Transition
from sequince.targets import power
from sequince.tempering import make_standard_bayesian_smc
from sequince.xla.normals import kept_apart
from smcx import exporting, keys
from smcx.data import Array
from smcx.display import summarized
from smcx.resampling import ResamplingFn, Scheme, stage_resampler, systematic
from smcx.returns import as_arrays, log_density, matching
from smcx.staging import (
    Callback,
    PyTree,
    compiled,
    describe,
    num_bytes,
    require_plain_call,
    row_spec,
    stage,
)


class _TemperedFields(NamedTuple):
    particles: Array
    log_weights: Array
    marginal_loglik: Array
    temperatures: Array
    ess: Array
    """After reweighting, and before resampling."""
    acceptance_rates: Array
    marginal_loglik_variance: Array
    """The Monte Carlo variance of `marginal_loglik`, estimated from this run alone."""


@summarized
class TemperedPosterior(_TemperedFields, exporting.WeightedParameters):
    """The posterior particles, log Z, and a figure for each stage."""

    def run_curves(self) -> Curves:
        """Each stage's figures, for `sequince.plots.diagnostics`."""
        panels = {
            "temperature": self.temperatures,
            "effective\nsample size": self.ess,
            "acceptance rate": self.acceptance_rates,
        }
        return Curves("stage", range(1, len(self.ess) + 1), panels)


def temper(
    key: jax.Array,
    initial_sampler: Callable[[jax.Array, int], jax.Array],
    log_prior_fn: Callable[[jax.Array], Any],
    log_likelihood_fn: Callable[[jax.Array], Any],
    num_particles: int,
    *,
    num_mcmc_steps: int | None = None,
    target_ess: float = 0.5,
    resampling_fn: ResamplingFn | str = systematic,
    mutation: str | EnsembleMove | Step | None = None,
    mutation_init_fn: Callable[..., PyTree] | None = None,
    mutation_step_fn: Callable[..., tuple[PyTree, PyTree]] | None = None,
) -> TemperedPosterior:
    """Move draws from the prior to the posterior, and estimate the evidence.

    `initial_sampler(key, num_particles)` draws from the prior, shape (num_particles, d). The
    densities take one vector. Each stage raises the likelihood's exponent as far as keeps
    `target_ess` of the ESS, resamples, and makes `num_mcmc_steps` sweeps; by default, as many as
    the particles need to decorrelate.

    The sweeps are a random walk fitted to the cloud, unless `mutation` is a step of the core,
    its name or an ensemble move), or these two are given: `mutation_init_fn(position,
    logdensity_fn)`, returning a state with a `position`, and `mutation_step_fn(key, state,
    logdensity_fn)`, returning that state and an object with an `acceptance_rate`.
    """
    require_plain_call("temper chooses its stages on the host")
    count = require_count("num_particles", num_particles, minimum=2)
    initial = keys.stage_vectors("initial_sampler", initial_sampler, count)
    require_memory(8 * num_bytes(initial.output), f"Tempering {count:,} particles", "Use fewer.")
    position = row_spec(initial.output)
    densities = _Densities(
        stage("log_prior_fn", log_prior_fn, position, check=log_density),
        stage("log_likelihood_fn", log_likelihood_fn, position, check=log_density),
    )
    callbacks = None
    if mutation_init_fn is not None or mutation_step_fn is not None:
        if mutation_init_fn is None or mutation_step_fn is None or mutation is not None:
            raise ArgumentError(
                "Pass mutation_init_fn and mutation_step_fn together, and without mutation."
            )
        callbacks = _stage_mutation(mutation_init_fn, mutation_step_fn, densities, position)
    recipe = _Recipe(
        count,
        densities,
        stage_resampler(resampling_fn, count, position.dtype),
        callbacks,
        "random-walk" if mutation is None else mutation,
        None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps),
        require_between("target_ess", target_ess, 0, 1),
    )
    result = _run(recipe, *jax.device_get(_start(keys.as_key(key), initial)))
    fields = (
        result.state.particles,
        result.state.log_weights,
        result.log_evidence(),
        result.history("temperature"),
        [record["ess"] for record in result.records("resampled")],
        result.history("acceptance_rate"),
        result.log_evidence_error() ** 2,
    )
    return TemperedPosterior(*(jax.device_put(np.array(each, position.dtype)) for each in fields))


@compiled()
def _start(key: Array, initial: Callback) -> tuple[Array, Array]:
    words = keys.root(key)
    return initial(keys.branch(words, 0)), keys.branch(words, 1)


class _Densities(NamedTuple):
    log_prior: Callback
    log_likelihood: Callback

    def tempered(self, temperature: Array, position: Array) -> Array:
        prior, likelihood = (density(position).astype(position.dtype) for density in self)
        return jnp.where(prior == -jnp.inf, prior, prior + power(likelihood, temperature))


def _field(tree: PyTree, name: str) -> Any:
    return tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None)


def _stage_mutation(
    init: Callable[..., PyTree], step: Callable[..., Any], densities: _Densities, position: PyTree
) -> tuple[Callback, Callback]:
    def checked_state(name: str, returned: Any) -> PyTree:
        if _field(returned, "position") is None:
            raise ArgumentError(
                f"{name} must return a state with a position; got {returned!r:.200}."
            )
        matching(position, "the position")(name, _field(returned, "position"))
        return as_arrays(name, returned)

    def checked_step(name: str, returned: Any) -> tuple[PyTree, Array]:
        match returned:
            case (state, info) if (rate := _field(info, "acceptance_rate")) is not None and (
                jnp.shape(rate) == ()
            ):
                state = matching(first.output, "the initial state")(name, state)
                return state, jnp.asarray(rate, position.dtype)
        raise ArgumentError(
            f"{name} must return (state, info), where info.acceptance_rate has shape (); "
            f"got {describe(as_arrays(name, returned))}."
        )

    temperature = jax.ShapeDtypeStruct((), position.dtype)
    first = stage(
        "mutation_init_fn",
        lambda position, temperature: init(position, partial(densities.tempered, temperature)),
        position,
        temperature,
        check=checked_state,
    )
    return first, keys.stage_sampler(
        "mutation_step_fn",
        lambda key, state, temperature: step(key, state, partial(densities.tempered, temperature)),
        first.output,
        temperature,
        check=checked_step,
    )


@dataclass(frozen=True, eq=False)
class _CallbackMutation(PerChainMutation):
    init: Callback = field(compare=False)
    step: Callback = field(compare=False)

    def kernel(self, space: Space, like: Array) -> ChainKernel:
        temperature = space.context.metadata["temperature"]

        def step(key: Array, state: PyTree) -> Transition:
            state, rate = self.step(jax.random.key_data(key), state, temperature)
            return Transition(state, _field(state, "position"), rate)

        return ChainKernel(lambda position: self.init(position, temperature), step)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Recipe:
    """A pipeline as a PyTree, so that equal runs share one compiled iteration."""

    count: int = field(metadata={"static": True})
    densities: _Densities
    resample: Scheme | Callback
    callbacks: tuple[Callback, Callback] | None
    mutation: Any = field(metadata={"static": True})
    num_steps: int | None = field(metadata={"static": True})
    target_ess: float = field(metadata={"static": True})

    def build(self) -> tuple[SequentialMonteCarlo, Any, dict[str, Any]]:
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

    def _evaluate(self, density: Callback, particles: Array) -> Array:
        if backend.is_traced(particles):
            return _over_cloud(density, particles)
        # NumPy's batches vary in size. Most are half the cloud or less, and all share one shape.
        (size, ndim), half = particles.shape, (self.count + 1) // 2
        blocks = np.resize(particles, (-(-size // half), half, ndim))
        return np.concatenate([_over_cloud(density, block) for block in blocks])[:size]

    def _resample(self, key: Any, weights: Array, count: int) -> tuple[Array, Any]:
        words, key = _draw_words(key, weights)
        # The core's mutations fit one half of the cloud to the other, and need kin together.
        return backend.namespace(weights).sort(_call(self.resample, words, weights)), key


@compiled()
def _over_cloud(density: Callback, particles: Array) -> Array:
    return kept_apart(jax.vmap(density), particles)


@compiled()
def _call(callback: Scheme | Callback, *arguments: PyTree) -> PyTree:
    return callback(*arguments)


def _draw_words(key: Any, like: Array) -> tuple[Array, Any]:
    draws, key = random.uniform(key, (2,), like)
    return (draws * 2**24).astype(np.uint32), key


def _aimed_at(target: Any, state: ParticleState, context: StepContext, *rest: Any) -> Any:
    """The same run with another target. JAX compares targets by identity, so none may cross jit."""
    return state.replace(cache_owner=target), context.replace(target=target), *rest


def _stage_iteration(recipe: _Recipe, *run: Any) -> Callback:
    smc, target, _ = recipe.build()

    def iterate(state: ParticleState, context: StepContext, words: Array) -> Any:
        run = _aimed_at(target, state, context, keys.wrap(words))
        state, context, _, outputs = Group(smc.config.steps)(*run)
        return _aimed_at(None, state, context, outputs)

    # The core broadcasts as the array API does. The callbacks were traced under the caller's rule.
    with jax.numpy_rank_promotion("allow"):
        return stage("mutation", iterate, *run)


@compiled()
def _iterate(recipe: _Recipe, *run: Any) -> Any:
    return _stage_iteration(recipe, *run)(*run)


def _iteration_of(recipe: _Recipe) -> Callable[..., Any]:
    if isinstance(recipe.mutation, str):
        return partial(_iterate, recipe)
    staged: list[Callback] = []

    def iterate(*run: Any) -> Any:
        # A step object can hold any code and data, so each run traces it afresh like a callback.
        staged[:] = staged or [_stage_iteration(recipe, *run)]
        return _call(staged[0], *run)

    return iterate


@dataclass(frozen=True, eq=False)
class _Compiled(Group):
    """Keeps the hooks of `steps`, and hands the work to their compiled form."""

    iterate: Callable[..., Any]

    def __call__(self, state: ParticleState, context: StepContext, key: Any) -> StepResult:
        words, key = _draw_words(key, state.particles)
        run = _aimed_at(None, state, context.replace(functional=True), words)
        state, context, outputs = _aimed_at(context.target, *jax.device_get(self.iterate(*run)))
        return state, context, key, outputs


def _run(recipe: _Recipe, particles: Array, words: Array) -> SMCResult:
    register_with_jax()
    smc, _, metadata = recipe.build()
    state, steps = ParticleState(particles), smc.config.steps
    # Steps that need the host refuse, and run as they are.
    with contextlib.suppress(ConfigurationError):
        Group(steps).validate_functional_configuration(smc.config, state)
        smc = SequentialMonteCarlo([_Compiled(steps, _iteration_of(recipe))])
    return smc.run(state, rng=int(words.view(np.uint64)[0]), metadata=metadata)
