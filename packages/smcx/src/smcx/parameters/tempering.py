"""Tempered SMC from per-particle callbacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sequince import ParticleState, SMCResult, random, read_checkpoint
from sequince.arrays.arguments import require_between, require_count, require_memory
from sequince.arrays.types import Seed
from sequince.errors import ArgumentError
from sequince.progress import ProgressCallback
from sequince.proposals.moves import EnsembleMove
from sequince.results import announced
from sequince.steps import Step
from sequince.storage.files import PathLike
from smcx.parameters import pytrees
from smcx.parameters.pipelines import draw, run_pipeline
from smcx.parameters.posteriors import TemperedPosterior
from smcx.parameters.tempering_pipeline import Densities, Recipe, compiled_steps, entry
from smcx.particle.plans import LogDensity, Sampler
from smcx.particle.resampling import ResamplingFn, stage_resampler, systematic
from smcx.tracing import keys, precision, staging
from smcx.tracing.returns import as_arrays, log_density, matching
from smcx.tracing.staging import Callback, PyTree, compiled, describe, stage

_KIND = "tempering checkpoint"


def temper(
    key: Seed,
    initial_sampler: Callable[[jax.Array, int], jax.Array],
    log_prior_fn: LogDensity,
    log_likelihood_fn: LogDensity,
    num_particles: int,
    *,
    num_mcmc_steps: int | None = None,
    target_ess: float = 0.5,
    resampling_fn: ResamplingFn | str = systematic,
    mutation: str | EnsembleMove | Step | None = None,
    mutation_init_fn: Callable[..., PyTree] | None = None,
    mutation_step_fn: Callable[..., tuple[PyTree, PyTree]] | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> TemperedPosterior:
    """Move draws from the prior to the posterior, and estimate the evidence.

    Each stage raises the likelihood's exponent, resamples and moves the particles (Del Moral,
    Doucet and Jasra, 2006). It cannot run under `jit`.

    Args:
        key: An integer, a NumPy `Generator` or a JAX key.
        initial_sampler: `initial_sampler(key, n)` draws from the prior, with shape (n, d).
        log_prior_fn: From one position, shape (d,), to one number.
        log_likelihood_fn: Likewise.
        num_particles: At least 8(d + 1), for the default mutation.
        num_mcmc_steps: Sweeps at each stage. By default, until the particles decorrelate.
        target_ess: The fraction of the ESS that each rise in temperature keeps.
        resampling_fn: As for the particle filters.
        mutation: A mutation of the core, its name, or an ensemble move. By default, a random walk
            that is fitted to the particles.
        mutation_init_fn: With `mutation_step_fn`, a Markov kernel of your own. It takes
            `(position, logdensity_fn)`, and returns a state that has a `position`.
        mutation_step_fn: Takes `(key, state, logdensity_fn)`, and returns the next state and an
            object that has an `acceptance_rate`.
        checkpoint: A folder to save the run in. The same call goes on from it.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The `particles`, shape (num_particles, d), the `log_evidence` and each stage's figures.

    Examples:
        >>> import jax.random as jr, smcx
        >>> from jax.scipy.stats import norm
        >>> draw = lambda key, count: jr.normal(key, (count, 1))
        >>> cloud = smcx.temper(0, draw, norm.logpdf, lambda x: norm.logpdf(1, x, 0.1), 2000)
        >>> abs(cloud.log_evidence + 1.419) < 4 * cloud.log_evidence_error < 0.3
        True
    """
    staging.require_plain_call("temper chooses its stages on the host")
    seed, count = (
        random.as_seed(key, "key"),
        require_count("num_particles", num_particles, minimum=2),
    )
    steps = None if num_mcmc_steps is None else require_count("num_mcmc_steps", num_mcmc_steps)
    ess_ratio = require_between("target_ess", target_ess, 0, 1)
    own = mutation_init_fn, mutation_step_fn
    if own != (None, None) and (None in own or mutation is not None):
        raise ArgumentError(
            "Pass mutation_init_fn and mutation_step_fn together, and without mutation."
        )

    def run() -> TemperedPosterior:
        initial = keys.stage_vectors("initial_sampler", initial_sampler, count)
        size = 8 * staging.num_bytes(initial.output)
        require_memory(size, f"Tempering {count:,} particles", "Use fewer.", like="jax")
        position = staging.row_spec(initial.output)
        densities = Densities(
            stage("log_prior_fn", log_prior_fn, position, check=log_density),
            stage("log_likelihood_fn", log_likelihood_fn, position, check=log_density),
        )
        init, step = own
        recipe = Recipe(
            count,
            densities,
            stage_resampler(resampling_fn, count, position.dtype),
            None
            if init is None or step is None
            else _stage_mutation(init, step, densities, position),
            "random-walk" if mutation is None else mutation,
            steps,
            ess_ratio,
        )

        def start() -> tuple[ParticleState, dict[str, Any]]:
            draws = np.asarray(draw(initial, np.random.default_rng(seed)))
            return ParticleState(draws), {"temperature": 0.0}

        settings = {"key": seed, "num_particles": count, "initial_sampler": describe(position)}
        pipeline = compiled_steps(recipe, position)
        found = run_pipeline(
            pipeline, start, settings, checkpoint, _KIND, progress=progress, callback=callback
        )
        particles = np.asarray(found.state.particles)
        if precision.has_float32((densities, particles)) and _is_unresolved(densities, particles):
            raise precision.unresolved_error("at the posterior")
        return _posterior(found)

    return announced(precision.in_precision(run))


def load_checkpoint(path: PathLike) -> TemperedPosterior | SMCResult:
    """The result of a finished run. One that is not finished comes as the core's result."""
    found = read_checkpoint(path)
    return _posterior(found) if found.complete else found


def _posterior(found: SMCResult) -> TemperedPosterior:
    return TemperedPosterior(
        particles=np.array(found.state.particles),
        names=pytrees.names(found.state.particles[0]),
        log_weights=np.array(found.state.log_weights),
        marginal_loglik=np.float64(found.log_evidence()),
        marginal_loglik_variance=np.float64(found.log_evidence_error() ** 2),
        temperatures=np.array(found.history("temperature")),
        ess=np.array([record["ess"] for record in found.records("resampled")], float),
        acceptance_rates=np.array(found.history("acceptance_rate")),
        warnings=found.warnings,
    )


@compiled()
def _is_unresolved(densities: Densities, particles: PyTree) -> jax.Array:
    """Whether the rounding of float32 constants or positions changes the log posterior."""

    def log_posterior(densities: Densities, particles: jax.Array) -> jax.Array:
        return jax.vmap(partial(densities.tempered, jnp.ones((), particles.dtype)))(particles)

    values = log_posterior(densities, particles)
    shares = jnp.full_like(values, 1 / len(values))
    differs = partial(precision.is_unresolved, values, weights=shares)
    by_constants = differs(log_posterior(precision.nudged(densities), particles))
    return by_constants | differs(log_posterior(densities, precision.nudged(particles)))


def _stage_mutation(
    init: Sampler, step: Sampler, densities: Densities, position: PyTree
) -> tuple[Callback, Callback]:
    def checked_state(name: str, returned: object) -> PyTree:
        if entry(returned, "position") is None:
            raise ArgumentError(
                f"{name} must return a state with a position; got {returned!r:.200}."
            )
        matching(position, "the position")(name, entry(returned, "position"))
        return as_arrays(name, returned)

    def checked_step(name: str, returned: object) -> tuple[PyTree, jax.Array]:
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
