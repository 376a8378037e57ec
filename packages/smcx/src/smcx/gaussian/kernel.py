"""Making loops over small matrices fast on a CPU.

XLA dispatches each operation of a loop body separately, which costs more than the arithmetic of a
4 × 4 matrix. It can compile a whole loop as one kernel instead, three to seven times faster here,
but only if the loop calls none of its matrix libraries. `product` keeps small work out of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from smcx.data import Array

LARGEST_FUSED = 16
"""The most states, and the most emissions, that `as_one_kernel` is safe for."""

SHORTEST_FUSED = 8
"""XLA aborts on a kernel with an unused argument, which unrolling a short loop can leave."""

_LIBRARY_REDUCTION = 4096
"""XLA hands a sum over this many elements to a library."""

# The attribute is XLA's own and undocumented, so it is set only for the releases that were tested.
_CAN_FUSE = jax.__version_info__ < (0, 13)


def product(left: Array, right: Array) -> Array:
    """`left @ right` for a matrix on the right, at full precision on every device."""
    rows, columns = left.size // left.shape[-1], right.shape[1]
    if min(rows, columns) > LARGEST_FUSED or rows * columns >= _LIBRARY_REDUCTION:
        return jnp.matmul(left, right, precision="highest")
    if max(rows, columns) > 3 * LARGEST_FUSED or len(right) > 4 * LARGEST_FUSED:
        return jnp.matmul(left, right, precision="highest")
    terms = left[..., None] * jnp.expand_dims(right, range(left.ndim - 1))
    chunk = (_LIBRARY_REDUCTION - 1) // (rows * columns)
    sums = [terms[..., i : i + chunk, :].sum(axis=-2) for i in range(0, len(right), chunk)]
    return functools.reduce(jnp.add, sums)


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which must be neither batched nor differentiated afterwards."""
    staged = jax.jit(function)
    if not _CAN_FUSE:
        return staged(*arguments)

    def fused(*arguments: Any) -> Any:
        # Tagging one result tags the call that made it.
        (first, *others), structure = jax.tree.flatten(staged(*arguments))
        first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(structure, [first, *others])

    return jax.lax.platform_dependent(*arguments, cpu=fused, default=staged)
