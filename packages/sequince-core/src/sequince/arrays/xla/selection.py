"""Weighted quantiles in linear time. XLA's sort takes ten times as long on a CPU."""

import jax
import jax.numpy as jnp
from jax import lax

_FEWEST_BITS, _MOST_BITS = 4, 11
_Search = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
"""The digit's place, the group of each value and of each level, and each level's weight to go."""


def select(shares: jax.Array, values: jax.Array, levels: jax.Array) -> jax.Array:
    """For each level, the index of the smallest value with that much of `shares` at or below it.

    It reads the values' bits a digit at a time, from the top. The values that agree so far with a
    level's answer are a group, and a histogram of their next digit shows where that level falls.
    """
    num_bits, num_levels = 8 * values.itemsize, len(levels)
    width = min(max((len(values) // num_levels).bit_length() - 2, _FEWEST_BITS), _MOST_BITS)
    base, whole = 1 << width, jnp.dtype(f"int{num_bits}")
    bits = lax.bitcast_convert_type(values, whole)
    in_order = jnp.where(bits < 0, ~bits, bits ^ jnp.iinfo(whole).min)
    # Whole numbers add up alike in any order, so each histogram agrees with the last.
    units = jnp.round(shares * 2.0 ** (num_bits - 2)).astype(whole)
    numbers, outside = jnp.arange(num_levels, dtype=jnp.int32), jnp.int32(num_levels)

    def narrow(held: _Search) -> _Search:
        shift, groups, own, wanted = held
        digits = lax.shift_right_logical(in_order, shift) & (base - 1)
        cells = groups * base + digits.astype(jnp.int32)
        histograms = jnp.zeros(num_levels * base, whole).at[cells].add(units, mode="drop")
        running = histograms.reshape(num_levels, base).cumsum(axis=1)[own]
        is_passed = running < wanted[:, None]
        chosen = own * base + is_passed.sum(axis=1, dtype=jnp.int32)
        # Levels that fall in one cell stay one group, which takes the number of one of them.
        renumbered = jnp.full(num_levels * base + 1, outside).at[chosen].min(numbers)
        wanted -= jnp.where(is_passed, running, 0).max(axis=1)
        return shift - width, renumbered.at[cells].get(mode="clip"), renumbered[chosen], wanted

    def is_open(held: _Search) -> jax.Array:
        shift, groups, own, _ = held
        return (shift >= 0) & (jnp.sum(groups < outside) > jnp.sum(own == numbers))

    total = units.sum()
    # Rounding must not carry a level, such as 0.3 of ten equal weights, past a value that meets it.
    mass = levels * total.astype(levels.dtype) * (1 - 2 * jnp.finfo(levels.dtype).eps)
    wanted = jnp.clip(jnp.ceil(mass).astype(whole), 1, total)
    shift = jnp.asarray((num_bits - 1) // width * width, whole)
    start = shift, jnp.where(units > 0, 0, outside), jnp.zeros_like(numbers), wanted
    _, groups, own, _ = lax.while_loop(is_open, narrow, start)
    positions = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.zeros_like(numbers).at[groups].max(positions, mode="drop")[own]
