"""A series on its calendar, with its inputs, and the labels of what is computed from it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from sequince.arrays.conversion import dates_of
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx import dates
from smcx.data import ArrayLike, Timeline, as_series

Table: TypeAlias = Any
"""A pandas data frame, or for data that came without labels, a NumPy record array."""


@dataclass(frozen=True, eq=False)
class Observations:
    """Arrays with a row for each of T equal steps."""

    values: HostArray
    """Shape (T,), with NaN at a gap."""
    inputs: HostArray
    """Shape (T, k), where k may be zero."""
    input_names: tuple[str, ...]
    sizes: HostArray
    """The trials or exposure behind each count, shape (T,), or else ones."""
    labels: Any = None
    """A pandas index, if the data had one."""

    @classmethod
    def of(
        cls, y: ArrayLike, inputs: ArrayLike, sizes: ArrayLike, timeline: Timeline | None = None
    ) -> "Observations":
        """Check what the user gave, and line its rows up."""
        values = as_series("y", y).astype(float)
        if values.shape[1:] != (1,):
            raise ArgumentError(
                f"y must be one series, shape (T,); got shape {values.shape}. For many, use "
                "fit_many."
            )
        timeline = timeline or Timeline.of(y, inputs, inputs_move=False)
        values = values[:, 0] if timeline.labels is None else values[timeline.rows, 0]
        if timeline.labels is not None:
            values[timeline.rows < 0] = np.nan
        if (is_infinite := np.isinf(values)).any():
            raise ArgumentError(
                f"y is infinite at {_place(timeline, is_infinite)}. Mark a gap with NaN."
            )
        return cls._beside(values, ~np.isnan(values), inputs, sizes, timeline)

    @classmethod
    def _beside(
        cls,
        values: HostArray,
        is_needed: HostArray,
        inputs: ArrayLike,
        sizes: ArrayLike,
        timeline: Timeline,
    ) -> "Observations":
        def lined_up(name: str, given: ArrayLike) -> HostArray:
            array = as_series(name, given).astype(float)
            if timeline.labels is not None:
                wanted = timeline._replace(rows=np.where(is_needed, timeline.rows, -1))
                is_dated = timeline.recent is not None and dates_of(given) is not None
                array = (wanted if is_dated else timeline).matched(name, given, array)
                if is_dated:
                    array[~timeline.labels.isin(dates_of(given))] = np.nan
                elif len(array) == len(values) != len(given):
                    array[timeline.rows < 0] = np.nan
            if array.ndim != 2 or len(array) != len(values):
                raise ArgumentError(
                    f"{name} must have {len(values)} rows, one for each time; got shape "
                    f"{array.shape}."
                )
            if (is_bad := is_needed & ~np.isfinite(array).all(axis=1)).any():
                raise ArgumentError(f"{name} is missing or infinite at {_place(timeline, is_bad)}.")
            return np.where(np.isinf(array), np.nan, array)

        if isinstance(inputs, Mapping):
            names = list(inputs)
            each = [lined_up(f"inputs[{n!r}]", inputs[n]) for n in names]
            columns = np.hstack([np.empty((len(values), 0)), *each])
        else:
            columns = np.empty((len(values), 0)) if inputs is None else lined_up("inputs", inputs)
            numbered = [f"x{index}" for index in range(columns.shape[1])]
            name = getattr(inputs, "name", None)
            names = getattr(inputs, "columns", numbered if name is None else [name])
        if len(set(map(str, names))) != columns.shape[1]:
            raise ArgumentError(f"Each column of inputs needs a name of its own; got {names}.")
        if sizes is None:
            sizes = np.ones(len(values))
        else:
            sizes = np.full(len(values), sizes) if np.ndim(sizes) == 0 else sizes
            sizes = lined_up("trials or exposure", sizes)[:, 0]
        return cls(values, columns, tuple(map(str, names)), sizes, timeline.labels)

    def rows(self, rows: slice) -> "Observations":
        labels = None if self.labels is None else self.labels[rows]
        arrays = self.values[rows], self.inputs[rows]
        return Observations(*arrays, self.input_names, self.sizes[rows], labels)

    def trimmed(self) -> "Observations":
        """Without the gaps at either end."""
        seen = np.flatnonzero(~np.isnan(self.values))
        is_whole = len(seen) in (0, len(self.values))
        return self if is_whole else self.rows(slice(seen[0], seen[-1] + 1))

    def future(self, steps: int, inputs: ArrayLike, sizes: ArrayLike) -> "Observations":
        """The next `steps` rows, whose values are unknown."""
        labels = self._following(steps)
        recent = dates.to_ticks(labels) if self._is_dated else None
        timeline = Timeline() if labels is None else Timeline(labels, np.arange(steps), recent)
        blank = np.full(steps, np.nan)
        return self._matching(self._beside(blank, np.isnan(blank), inputs, sizes, timeline), inputs)

    def extended(self, y: ArrayLike, inputs: ArrayLike, sizes: ArrayLike) -> "Observations":
        """With more rows. Those without dates follow on directly."""
        y = [y] if np.ndim(y) == 0 else y
        new = self.of(y, inputs, sizes, Timeline.of(y, inputs, is_fixed=False, inputs_move=False))
        joined = self.joined(self._matching(new, inputs))
        if not (self._is_dated and new._is_dated):
            return replace(joined, labels=self._with(self._following(len(new.values))))
        if new.labels.dtype.kind != self.labels.dtype.kind or (
            getattr(new.labels, "tz", None) is None
        ) != (getattr(self.labels, "tz", None) is None):
            raise ArgumentError(
                f"The new rows have dates of kind {new.labels.dtype}; expected {self.labels.dtype}."
            )
        if new.labels[0] <= self.labels[-1]:
            raise ArgumentError(
                f"The new rows start at {new.labels[0]}, and the fit has reached {self.labels[-1]}."
            )
        zone = getattr(self.labels, "tz", None)
        labels = self._with(new.labels if zone is None else new.labels.tz_convert(zone))
        rows = labels.get_indexer(calendar := dates.calendar(labels))

        def spread(array: HostArray) -> HostArray:
            return np.where(rows < 0, np.nan, array[rows].T).T

        arrays = spread(joined.values), spread(joined.inputs)
        return Observations(*arrays, self.input_names, spread(joined.sizes), calendar)

    def joined(self, later: "Observations") -> "Observations":
        """Both sets of rows, without labels."""
        values, inputs, sizes = (
            np.concatenate([getattr(self, name), getattr(later, name)])
            for name in ("values", "inputs", "sizes")
        )
        return Observations(values, inputs, self.input_names, sizes)

    def table(self, columns: Mapping[str, HostArray]) -> Table:
        """Columns with a row for each time, under the labels if there are any."""
        if self.labels is None:
            return np.rec.fromarrays(list(columns.values()), [(name, float) for name in columns])
        return sys.modules["pandas"].DataFrame(columns, index=self.labels)

    def to_tree(self) -> dict[str, Any]:
        """Plain data, for a file."""
        if (labels := self.labels) is None:
            return dict(vars(self))
        saved = {"name": None if labels.name is None else str(labels.name), "dtype": None}
        if not self._is_dated:
            is_numeric = labels.dtype.kind in "iuf"
            entries = np.asarray(labels) if is_numeric else list(map(str, labels))
            return vars(self) | {"labels": saved | {"data": entries}}
        dtype = str(labels.dtype)
        try:
            sys.modules["pandas"].api.types.pandas_dtype(dtype)
        except TypeError:
            # A time zone that has no name cannot be saved. Its instants can.
            dtype = str(labels.tz_convert("UTC").dtype)
        return vars(self) | {"labels": saved | {"data": labels.asi8, "dtype": dtype}}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Observations":
        if (saved := tree["labels"]) is None:
            return cls(**tree)
        pandas = import_module("pandas")

        if str(saved["dtype"]).startswith("period"):
            freq = pandas.PeriodDtype(saved["dtype"]).freq
            labels = pandas.PeriodIndex.from_ordinals(saved["data"], freq=freq, name=saved["name"])
        else:
            labels = pandas.Index(**saved)
        return cls(**tree | {"labels": labels})

    @property
    def _is_dated(self) -> bool:
        return hasattr(self.labels, "freq")

    def _with(self, labels: Any) -> Any:
        return None if labels is None else self.labels.append(labels).rename(self.labels.name)

    def _following(self, steps: int) -> Any:
        """The next dates, or numbers if the labels count evenly, or else positions."""
        if (labels := self.labels) is None:
            return None
        if self._is_dated:
            return dates.following(labels, steps).rename(labels.name)
        pandas, ahead = sys.modules["pandas"], np.arange(1, steps + 1)
        if labels.dtype.kind in "iuf" and np.ptp(gaps := np.diff(labels)) <= 1e-6 * gaps[-1]:
            return pandas.Index(labels[-1] + gaps[-1] * ahead, name=labels.name)
        return pandas.Index(len(labels) - 1 + ahead)

    def _matching(self, other: "Observations", inputs: ArrayLike) -> "Observations":
        """`other`, with its inputs in our order. Columns without names go by position."""
        names, theirs = self.input_names, other.input_names
        if names and set(names) <= set(theirs):
            columns = other.inputs[:, [theirs.index(name) for name in names]]
            return replace(other, inputs=columns, input_names=names)
        if len(theirs) != len(names) or isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
            raise ArgumentError(
                f"inputs must have the columns that the model was fitted with, {list(names)}, and "
                f"a row for each new time; got {list(theirs)}."
            )
        return replace(other, input_names=names)


def _place(timeline: Timeline, is_bad: HostArray) -> str:
    row = is_bad.argmax()
    return f"row {row}" if timeline.labels is None else str(timeline.labels[row])
