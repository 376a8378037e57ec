"""Turning data in any ordinary form into floating arrays."""

import sys
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import Array, HostArray
from sequince.errors import ArgumentError


def as_float_array(values: Any, name: str) -> Array:
    """Arrays keep their library and floating dtype. Lists and pandas objects become NumPy."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        if not backend.is_array(values):
            # pandas turns its own missing values into NaN only when it does the conversion.
            values = np.asarray(
                values.astype(float) if hasattr(values, "isna") else values, dtype=float
            )
        elif backend.library(values) == "numpy":
            values = np.asarray(values, dtype=float if values.dtype == object else None)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be a rectangular array of numbers: {error}") from error
    xp = backend.namespace(values)
    if values.dtype in (xp.float32, xp.float64):
        return values
    if not xp.isdtype(values.dtype, ("real floating", "integral", "bool")):
        raise ArgumentError(f"{name} must hold real numbers; got dtype {values.dtype}.")
    return backend.widen(values)


def as_host_array(values: Any, name: str) -> HostArray:
    """A new float64 NumPy array, from data in any form and on any device."""
    return np.array(backend.to_numpy(as_float_array(values, name)), dtype=float)


def as_particles(values: Any, name: str = "particles") -> Array:
    """A finite floating array of shape (n, d) that shares no memory with `values`."""
    particles = as_float_array(values, name)
    xp = backend.namespace(particles)
    if particles.ndim not in (1, 2) or 0 in particles.shape:
        raise ArgumentError(
            f"{name} must have shape (n, d), with n and d at least 1; "
            f"got shape {tuple(particles.shape)}."
        )
    particles = xp.reshape(particles, (particles.shape[0], -1))
    if not backend.is_traced(particles) and not xp.all(xp.isfinite(particles)):
        on_host = backend.to_numpy(particles)
        row = int(np.argmin(np.isfinite(on_host).all(axis=1)))
        raise ArgumentError(f"{name} must be finite; row {row} is {on_host[row].tolist()}.")
    return backend.private_copy(particles)


def dates_of(value: Any) -> Any:
    """The pandas index of dates, periods or durations that labels the rows of `value`, or None."""
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    index = value.index if isinstance(value, pandas.Series | pandas.DataFrame) else None
    if getattr(value, "dims", None) and hasattr(value, "indexes"):  # xarray
        index = value.indexes.get(value.dims[0])
    if index is not None and index.inferred_type in ("date", "datetime", "string"):
        try:
            index = pandas.to_datetime(index, format="ISO8601")
        except (TypeError, ValueError):
            return None
    if not isinstance(index, pandas.DatetimeIndex | pandas.PeriodIndex | pandas.TimedeltaIndex):
        return None
    return index
