"""How `run` brings a poor start to the bulk of the density, when it chooses the moves.

On a long slope the walkers flatten into a disc across it, about 1/gradient thick. A move fitted to
that disc keeps it thin, and the ensemble creeps. DE alone thickens it and gathers speed.

So at fixed sweeps the ensemble is checked, and while it is *travelling* it makes only DE sweeps.
Each such verdict needs the median log density to pass the previous one's by a fixed margin. For a
bounded density that can happen only finitely often, and from then on the chain is Markov.

A check also fetches walkers that are outside the support, that the others have left behind, or
that sit on an island which holds no mass.
"""

import math
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from ensemble.islands import NEGLIGIBLE, on_empty_islands
from ensemble.moves import DEMove, HamiltonianMove
from ensemble.state import EnsembleState
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.model.evaluation import Evaluated

_SHORTEST_INTERVAL = 25
_LEAST_DISTANCE = 2.0
"""In the ensemble's own standard deviations. A wide start that only contracts stays below it."""
OUTSIDE = -1e29
"""Many densities return -1e30 or -1e300 in place of -inf."""
_GAP_PER_DIMENSION = 20.0
"""To hold any mass so far down in log density, a region must be 10⁸ times wider on every axis."""
_FAR = 10.0
"""In median absolute deviations of one coordinate: about 7 standard deviations."""
_MOST_HALVINGS = 40
_SAVED_NAMES = "next_check travelling record positions values next_survey last_fetch"
"""What files call the fields of `WarmUp`, in order."""


@dataclass
class WarmUp:
    """What the checks have found so far."""

    next_check: int = 0
    """The number of sweeps after which `check` is due."""
    travelling: bool = False
    level_to_pass: float = -math.inf
    """The median log density at the start, or when the ensemble was last found travelling."""
    positions: HostArray | None = None
    values: HostArray | None = None
    """The walkers and their log densities at the last check."""
    next_survey: int = 100
    """The number of sweeps before which no island is surveyed."""
    last_fetch: int = 0
    """The number of sweeps at which walkers were last fetched from an island."""

    def export(self) -> dict[str, Any]:
        return dict(zip(_SAVED_NAMES.split(), astuple(self), strict=True))

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        return cls(*(saved[name] for name in _SAVED_NAMES.split() if name in saved))

    def check(self, state: EnsembleState) -> None:
        """Fetch lost walkers, and choose the moves until the next check."""
        work, ndim = state.work, state.work.positions.shape[1]
        _bring_in(state, to_numpy(work.logdensities) < OUTSIDE, OUTSIDE)
        values = np.maximum(to_numpy(work.logdensities), OUTSIDE)
        level = float(np.median(values))
        if self.values is not None and self.positions is not None:
            _bring_in(state, _stragglers(self.values, values, level, ndim), level)
            if not self.travelling and self.next_check >= self.next_survey:
                self._clear_islands(state, self.values, self.positions)
        positions = np.array(to_numpy(work.positions), float)
        # The margin is the standard deviation of a Gaussian's log density.
        travelling = (
            self.positions is not None
            and level > self.level_to_pass + math.sqrt(ndim / 2)
            and _distance(self.positions, positions) > _LEAST_DISTANCE
        )
        if travelling or self.positions is None:
            self.level_to_pass = level
        if travelling != self.travelling:
            switch_moves(state, travelling)
        self.travelling, self.positions, self.values = travelling, positions, values
        self.next_check += max(_SHORTEST_INTERVAL, self.next_check // 8)

    def _clear_islands(self, state: EnsembleState, before: HostArray, places: HostArray) -> None:
        """Survey walkers that stay far below a settled bulk, or else far from it, and fetch them if
        that is safe."""
        values = np.maximum(to_numpy(state.work.logdensities), OUTSIDE)
        spread = math.sqrt(state.work.positions.shape[1] / 2)
        # The upper decile is in the bulk even if most walkers are not.
        earlier, level = np.quantile([before, values], 0.9, axis=1)
        if abs(level - earlier) >= spread:
            return
        floor, far = level - NEGLIGIBLE / 2 - 5 * spread, _far_out(to_numpy(state.work.positions))
        low = np.maximum(before, values) < floor
        for suspects, bulk in (low, values >= floor), (far & _far_out(places) & ~low, ~far):
            if (suspects := suspects & (values > OUTSIDE)).any():
                empty = on_empty_islands(state, suspects, bulk)
                # A survey costs calls, so one that finds mass is not soon repeated.
                self.next_survey = self.next_check * (1 if empty.any() else 4)
                if empty.any():
                    _bring_in(state, empty, float(np.median(values[bulk])), bulk)
                    self.last_fetch = self.next_check
                    return


@np.errstate(all="ignore")
def _far_out(positions: HostArray) -> HostArray:
    offsets = abs(positions - np.median(positions, axis=0))
    return (offsets > _FAR * np.median(offsets, axis=0)).any(axis=1)


def switch_moves(state: EnsembleState, travelling: bool) -> None:
    """Use only the moves that need no fit, or go back to the state's own mixture."""
    unfitted = [float(isinstance(move, DEMove | HamiltonianMove)) for move in state.mixture.moves]
    state.reweight(unfitted if travelling else state.mixture.weights)


def _distance(before: HostArray, after: HostArray) -> float:
    """How far the mean has moved, as a Mahalanobis distance under the earlier covariance."""
    with np.errstate(all="ignore"):
        centre = before.mean(axis=0)
        units = np.ptp(before, axis=0)
        offsets, shift = (before - centre) / units, (after.mean(axis=0) - centre) / units
    if not (np.isfinite(offsets).all() and np.isfinite(shift).all()):
        return 0.0
    weights = np.linalg.lstsq(offsets.T, shift, rcond=None)[0]
    return math.sqrt(len(before)) * math.hypot(*weights)


def _stragglers(before: HostArray, after: HostArray, level: float, ndim: int) -> HostArray:
    """Walkers far below a settled bulk, which are not catching up with it."""
    gap, behind = _GAP_PER_DIMENSION * (ndim + 1), level - after
    settled = level - np.median(before) < gap
    return settled & (behind > gap) & (after - before < behind / 2)


def _bring_in(
    state: EnsembleState, lost: HostArray, level: float, bulk: HostArray | bool = True
) -> None:
    """Halve the way from each lost walker to one of `bulk` at `level` or above, until it is too.

    A move must get there in one jump, which from far away or in many dimensions it never does.
    """
    if lost.all() or not lost.any():
        return
    work = state.work
    positions, values, blobs = (
        np.array(to_numpy(array)) for array in (work.positions, work.logdensities, work.blobs)
    )
    walkers, leaders = np.flatnonzero(lost), np.flatnonzero(bulk & (values >= level))
    points, goals = positions[walkers], positions[np.resize(leaders, len(walkers))]
    for _ in range(_MOST_HALVINGS):
        points = points / 2 + goals / 2
        new_values, new_blobs = state.flatten(state.evaluate(points))
        # NaN counts as found, so that `replace` reports it.
        found = ~(new_values < level)
        moved = walkers[found]
        positions[moved], values[moved] = points[found], new_values[found]
        blobs[moved] = new_blobs[found]
        walkers, points, goals = walkers[~found], points[~found], goals[~found]
        if not len(walkers):
            break
    state.replace(positions, Evaluated(values, blobs))
