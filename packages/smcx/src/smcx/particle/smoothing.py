"""Whole paths given all the emissions, from a filter's history.

Following ancestors is free, but the paths soon share one ancestor. Backward sampling instead
draws each state's predecessor in proportion to weight × transition density. Doing so exactly costs
O(N) for each path, so it makes Metropolis steps on that distribution instead, starting at the true
ancestor and proposing from the cloud (Bunch and Godsill, 2013; Dau and Chopin, 2023).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sequince.arrays.arguments import require_count
from sequince.arrays.xla.normals import picks_and_chances
from sequince.errors import ArgumentError, DensityError
from sequince.statistics import resamplers
from smcx.data import ArrayLike, as_inputs
from smcx.display import summarized
from smcx.particle.feynman_kac import reweighted, take
from smcx.particle.loop import row_of
from smcx.particle.models import score_each
from smcx.particle.plans import LogDensity, Shapes
from smcx.particle.posterior import LiuWestPosterior, ParticleFilterPosterior
from smcx.tracing import keys
from smcx.tracing.keys import Seed
from smcx.tracing.precision import in_precision, with_series
from smcx.tracing.staging import (
    Callback,
    PyTree,
    compiled,
    is_plain_call,
    num_bytes,
    require_room,
    row_spec,
)

_EVEN_SHARE = 0.5
_FEW_IMPOSSIBLE = 0.01


@summarized
class ParticleSmootherPosterior(NamedTuple):
    """Paths given all the emissions. Column j, over all the times, is one path.

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.weighted_mean(smcx.ancestral_smoother(run)).shape
        (2,)
    """

    smoothed_particles: PyTree
    """Leaves of shape (T, num_paths, ...)."""
    path_log_weights: Array
    """Normalised, shape (num_paths,)."""

    @property
    def smoothed_log_weights(self) -> Array:
        """The paths' weights again for each time, shape (T, num_paths)."""
        shape = jax.tree.leaves(self.smoothed_particles)[0].shape[: self.path_log_weights.ndim + 1]
        xp = np if isinstance(self.path_log_weights, np.ndarray) else jnp
        return xp.broadcast_to(self.path_log_weights[..., None, :], shape)


def require_run(posterior: object, *, with_history: bool) -> None:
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
    """Follow the ancestry of each last particle. It suits recent times, and needs no density.

    Args:
        posterior: One run of a particle filter, with its history.

    Returns:
        N paths with the last weights, in leaves of shape (T, N, ...).

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.ancestral_smoother(run).smoothed_particles.shape
        (2, 500)
    """
    require_run(posterior, with_history=True)
    history = posterior.filtered_particles, posterior.filtered_log_weights, posterior.ancestors
    return in_precision(lambda: _ancestry(*history), history)


def backward_smoother(
    key: Seed,
    posterior: ParticleFilterPosterior,
    log_transition_fn: LogDensity,
    num_paths: int | None = None,
    *,
    inputs: ArrayLike = None,
    num_mcmc_steps: int = 2,
) -> ParticleSmootherPosterior:
    """Draw equally weighted paths by backward sampling, in O(N) a step (Bunch and Godsill, 2013).

    Args:
        key: A JAX key, an integer or a NumPy generator.
        posterior: One run of a particle filter, with its history.
        log_transition_fn: `(state, previous)` to the log density of a move. It need not be bounded.
        num_paths: By default, one for each particle.
        inputs: Those of the filter, shape (T, ...). The density then takes that time's row last.
        num_mcmc_steps: The Metropolis steps that choose each previous state.

    Returns:
        The paths, in leaves of shape (T, num_paths, ...).

    Examples:
        >>> import jax.random as jr, smcx
        >>> initial = lambda key, count: jr.normal(key, (count,))
        >>> move = lambda key, state: state + jr.normal(key)
        >>> log_near = lambda value, centre: -0.5 * (value - centre) ** 2
        >>> run = smcx.bootstrap_filter(0, initial, move, log_near, [0.1, 0.4], 500)
        >>> smcx.backward_smoother(1, run, log_near, 30).smoothed_particles.shape
        (2, 30)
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
    size = length * count * num_bytes(state)

    def run(inputs: Array | None) -> tuple[ParticleSmootherPosterior, Array]:
        shapes = Shapes(count, None, row_spec(inputs))
        density = shapes.density("log_transition_fn", log_transition_fn, state, state)
        given = keys.as_key(key), density, posterior._replace(summaries=None), inputs
        require_room(size, f"Drawing {count:,} paths of {length:,} steps", "Ask for fewer.", given)
        return _backward(*given, count=count, steps=steps)

    smoothed, is_valid = with_series(run, as_inputs(inputs, length), like=posterior[:3])
    if is_plain_call() and not np.asarray(is_valid).all():
        step = np.flatnonzero(~np.asarray(is_valid))[-1] + 1
        raise DensityError(
            f"log_transition_fn was NaN for a move into step {step}, or -inf for moves that the "
            "filter made. It takes (state, previous), and must be the log density of the filter's "
            "transition for any two particles."
        )
    return smoothed


@compiled()
def trace_back(ancestors: Array) -> Array:
    """For each time, the index of each last particle's ancestor."""
    last = jnp.arange(ancestors.shape[1], dtype=ancestors.dtype)
    return lax.scan(lambda at, row: (take(row, at), at), last, ancestors, reverse=True)[1]


