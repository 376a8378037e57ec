"""Coordinates whose two ends meet.

For each group the circle is cut opposite the other walkers, and laid out as a line on which the
moves work as usual. The cut depends only on frozen walkers, so each move stays reversible. A row of
`periods` is a coordinate's index and range, and `cuts` holds where each line starts.
"""

from typing import Any

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.kernels.fit import outside
from ensemble.engine.kernels.proposals import stay
from ensemble.engine.kernels.sweep import DIFFERENTIAL, INVALID

_WALKERS_FOR_CUT = 16
_TURN = 2 * np.pi


def _turned(value: Any, low: Any, period: Any) -> Any:
    """`value`, moved by whole periods to lie within one above `low`."""
    return value - period * np.floor((value - low) / period)


def find_cut(
    row: int, start: Any, stop: Any, order: Array, positions: Array, periods: Array, cuts: Array
) -> None:
    """Half a period below the circular mean of some walkers outside the group."""
    axis, low = np.int64(periods[row, 0]), periods[row, 1]
    period = periods[row, 2] - low
    sine, cosine = np.float64(0.0), np.float64(0.0)
    for index in range(min(np.int64(len(order)) - (stop - start), _WALKERS_FOR_CUT)):
        angle = _TURN * (positions[order[outside(index, start, stop)], axis] - low) / period
        sine += np.sin(angle)
        cosine += np.cos(angle)
    cuts[row] = low + period * (np.arctan2(sine, cosine) / _TURN - 0.5)


def unwrap(walker: int, positions: Array, periods: Array, cuts: Array, unwrapped: Array) -> None:
    for axis in range(positions.shape[1]):
        unwrapped[walker, axis] = positions[walker, axis]
    for row in range(len(periods)):
        column, period = np.int64(periods[row, 0]), periods[row, 2] - periods[row, 1]
        unwrapped[walker, column] = _turned(positions[walker, column], cuts[row], period)


def wrap(
    item: int,
    start: int,
    kind: int,
    order: Array,
    positions: Array,
    periods: Array,
    cuts: Array,
    proposals: Array,
    log_hastings: Array,
    valid: Array,
    status: Array,
) -> None:
    """Bring a proposal into range. Only DE, a symmetric shift, could return from across the cut."""
    if np.isnan(log_hastings[item]):
        return
    y, usable = proposals[item], valid[item] != 0
    for row in range(len(periods)):
        axis, low, high = np.int64(periods[row, 0]), periods[row, 1], periods[row, 2]
        if kind != DIFFERENTIAL:
            usable &= (y[axis] >= cuts[row]) & (y[axis] < cuts[row] + (high - low))
        y[axis] = _turned(y[axis], low, high - low)
        # Rounding can leave it just outside.
        usable &= (y[axis] >= low) & (y[axis] < high)
    if not usable:
        status[INVALID] = 1
        valid[item] = False
        log_hastings[item] = stay(positions[order[start + item]], y)
