"""Turning what people have into arrays, with time along the first axis."""

import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError, DensityError

Array: TypeAlias = Any
"""A JAX or NumPy array."""
ArrayLike: TypeAlias = Any
"""An array, a number, nested lists or a pandas object."""
R = TypeVar("R")


def as_array(name: str, value: ArrayLike) -> Array:
    """A real array. Floats are float32 or float64, and every kind of gap is NaN."""
    if isinstance(value, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)
    ):
        value = jnp.asarray(value)
    if value is None:
        raise ArgumentError(f"{name} must be an array of numbers; got None.")
    try:
        if not isinstance(value, np.ndarray | jax.Array):
            value = np.asarray(value)
        # Only a program that has imported pandas can hold its markers for a gap.
        pandas = sys.modules.get("pandas")
        if pandas and type(value) is np.ndarray and value.dtype == object:
            value = np.where(pandas.isna(value), np.nan, value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be a rectangular array of numbers: {error}") from error
    is_usable = value.dtype.kind in "biu" or value.dtype in (np.float32, np.float64)
    if is_usable and (type(value) is np.ndarray or isinstance(value, jax.Array)):
        return value
    return as_float_array(value, name)


def as_series(name: str, value: ArrayLike, length: int | None = None) -> Array:
    """An array with one row for each time. A 1-d series gets rows of length one."""
    series = as_array(name, value)
    if series.ndim == 0 or 0 in series.shape or length not in (None, series.shape[0]):
        rows = length or "T"
        raise ArgumentError(
            f"{name} must have shape ({rows},) or ({rows}, ...), with a row for each time and at "
            f"least one; got shape {series.shape}."
        )
    return series[:, None] if series.ndim == 1 else series


def as_inputs(inputs: ArrayLike, length: int) -> Array:
    return None if inputs is None else as_series("inputs", inputs, length)


def with_series(run: Callable[..., R], *series: Array) -> R:
    """Call `run` on the series as JAX arrays.

    Whole numbers become floats, since squaring a count of 50,000 overflows an int32 in silence. A
    series that the model cannot be traced with that way, such as one of indices, stays whole.
    """

    def forms(part: Array) -> list[Array]:
        if part is None or part.dtype.kind == "f":
            return [None if part is None else jnp.asarray(part)]
        floats, whole = jnp.asarray(part, float), jnp.asarray(part)
        has_wrapped = isinstance(part, np.ndarray) and np.any(part.astype(whole.dtype) != part)
        return [floats] if has_wrapped else [floats, whole]

    *preferred, last = itertools.product(*map(forms, series))
    for choice in preferred:
        try:
            return run(*choice)
        except DensityError:
            raise
        except (TypeError, IndexError, ValueError):
            continue
    return run(*last)
