"""Exact binomial, Poisson and gamma draws, each as a few flat loops over a whole cloud.

Under `vmap`, JAX's samplers split a key and take logarithms for every particle at every turn of
their loops, until the slowest is done. Here each is a primitive that acts entry by entry, so it
sees the whole batch as one vector. A draw is still a function of its key and parameters alone.

XLA gives a vectorised loop one result, so each loop carries one array, in which NaN marks a draw
that is still wanted.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from sequince.arrays.xla.normals import (
    GOLDEN,
    box_muller,
    kept_apart,
    log,
    midpoint,
    philox,
    splitmix,
)

_MOST_SEARCHED = 80.0
"""Counts whose chance of zero is above exp(-80) are found by search. That fits in float32."""
_TERMS = 16
_MOST_TERMS = 256
_MOST_ATTEMPTS = 64
_STRIDE = 0xD1B54A32D192ED03
"""Any large odd number keeps the attempts of neighbouring keys apart."""


def binomial(key: Array, count: Array, chance: Array) -> Array:
    """Draws for floats of one shape. They are NaN where the parameters are invalid."""
    count = jnp.floor(count)
    lesser = jnp.minimum(chance, 1 - chance)
    is_valid = (count >= 0) & (lesser >= 0)
    draws = _count.bind(*_words(key, count.shape), jnp.where(is_valid, count * lesser, -1), lesser)
    return jnp.where((chance > 0.5) & (draws < jnp.inf), count - draws, draws)


def poisson(key: Array, mean: Array) -> Array:
    """Draws as floats, which are NaN where the mean is invalid."""
    return _count.bind(*_words(key, mean.shape), mean, jnp.zeros_like(mean))


@jax.custom_jvp
def log_gamma(key: Array, shape: Array) -> Array:
    """The logarithms of gamma draws with these shape parameters."""
    return _log_gamma.bind(*_words(key, shape.shape), shape)


@log_gamma.defjvp
def _implicit_slope(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    logs = log_gamma(*primals)
    draws = jnp.maximum(jnp.exp(logs), jnp.finfo(logs.dtype).tiny)
    return logs, tangents[1] * (lax.random_gamma_grad(primals[1], draws) / draws)


def _words(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    # Particles differ in the low word, so coordinates differ in the high one.
    high, low = jax.random.key_data(key)
    highs = high + jnp.arange(math.prod(shape), dtype=jnp.uint32) * jnp.uint32(GOLDEN >> 32)
    return highs.reshape(shape), jnp.broadcast_to(low, shape)


def _uniforms(high: Array, low: Array, turn: Array | int, like: Array) -> tuple[Array, Array]:
    """Two independent draws in the dtype of `like`. Only those that are used cost anything."""
    if like.dtype == jnp.float32:
        first, second = (midpoint(word >> 9, 23, like.dtype) for word in philox(high, low, turn))
        return first, second
    start = high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)
    places = (start + jnp.uint64(2 * turn + each) * jnp.uint64(_STRIDE) for each in (0, 1))
    first, second = (midpoint(splitmix(place) >> 12, 52, like.dtype) for place in places)
    return first, second


def _until_accepted(attempt: Callable[[Array, Array], Array], start: Array) -> Array:
    """Fill the NaNs of `start` by calls of `attempt(turn, draws so far)`."""

    def is_open(held: tuple[Array, Array]) -> Array:
        return (held[0] <= _MOST_ATTEMPTS) & jnp.isnan(held[1].sum())

    return lax.while_loop(
        is_open, lambda held: (held[0] + 1, attempt(*held)), (jnp.uint32(1), start)
    )[1]


def _draw_counts(high: Array, low: Array, mean: Array, chance: Array) -> Array:
    """Binomial draws with a chance of at most half. A chance of zero is the Poisson limit."""
    log_zero = mean * jnp.where(chance > 0, log(1 - chance, -chance) / chance, -1)
    start = _uniforms(high, low, 0, mean)[0] * jnp.exp(-log_zero)
    # One pass over the draws then tells whether any is invalid or too large for the search.
    is_small = (mean >= 0) & (log_zero > -_MOST_SEARCHED)
    draws = _search(jnp.where(is_small, start, -jnp.inf), mean, chance)

    def attempt(turn: Array, draws: Array) -> Array:
        uniforms = _uniforms(high, low, turn, mean)
        return jnp.where(jnp.isnan(draws), _transformed_rejection(*uniforms, mean, chance), draws)

    def with_the_rest() -> Array:
        is_valid = (mean >= 0) & (mean < jnp.inf)
        found = _until_accepted(attempt, jnp.where(is_valid & (draws == jnp.inf), jnp.nan, draws))
        return jnp.where(is_valid, found, jnp.where(mean > 0, mean, jnp.nan))

    return lax.cond(draws.max() < jnp.inf, lambda: draws, with_the_rest)


def _search(start: Array, mean: Array, chance: Array) -> Array:
    """Invert the distribution function, from `start`, a uniform draw over the chance of zero.

    An entry holds what is left of its uniform, in units of the next count's probability, and then
    minus its result. One that rounding carries past all the mass gets the mean. In float32 the
    chance of that is up to 1e-5.
    """
    odds = chance / (1 - chance)
    slope = mean * (1 + odds) + odds

    def block(held: tuple[Array, Array]) -> tuple[Array, Array]:
        first, left = held
        rest, term, count = left, jnp.ones_like(left), jnp.zeros_like(left)
        inverses = 1 / (first + jnp.arange(1, _TERMS + 1, dtype=left.dtype))
        for step in range(_TERMS):
            rest -= term
            count = jnp.where(rest > 0, step + 1, count)
            term *= slope * inverses[step] - odds
        after = jnp.where(rest > 0, rest / abs(term), -first - count)
        return first + _TERMS, jnp.where(left > 0, after, left)

    def is_open(held: tuple[Array, Array]) -> Array:
        return (held[0] < _MOST_TERMS) & (held[1].max() > 0)

    left = lax.while_loop(is_open, block, (jnp.zeros((), start.dtype), start))[1]
    return jnp.where(left <= 0, abs(left), jnp.floor(mean))


def _transformed_rejection(first: Array, second: Array, mean: Array, chance: Array) -> Array:
    """One trial of Hörmann's (1993) BTRS, with his constants: a count, or NaN if it is rejected."""
    deviation, centred = jnp.sqrt(mean * (1 - chance)), first - 0.5
    width = 1.15 + 2.53 * deviation
    tail, edge = 0.0248 * width + 0.01 * chance - 0.0873, 1 / (0.5 - abs(centred))
    mode = jnp.floor(mean + chance)
    offset = jnp.floor((2 * tail * edge + width) * centred + (mean - mode + 0.5))
    height = second * (2.83 * width + 5.1) * deviation / (width * (tail * edge * edge + width))
    # The number of failures at the mode, which is endless in the Poisson limit.
    failures = jnp.minimum(jnp.round(mean / chance) - mode, 1e-4 * jnp.finfo(mean.dtype).max)
    tilt = (mean - mode + 2 * chance - 1) / ((mode + 1) * (1 - chance))
    log_ratio = offset * log(1 + tilt, tilt) - _log_rising(mode, offset)
    log_ratio -= _log_rising(failures, -offset)
    is_accepted = (offset >= -mode) & (offset <= failures) & (log(height) <= log_ratio)
    return jnp.where(is_accepted, mode + offset, jnp.nan)


