"""Loops over small matrices, written so that XLA fuses what it can."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
    if left.ndim == right.ndim == 2:
        # XLA would fold a transpose into the product, and then take a library that is much slower.
        left = lax.optimization_barrier(left.ravel()).reshape(left.shape)
    return jnp.matmul(left, right, precision="highest")


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` builds and gathers by a table of indices at each step of a loop."""
    return lax.slice(matrix.ravel(), [0], [matrix.size], [matrix.shape[1] + 1])


def row(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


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
    _, outputs = step.eval_shape(carry, jax.tree.map(lambda leaf: leaf[0], rows))
    dtype = next(leaf.dtype for leaf in jax.tree.leaves(carry) if leaf.dtype.kind == "f")

    # With one array for all the outputs, XLA finds too little to share among threads. Waking those
    # takes far longer than a step.
    def advance(index: Array, held: tuple[Any, Array]) -> tuple[Any, Array]:
        carry, outputs = step(held[0], jax.tree.map(lambda leaf: row(leaf, index), rows))
        new = packed(outputs, dtype)
        return carry, lax.dynamic_update_index_in_dim(
            held[1], new, index, 0, allow_negative_indices=False
        )

    store = jnp.zeros((length, sum(leaf.size for leaf in jax.tree.leaves(outputs))), dtype)
    carry, store = lax.fori_loop(jnp.zeros_like(count), count, advance, (carry, store))
    return carry, unpacked(store, outputs)


def packed(tree: Any, dtype: Any) -> Array:
    return jnp.concatenate([leaf.ravel().astype(dtype) for leaf in jax.tree.leaves(tree)])


def unpacked(array: Array, like: Any) -> Any:
    """The inverse of `packed`, along the last axis."""
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(array, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1)
    shaped = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, (x.reshape(x.shape[:-1] + to.shape).astype(to.dtype) for x, to in shaped)
    )
