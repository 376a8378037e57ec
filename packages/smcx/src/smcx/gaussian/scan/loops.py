"""Loops over small matrices, written so that XLA fuses what it can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_LIBRARY_REDUCTION = 4096
"""XLA hands a sum over this many elements to a library."""


def product(left: Array, right: Array) -> Array:
    """`left @ right` for vectors and matrices, at full precision on every device."""
    is_small = left.size * (right.size // len(right)) < _LIBRARY_REDUCTION
    # Under vmap a vector becomes a tall matrix, which is the libraries' best case.
    if right.ndim == 2 and is_small and (left.ndim == 2 or len(right) == 1):
        return (left[..., None] * jnp.expand_dims(right, range(left.ndim - 1))).sum(axis=-2)
    if right.ndim == 1 and left.size < 64:
        return (left * right[None]).sum(axis=1)
    return jnp.matmul(left, right, precision="highest")


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` builds and gathers by a table of indices at each step of a loop."""
    return lax.slice(matrix.ravel(), [0], [matrix.size], [matrix.shape[1] + 1])


def row(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def with_row(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def loop(
    step: Callable[[Any, Any], Any], carry: Any, rows: Any, count: Array | None
) -> tuple[Any, Any]:
    """`lax.scan` over the first `count` rows, or if that is None, a scan that has derivatives.

    XLA rewrites a loop whose length it knows, so only a traced count gives the same bits at every
    length.
    """
    if count is None:
        return lax.scan(step, carry, rows)
    length, step = len(jax.tree.leaves(rows)[0]), jax.jit(step)

    def advance(index: Array, held: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, outputs = step(held[0], jax.tree.map(lambda leaf: row(leaf, index), rows))
        return carry, jax.tree.map(lambda store, new: with_row(store, index, new), held[1], outputs)

    _, shapes = step.eval_shape(carry, jax.tree.map(lambda leaf: leaf[0], rows))
    stores = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(jnp.zeros_like(count), count, advance, (carry, stores))
