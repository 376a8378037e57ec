"""Tempered SMC from per-particle callbacks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.arguments import require_between, require_count, require_memory
from sequince.errors import ArgumentError
from sequince.plots import Curves
from sequince.proposals.moves import EnsembleMove
from sequince.steps import Step
from smcx.data import Array
from smcx.display import summarized
from smcx.parameters import exporting
from smcx.parameters.tempering_pipeline import Densities, Recipe, entry, run_recipe
from smcx.particle.resampling import ResamplingFn, stage_resampler, systematic
from smcx.tracing import keys
from smcx.tracing.returns import as_arrays, log_density, matching
from smcx.tracing.staging import (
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
    its name or an ensemble move, or these two are given: `mutation_init_fn(position,
    logdensity_fn)`, returning a state with a `position`, and `mutation_step_fn(key, state,
    logdensity_fn)`, returning that state and an object with an `acceptance_rate`.
    """
    require_plain_call("temper chooses its stages on the host")
    count = require_count("num_particles", num_particles, minimum=2)
    initial = keys.stage_vectors("initial_sampler", initial_sampler, count)
    require_memory(8 * num_bytes(initial.output), f"Tempering {count:,} particles", "Use fewer.")
    position = row_spec(initial.output)
    densities = Densities(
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
    recipe = Recipe(
        count,
        densities,
        stage_resampler(resampling_fn, count, position.dtype),
        callbacks,
        "random-walk" if mutation is None else mutation,
        None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps),
        require_between("target_ess", target_ess, 0, 1),
    )
    result = run_recipe(recipe, *jax.device_get(_start(keys.as_key(key), initial)))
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


def _stage_mutation(
    init: Callable[..., PyTree], step: Callable[..., Any], densities: Densities, position: PyTree
) -> tuple[Callback, Callback]:
    def checked_state(name: str, returned: Any) -> PyTree:
        if entry(returned, "position") is None:
            raise ArgumentError(
                f"{name} must return a state with a position; got {returned!r:.200}."
            )
        matching(position, "the position")(name, entry(returned, "position"))
        return as_arrays(name, returned)

    def checked_step(name: str, returned: Any) -> tuple[PyTree, Array]:
        match returned:
            case (state, info) if (rate := entry(info, "acceptance_rate")) is not None and (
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
