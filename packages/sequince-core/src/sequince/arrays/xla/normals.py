"""Faster normal draws inside samplers, which is where most particle filters spend their time.

XLA vectorises only the innermost loop. Over a cloud that is the few coordinates of one particle,
so `jax.random.normal` runs at scalar speed, and in float64 it calls a scalar logarithm besides.
`rewriting` replaces those calls by one with the same distribution, which is still a function of
its key alone, but runs as one flat loop of plain arithmetic over the whole cloud.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Result = TypeVar("Result")

GOLDEN = 0x9E3779B97F4A7C15


def normal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Standard normal draws from a key of two words."""
    size, (high, low) = math.prod(shape), jax.random.key_data(key)
    if dtype == jnp.float64:
        # Consecutive keys get consecutive stretches of one sequence.
        start = (high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)) * size
        draw = _flat(_by_splitmix) if size > 1 else _by_splitmix
        return draw(start + jnp.arange(size, dtype=jnp.uint64)).reshape(shape)
    if size == 1:
        return _by_philox(high, low)[0].reshape(shape)
    # Particles differ in the low word, so coordinates differ in the high one.
    highs = high + jnp.arange((size + 1) // 2, dtype=jnp.uint32) * jnp.uint32(GOLDEN >> 32)
    # A loop has one result, so a complex number is the way to get two draws from one hash.
    pairs = _flat(lambda *words: lax.complex(*_by_philox(*words)))(highs, jnp.full_like(highs, low))
    return jnp.concatenate([pairs.real, pairs.imag])[:size].reshape(shape)


def split(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """New keys. They need only a light hash, since each is hashed again when it is drawn from."""
    high, low = jax.random.key_data(key)
    highs = high + jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32) * jnp.uint32(GOLDEN >> 32)
    words = jnp.stack(_flat(_feistel)(highs, jnp.full_like(highs, low)), axis=-1)
    return jax.random.wrap_key_data(words.reshape(*shape, 2), impl=jax.random.key_impl(key))


def _feistel(high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    for _ in range(3):
        # The finaliser of MurmurHash3.
        mixed = (high ^ (high >> 16)) * jnp.uint32(0x85EBCA6B)
        mixed = (mixed ^ (mixed >> 13)) * jnp.uint32(0xC2B2AE35)
        high, low = low ^ mixed ^ (mixed >> 16), high
    return high, low


def picks_and_chances(words: jax.Array, count: int, limit: int) -> tuple[jax.Array, jax.Array]:
    """Uniform indices below `limit`, and a uniform float32 in (0, 1] for each.

    One random word makes both, as a point of a golden-ratio lattice that fills the square evenly.
    """
    counters = jnp.full(count, words[0]), words[1] + jnp.arange(count, dtype=jnp.uint32)
    draws = _flat(lambda *counters: philox(*counters)[1])(*counters)
    picks = _mulhi(draws, jnp.full_like(draws, limit)).astype(jnp.int32)
    return picks, midpoint(draws * jnp.uint32(GOLDEN >> 32) >> 1, 31, jnp.float32)


def kept_apart(function: Callable[..., Result], *arrays: jax.Array) -> Result:
    """Call `function` in a branch, so that XLA cannot merge it into each loop that uses it."""
    first = arrays[0].ravel()[0]
    always = (first != 1) | (first != 2)
    return lax.cond(
        always, function, lambda *a: jax.tree.map(jnp.zeros_like, function(*a)), *arrays
    )


def _flat(function: Callable[..., Result]) -> Callable[..., Result]:
    """An elementwise function of vectors, which stays one loop of its own, under `vmap` too."""

    @jax.custom_batching.custom_vmap
    def apply(*vectors: jax.Array) -> Result:
        return kept_apart(function, *vectors)

    @apply.def_vmap
    def over_batch(size: int, is_batched: list[bool], *rows: jax.Array) -> tuple[Result, object]:
        shape = size, rows[0].shape[-1]
        flat = apply(*(jnp.broadcast_to(row, shape).ravel() for row in rows))
        return jax.tree.map(lambda a: a.reshape(shape), flat), jax.tree.map(lambda _: True, flat)

    return apply


def philox(
    high: jax.Array, low: jax.Array, stream: jax.Array | int = 0
) -> tuple[jax.Array, jax.Array]:
    """Philox2x32-10, with `stream` as its key."""
    multiplier = lax.full_like(low, 0xD256D193)
    for turn in range(10):
        key = stream + np.uint32(turn * (GOLDEN >> 32) % 2**32)
        low, high = (
            lax.bitwise_xor(_mulhi(low, multiplier), key) ^ high,
            lax.mul(low, multiplier),
        )
    return high, low


def _mulhi(left: jax.Array, right: jax.Array) -> jax.Array:
    """The high word of a product. JAX 0.10 cannot compile its own for several devices."""
    if jax.device_count() == 1:
        return lax.mulhi(left, right)
    (a, b), (c, d) = ((word >> 16, word & 0xFFFF) for word in (left, right))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)


def _by_philox(high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two independent draws in float32. They reach 6.7."""
    high, low = philox(high, low)
    uniform, angle = midpoint(low >> 1, 31, jnp.float32), midpoint(high >> 9, 23, jnp.float32)
    # Rounding up to one would give an exact zero, which a model may divide by.
    draw = partial(box_muller, jnp.log(jnp.minimum(uniform, 1 - 2.0**-24)), terms=6)
    # The cosine is the sine of the complement, and a spare bit gives it a sign.
    cosine = draw(1 - jnp.abs(angle - 0.5))
    return draw(angle), jnp.where(high & 1 == 1, cosine, -cosine)


def splitmix(positions: jax.Array) -> jax.Array:
    """The 64 bits at each of these places in the SplitMix64 sequence."""
    bits = positions * jnp.uint64(GOLDEN)
    bits = (bits ^ (bits >> 30)) * jnp.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * jnp.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _by_splitmix(positions: jax.Array) -> jax.Array:
    """Draws in float64. They reach 7.7."""
    bits = splitmix(positions)
    uniform = midpoint(bits >> 22, 42, jnp.float64)
    return box_muller(log(uniform), midpoint(bits & (2**22 - 1), 22, jnp.float64), terms=10)


def midpoint(cell: jax.Array, width: int, dtype: DTypeLike) -> jax.Array:
    """The middle of one of 2^width equal cells of the unit interval."""
    if cell.itemsize == 4:
        return (cell.astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-width
    # AVX2 cannot convert 64-bit integers, so the cell becomes the digits of a number from 1 to 2.
    above_one = lax.bitcast_convert_type(cell << (52 - width) | 1023 << 52, jnp.float64)
    return above_one - (1 - 2.0 ** -(width + 1))


def box_muller(log_uniform: jax.Array, fraction: jax.Array, terms: int) -> jax.Array:
    """√(-2 log u) sin θ, where half a turn of θ gives every value of the sine."""
    angle = math.pi * (fraction - 0.5)
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)]
    return jnp.sqrt(-2 * log_uniform) * angle * _series(angle * angle, taylor)


def log(value: jax.Array, less_one: jax.Array | None = None) -> jax.Array:
    """The logarithm of a positive number. Near one, `less_one` may give its lost digits.

    In float64 it is k log 2 + 2 artanh(s), with |s| < 0.172.
    """
    if value.dtype != jnp.float64:
        return jnp.log(value) if less_one is None else jnp.log1p(less_one)
    bits = lax.bitcast_convert_type(value, jnp.int64)
    exponent = (lax.bitcast_convert_type(value * math.sqrt(2), jnp.int64) >> 52) - 1023
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    excess = mantissa - 1 if less_one is None else jnp.where(exponent == 0, less_one, mantissa - 1)
    ratio = excess / (mantissa + 1)
    artanh = ratio * _series(ratio * ratio, [1 / (2 * k + 1) for k in range(10)])
    return exponent.astype(jnp.int32).astype(jnp.float64) * math.log(2) + 2 * artanh


def _series(value: jax.Array, coefficients: list[float]) -> jax.Array:
    total = lax.full_like(value, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * value + coefficient
    return total
