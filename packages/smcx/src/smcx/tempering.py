"""Tempered SMC from per-particle callbacks, on the core's pipeline."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince import ParticleState, SequentialMonteCarlo, SMCResult, StepContext
from sequince.arguments import require_between, require_count, require_memory
from sequince.errors import ArgumentError, ConfigurationError
from sequince.plots import Curves
from sequince.steps import Group, RandomWalk, Step, StepResult
from sequince.steps.mutation import Chains, Reference, Space, SweepingMutation
from sequince.steps.mutation.sweeps import Sweep
from sequince.targets import power
from sequince.tempering import make_standard_bayesian_smc
from smcx import exporting, keys
from smcx.data import Array
from smcx.display import summarized
from smcx.normals import kept_apart
from smcx.resampling import ResamplingFn, stage_resampler, systematic
from smcx.returns import as_arrays, log_density, matching, vectors_of
from smcx.staging import (
    Callback,
    PyTree,
    compiled,
    describe,
    is_plain_call,
    num_bytes,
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
    mutation: str | Step | None = None,
    mutation_init_fn: Callable[..., PyTree] | None = None,
    mutation_step_fn: Callable[..., tuple[PyTree, PyTree]] | None = None,
) -> TemperedPosterior:
    """Move draws from the prior to the posterior, and estimate the evidence.

    `initial_sampler(key, num_particles)` draws from the prior, shape (num_particles, d). The
    densities take one vector. Each stage raises the likelihood's exponent as far as keeps
    `target_ess` of the ESS, resamples, and makes `num_mcmc_steps` sweeps; by default, as many as
    the particles need to decorrelate.

    The sweeps are a random walk fitted to the cloud, unless `mutation` is one of the core's (a step
    or its name), or these two are given: `mutation_init_fn(position, logdensity_fn)`, returning a
    state with a `position`, and `mutation_step_fn(key, state, logdensity_fn)`, returning that
    state and an object with an `acceptance_rate`.
    """
    if not is_plain_call():
        raise ConfigurationError(
            "temper chooses its stages on the host, so it cannot run under jit, grad or vmap. "
            "Call it plainly: it compiles its own sweeps."
        )
    count = require_count("num_particles", num_particles, minimum=2)
    initial = keys.stage_sampler(
        "initial_sampler", initial_sampler, bound=(0, count), check=vectors_of(count)
    )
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
        densities,
        stage_resampler(resampling_fn, count, position.dtype),
        callbacks,
        mutation,
        None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps),
        require_between("target_ess", target_ess, 0, 1),
    )
    # The core broadcasts as the array API does. The callbacks were traced under the caller's rule.
    with jax.numpy_rank_promotion("allow"):
        result = _run(recipe, *_start(keys.as_key(key), initial))

    def history(name: str, beside: str) -> Array:
        return jnp.asarray(np.array([row[name] for row in result.records(beside)], position.dtype))

    return TemperedPosterior(
        result.state.particles,
        result.state.log_weights,
        jnp.asarray(result.log_evidence(), position.dtype),
        history("temperature", "temperature"),
        history("ess", "resampled"),
        history("acceptance_rate", "acceptance_rate"),
        jnp.asarray(result.log_evidence_error() ** 2, position.dtype),
    )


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
class _Walk(RandomWalk):
    """Tests for mixing after several sweeps. A test costs more than a sweep, and 2d are needed."""

    def repeat(self, sweep: Sweep, chains: Chains, *rest: Any) -> tuple[Chains, Any, Array]:
        stride = 1 if self.num_steps else min(1 + chains.position.shape[1] // 2, 8)

        def several(*held: Any) -> tuple[Chains, Any, Array]:
            return jax.lax.fori_loop(0, stride, lambda _, held: sweep(*held), held)

        return super().repeat(several, chains, *rest)


@dataclass(frozen=True, eq=False)
class _CallbackMutation(SweepingMutation):
    """The caller's kernel, with a state of its own for each particle."""

    init: Callback = field(compare=False)
    step: Callback = field(compare=False)

    def move(
        self, chains: Chains, space: Space, reference: Reference, key: Array
    ) -> tuple[Chains, dict[str, Any], Array]:
        temperature = space.context.metadata["temperature"]

        def refreshed(chains: Chains) -> Chains:
            points, density, calls = space.evaluate(chains.position)
            return chains._replace(points=points, log_density=density).counted(calls, 0, 0.0)

        def sweep(chains: Chains, states: PyTree, key: Array) -> tuple[Chains, PyTree, Array]:
            key, used = jax.random.split(key)
            each = keys.for_particles(keys.root(used), len(chains.position))
            states, rates = jax.vmap(self.step, (0, 0, None))(each, states, temperature)
            chains = chains._replace(position=_field(states, "position"))
            chains = chains.counted(0, 1, rates.mean())
            # The kernel keeps only the sum of the densities, and the mixing test needs one of them.
            return (refreshed(chains) if self.num_steps is None else chains), states, key

        states = jax.vmap(self.init, (0, None))(chains.position, temperature)
        chains, _, key = self.repeat(sweep, chains, states, key, reference)
        return (chains if self.num_steps is None else refreshed(chains)), {}, key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Recipe:
    """A pipeline as a PyTree, so that equal runs share one compiled iteration."""

    densities: _Densities
    resample: Callback
    callbacks: tuple[Callback, Callback] | None
    mutation: Any = field(metadata={"static": True})
    num_steps: int | None = field(metadata={"static": True})
    target_ess: float = field(metadata={"static": True})

    def build(self) -> tuple[SequentialMonteCarlo, Any, dict[str, Any]]:
        mutation = _Walk() if self.mutation is None else self.mutation
        mutation = mutation if self.callbacks is None else _CallbackMutation(*self.callbacks)
        settings = {} if self.num_steps is None else {"num_steps": self.num_steps}
        if settings and not isinstance(mutation, str):
            if not hasattr(mutation, "num_steps"):
                raise ArgumentError("num_mcmc_steps cannot apply: mutation has no num_steps.")
            mutation, settings = dataclasses.replace(mutation, **settings), {}

        def resample(key: Array, weights: Array, count: int) -> tuple[Array, Array]:
            key, used = jax.random.split(key)
            # The core's mutations fit one half of the cloud to the other, and need kin together.
            return jnp.sort(self.resample(keys.root(used), weights)), key

        return make_standard_bayesian_smc(
            *(partial(_over_cloud, density) for density in self.densities),
            target_ess_ratio=self.target_ess,
            resampling=resample,
            mutation=mutation,
            mutation_kwargs=settings,
        )


