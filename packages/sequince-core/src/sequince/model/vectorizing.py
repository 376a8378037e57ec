"""A JAX log density for the samplers that work in NumPy."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.extras import import_extra
from sequince.arrays.types import Array, HostArray
from sequince.model.batched import BatchedLogDensity

_LARGE_BLOCK, _SMALL_BLOCK = 256, 16

Density = TypeVar("Density")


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
    return BatchedLogDensity.from_vectorized(JaxDensity(function))


def jax_density_of(density: object) -> "JaxDensity | None":
    """What `vectorize_jax` put inside `density`, if it made it."""
    inner = getattr(getattr(density, "batch", None), "function", None)
    return inner if isinstance(inner, JaxDensity) else None


def for_batches_of(size: int, density: Density) -> Density | BatchedLogDensity:
    """The same density. One from `vectorize_jax` then takes `size` points with no small blocks."""
    if (inner := copy.copy(jax_density_of(density))) is None:
        return density
    count = -(-size // (2 * _LARGE_BLOCK))
    inner.blocks = (-(-size // count),) * 2
    return BatchedLogDensity.from_vectorized(inner)


class JaxDensity:
    """A JAX function of one point, called on NumPy batches in blocks of two fixed sizes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        jax = import_extra("jax", "jax")
        self.function, self.blocks = function, (_LARGE_BLOCK, _SMALL_BLOCK)
        self._values = jax.jit(jax.vmap(function))
        self._both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: function(x).reshape(()))))

    def __call__(self, points: Array) -> HostArray:
        return np.concatenate(_in_blocks(self._values, points, *self.blocks))[: len(points)]

    def with_gradient(self, points: HostArray) -> tuple[HostArray, HostArray]:
        parts = zip(*_in_blocks(self._both, points, *self.blocks), strict=True)
        values, gradients = (np.concatenate(part, dtype=float)[: len(points)] for part in parts)
        gradients[values == -np.inf] = np.nan
        return values, gradients

    def is_differentiable(self, ndim: int) -> bool:
        """It is not if it has a `while_loop`, a callback or an operation with no derivative."""
        import jax

        try:
            with jax.enable_x64(True):
                self._both.eval_shape(np.zeros((self.blocks[1], ndim)))
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            return False
        return True


def _in_blocks(compiled: Callable[[Any], Any], points: Array, large: int, small: int) -> list[Any]:
    import jax

    # Copies of the last point pad the batch, since any other might be outside the support.
    rows = np.arange(len(points) + -len(points) % small)
    padded = np.asarray(points, float).take(rows, axis=0, mode="clip")
    whole = len(padded) // large * large
    blocks = [
        *padded[:whole].reshape(-1, large, padded.shape[1]),
        *padded[whole:].reshape(-1, small, padded.shape[1]),
    ]
    with jax.enable_x64(True):
        return [compiled(block) for block in blocks]
