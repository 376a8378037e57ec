"""An entry that is a function of earlier entries."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.distributions.base import Distribution
from sequince.model.distributions.joint import MultivariateNormal
from sequince.model.distributions.reading import FORMS, build, parts_of
from sequince.model.distributions.stand_ins import Unfrozen, with_stand_ins
from sequince.model.layout import Layout
from sequince.model.pointwise import Each, NotPointwise, in_groups

Pieces = list[tuple[Any, Distribution]]
"""Rows of a batch, with their distribution."""
Way = Callable[[HostArray], Pieces]

_CHECKED_POINTS = 3
_MOST_MATRIX_ELEMENTS = 2**22


class Dependent:
    """It is called on the whole batch if it can be, and else for each point.

    Either way it must agree, at a few points, with what the function itself returns.

    Args:
        label: The entry's name, for errors.
        function: The user's.
        earlier: Where the earlier entries are in a point.
        later: The names of this entry and those after it.
        draws: Some draws of the earlier entries, from which the entry's shape is found.
    """

    def __init__(
        self, label: Any, function: Any, earlier: Layout, later: list[str], draws: HostArray
    ) -> None:
        self._label, self._function, self._most_rows = label, function, sys.maxsize
        self.parents = earlier.only(self._parameters(list(earlier.columns), later))
        if isinstance(first := self._as_written(draws[:1])[0][1], MultivariateNormal):
            self._most_rows = max(_MOST_MATRIX_ELEMENTS // first.size**2, _CHECKED_POINTS)
        draws = draws[: self._most_rows]
        self._ways = self._sound_ways(draws)
        found = [each for _, each in self._pieces(draws)]
        widest = max(found, key=lambda each: each.ndim)
        self.shape, self.size, self.ndim = widest.shape, widest.size, widest.ndim
        self.is_discrete = widest.is_discrete and all(e.is_discrete or not e.ndim for e in found)
        self.is_flat = all(each.is_flat for each in found)
        self.has_atoms = any(each.is_discrete or each.ndim < self.ndim for each in found)
        if isinstance(widest, MultivariateNormal) and len(found) == 1 and widest.factor.ndim == 2:
            self._most_rows = sys.maxsize  # All the points share one covariance.

    def _parameters(self, earlier: list[str], later: list[str]) -> list[str]:
        """A parameter with a default value need not be an entry, and `**entries` takes them all."""
        names = []
        for name, parameter in inspect.signature(self._function).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                return earlier
            if name in earlier and parameter.kind is not parameter.POSITIONAL_ONLY:
                names.append(name)
            elif name in later or parameter.default is parameter.empty:
                cause = "must come before it" if name in later else "is not an entry"
                raise ArgumentError(
                    f"prior[{self._label!r}] is a function of {name!r}, which {cause}. Its "
                    f"parameters must be named after earlier entries: {earlier}."
                )
        return names

    def _sound_ways(self, draws: HostArray) -> list[Way]:
        """The function as written vouches for `_in_turn`, and that for `_together`."""
        columns = [at for each in self.parents.columns.values() for at in np.ravel(each)]
        distinct = np.sort(np.unique(draws[:, columns], axis=0, return_index=True)[1])
        points = draws[np.append(distinct, [0] * _CHECKED_POINTS)[:_CHECKED_POINTS].astype(int)]
        expected, ways = _fingerprint(self._as_written, points), list[Way]()
        if _agrees(self._in_turn, points, expected):
            ways.append(self._in_turn)
            with suppress(Exception):
                points, expected = draws, _fingerprint(self._in_turn, draws)
        elif not _agrees(self._as_written, points, expected):
            raise ArgumentError(
                f"prior[{self._label!r}] gave different results for the same values. It must "
                "return a distribution, not a random draw of one."
            )
        return [self._together, *ways] if _agrees(self._together, points, expected) else ways

    def _together(self, points: HostArray) -> Pieces:
        function, each = with_stand_ins(self._function, True), self.parents.each
        return in_groups(lambda group: build(parts_of(function(**each(group)))), points)

    def _in_turn(self, points: HostArray) -> Pieces:
        function = with_stand_ins(self._function, False)
        groups: dict[Any, tuple[list[int], list[Unfrozen], bool]] = {}
        keep = _keeper()
        for row, entries in enumerate(self.parents.in_turn(points)):
            parts = function(**entries)
            parts = parts if type(parts) is Unfrozen else parts_of(parts)
            if (key := (parts.family, len(parts.args), *parts.kwds)) not in groups:
                groups[key] = [], [], not all(map(np.isscalar, (*parts.args, *parts.kwds.values())))
            rows, members, has_arrays = groups[key]
            if has_arrays:
                kwds = parts.kwds and {name: keep(value) for name, value in parts.kwds.items()}
                parts = Unfrozen(parts.family, tuple(map(keep, parts.args)), kwds)
            rows.append(row)
            members.append(parts)
        return [(np.array(rows), build(_stacked(each))) for rows, each, _ in groups.values()]

    def _as_written(self, points: HostArray) -> Pieces:
        pieces: Pieces = []
        for row, entries in enumerate(self.parents.in_turn(points)):
            try:
                returned = self._function(**entries)
            except Exception as error:
                error.add_note(f"prior[{self._label!r}] was called with {self.at(points[row])}")
                raise
            try:
                pieces.append((slice(row, row + 1), build(parts_of(returned))))
            except (TypeError, ValueError) as error:
                raise ArgumentError(
                    f"prior[{self._label!r}] must return {FORMS}. With {self.at(points[row])} it "
                    f"returned {returned!r:.200}: {error}."
                ) from error
        return pieces

    def at(self, point: HostArray) -> str:
        return self.parents.describe(point)

    def _pieces(self, points: HostArray) -> Pieces:
        # An error is left for the function as it was written to raise.
        for way in self._ways:
            with suppress(Exception, NotPointwise):
                return way(points)
        return self._as_written(points)

    def given(self, points: HostArray) -> Iterator[tuple[Any, Distribution]]:
        """The distributions at `points`, of which only the parents' columns are read."""
        for start in range(0, len(points), self._most_rows):
            for rows, found in self._pieces(points[start : start + self._most_rows]):
                if found.shape != self.shape or found.ndim > self.ndim:
                    raise ArgumentError(
                        f"prior[{self._label!r}] must be of one shape and kind everywhere. It was "
                        f"{_kind(self)}, but with {self.at(points[start:][rows][0])} it is "
                        f"{_kind(found)}."
                    )
                if len(points) > self._most_rows:
                    rows = np.arange(start, min(start + self._most_rows, len(points)))[rows]
                yield rows, found

    def from_normal(self, z: HostArray, points: HostArray) -> HostArray:
        x = np.empty((len(z), self.size))
        for rows, found in self.given(points):
            x[rows] = found.from_normal(z[rows, : found.ndim])
        return x


