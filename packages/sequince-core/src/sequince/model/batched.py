"""A log density that has a form for one point and a form for many."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.types import Array, HostArray
from sequince.model.densities import as_values, check_log_values


@dataclass(frozen=True)
class BatchedLogDensity:
    """A log density with a form for one point and a form for many.

    Calling it maps points of shape (n, d) to log densities of shape (n,), as pipelines expect.

    Args:
        scalar: `scalar(x)` returns the log density of one point of shape (d,).
        batch: `batch(values, positions)` writes those of the rows of `positions`, shape (n, d), to
            `values`, shape (n,). It must neither change `positions` nor keep either array.
        batch_where: `batch_where(values, positions, mask)` fills only the rows where `mask` holds,
            by kernel launches alone. A sampler on a GPU then never waits for it within a sweep.

    Examples:
        >>> import numpy as np
        >>> from sequince import BatchedLogDensity
        >>> def fill(values, positions):
        ...     values[:] = -(positions**2).sum(axis=1)
        >>> BatchedLogDensity(lambda x: -x @ x, fill)(np.ones((2, 3)))
        array([-3., -3.])
    """

    scalar: Callable[[Any], Any]
    batch: Callable[[Any, Any], Any]
    batch_where: Callable[[Any, Any, Any], Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require_callable("scalar", self.scalar)
        require_callable("batch", self.batch)
        if self.batch_where is not None:
            require_callable("batch_where", self.batch_where)

    @classmethod
    def from_vectorized(cls, function: Callable[[Any], Any]) -> "BatchedLogDensity":
        """Both forms, from a `function` that maps shape (n, d) to shape (n,)."""
        require_callable("function", function)
        vectorized = Vectorized(function)
        return cls(vectorized.scalar, vectorized)

    def __call__(self, points: Array) -> Array:
        if isinstance(self.batch, Vectorized):
            # This needs no buffer to write to, so it also works on JAX arrays.
            return one_value_each(self.batch.function(points), points.shape[0], points)
        values = backend.full(points.shape[0], float("nan"), points)
        self.batch(values, backend.private_copy(points))
        check_log_values(values, points, "batch (which must fill every entry of values)")
        return values


@dataclass(frozen=True)
class Vectorized:
    """The two forms of a function that takes a batch and returns its values."""

    function: Callable[[Any], Any]

    def __call__(self, values: HostArray, positions: HostArray) -> None:
        values[...] = one_value_each(self.function(positions), len(values), values)

    def scalar(self, point: Array) -> Array:
        return one_value_each(self.function(point[None, :]), 1, backend.widen(point[:1]))[0]


def one_value_each(returned: Any, size: int, like: Array) -> Array:
    """What a vectorized function returned for `size` points, as an array beside `like`."""
    if type(returned) is type(like) and returned.dtype == like.dtype and returned.shape == (size,):
        return returned
    return as_values(returned, like, "The vectorized log density")
