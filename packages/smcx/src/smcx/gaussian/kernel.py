"""Making loops over small matrices fast on a CPU.

XLA dispatches each operation of a loop body separately, which costs more than the arithmetic of a
4 × 4 matrix. It can compile a whole loop as one kernel instead, three to seven times faster here,
but only if the loop calls none of its matrix libraries. `product` keeps small work out of them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from smcx.data import Array

_LARGEST_FUSED = 40
"""The most states, and the most emissions, for which one kernel beats the libraries."""

_LIBRARY_REDUCTION = 4096
"""XLA hands a sum over this many elements to a library."""

IS_TESTED_JAX = jax.__version_info__ < (0, 13)
"""Fusing and pruning rest on undocumented hooks, so each release must pass their tests first."""


_is_fusing = jax.make_user_context(False)


def product(left: Array, right: Array) -> Array:
    """`left @ right` for vectors and matrices, at full precision on every device."""
    rows, columns = left.size // len(right), right.size // len(right)
    is_small = left.size * columns < _LIBRARY_REDUCTION
    # Under vmap a vector becomes a tall matrix, which is the libraries' best case.
    suits_vector = len(right) == 1 or (_is_fusing.value and right.size < 400)
    if right.ndim == 2 and is_small and (left.ndim == 2 or suits_vector):
        return (left[..., None] * jnp.expand_dims(right, range(left.ndim - 1))).sum(axis=-2)
    if right.ndim == 1 and left.size < 64:
        return (left * right[None]).sum(axis=1)
    if _is_fusing.value and min(rows, columns) > 1:
        if columns <= 16:
            return lax.map(lambda row: sum(a * b for a, b in zip(row, right, strict=True)), left)
        return lax.map(lambda row: jnp.matmul(row, right, precision="highest"), left)
    return jnp.matmul(left, right, precision="highest")


def can_call_lapack() -> bool:
    return not _is_fusing.value


def diagonal(matrix: Array) -> Array:
    """`jnp.diagonal` builds and gathers by a table of indices at each step of a loop."""
    return lax.slice(matrix.ravel(), [0], [matrix.size], [matrix.shape[1] + 1])


def row(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def with_row(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def loop(step: Callable[[Any, Any], Any], carry: Any, rows: Any, count: Array) -> tuple[Any, Any]:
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


def can_fuse(width: int) -> bool:
    """Whether `as_one_kernel` may take a function of matrices no wider than this."""
    # With several devices the arguments may be sharded, and a kernel cannot gather them.
    is_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return IS_TESTED_JAX and is_one_cpu and width <= _LARGEST_FUSED


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which must be neither batched, differentiated nor pruned afterwards."""
    # XLA aborts the process on a kernel with an unused argument. The barrier stops it from copying
    # constants inside, and returning every argument keeps in use those that the algebra cancels.
    arguments = lax.optimization_barrier(arguments)
    with _is_fusing(True):
        results = jax.jit(lambda *given: (function(*given), given))(*arguments)
    (first, *others), structure = jax.tree.flatten(results[0])
    # Tagging one result tags the call that made it.
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(structure, [first, *others])