def _log_rising(base: Array, offset: Array) -> Array:
    """log((base + offset)! / base!) - offset log(base + 1), by Stirling's series."""
    before, after = 1 / (base + 1), 1 / (base + offset + 1)
    series = (after - before) / 12 - (after**3 - before**3) / 360
    return (base + offset + 0.5) * log(1 + offset * before, offset * before) - offset + series


def _draw_log_gammas(high: Array, low: Array, shape: Array) -> Array:
    """By Marsaglia and Tsang (2000). A shape under one is raised by one, and corrected after."""
    is_valid = (shape > 0) & (shape < jnp.inf)
    centre = jnp.where(shape < 1, shape + 2 / 3, shape - 1 / 3)

    def attempt(turn: Array, draws: Array) -> Array:
        radius, angle = _uniforms(high, low, 2 * turn, shape)
        normal = kept_apart(partial(box_muller, terms=10), log(radius), angle)
        step = normal * lax.rsqrt(9 * centre)
        log_cube = 3 * log(1 + step, step)
        bound = normal * normal / 2 + centre * (log_cube - step * (3 + step * (3 + step)))
        is_accepted = (step > -1) & (log(_uniforms(high, low, 2 * turn + 1, shape)[0]) < bound)
        return jnp.where(jnp.isnan(draws) & is_accepted, log_cube, draws)

    logs = _until_accepted(attempt, jnp.where(is_valid, jnp.nan, jnp.zeros_like(shape)))
    correction = jnp.where(shape < 1, log(_uniforms(high, low, 0, shape)[0]) / shape, 0)
    limit = jnp.where(shape == 0, -jnp.inf, jnp.where(shape > 0, shape, jnp.nan))
    return jnp.where(is_valid, logs + log(centre) + correction, limit)


def _entry_by_entry(name: str, draw: Callable[..., Array]) -> Primitive:
    """A primitive that applies a function of vectors to arrays of one shape, at any batching."""
    primitive = Primitive(name)

    def flat(*arrays: Array) -> Array:
        if not arrays[-1].size:
            return arrays[-1]
        return draw(*(array.ravel() for array in arrays)).reshape(arrays[0].shape)

    def over_batch(arrays: list[Array], axes: list[int | None]) -> tuple[Array, int]:
        size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
        return primitive.bind(*map(partial(batching.bdim_at_front, size=size), arrays, axes)), 0

    primitive.def_impl(jax.jit(flat))
    primitive.def_abstract_eval(lambda *arrays: arrays[-1].update(weak_type=False))
    mlir.register_lowering(primitive, mlir.lower_fun(flat, multiple_results=False))
    batching.primitive_batchers[primitive] = over_batch
    return primitive


_count = _entry_by_entry("random_count", _draw_counts)
ad.defjvp(_count, None, None, None, None)
_log_gamma = _entry_by_entry("random_log_gamma", _draw_log_gammas)
