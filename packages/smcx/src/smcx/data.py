"""Turning what people have into arrays, with time along the first axis."""

import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sequince.arrays.conversion import as_float_array, dates_of
from sequince.errors import ArgumentError
from smcx import dates
from smcx.tracing.calls import is_jax_array, is_traced

Array: TypeAlias = Any
"""A JAX or NumPy array."""
ArrayLike: TypeAlias = Any
"""An array, a number, nested lists or a pandas object."""


def as_array(name: str, value: ArrayLike) -> Array:
    """A real array. Floats are float32 or float64, and every kind of gap is NaN."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if isinstance(value, list | tuple) and is_traced(value):
        value = sys.modules["jax"].numpy.asarray(value)
    if value is None:
        raise ArgumentError(f"{name} must be an array of numbers; got None.")
    try:
        if not isinstance(value, np.ndarray) and not is_jax_array(value):
            value = np.asarray(_with_gaps_marked(value))
        # Only a program that has imported pandas can hold its markers for a gap.
        pandas = sys.modules.get("pandas")
        if pandas and type(value) is np.ndarray and value.dtype == object:
            value = np.where(pandas.isna(value), np.nan, value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be a rectangular array of numbers: {error}") from error
    is_usable = value.dtype.kind in "biu" or value.dtype in (np.float32, np.float64)
    if is_usable and (type(value) is np.ndarray or is_jax_array(value)):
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
    return [gap if _is_gap(row) else row for row in rows]


def _is_gap(value: Any) -> bool:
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
    return None if inputs is None else as_series("inputs", in_date_order("inputs", inputs), length)


def in_date_order(name: str, value: ArrayLike) -> ArrayLike:
    """`value`, or if its rows have dates, an array of them from the earliest to the latest."""
    labels = dates_of(value)
    return value if labels is None else as_array(name, value)[dates.in_order(name, labels)]


class Timeline(NamedTuple):
    """The times that a filter steps through, and the row of the given emissions at each."""

    labels: Any = None
    """A pandas index, or None for emissions that have none."""
    rows: Array = None
    """-1 at a period that the emissions lack."""
    recent: Array = None
    """The last few dates, for a stream's next chunk to go on from. None if there are no dates."""
    is_driven: bool = False
    """Whether inputs reach the transition, so that a gap needs them too."""

    @classmethod
    def of(
        cls,
        emissions: ArrayLike,
        inputs: ArrayLike = None,
        *,
        is_fixed: bool = True,
        inputs_move: bool = True,
        after: Array = None,
    ) -> "Timeline":
        """The emissions' own, which has the periods that they lack if the model `is_fixed`."""
        is_driven = inputs_move and inputs is not None
        if (given := dates_of(emissions)) is None:
            if (theirs := dates_of(inputs)) is not None and not theirs.is_monotonic_increasing:
                raise ArgumentError(
                    "inputs have dates that are out of order, and emissions have none to match "
                    "them by. Give dates to both, or pass both by .to_numpy()."
                )
            is_labelled = hasattr(emissions, "iloc")
            return cls(emissions.index, np.arange(len(emissions))) if is_labelled else cls()
        earlier = dates.from_ticks(after, given)
        labels = given[dates.in_order("emissions", given, earlier)]
        if len(earlier):
            labels = earlier.append(labels)
        try:
            labels = dates.calendar(labels) if is_fixed else labels
        except ArgumentError:
            # Such inputs may hold the length of each step.
            if not is_driven:
                raise
        recent, labels = (
            dates.to_ticks(labels),
            labels[labels > earlier[-1]] if len(earlier) else labels,
        )
        return cls(labels, given.get_indexer(labels), recent, is_driven)

    def data(self, emissions: ArrayLike, inputs: ArrayLike) -> tuple[Array, Array]:
        """The emissions and inputs (or None) as arrays, with a row for each time."""
        series = as_series("emissions", emissions)
        if self.recent is not None:
            series = series[self.rows]
            if (is_absent := self.rows < 0).any():
                series = series.astype(series.dtype if series.dtype.kind == "f" else float)
                series[is_absent] = np.nan
        if inputs is not None and self.labels is not None:
            inputs = self.matched("inputs", inputs, as_series("inputs", inputs), self.is_driven)
        return series, as_inputs(inputs, len(series))

    def matched(self, name: str, value: ArrayLike, array: Array, in_gaps: bool = False) -> Array:
        """The row of `array`, which is `value` converted, for each time.

        Rows go by label if they have the emissions' labels, and otherwise by position. Unless the
        model reads them `in_gaps`, those of absent periods are arbitrary.
        """
        labels, is_given = dates_of(value), self.rows >= 0
        if labels is not None and self.recent is not None:
            dates.in_order(name, labels)
            rows = labels.get_indexer(self.labels)
        elif hasattr(value, "iloc") and _is_reordered(value.index, self.labels):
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
        return array[np.where(rows < 0, rows[is_given][0], rows)]


def _is_reordered(index: Any, labels: Any) -> bool:
    return len(index) == len(labels) and index.is_unique and labels.isin(index).all()


def as_data(emissions: ArrayLike, inputs: ArrayLike = None) -> tuple[Array, Array]:
    """The emissions and inputs (or None) of a model of callbacks, with a row for each time."""
    return Timeline.of(emissions, inputs).data(emissions, inputs)
