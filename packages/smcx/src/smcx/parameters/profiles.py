"""Intervals from a profile likelihood that is known only at a few points, and with noise."""

from collections.abc import Callable

import numpy as np

from sequince.arrays.types import HostArray

CUTOFF = 1.9207
"""Half the 95% point of χ² with one degree of freedom."""
_FAR, _DEEPEST, _MOST_POINTS = 3.0, 1e4, 10
_WIDEST = 0.8
"""Between the two points that place an end, in the root of the depth below the peak."""


def explore(
    height: Callable[[float], float], peak: tuple[float, float], scale: float, bounds: HostArray
) -> HostArray:
    """Sorted rows of a value and its height, out to where each side is well below `peak`."""
    rows, top = [peak], peak[1]
    for side, bound in zip((-1, 1), bounds, strict=True):
        outwards = [peak]
        for count in range(_MOST_POINTS):
            values, heights = np.transpose(outwards)
            roots, last = _crossing(top - heights)
            if heights[-1] > top - _FAR and values[-1] != bound:
                place = len(values)
                value = float(np.clip(values[-1] + side * scale * 1.5**count, *bounds))
            elif (place := last + 1) < len(values) and roots[place] - roots[last] > _WIDEST:
                value = (values[last] + values[place]) / 2
            else:
                break
            outwards.insert(place, (value, height(value)))
        rows += outwards[1:]
    return np.array(sorted(rows))


def interval(rows: HostArray, top: float, bounds: HostArray) -> tuple[float, float]:
    """The 95% interval. An end that the data do not set is the bound, or infinite.

    `top` is the estimate's height. The highest of the rows would be too high, by their noise.
    """

    def end(rows: HostArray, bound: float) -> float:
        values, heights = rows.T
        roots, last = _crossing(top - heights)
        if last == len(rows) - 1:
            return float(bound)
        return float(np.interp(CUTOFF**0.5, roots[last : last + 2], values[last : last + 2]))

    return end(rows[::-1], bounds[0]), end(rows, bounds[1])


def _crossing(depths: HostArray) -> tuple[HostArray, int]:
    """The depths' roots, and the last point that is inside the interval.

    The root is a straight line where the profile is a quadratic. Unlike a fitted curve, lines
    between the points do not overshoot beside a cliff, such as that at a rate of zero.
    """
    return np.sqrt(depths.clip(0, _DEEPEST)), int(np.flatnonzero(depths < CUTOFF)[-1])
