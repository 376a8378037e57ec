"""How `run` brings a poor start to the bulk of the density, when it chooses the moves.

On a long slope the walkers flatten into a disc across it, about 1/gradient thick. A move fitted to
that disc keeps it thin, and the ensemble creeps. DE alone thickens it and gathers speed.

So at fixed sweeps the ensemble is checked, and while it is *travelling* it makes only DE sweeps.
Each such verdict needs the median log density to pass the previous one's by a fixed margin. For a
bounded density that can happen only finitely often, and from then on the chain is Markov.
"""

import math
from dataclasses import dataclass

import numpy as np

from ensemble.moves import DEMove
from ensemble.state import EnsembleState
from sequince.backend import Array, to_numpy

_SHORTEST_INTERVAL = 25
_LEAST_DISTANCE = 2.0
"""In the ensemble's own standard deviations. A wide start that only contracts stays below it."""
_OUTSIDE = -1e29
"""Many densities return -1e30 or -1e300 in place of -inf."""
_MOST_HALVINGS = 40


@dataclass
class WarmUp:
    """The fields are plain data, which a checkpoint holds."""

    next_check: int = 0
    travelling: bool = False
    record: float = -math.inf
    previous: Array | None = None

    def check(self, state: EnsembleState) -> None:
        """Call this after `next_check` sweeps."""
        _bring_inside(state)
        positions = np.array(to_numpy(state.work.positions), float)
        level = float(np.median(np.maximum(to_numpy(state.work.logdensities), _OUTSIDE)))
        # The margin is the standard deviation of a Gaussian's log density.
        travelling = (
            self.previous is not None
            and level > self.record + math.sqrt(positions.shape[1] / 2)
            and _distance(self.previous, positions) > _LEAST_DISTANCE
        )
        if travelling or self.previous is None:
            self.record = level
        if travelling != self.travelling:
            choose_moves(state, travelling)
        self.travelling, self.previous = travelling, positions
        self.next_check += max(_SHORTEST_INTERVAL, self.next_check // 8)


def choose_moves(state: EnsembleState, travelling: bool) -> None:
    """Use DE alone, or go back to the state's own mixture."""
    only_de = [float(isinstance(move, DEMove)) for move in state.mixture.moves]
    state.reweight(only_de if travelling else state.mixture.weights)


def _distance(before: Array, after: Array) -> float:
    """How far the mean has moved, as a Mahalanobis distance under the earlier covariance."""
    with np.errstate(all="ignore"):
        centre = before.mean(axis=0)
        units = np.ptp(before, axis=0)
        offsets, shift = (before - centre) / units, (after.mean(axis=0) - centre) / units
    if not (np.isfinite(offsets).all() and np.isfinite(shift).all()):
        return 0.0
    weights = np.linalg.lstsq(offsets.T, shift, rcond=None)[0]
    return math.sqrt(len(before)) * math.hypot(*weights)


def _bring_inside(state: EnsembleState) -> None:
    """Halve the way from each walker outside the support to one within, until it is in too.

    A move must land inside in one jump, which from far away or in many dimensions it never does.
    """
    work = state.work
    outside = to_numpy(work.logdensities) < _OUTSIDE
    if outside.all() or not outside.any():
        return
    positions, values, blobs = (
        np.array(to_numpy(array)) for array in (work.positions, work.logdensities, work.blobs)
    )
    walkers = np.flatnonzero(outside)
    points, goals = positions[walkers], positions[np.resize(np.flatnonzero(~outside), len(walkers))]
    for _ in range(_MOST_HALVINGS):
        points = points / 2 + goals / 2
        new_values, new_blobs = state.flatten(state.evaluate(points))
        # NaN counts as found, so that `replace` reports it.
        found = ~(new_values < _OUTSIDE)
        moved = walkers[found]
        positions[moved], values[moved] = points[found], new_values[found]
        blobs[moved] = new_blobs[found]
        walkers, points, goals = walkers[~found], points[~found], goals[~found]
        if not len(walkers):
            break
    state.replace(positions, values, blobs)
