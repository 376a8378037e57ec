"""Climbing a log likelihood to its maximum, and measuring its curvature there.

A log likelihood has a natural unit, since a drop of a half is a standard error. So tolerances are
absolute, and coordinates should be scaled to about a standard error. They have no bounds: a
parameter with an edge is the square of a coordinate, which makes the edge an ordinary point.

BFGS climbs from all starts together, so that one call of the function serves them all. Newton steps
finish, and their curvature both proves the maximum and gives the standard errors. SciPy's
optimisers take one start at a time, and importing them takes longer than most fits.
"""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from sequince.arrays.types import HostArray

NEGLIGIBLE = 1e-4
"""A change in log likelihood, or a curvature in units of the last one, that counts as none."""

Function: TypeAlias = Callable[[HostArray], tuple[HostArray, HostArray]]
"""From points in rows to their values, which are NaN or -inf where invalid, and gradients."""


class Maximum(NamedTuple):
    """The end of a search."""

    point: HostArray
    value: float
    basis: HostArray
    """Directions in columns, each about a standard error long."""
    is_flat: HostArray | None = None
    """For each direction, whether it has no curvature. None unless this is a proven maximum."""

    def undetermined(self) -> HostArray:
        """For each coordinate, whether a flat direction moves it."""
        spans = self.basis[:, self.is_flat] ** 2
        return (spans > 1e-6 * spans.sum(axis=0)).any(axis=1)

    def on_edge(self, is_squared: HostArray) -> HostArray:
        """For each coordinate, whether it is one of these and has ended at zero."""
        if self.is_flat is None:
            return np.zeros_like(is_squared)
        errors = np.linalg.norm(self.basis[:, ~self.is_flat], axis=1)
        return is_squared & (np.abs(self.point) < 0.01 * errors) & ~self.undetermined()

    def standard_errors(self, jacobian: HostArray, is_squared: HostArray) -> HostArray:
        """Those of one parameter for each coordinate: NaN on an edge, and inf if undetermined."""
        if self.is_flat is None:
            return np.full(len(self.point), np.nan)
        errors = np.linalg.norm(jacobian @ self.basis[:, ~self.is_flat], axis=1)
        errors[(jacobian != 0) @ (is_lost := self.undetermined()) | is_lost] = np.inf
        return np.where(self.on_edge(is_squared), np.nan, errors)


def differenced(values: Callable[[HostArray], HostArray], step: float) -> Function:
    """A function of points in rows, with central differences for its gradients."""

    def function(points: HostArray) -> tuple[HostArray, HostArray]:
        count, size = points.shape
        shifted = points[:, None] + step * _star(np.eye(size))
        found = values(shifted.reshape(-1, size)).reshape(count, -1)
        return found[:, 0], (found[:, 1 : size + 1] - found[:, size + 1 :]) / (2 * step)

    return function


def climb(
    function: Function,
    starts: HostArray,
    is_squared: HostArray,
    noise: float,
    canonical: Callable[[HostArray], HostArray] = lambda point: point,
) -> Maximum:
    """The highest point that BFGS reaches from any of the `starts`. Values are good to `noise`.

    Where several points have one value, `canonical` gives the one from which to go on.
    """
    ends, record, leader = [], -math.inf, starts[0]

    def is_beaten(point: HostArray, value: float, slope: HostArray, gain: float, age: int) -> bool:
        """Whether an ascent nears a much lower peak, or is on its way to the highest point.

        Lagging proves little: an ascent that crawls along a ridge often ends highest.
        """
        if not (deficit := record - value) > 0:
            return False
        if deficit > max(300 * gain, 5 - age / 8):
            return True
        # On a parabola, the slope along the way to the top promises twice the rise.
        way = np.where(is_squared, np.copysign(leader, point), leader) - point
        return way @ way < 16 and 1.5 < way @ slope / deficit < 2.7

    ascents = [_ascent(start, _tolerance(noise), is_beaten, canonical) for start in starts]
    wanted = {ascent: next(ascent) for ascent in ascents}
    while wanted:
        values, slopes = function(points := np.array(list(wanted.values())))
        heights = [value if value < math.inf else -math.inf for value in values.tolist()]
        if (highest := max(heights)) > record:
            record, leader = highest, points[heights.index(highest)]
        for ascent, value, slope in zip(list(wanted), heights, slopes, strict=True):
            try:
                wanted[ascent] = ascent.send((value, slope))
            except StopIteration as stop:
                ends.append(stop.value)
                del wanted[ascent]
    point, value, inverse = max(ends, key=lambda end: end[1])
    variances, axes = np.linalg.eigh(inverse)
    return Maximum(point, value, axes * np.sqrt(variances.clip(1e-8, 1e8)))


