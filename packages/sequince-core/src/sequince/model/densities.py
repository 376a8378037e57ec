"""Calling a user's log density, and checking what comes back."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import AnyArray, Array
from sequince.errors import DensityError

LogDensity: TypeAlias = Callable[[Array], Array]
"""A batched log density, from shape (n, d) to shape (n,). -inf is zero probability."""

_NOTE = "was called with one array, of shape"
_BATCH_REMEDY = (
    "It must take an (n, d) batch. If it takes one point at a time, do not declare it vectorized: "
    "pass vectorized=False to a sampler, or wrap it in sequince.BatchEvaluator for a pipeline."
)


def call_density(density: LogDensity, points: Array, name: str) -> Array:
    """`density(points)` through `as_log_values`. An exception from it shows the points."""
    try:
        returned = density(points)
    except Exception as error:
        explain_failure(error, name, points)
    return as_log_values(returned, points, name)


def explain_failure(error: Exception, name: str, argument: Array) -> NoReturn:
    """Raise what the user's function `name` raised, with a note of its point or batch."""
    shape = tuple(argument.shape)
    if backend.is_traced(argument) or _NOTE in "".join(getattr(error, "__notes__", ())):
        raise error
    if len(shape) == 1 or shape[0] == 1:
        where = f"at {backend.to_numpy(argument).ravel().tolist()}"
    else:
        where = (
            f"at one of these points:\n{np.array2string(backend.to_numpy(argument), threshold=60)}"
        )
    if isinstance(error, StopIteration):
        # Any loop on the way out would take this for its own end.
        raise DensityError(f"{name} raised StopIteration {where}") from error
    # The shape explains the errors of a function that expects a dict, or an argument for each name.
    error.add_note(f"{name} {_NOTE} {shape}, {where}")
    raise error


def as_log_values(returned: Any, points: AnyArray, name: str) -> AnyArray:
    """What `name` returned for `points`, as a checked array of shape (n,) in their dtype."""
    values = as_values(returned, points, name)
    check_log_values(values, points, name)
    return values


def as_values(returned: Any, like: AnyArray, name: str) -> AnyArray:
    """What `name` returned, as a new array with a number for each row of `like`."""
    size = like.shape[0]
    values = as_real_array(returned, like, name)
    if values.shape == (size,):
        return values
    if size == 1 and values.ndim == 0:
        return backend.namespace(like).reshape(values, (1,))
    remedy = "Sum over the last axis." if values.shape[:-1] == (size,) else _BATCH_REMEDY
    raise DensityError(
        f"{name} returned shape {tuple(values.shape)} for {size} points; "
        f"expected ({size},). {remedy}"
    )


def as_real_array(returned: Any, like: AnyArray, name: str) -> AnyArray:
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


def _convert(returned: Any, like: AnyArray) -> AnyArray:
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
