"""Where each entry of a prior lies in a flat point."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import HostArray
from sequince.model.pointwise import Each


@dataclass(frozen=True)
class Layout:
    """It holds none of the user's functions, so it can go to any pool's workers."""

    columns: Mapping[str, Any]
    """By name, an entry's column, or an array of them in the entry's shape."""
    integers: frozenset[str] = frozenset()
    """The discrete entries. Their whole values are given as integers, for counts and indices."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Those among `integers` are given as they were written, so a mask stays a mask."""

    def only(self, names: Iterable[str]) -> "Layout":
        columns = {name: self.columns[name] for name in names}
        fixed = {name: value for name, value in self.fixed.items() if name in columns}
        return Layout(columns, self.integers & set(columns), fixed)

    def of_point(self, point: Any) -> dict[str, Any]:
        entries = {name: point[at] for name, at in self.columns.items()}
        for name in self.integers:
            entries[name] = self._integer(name, entries[name])
        return entries

    def _integer(self, name: str, value: Any) -> Any:
        return copy.copy(self.fixed[name]) if name in self.fixed else _whole(value)

    def of_batch(self, points: Any) -> dict[str, Any]:
        """Each entry has a leading axis of the points."""
        entries = {name: points[:, at] for name, at in self.columns.items()}
        for name in self.integers:
            is_mask = np.asarray(self.fixed.get(name)).dtype == bool
            entries[name] = entries[name] != 0 if is_mask else _whole(entries[name])
        return entries

    def in_turn(self, points: HostArray) -> Iterator[dict[str, Any]]:
        """`of_point` for each of `points`, but quicker."""
        values = [
            map(self._integer, repeat(name), points[:, at])
            if name in self.integers
            else points[:, at]
            for name, at in self.columns.items()
        ]
        rows = zip(*values, strict=True) if values else repeat((), len(points))
        return map(dict, map(zip, repeat(tuple(self.columns)), rows))

    def each(self, points: HostArray) -> dict[str, Any]:
        """All the points at once, for a function of one point."""
        entries = {name: Each(points[:, at]) for name, at in self.columns.items()}
        return entries | self.only(self.fixed).of_point(points[0]) if self.fixed else entries

    def describe(self, point: HostArray) -> str:
        texts = (
            f"{name}={np.array2string(point[at], threshold=12, separator=', ')}"
            for name, at in self.columns.items()
        )
        return ", ".join(texts) or "no arguments"


def _whole(value: Any) -> Any:
    if isinstance(value, float):
        # Python's integers neither overflow nor refuse a negative power.
        return int(value) if value.is_integer() else value
    return value if backend.is_traced(value) or (value % 1).any() else value.astype(int)
