"""Turning what people have into arrays, with time along the first axis."""

import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError, DensityError
from smcx import dates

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
            value = np.asarray(_with_gaps_marked(value))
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


def _with_gaps_marked(value: Any) -> Any:
    """Nested lists with NaN under each mask, and a row of NaN in place of a row that is lost."""
    if isinstance(value, np.ma.MaskedArray):
        return as_float_array(value, "A masked array")
    if not isinstance(value, list | tuple) or set(map(type, value)) <= {float, int}:
        return value
    rows = [_with_gaps_marked(row) for row in value]
    whole = next((row for row in rows if np.ndim(row)), None)
    if whole is None:
        return rows
    gap = np.full(np.shape(whole), np.nan, np.float32)
    return [gap if is_gap(row) else row for row in rows]


def is_gap(value: Any) -> bool:
    """Whether one marker, such as None or NaN, stands for a whole row."""
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return not isinstance(value, list | tuple) and np.ndim(value) == 0 and bool(value != value)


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
    """Inputs that have no emissions beside them, in the order of their dates if they have any."""
    if inputs is None:
        return None
    rows, labels = as_series("inputs", inputs, length), dates.dates_of(inputs)
    return rows if labels is None else rows[dates.in_order("inputs", labels)]


class Timeline(NamedTuple):
    """The times that a filter steps through, and the row of the emissions at each."""

    labels: Any
    """A pandas index."""
    rows: Array
    """-1 at a period that the emissions lack."""

    @classmethod
    def of(cls, emissions: ArrayLike, *, is_regular: bool = True) -> "Timeline | None":
        """That of pandas emissions, or None. Only a regular one has the periods that they lack."""
        if (given := dates.dates_of(emissions)) is None:
            is_labelled = hasattr(emissions, "iloc")
            return cls(emissions.index, np.arange(len(emissions))) if is_labelled else None
        labels = given[dates.in_order("emissions", given)]
        labels = dates.calendar(labels) if is_regular else labels
        return cls(labels, given.get_indexer(labels))

    def emissions(self, series: Array) -> Array:
        series = series[self.rows]
        if (is_absent := self.rows < 0).any():
            series = series.astype(series.dtype if series.dtype.kind == "f" else float)
            series[is_absent] = np.nan
        return series

    def matched(self, name: str, value: ArrayLike, array: Array, *, in_gaps: bool) -> Array:
        """The row of `array`, which is `value` converted, for each time.

        Rows go by label if they have the emissions' labels, and otherwise by position. Unless the
        model reads them `in_gaps`, those of absent periods are arbitrary.
        """
        labels, is_given = dates.dates_of(value), self.rows >= 0
        if labels is not None and self.labels.inferred_type != "integer":
            dates.in_order(name, labels)
            rows = labels.get_indexer(self.labels)
        elif hasattr(value, "iloc") and _has_all(value.index, self.labels):
            rows = value.index.get_indexer(self.labels)
        elif len(array) == is_given.sum():
            rows = self.rows
        else:
            return array
        if (is_lacking := (rows < 0) & (is_given | in_gaps)).any():
            raise ArgumentError(
                f"{name} has no row for {self.labels[is_lacking.argmax()]}, and the model needs "
                f"one for each period from the first emission to the last. {dates.BY_POSITION}"
            )
        return array[rows]


def _has_all(index: Any, labels: Any) -> bool:
    return len(index) == len(labels) and index.is_unique and set(index) == set(labels)


def as_data(emissions: ArrayLike, inputs: ArrayLike = None) -> tuple[Array, Array]:
    """The emissions and inputs (or None) of a model of callbacks, with a row for each time."""
    series = as_series("emissions", emissions)
    timeline = regular_or_driven(emissions, is_driven=inputs is not None)
    if timeline is None:
        return series, as_inputs(inputs, len(series))
    series = timeline.emissions(series)
    if inputs is not None:
        inputs = timeline.matched("inputs", inputs, as_series("inputs", inputs), in_gaps=True)
    return series, as_inputs(inputs, len(series))


def regular_or_driven(emissions: ArrayLike, *, is_driven: bool) -> Timeline | None:
    """Inputs that reach the transition may hold each step's length, so they allow uneven dates."""
    try:
        return Timeline.of(emissions)
    except ArgumentError:
        if not is_driven:
            raise
        return Timeline.of(emissions, is_regular=False)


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