@compiled()
def _ancestry(particles: PyTree, log_weights: Array, ancestors: Array) -> ParticleSmootherPosterior:
    paths = jax.vmap(take)(particles, trace_back(ancestors))
    return ParticleSmootherPosterior(paths, log_weights[-1])


@compiled("count", "steps")
def _backward(
    key: Array,
    density: Callback,
    run: ParticleFilterPosterior,
    inputs: Array | None,
    *,
    count: int,
    steps: int,
) -> tuple[ParticleSmootherPosterior, Array]:
    """The paths, and for each time whether they all reached it."""
    particles, all_log_weights = run.filtered_particles, run.filtered_log_weights
    (length, num_particles), dtype = run.ancestors.shape, all_log_weights.dtype
    words = jax.random.bits(key, (length, steps + 1, 2), jnp.uint32)

    def retreat(is_even: bool, time: Array, later: Array, states: PyTree) -> Array:
        """The index of each path's previous state."""
        cloud, log_weights = row_of((particles, all_log_weights), time - 1)
        parents, noise, input_t = row_of((run.ancestors, words, inputs), time)
        # A uniform pick from a resampled cloud is a draw by weight, and needs no search. Nearly
        # even weights are not worth even that, and go into the test instead.
        pool = None if is_even else _by_weight(noise[0], log_weights, num_particles)

        def score(indices: Array) -> Array:
            scores = score_each(density, None, (states, take(cloud, indices)), input_t)
            scores = scores.astype(dtype)
            return reweighted(take(log_weights, indices), scores) if is_even else scores

        def propose(words: Array) -> tuple[Array, Array]:
            picks, chances = picks_and_chances(words, count, num_particles)
            return (picks if is_even else take(pool, picks)), chances

        return _metropolis(score, propose, take(parents, later), noise[1:])

    def visit(indices: Array, time: Array) -> tuple[Array, tuple[PyTree, Array]]:
        states = take(row_of(particles, time), indices, mode="fill")
        is_even = row_of(run.ess, time - 1) > _EVEN_SHARE * num_particles
        branches = lambda *_: indices, partial(retreat, False), partial(retreat, True)
        branch = jnp.where(time > 0, 1 + is_even.astype(jnp.int32), 0)
        return lax.switch(branch, branches, time, indices, states), (states, indices.min() >= 0)

    last = _by_weight(words[0, 0], all_log_weights[-1], count)
    # A filter that failed under jit has NaN weights, and must not yield plausible paths.
    last = jnp.where(jnp.isnan(all_log_weights[-1, 0]), -1, last)
    paths, is_valid = lax.scan(visit, last, jnp.arange(length, dtype=jnp.int32), reverse=True)[1]
    return ParticleSmootherPosterior(paths, jnp.full(count, -math.log(count), dtype)), is_valid


def _by_weight(words: Array, log_weights: Array, size: int) -> Array:
    return resamplers.systematic(keys.wrap(words), jnp.exp(log_weights), size)[0]


def _metropolis(
    score: Callable[[Array], Array],
    propose: Callable[[Array], tuple[Array, Array]],
    start: Array,
    words: Array,
) -> Array:
    """Each index after a step for each row of `words`, or -1 where the scores cannot be right."""

    def step(turn: Array, held: tuple[Array, Array]) -> tuple[Array, Array]:
        proposed, chances = propose(words[turn])
        gain = score(proposed)
        # Single precision is ample for a chance, and its exponential is faster.
        odds = jnp.exp((gain - held[1]).astype(jnp.float32))
        is_taken = (chances <= odds) | jnp.isnan(gain)
        return jnp.where(is_taken, proposed, held[0]), jnp.where(is_taken, gain, held[1])

    first = score(start)
    indices, scores = lax.fori_loop(0, len(words), step, (start, first))
    # The filter made these moves. Rounding at the edge of a support may rule out only a few.
    is_other_model = (first == -jnp.inf).mean(dtype=jnp.float32) > _FEW_IMPOSSIBLE
    return jnp.where(jnp.isnan(scores) | is_other_model, -1, indices)