def _ascent(
    point: HostArray,
    tolerance: float,
    is_beaten: Callable[..., bool],
    canonical: Callable[[HostArray], HostArray],
) -> Generator[HostArray, tuple[float, HostArray], tuple[HostArray, float, HostArray]]:
    """Yield each point to evaluate. Return the last, its value and its inverse curvature."""
    value, slope = yield point
    inverse, radius = np.eye(size := len(point)), 4.0
    for iteration in range(200 + 20 * size):
        # A way that leads to infinity may be short from an equivalent point.
        if iteration % 5 == 4 and math.dist(home := canonical(point), point) > math.hypot(*home):
            point, inverse, radius = home, np.eye(size), 4.0
            value, slope = yield point
        step = inverse @ slope
        gain = float(step @ slope)
        if not (tolerance < gain < math.inf and value > -math.inf):
            break
        if iteration > 1 and is_beaten(point, value, slope, gain, iteration):
            break
        reach = math.hypot(*step.tolist())
        share = min(1, radius / reach)
        while True:
            trial = point + share * step
            new_value, new_slope = yield trial
            if (rise := (new_value - value) / (share * gain)) > 1e-4:
                break
            share *= max(0.5 / (1 - rise), 0.1)
            if share * gain < tolerance:
                return point, value, inverse
        change, expected = slope - new_slope, share * gain
        bend = float(step @ change)
        # Powell's damping: where the ground bends upwards, the next step is five times longer.
        if bend < 0.2 * expected:
            weight = 0.8 * expected / (expected - bend)
            change, bend = weight * change + (1 - weight) * share * slope, 0.2 * expected
        point, value, slope, radius = trial, new_value, new_slope, max(radius, 3 * share * reach)
        image = inverse @ change
        if math.isfinite(stretch := (share + float(change @ image) / bend) / 2):
            half = step[:, None] * ((stretch * step - image) / bend)
            inverse = inverse + half + half.T
    return point, value, inverse


def finish(function: Function, found: Maximum, noise: float, slack: float = 0) -> Maximum:
    """Take Newton steps, until they prove a maximum or fail to.

    An approximate function's values may depart by `slack` from what its gradients imply.
    """
    point, value, basis, _ = found
    size, distance, widenings = len(point), max(0.01, math.sqrt(300 * noise)), 0
    for _ in range(12):
        values, slopes = function(point + distance * _star(basis.T))
        if not math.isfinite(values.sum() + slopes.sum()):
            basis = basis / 10
            continue
        value, slopes = float(values[0]), slopes @ basis
        curvature = (slopes[size + 1 :] - slopes[1 : size + 1]) / (2 * distance)
        drops = (2 * value - values[1 : size + 1] - values[size + 1 :]) / distance**2
        # Values show the curvature that slopes do on a parabola, twice it at a kink, and half of it
        # on the tangent of a curved ridge.
        own = curvature.diagonal()
        is_quadratic = np.abs(drops - own) <= 0.2 * np.abs(own) + slack / distance**2
        is_kink = ~is_quadratic & (drops > np.maximum(1.5 * own, 0.1))
        bends, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        basis, slope, is_plain = basis @ axes, slopes[0] @ axes, is_quadratic @ axes**2 > 0.5
        is_peak, is_dip = is_plain & (bends > NEGLIGIBLE), is_plain & (bends < -NEGLIGIBLE)
        sizes = np.maximum(np.abs(bends), NEGLIGIBLE)
        step = np.where(is_dip, np.copysign(1, slope), (slope / sizes).clip(-30, 30))
        is_top = not is_dip.any() and step @ slope < _tolerance(noise)
        if is_top and is_quadratic.all() and bends[0] > 0.01:
            rise = float(step @ slope) / 2
            return Maximum(point + basis @ step, value + rise, basis / np.sqrt(bends), ~is_peak)
        for share in (1, 1 / 4, 1 / 16, 1 / 64, 1 / 256):
            trial = point + basis @ (share * step)
            if value - noise - slack <= (new_value := function(trial[None])[0].item()) < math.inf:
                point, value = trial, new_value
                break
        else:
            if not is_top:
                break
        # A slight curvature is measured again over a longer distance, before it counts as none.
        is_slight = (is_peak & (bends < 0.01)) | ((sizes == NEGLIGIBLE) & (widenings < 2))
        basis = basis / np.sqrt(np.where(is_peak | is_slight, sizes, 1))
        if is_top and is_kink.any():
            break
        if is_top and not is_slight.any():
            return Maximum(point, value, basis, ~is_peak)
        widenings += bool((is_slight & ~is_peak).any())
    return Maximum(point, value, basis)


def _tolerance(noise: float) -> float:
    """The square of the distance from the maximum, in standard errors, that is near enough."""
    return max(1e-7, 10 * noise)


def _star(shifts: HostArray) -> HostArray:
    return np.concatenate([0 * shifts[:1], shifts, -shifts])
