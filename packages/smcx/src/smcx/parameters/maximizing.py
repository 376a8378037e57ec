"""Finding the maximum of a log likelihood, with nothing to tune.

SciPy's L-BFGS-B does the climbing, but it needs well-scaled coordinates and known bounds, and stops
on a plateau or a saddle. A log likelihood has a natural unit, since a drop of a half is a standard
error. So a probe along each axis finds that axis's scale, its edges, and any higher ground. Newton
steps finish, and their curvature both proves the maximum and gives the standard errors.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TypeAlias

import numpy as np
from scipy.optimize import Bounds, minimize

from sequince.arrays.types import HostArray

_ROUNDS = 20
_RESTARTS = 3
_NEGLIGIBLE = 1e-4
"""A change in log likelihood, or a curvature in units of the last one, that counts as none."""
_TINY = 1e-100

Function: TypeAlias = Callable[[HostArray], HostArray]
"""From points in rows to their values."""
Gradient: TypeAlias = Callable[[HostArray], HostArray] | None


def maximize(
    function: Function, gradient: Gradient, start: HostArray, eps: float
) -> tuple[HostArray, float, HostArray | None]:
    """The highest point found, its value, and if it is a maximum, its standard errors.

    Without a `gradient` it takes differences of the `function`, whose precision is `eps`.
    """

    def search_from(point: HostArray, order: int) -> _Search:
        search = _Search(function, gradient, point, eps)
        search.errors = search.run(order)
        return search

    def merit(search: _Search) -> float:
        return search.value + _NEGLIGIBLE * (search.errors is not None)

    with np.errstate(all="ignore"):
        best = search_from(start, 1)
        # The axis that is probed first may take on another's role and lead up a ridge with no end.
        if best.errors is None:
            best = max(best, search_from(start, -1), key=merit)
        # Curvature proves nothing of a flat direction. It may lead to higher ground, as when a
        # variance of zero hides the other parameters of its component.
        for point in best.restarts(start):
            if merit(search := search_from(point, -1)) > merit(best) + _NEGLIGIBLE:
                best = search
    return best.point, best.value, best.errors


class _Search:
    """The best point so far, and what is known of each axis there: its scale and its edges."""

    def __init__(
        self, function: Function, gradient: Gradient, point: HostArray, eps: float
    ) -> None:
        self._function, self._gradient, self._eps = function, gradient, eps
        self.point, self.value, self._roughness = point, -math.inf, 0.0
        self._harmless_zeros: set[bytes] = set()
        self.value = self._at(point)
        self.errors: HostArray | None = None
        self._scales = np.where(point != 0, np.abs(point) / 10, 0.1)
        self._edges = {sign: np.full(len(point), sign * np.inf) for sign in (-1, 1)}
        self._is_flat = np.zeros(len(point), bool)

    def run(self, order: int) -> HostArray | None:
        """Probe the axes in this `order` and climb. At a maximum, return the standard errors."""
        signs, stalled_at = np.where(self.point < 0, -1, 1), -math.inf
        # Variances go first: until they are about right, every other parameter looks far off.
        axes = sorted(range(len(signs)), key=self._test_zero, reverse=True)[::order]
        for attempt in range(_ROUNDS):
            before = self.value
            for axis in axes:
                self._probe(axis)
            if attempt and self.value < before + _NEGLIGIBLE:
                self._measure_roughness()
                if (errors := self._finish()) is not None:
                    errors = self._leave_idle_edges(errors)
                    # A standard deviation that is only ever squared keeps the sign that it had.
                    for axis in np.flatnonzero(self.point * signs < 0).tolist():
                        self._take(self._with(axis, -self.point[axis]))
                    return errors
                if self.value < stalled_at + _NEGLIGIBLE:
                    break
                if self.value < before + _NEGLIGIBLE:
                    stalled_at = self.value
                    self._crawl()
            # After a large gain, the scales that were measured first are out of date.
            if self.value < before + 10 or attempt > 3:
                self._climb(attempt)
        return None

    def restarts(self, start: HostArray) -> Iterator[HostArray]:
        """Valid points that are off the edges, with new values for what was left undetermined."""
        if self.errors is None or not (is_lost := np.isinf(self.errors)).any():
            return
        rng, sizes = np.random.default_rng(0), np.where(start != 0, np.abs(start), 1) / 2
        lifted = self.point + 30 * self._inwards() * self._scales
        for _ in range(_RESTARTS):
            for shrinkage in 2.0 ** -np.arange(8):
                moved = start + shrinkage * sizes * rng.normal(size=len(start))
                if self._at(point := np.where(is_lost, moved, lifted)) > -math.inf:
                    yield point
                    break

    @property
    def _noise(self) -> float:
        """The rounding error of a value."""
        return max(16 * self._eps * max(abs(self.value), 100), self._roughness)

    def _inwards(self) -> HostArray:
        """For each coordinate, the sign that leads off its edge, or zero if it is on none."""
        return 1.0 * (self.point == self._edges[-1]) - (self.point == self._edges[1])

    def _at_each(self, points: HostArray) -> HostArray:
        values = self._function(points).astype(float)
        if not points.all():
            for index in np.flatnonzero(values > self.value + 1):
                values[index] = self._limit(points[index], values[index])
        return np.where(np.isfinite(values) & np.isfinite(points).all(axis=1), values, -np.inf)

    def _limit(self, point: HostArray, value: float) -> float:
        """The `value` at a point, or if it is less, the limit as its zeros are approached.

        A model with no noise has a probability and not a density, so it can tower over the rest.
        """
        if point.all() or (zeros := (point == 0).tobytes()) in self._harmless_zeros:
            return value
        beside = self._function(np.where(point == 0, _TINY, point)[None]).item()
        if beside < value - 1:
            return beside
        self._harmless_zeros.add(zeros)
        return value

    def _at(self, point: HostArray) -> float:
        return self._at_each(point[None]).item()

    def _with(self, axis: int, coordinate: float) -> HostArray:
        point = self.point.copy()
        point[axis] = coordinate
        return point

    def _take(self, point: HostArray, slack: float = 0) -> bool:
        """Move to `point` if it is no lower."""
        if is_taken := (value := self._at(point)) >= self.value - slack:
            self.point, self.value = point, value
        return is_taken

    def _test_zero(self, axis: int) -> bool:
        """Whether an axis ends at zero: the usual edge, which bisection would never reach."""
        pair = np.array([self._with(axis, -_TINY), self._with(axis, _TINY)])
        below, above = self._at_each(pair) > -math.inf
        is_edge = below != above and (self.point[axis] >= 0 if above else self.point[axis] <= 0)
        self._edges[-1][axis] = 0 if is_edge and above else -math.inf
        self._edges[1][axis] = 0 if is_edge and below else math.inf
        return bool(is_edge)

    def _probe(self, axis: int) -> None:
        # An edge may have moved with the other coordinates.
        if self.point[axis] == 0:
            self._test_zero(axis)
        for sign, edges in self._edges.items():
            edges[axis] = 0 if edges[axis] == 0 else sign * math.inf
        self._is_flat[axis], before = False, self.value
        scale = self._explore(axis, 1)
        if self.value < before + 1 or scale == math.inf:
            scale = min(scale, self._explore(axis, -1))
        self._scales[axis] = scale if 0 < scale < math.inf else max(abs(self.point[axis]), 1) / 10

    def _explore(self, axis: int, sign: int) -> float:
        """Go one way while the ground rises, and return the distance in which it then falls."""
        edges, step, growth = self._edges[sign], self._scales[axis], 4.0
        # The distance sought is between `near`, where the drop is too slight to measure, and `far`.
        near, near_drop, far, drop = 0.0, 0.0, math.inf, 0.0
        for _ in range(200):
            origin = self.point[axis]
            step = min(step, abs(edges[axis] - origin))
            point = self._with(axis, origin + sign * step)
            if step > 1e150:
                self._is_flat[axis] |= near_drop < _NEGLIGIBLE**1.5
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
            most = max(_NEGLIGIBLE, 1e3 * self._noise) if is_blind else 2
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

    def _climb(self, attempt: int) -> None:
        # On an edge the ground falls in a line, so a scale that presumes a parabola is too short.
        origin, base = self.point, self.value
        scales = self._scales * np.where(self._inwards(), 30, 1)
        step, worst = 10 * math.sqrt(self._noise), 0.0
        # A likelihood is nearer to quadratic in the cube root of a variance than in the variance.
        is_rooted = (self._edges[-1] == 0) & (origin > scales / 10)
        roots = np.where(is_rooted, 3 * origin / scales, 1)
        lower, upper = ((self._edges[sign] - origin) / scales for sign in (-1, 1))
        bounds = Bounds(np.where(is_rooted, -roots, lower), np.where(is_rooted, np.inf, upper))

        def point_at(offsets: HostArray) -> HostArray:
            rooted = origin * (1 + offsets / roots) ** 3
            return np.where(is_rooted, rooted, origin + scales * offsets).clip(
                *self._edges.values()
            )

        def loss(offsets: HostArray) -> tuple[float, HostArray]:
            nonlocal worst
            steps = np.where(offsets + step > bounds.ub, -step, step)
            points = point_at(np.vstack([offsets, offsets + np.diag(steps)]))
            values = self._at_each(points[:1] if self._gradient else points)
            if values[0] == -math.inf:
                # The line search retreats from a high value, and gives up at an infinite one.
                return worst + 1, np.zeros_like(offsets)
            worst, rises = max(worst, base - values[0]), values[1:] - values[0]
            if self._gradient:
                rises = self._gradient(points[0]) * np.diagonal(points[1:] - points[:1])
            if (is_bad := ~np.isfinite(rises)).any():
                rises[is_bad] = values[0] - self._at_each(
                    point_at(offsets - np.diag(steps)[is_bad])
                )
            return base - values[0], -np.where(np.isfinite(rises), rises, 0) / steps

        # The scales go stale as the point moves, so the first climbs are short.
        options = {
            "maxiter": 15 + 2 * len(origin) * (attempt + 1),
            "maxcor": 20,
            "gtol": 1e-4,
            "ftol": 1e-10,
        }
        found = minimize(
            loss, 0 * origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        self._take(point_at(found.x))

    def _crawl(self) -> None:
        """The simplex method, which can follow a crease or a slanting edge."""
        simplex = self.point + np.vstack([np.zeros_like(self.point), np.diag(self._scales)])
        options = {"initial_simplex": simplex, "xatol": math.inf, "fatol": 1e-8, "adaptive": True}
        self._take(
            minimize(lambda x: -self._at(x), self.point, method="Nelder-Mead", options=options).x
        )

    def _measure_roughness(self) -> None:
        """A function that cancels large terms has more rounding error than its value suggests."""
        line = np.arange(1, 8)[:, None] * 1e-3 * self._scales * np.where(self._inwards(), 0, 1)
        if np.isfinite(wiggles := np.diff(self._at_each(self.point + line), 4)).all():
            self._roughness = min(np.abs(wiggles).max(), _NEGLIGIBLE)

    def _leave_idle_edges(self, errors: HostArray) -> HostArray:
        """Move off any edge that is only the end of a level ridge, and return the errors there."""
        for axis in np.flatnonzero(np.isnan(errors)).tolist():
            shift = self._inwards() * self._scales * (np.arange(len(errors)) == axis)
            near, far = self.value - self._at_each(self.point + np.outer([0.01, 0.02], shift))
            # Where the edge holds a coordinate back, the ground falls in a line, not a parabola.
            if far > 3.5 * near:
                inside = deepcopy(self)
                inside.point = self.point + shift / 3
                inside.value = self._at(inside.point)
                found = inside._finish()
                has_left = (inside.point - self.point)[axis] / shift[axis] > 1e-3
                if found is not None and has_left and inside.value > self.value - 1e-6:
                    self.point, self.value, errors = inside.point, inside.value, found
        return errors

    def _finish(self) -> HostArray | None:
        """Take Newton steps. If they end at a maximum, return the standard errors."""
        room = np.minimum(self.point - self._edges[-1], self._edges[1] - self.point)
        errors = np.where((room > 0) | self._is_flat, np.inf, np.nan)
        is_free = (room > 0) & ~self._is_flat
        has_run_away = np.any((self._scales < _TINY**2) | (self._scales > 1 / _TINY))
        if has_run_away or not all(map(self._is_square, np.flatnonzero(room <= 0).tolist())):
            return None
        basis, widenings = np.diag(np.minimum(self._scales, 30 * room))[:, is_free], 0
        for _ in range(12):
            slopes, curvature, growths = self._differences(basis)
            if not np.isfinite(curvature).all():
                basis /= 10
                continue
            bends, axes = np.linalg.eigh(curvature)
            is_quadratic = np.abs(growths - 1) <= 0.2
            # At a kink, twice the step gives only twice the drop.
            is_kink = (np.abs(growths - 0.5) < 0.1) & (np.diagonal(curvature) > 0.1)
            basis, slopes, is_plain = basis @ axes, slopes @ axes, is_quadratic @ axes**2 > 0.5
            is_peak, is_dip = is_plain & (bends > _NEGLIGIBLE), is_plain & (bends < -_NEGLIGIBLE)
            sizes = np.maximum(np.abs(bends), _NEGLIGIBLE)
            step = np.where(is_dip, np.copysign(1, slopes), np.clip(slopes / sizes, -30, 30))
            is_top = not is_dip.any() and step @ slopes < max(1e-7, 10 * self._noise)
            tries = (self._take(self.point + basis @ step / 4**k, self._noise) for k in range(6))
            if not any(tries) and not is_top:
                return None
            # A slight curvature is measured again over a longer distance, before it counts as none.
            is_slight = (is_peak & (bends < 0.01)) | ((sizes == _NEGLIGIBLE) & (widenings < 2))
            if is_top and is_kink.any():
                return None
            if is_top and not is_slight.any():
                spans = (basis / self._scales[:, None]) ** 2
                is_lost = (spans > 1e-6 * spans.sum(axis=0))[:, ~is_peak].any(axis=1)
                found = np.linalg.norm(basis[:, is_peak] / np.sqrt(bends[is_peak]), axis=1)
                return np.where(is_free & ~is_lost, found, errors)
            basis = basis / np.sqrt(np.where(is_peak | is_slight, sizes, 1))
            widenings += bool(np.any(is_slight & ~is_peak))
        return None

    def _is_square(self, axis: int) -> bool:
        """Whether the edge that a coordinate is on stays there as the others move."""
        outwards = 1 if self.point[axis] == self._edges[1][axis] else -1
        beyond = self._with(axis, self.point[axis] + outwards * 1e-6 * self._scales[axis])
        shifts = np.delete(np.diag(self._scales), axis, axis=0)
        return all(self._at(beyond + shift) == -math.inf for shift in (*shifts, *-shifts))

    def _differences(self, basis: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """Along the columns: slopes, downward curvature, and its ratio over twice the distance."""
        step = max(0.01, math.sqrt(300 * self._noise))
        shifts = step * basis.T

        def rises(*shifts: HostArray) -> list[HostArray]:
            values = self._at_each(self.point + np.concatenate(shifts))
            return np.split(values - self.value, len(shifts))

        ahead, behind, far_ahead, far_behind = rises(shifts, -shifts, 2 * shifts, -2 * shifts)
        slopes = (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * step)
        near, far = ahead + behind, (far_ahead + far_behind) / 4
        changes = np.diag((4 * near - far) / 3)
        if self._gradient and len(shifts):
            pairs = [
                self._gradient(self.point + s) - self._gradient(self.point - s) for s in shifts
            ]
            changes = shifts @ np.transpose(pairs) / 2
        if not self._gradient or not np.isfinite(changes + far).all():
            changes = np.diag((4 * near - far) / 3)
            i, j = np.nonzero(np.tri(len(shifts), k=-1))
            both = sum(rises(shifts[i] + shifts[j], -shifts[i] - shifts[j]))
            changes[i, j] = changes[j, i] = (both - near[i] - near[j]) / 2
        return slopes, -changes / step**2, np.where(far == near, 1, far / near)