@compiled()
def _over_cloud(density: Callback, particles: Array) -> Array:
    return kept_apart(jax.vmap(density), particles)


@compiled()
def _start(key: Array, initial: Callback) -> tuple[Array, Array]:
    words = keys.root(key)
    return initial(keys.branch(words, 0)), keys.wrap(keys.branch(words, 1))


def _aimed_at(target: Any, state: ParticleState, context: StepContext, *rest: Any) -> Any:
    """The same run with another target. JAX compares targets by identity, so none may cross jit."""
    return state.replace(cache_owner=target), context.replace(target=target), *rest


def _stage_iteration(recipe: _Recipe, *run: Any) -> Callback:
    smc, target, _ = recipe.build()

    def iterate(*run: Any) -> StepResult:
        return _aimed_at(None, *smc.functional_iteration(*_aimed_at(target, *run)))

    return stage("mutation", iterate, *run)


@compiled()
def _iterate(recipe: _Recipe, *run: Any) -> StepResult:
    return _stage_iteration(recipe, *run)(*run)


@compiled()
def _call(callback: Callback, *arguments: PyTree) -> PyTree:
    return callback(*arguments)


def _needs_host(smc: SequentialMonteCarlo, state: ParticleState) -> bool:
    try:
        Group(smc.config.steps).validate_functional_configuration(smc.config, state)
    except ConfigurationError:
        return True
    return False


def _run(recipe: _Recipe, particles: Array, key: Array) -> SMCResult:
    smc, target, metadata = recipe.build()
    state = ParticleState(particles)
    if _needs_host(smc, state):
        return smc.run(state, rng=key, metadata=metadata)
    iterate = partial(_iterate, recipe) if isinstance(recipe.mutation, str | None) else None

    def iteration(*given: Any) -> StepResult:
        nonlocal iterate
        run = _aimed_at(None, *given)
        if iterate is None:
            # A step object can hold any code and data, so it is traced afresh like a callback.
            iterate = partial(_call, _stage_iteration(recipe, *run))
        return _aimed_at(target, *iterate(*run))

    return smc.run_functional(state, random_state=key, metadata=metadata, iteration=iteration)[0]
