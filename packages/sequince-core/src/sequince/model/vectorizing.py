"""A JAX log density for the samplers that work in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.extras import import_extra
from sequince.arrays.types import Array
from sequince.model.batched import BatchedLogDensity

_LARGE_BLOCK, _SMALL_BLOCK = 256, 16


def vectorize_jax(function: Callable[[Any], Any]) -> BatchedLogDensity:
    """Compile a JAX function of one point for NumPy batches of any size, in float64.

    A plain `jit(vmap(function))` would compile again for each size of batch, and nested sampling
    makes hundreds. This compiles at most twice. Data that `function` reads is fixed from then on.

    Args:
        function: The log density of one point of shape (d,), written with `jax.numpy`.

    Returns:
        A density that `sequince_ns.sample`, `ensemble.run` and the pipelines all take.

    Examples:
        >>> import numpy as np
        >>> import jax.numpy as jnp
        >>> from sequince import vectorize_jax
        >>> vectorize_jax(lambda x: -jnp.sum(x**2))(np.ones((2, 3)))
        array([-3., -3.])
    """
    require_callable("function", function)
    jax = import_extra("jax", "jax")
    return BatchedLogDensity.from_vectorized(_InBlocks(jax.jit(jax.vmap(function))))


class _InBlocks:
    def __init__(self, compiled: Callable[[Any], Any]) -> None:
        self._compiled = compiled

    def __call__(self, points: Array) -> Array:
        import jax

        count = len(points)
        # Copies of the last point pad the batch, since any other might be outside the support.
        padded = np.pad(np.asarray(points, float), ((0, -count % _SMALL_BLOCK), (0, 0)), "edge")
        whole = len(padded) // _LARGE_BLOCK * _LARGE_BLOCK
        blocks = [
            *padded[:whole].reshape(-1, _LARGE_BLOCK, padded.shape[1]),
            *padded[whole:].reshape(-1, _SMALL_BLOCK, padded.shape[1]),
        ]
        with jax.enable_x64(True):
            return np.concatenate([self._compiled(block) for block in blocks])[:count]
