"""Whole paths given all the emissions, from a filter's history.

Following ancestors is free, but the paths soon share one ancestor. Backward sampling instead
draws each state's predecessor in proportion to weight × transition density. Doing so exactly costs
O(N) for each path, so it makes Metropolis steps on that distribution instead, starting at the true
ancestor and proposing by weight (Bunch and Godsill, 2013; Dau and Chopin, 2023).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince import resamplers
from sequince.arguments import require_count, require_memory
from sequince.errors import ArgumentError, DensityError
from smcx import keys
from smcx.data import Array, ArrayLike, as_inputs, with_series
from smcx.display import summarized
from smcx.particle.feynman_kac import take
from smcx.particle.filters import LiuWestPosterior
from smcx.particle.loop import ParticleFilterPosterior, row_of
from smcx.particle.models import score_each
from smcx.particle.plans import LogDensity, Shapes
from smcx.staging import Callback, PyTree, compiled, is_plain_call, num_bytes, row_spec


@summarized
class ParticleSmootherPosterior(NamedTuple):
    """Weighted paths. Column j, over all the times, is one path."""

    smoothed_particles: PyTree
    """Leaves of shape (T, num_paths, ...)."""
    smoothed_log_weights: Array
    """Shape (T, num_paths), the same at each time."""
    indices: Array
    """Where each path lies in each of the filter's clouds."""


def require_run(posterior: Any, *, with_history: bool) -> None:
    """Check that `posterior` is one run of a particle filter."""
    if not isinstance(posterior, ParticleFilterPosterior | LiuWestPosterior):
        raise ArgumentError(
            f"posterior must be a particle filter's result; got {type(posterior).__name__}."
        )
    if posterior.ess.ndim != 1:
        raise ArgumentError(
            f"posterior must be one run; got a batch of shape {posterior.ess.shape[:-1]}. "
            "Use jax.vmap for several."
        )
    if with_history and len(posterior.ancestors) != len(posterior.ess):
        raise ArgumentError("posterior holds only its last cloud. Filter with store_history=True.")


def ancestral_smoother(
    posterior: ParticleFilterPosterior | LiuWestPosterior,
) -> ParticleSmootherPosterior:
    """The ancestry of each last particle. It suits recent times, and needs no density."""
    require_run(posterior, with_history=True)
    return _ancestry(*posterior[1:4])


def backward_smoother(
    key: jax.Array,
    posterior: ParticleFilterPosterior,
    log_transition_fn: LogDensity,
    num_paths: int | None = None,
    *,
    inputs: ArrayLike = None,
    num_mcmc_steps: int = 2,
) -> ParticleSmootherPosterior:
    """Draw equally weighted paths, by default as many as there are particles, in O(N) a step.

    `log_transition_fn(state, previous)` is the model's transition density, which need not be
    bounded. With the filter's `inputs`, it takes `input_t` last.
    """
    require_run(posterior, with_history=True)
    if isinstance(posterior, LiuWestPosterior):
        raise ArgumentError(
            "A Liu-West filter moves its parameters, so log_transition_fn is not its transition. "
            "Use ancestral_smoother."
        )
    length, count = posterior.ancestors.shape
    count = count if num_paths is None else require_count("num_paths", num_paths)
    steps = require_count("num_mcmc_steps", num_mcmc_steps)
    state = row_spec(row_spec(posterior.filtered_particles))
    size = length * count * (num_bytes(state) + 12)
    require_memory(size, f"Drawing {count:,} paths of {length:,} steps", "Ask for fewer.")

    def run(inputs: Array) -> tuple[ParticleSmootherPosterior, Array]:
        shapes = Shapes(count, None, row_spec(inputs))
        density = shapes.density("log_transition_fn", log_transition_fn, state, state)
        history = posterior[1:4]
        return _backward(keys.as_key(key), density, *history, inputs, count=count, steps=steps)

    smoothed, is_valid = with_series(run, as_inputs(inputs, length))
    if is_plain_call() and not np.asarray(is_valid).all():
        step = np.asarray(is_valid).argmin() + 1
        raise DensityError(
            f"log_transition_fn was NaN for a move into step {step}. It must be a number, or -inf "
            "for zero probability, for any two particles."
        )
    return smoothed


@jax.jit
def trace_back(ancestors: Array) -> Array:
    """For each time, the index of each last particle's ancestor."""
    last = jnp.arange(ancestors.shape[1], dtype=ancestors.dtype)
    return lax.scan(lambda at, row: (take(row, at), at), last, ancestors, reverse=True)[1]


@jax.jit
def _ancestry(particles: PyTree, log_weights: Array, ancestors: Array) -> ParticleSmootherPosterior:
    indices = trace_back(ancestors)
    final = jnp.broadcast_to(log_weights[-1], indices.shape)
    return ParticleSmootherPosterior(jax.vmap(take)(particles, indices), final, indices)


@compiled("count", "steps")
def _backward(
    key: Array,
    density: Callback,
    particles: PyTree,
    log_weights: Array,
    ancestors: Array,
    inputs: Array,
    *,
    count: int,
    steps: int,
) -> tuple[ParticleSmootherPosterior, Array]:
    root, length, dtype = keys.root(key), len(ancestors), log_weights.dtype

    def by_weight(words: Array, time: Array) -> Array:
        odds = jnp.exp(row_of(log_weights, time))
        return resamplers.systematic(keys.wrap(words), odds, count)[0]

    def retreat(later: Array, time: Array) -> tuple[Array, tuple[Array, Array]]:
        states, cloud = take(row_of(particles, time), later), row_of(particles, time - 1)

        def score(indices: Array) -> Array:
            pairs = states, take(cloud, indices)
            return score_each(density, None, pairs, row_of(inputs, time)).astype(dtype)

        def step(turn: Array, held: tuple[Array, Array]) -> tuple[Array, Array]:
            words = keys.derive(keys.derive(root, time), turn)
            bits = jax.random.bits(keys.wrap(keys.branch(words, 0)), (2, count), jnp.uint32)
            # A uniform pick from a systematic sample is a draw by weight, and needs no search.
            picks = lax.mulhi(bits[0], jnp.full(count, count, jnp.uint32))
            proposed = take(by_weight(keys.branch(words, 1), time - 1), picks)
            gain = score(proposed)
            uniforms = (bits[1] >> 8).astype(dtype) * 2.0**-24
            is_taken = (uniforms < jnp.exp(gain - held[1])) | jnp.isnan(gain)
            return jnp.where(is_taken, proposed, held[0]), jnp.where(is_taken, gain, held[1])

        start = take(row_of(ancestors, time), later)
        earlier, scores = lax.fori_loop(0, steps, step, (start, score(start)))
        return earlier, (earlier, ~jnp.isnan(scores).any())

    last = by_weight(keys.derive(root, 0), length - 1)
    times = jnp.arange(1, length, dtype=jnp.int32)
    earlier, is_valid = lax.scan(retreat, last, times, reverse=True)[1]
    indices = jnp.concatenate([earlier, last[None]])
    equal = jnp.full(indices.shape, jnp.where(is_valid.all(), -math.log(count), jnp.nan), dtype)
    return ParticleSmootherPosterior(jax.vmap(take)(particles, indices), equal, indices), is_valid
