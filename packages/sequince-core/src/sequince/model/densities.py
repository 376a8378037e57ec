"""Calling a user's log density, and checking what comes back."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.arrays.backend import Array
from sequince.errors import DensityError

LogDensity: TypeAlias = Callable[[Array], Array]
"""A batched log density, from shape (n, d) to shape (n,). -inf is zero probability."""

_BATCH_REMEDY = (
    "It must take an (n, d) batch. If it takes one point at a time, pass vectorized=False to the "
    "front door, or wrap it in sequince.BatchEvaluator."
)


def as_log_values(returned: Any, points: Array, name: str) -> Array:
    """What `name` returned for `points`, as a checked array of shape (n,) in their dtype."""
    size = points.shape[0]
    values = as_real_array(returned, points, name)
    if values.shape != (size,):
        if size != 1 or values.ndim != 0:
            remedy = "Sum over the last axis." if values.shape[:-1] == (size,) else _BATCH_REMEDY
            raise DensityError(
                f"{name} returned shape {tuple(values.shape)} for {size} points; "
                f"expected ({size},). {remedy}"
            )
        values = values[None]
    check_log_values(values, points, name)
    return values


def as_real_array(returned: Any, like: Array, name: str) -> Array:
    """What `name` returned, as a new array in the library and dtype of `like`."""
    xp = backend.namespace(like)
    if np.ma.is_masked(returned):
        returned = returned.astype(float).filled(np.nan)
    try:
        values = returned if type(returned) is type(like) else _convert(returned, like)
        if values.dtype == like.dtype:
            # The function may hand back a buffer that it reuses.
            return backend.private_copy(values)
        if xp.isdtype(values.dtype, ("real floating", "integral")):
            with np.errstate(over="ignore"):
                return xp.astype(backend.private_copy(values), like.dtype)
    except (TypeError, ValueError):
        pass
    raise DensityError(f"{name} must return real numbers; got {returned!r:.200}.")


def _convert(returned: Any, like: Array) -> Array:
    return backend.from_numpy(returned if backend.is_array(returned) else np.array(returned), like)


def check_log_values(values: Array, points: Array, name: str) -> None:
    """Refuse NaN and +inf, showing the first such point. Traced values are checked later."""
    if backend.is_traced(values) or 0 in values.shape or backend.largest(values) < math.inf:
        return
    on_host = backend.to_numpy(values)
    row = int(np.argmin(on_host < math.inf))
    raise DensityError(
        f"{name} returned {on_host[row]} at {backend.to_numpy(points[row, ...]).tolist()}. "
        "A log density must be finite, or -inf for zero probability."
    )
