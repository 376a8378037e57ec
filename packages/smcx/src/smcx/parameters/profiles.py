"""Intervals from a profile likelihood that is known only at a few points, and with noise.

The points are smoothed by local quadratics, as in Ionides, Bretó, Park, Smith and King (2017).
"""

from collections.abc import Callable

import numpy as np

from sequince.arrays.types import HostArray

CUTOFF = 1.9207
"""Half the 95% point of χ² with one degree of freedom."""
_FAR, _MOST_POINTS, _FEWEST_NEAR = 3.0, 10, 2


def explore(
    height: Callable[[float], float], peak: tuple[float, float], scale: float, bounds: HostArray
) -> HostArray:
    """Sorted rows of a value and its height, out to where each side is well below `peak`."""
    centre, top = peak
    rows = [peak]
    for side, bound in zip((-1, 1), bounds, strict=True):
        near, far, count = centre, None, 0
        for _ in range(_MOST_POINTS):
            if near == bound or (far is not None and count >= _FEWEST_NEAR):
                break
            value = near + side * scale * 1.5**count if far is None else (near + far) / 2
            value = float(np.clip(value, *bounds))
            rows.append((value, height(value)))
            if rows[-1][1] > top - _FAR:
                near, count = value, count + 1
            else:
                far = value
    return np.array(sorted(rows))


def interval(rows: HostArray, bounds: HostArray) -> tuple[float, float]:
    """The 95% interval. An end that the data do not set is the bound, or infinite."""
    values, heights = rows[np.isfinite(rows[:, 1])].T
    if len(values) < 3:
        return np.nan, np.nan
    # Equal steps between the points keep the grid fine where they are close.
    grid = np.interp(np.linspace(0, len(values) - 1, 401), np.arange(len(values)), values)
    # Points far down say little about the top, where the curve is a quadratic.
    trust = 1 / np.maximum(heights.max() - heights, _FAR)

    def smoothed(place: float) -> float:
        offsets = (values - place) / np.sort(abs(values - place))[:4].max()
        nearness = np.exp(-np.minimum(offsets**2, 20))
        return float(np.polyfit(offsets, heights, 2, w=trust * nearness)[-1])

    curve = np.array([smoothed(place) for place in grid])
    inside = grid[curve > curve.max() - CUTOFF]
    lower, upper = (
        float(bound if end == last else end)
        for end, last, bound in zip(inside[[0, -1]], rows[[0, -1], 0], bounds, strict=True)
    )
    return lower, upper