def _kind(entry: Dependent | Distribution) -> str:
    kind = "a discrete distribution" if entry.is_discrete else "a continuous distribution"
    return f"{kind if entry.ndim else 'a value'} of shape {entry.shape}"


def _keeper() -> Callable[[Any], Any]:
    """It copies arguments that a later call could overwrite. An unchanged array has one copy."""
    copies: dict[int, HostArray] = {}

    def keep(value: Any) -> Any:
        if type(value) is not np.ndarray:
            return copy.deepcopy(value) if type(value) is list else value
        old = copies.get(id(value))
        if old is None or (old.shape, old.tobytes()) != (value.shape, value.tobytes()):
            old = copies[id(value)] = value.copy()
        return old

    return keep


def _stacked(members: list[Unfrozen]) -> Unfrozen:
    def stack(values: Any) -> Any:
        first = values[0]
        is_shared = not isinstance(first, float) and all(value is first for value in values)
        return first if is_shared else Each(np.array(values, dtype=float))

    args = map(stack, zip(*(each.args for each in members), strict=True))
    kwds = {name: stack([each.kwds[name] for each in members]) for name in members[0].kwds}
    return Unfrozen(members[0].family, tuple(args), kwds)


def _fingerprint(way: Way, points: HostArray) -> HostArray:
    """A row for each point, with two of its values."""
    prints = None
    for rows, found in way(points):
        z = np.tile(np.cos(np.arange(found.ndim)), (len(points[rows]), 1))
        values = np.hstack([found.from_normal(z), found.from_normal(-z)])
        prints = np.zeros((len(points), values.shape[1] + 1)) if prints is None else prints
        # A change of size is for `Dependent.given` to report.
        prints[rows, 0] = len(found.shape) + 10 * found.ndim
        prints[rows, 1:] = values if values.shape[1] == prints.shape[1] - 1 else np.nan
    return np.asarray(prints)


def _agrees(way: Way, points: HostArray, expected: HostArray) -> bool:
    with suppress(Exception, NotPointwise):
        return np.allclose(_fingerprint(way, points), expected, 1e-7, 0, equal_nan=True)
    return False
