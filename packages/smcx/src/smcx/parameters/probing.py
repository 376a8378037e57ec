"""Maximising a function of parameters whose units and valid ranges are unknown.

A probe along each axis finds its scale, its edges, and any higher ground beyond a plateau. Those
give the coordinates in which `maximizing` climbs. The two alternate until neither gains.
"""

import math
from collections.abc import Iterator
from copy import deepcopy

import numpy as np

from sequince.arrays.types import HostArray
from smcx.parameters.maximizing import NEGLIGIBLE, Function, climb, differenced, finish

_ROUNDS = 20
_RESTARTS = 3
_TINY = 1e-100


def maximize(
    function: Function, start: HostArray, eps: float, has_gradient: bool
) -> tuple[HostArray, float, HostArray | None]:
    """The highest point found, its value, and if it is a maximum, its standard errors.

    The `function` has the precision `eps`. Unless it `has_gradient`, only its values are read.
    """

    def merit(search: _Search) -> float:
        return search.value + NEGLIGIBLE * (search.errors is not None)

    with np.errstate(all="ignore"):
        first = _Search(function, start, eps, has_gradient)
        # Variances go first: until they are about right, every other parameter looks far off.
        axes = sorted(range(len(start)), key=first.test_zero, reverse=True)
        best = first.run(start, axes)
        # The axis that is probed first may take on another's role and lead up a ridge with no end.
        # Or the gradient may be at fault, as where the function stops it.
        if best.errors is None:
            first.has_gradient = False
            best = max(best, first.run(start, axes[::-1]), key=merit)
        for point, order in best.restarts(start, axes):
            if merit(search := best.run(point, order)) > merit(best) + NEGLIGIBLE:
                best = search
    return best.point, best.value, best.errors


class _Search:
    """The best point so far, and what is known of each axis there: its scale and its edges."""

    def __init__(self, function: Function, point: HostArray, eps: float, has_gradient: bool):
        self._function, self._eps, self.has_gradient = function, eps, has_gradient
        self.point, self.value, self._roughness = point, -math.inf, 0.0
        self.errors: HostArray | None = None
        self._scales = np.where(point != 0, np.abs(point) / 10, 0.1)
        self._edges = {sign: np.full(len(point), sign * np.inf) for sign in (-1, 1)}
        self._signs = np.where(point < 0, -1, 1)

    def run(self, point: HostArray, axes: list[int]) -> "_Search":
        """A search from `point` that probes the `axes` in this order."""
        search = deepcopy(self)
        search.point, search.value, search.errors = point, self._at(point), None
        has_climbed = False
        for attempt in range(_ROUNDS):
            before = search.value
            for axis in axes:
                search._probe(axis)
            # After a large gain, the scales that were measured first are out of date.
            if search.value > before + 10 and attempt < 3:
                continue
            if search.errors is None or search.value > before + max(NEGLIGIBLE, search._noise):
                search._climb()
                if search.value > before + NEGLIGIBLE or not has_climbed:
                    has_climbed = True
                    continue
            break
        if search.errors is not None:
            search.point, search.value = search._top
            # A standard deviation that is only ever squared keeps the sign that it had.
            for axis in np.flatnonzero(search.point * self._signs < 0).tolist():
                search._take(search._with(axis, -search.point[axis]))
        return search

    def restarts(self, start: HostArray, axes: list[int]) -> Iterator[tuple[HostArray, list[int]]]:
        """Valid points from which a higher maximum may be reached, with an order of the axes."""
        if self.errors is None:
            return
        # Variances compete to explain the same movements, so one that lost is given the first turn.
        is_variance = self._edges[-1] == 0
        if (is_variance & (self.point > 0)).any():
            for axis in np.flatnonzero(is_variance & (self.point == 0))[:_RESTARTS].tolist():
                point = np.where(is_variance, 1e-6 * self.point, self.point)
                if self._at(point) > -math.inf:
                    yield point, sorted(axes, key=lambda other: other != axis)
        # Curvature proves nothing of a flat direction. It may lead to higher ground, as when a
        # variance of zero hides the other parameters of its component.
        if (is_lost := np.isinf(self.errors)).any():
            rng, sizes = np.random.default_rng(0), np.where(start != 0, np.abs(start), 1) / 2
            for _ in range(_RESTARTS):
                for shrinkage in 2.0 ** -np.arange(8):
                    moved = start + shrinkage * sizes * rng.normal(size=len(start))
                    if self._at(point := np.where(is_lost, moved, self.point)) > -math.inf:
                        yield point, axes
                        break

    @property
    def _noise(self) -> float:
        """The rounding error of a value."""
        return max(16 * self._eps * max(abs(self.value), 100), self._roughness)

    def _evaluate(self, points: HostArray) -> tuple[HostArray, HostArray]:
        # An edge at zero is taken as a limit. With no noise at all a model has a probability and
        # not a density, which can tower over the rest.
        is_limit = (points == 0) & ((self._edges[-1] == 0) | (self._edges[1] == 0))
        values, slopes = self._function(np.where(is_limit, _TINY * self._signs, points))
        return np.where(np.isfinite(values) & np.isfinite(points).all(1), values, -np.inf), slopes

    def _at(self, point: HostArray) -> float:
        return self._evaluate(point[None])[0].item()

    def _with(self, axis: int, coordinate: float) -> HostArray:
        point = self.point.copy()
        point[axis] = coordinate
        return point

    def _take(self, point: HostArray, slack: float = 0) -> bool:
        """Move to `point` if it is no lower."""
        if is_taken := (value := self._at(point)) >= self.value - slack:
            self.point, self.value = point, value
        return is_taken

    def test_zero(self, axis: int) -> bool:
        """Whether an axis ends at zero: the usual edge, which bisection would never reach."""
        below, above = (self._at(self._with(axis, end)) > -math.inf for end in (-_TINY, _TINY))
        sign = 1 if above else -1
        self._edges[-1][axis], self._edges[1][axis] = -math.inf, math.inf
        if is_edge := below != above and sign * self.point[axis] >= 0:
            self._edges[-sign][axis], self._signs[axis] = 0, sign
        return bool(is_edge)

    def _probe(self, axis: int) -> None:
        # An edge may have moved with the other coordinates.
        if self.point[axis] == 0:
            self.test_zero(axis)
        for sign, edges in self._edges.items():
            edges[axis] = 0 if edges[axis] == 0 else sign * math.inf
        before, scale = self.value, self._explore(axis, 1)
        if self.value < before + 1 or scale == math.inf:
            scale = min(scale, self._explore(axis, -1))
        self._scales[axis] = scale if 0 < scale < math.inf else max(abs(self.point[axis]), 1) / 10

    def _explore(self, axis: int, sign: int) -> float:
        """Go one way while the ground rises, and return the distance in which it then falls."""
        edges, step, growth = self._edges[sign], self._scales[axis], 4.0
        # The distance sought is between `near`, where the drop is too slight to measure, and `far`.
        near, near_drop, far = 0.0, 0.0, math.inf
        for _ in range(200):
            origin = self.point[axis]
            step = min(step, abs(edges[axis] - origin))
            point = self._with(axis, origin + sign * step)
            if step > 1e150:
                return math.inf
            value = self._at(point)
            drop = self.value - value
            if drop < -self._noise or (point[axis] == edges[axis] and drop <= self._noise):
                self.point, self.value = point, value
                if point[axis] == edges[axis]:
                    return math.inf
                near, near_drop, far, growth = 0.0, 0.0, far - step, 4.0
                step = min(growth * step, far / 2)
                continue
            # Leaving an edge or a plateau, a long step can pass over a rise.
            is_blind = origin == self._edges[-sign][axis]
            is_blind |= near > 0 and near_drop < drop * (near / step) ** 2 / 100
            most = max(NEGLIGIBLE, 1e3 * self._noise) if is_blind else 2
            if drop > most:
                far = step
            elif drop > most / 100 or point[axis] == edges[axis]:
                return step / math.sqrt(2 * drop)
            else:
                near, near_drop = step, drop
            if far == math.inf:
                step, growth = step * growth, growth * 2
            elif near == 0 and origin + sign * far / 16 != origin:
                step *= max(math.sqrt(most / 8 / drop), 1 / 16)
            elif near < (step := math.sqrt(near) * math.sqrt(far)) < far * (1 - 1e-15):
                continue
            else:
                break
        if self._at(self._with(axis, self.point[axis] + sign * far)) == -math.inf:
            edges[axis] = self.point[axis] + sign * near
            self._take(self._with(axis, edges[axis]), self._noise)
        return math.inf if self.point[axis] == edges[axis] else far

    def _climb(self) -> None:
        """Climb in coordinates that are scaled, and squared where an axis has an edge."""
        below, above = self.point - self._edges[-1], self._edges[1] - self.point
        room, inwards = np.minimum(below, above), np.where(below < above, 1, -1)
        is_squared = room < math.inf
        origin = np.where(is_squared, np.where(below < above, *self._edges.values()), self.point)
        # On an edge the ground falls in a line, so a scale that presumes a parabola is too short.
        scales = self._scales * np.where(room == 0, 30, 1)
        squared_units = (scales / (np.sqrt(room + scales) + np.sqrt(room))) ** 2
        units = np.where(is_squared, inwards * squared_units, scales)

        def placed(coordinates: HostArray) -> HostArray:
            return origin + units * np.where(is_squared, coordinates**2, coordinates)

        def rates(coordinates: HostArray) -> HostArray:
            return units * np.where(is_squared, 2 * coordinates, 1)

        def exact(coordinates: HostArray) -> tuple[HostArray, HostArray]:
            values, slopes = self._evaluate(placed(coordinates))
            return values, slopes * rates(coordinates)

        # At zero a square has no slope to climb by.
        start = np.where(is_squared, np.maximum(np.sqrt(room / squared_units), 0.2), 0)
        # A function that cancels large terms has more rounding error than its value suggests.
        wiggles = np.diff(exact(start + 1e-3 * np.arange(1, 8)[:, None])[0], 4)
        self._roughness = np.abs(wiggles).max() if np.isfinite(wiggles).all() else 0
        self._roughness = min(self._roughness, NEGLIGIBLE)
        noise = min(self._noise, 0.01)
        by_differences = differenced(lambda points: exact(points)[0], noise ** (1 / 3))
        function = exact if self.has_gradient else by_differences
        found = finish(function, climb(function, start[None], is_squared, noise), noise)
        top = np.where(found.on_edge(is_squared), 0, found.point)
        is_taken = self._take(placed(top), max(NEGLIGIBLE, 10 * noise))
        self._top, self.errors = (self.point, self.value), None
        has_run_away = np.any((self._scales < _TINY**2) | (self._scales > 1 / _TINY))
        on_edges = np.flatnonzero(is_squared & (np.abs(top) < 0.01)).tolist()
        is_sound = not has_run_away and all(self._is_square(k, -inwards[k]) for k in on_edges)
        if is_taken and is_sound and found.is_flat is not None:
            self.errors = found.standard_errors(np.diag(rates(top)), is_squared)

    def _is_square(self, axis: int, outwards: int) -> bool:
        """Whether the edge that a coordinate is on stays there as the others move."""
        beyond = self._with(axis, self.point[axis] + outwards * 0.01 * self._scales[axis])
        shifts = np.delete(np.diag(self._scales), axis, axis=0)
        return all(self._at(beyond + shift) == -math.inf for shift in (*shifts, *-shifts))
