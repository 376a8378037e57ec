"""Crank-Nicolson steps about a fit to the chain so far (Haario, Saksman and Tamminen, 2001).

An independent draw needs a fit to about d² points, which in many dimensions no ensemble has. Its
history soon does: a better fit allows longer steps, which give fresh points sooner.

A fit that had seen a walker would shrink the ensemble. So the walkers form fixed folds, and each
fold moves by the history of the others. Refits grow rarer and the step settles, which keeps the
target (Roberts and Rosenthal, 2007).
"""

from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ensemble.engine.groups import Proposer, adaptation_gain, group_generator, write_proposals
from ensemble.engine.workspace import Workspace
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray

NUM_FOLDS = 4
_TARGET_ACCEPTANCE = 0.25
_SWEEPS_PER_LOOK = 8
_PROOF_OF_FIT = 1.5
"""A step this many times the first takes a fit that is worth about twice the ensemble."""

Factor: TypeAlias = tuple[HostArray | slice, HostArray]
"""Some rows of a group, and a matrix F for which FᵀF is their covariance."""


class _Moments(NamedTuple):
    """For each fold: the number of points, their mean, and their sum of squares about it."""

    size: int
    mean: HostArray
    scatter: HostArray

    @classmethod
    def of(cls, points: HostArray) -> Self:
        offsets = points - (mean := points.mean(axis=1, keepdims=True))
        return cls(points.shape[1], mean, offsets.mT @ offsets)

    def merged(self, other: Self) -> Self:
        size, shift = self.size + other.size, other.mean - self.mean
        scatter = shift.mT * (self.size * other.size / size * shift)
        scatter += self.scatter
        scatter += other.scatter
        return type(self)(size, self.mean + other.size / size * shift, scatter)

    def of_other_folds(self) -> Self:
        rolled = [
            type(self)(self.size, np.roll(self.mean, k, 0), np.roll(self.scatter, k, 0))
            for k in range(1, NUM_FOLDS)
        ]
        return reduce(type(self).merged, rolled)


class AdaptiveCrankNicolson(Proposer):
    """Proposes for both groups at once, since no proposal depends on the present companions."""

    def __init__(self, step: float, freedom: float) -> None:
        self._first_step, self._freedom, self._sweeps_per_look = step, freedom, _SWEEPS_PER_LOOK
        self.learned = {"sweeps": 0, "step": step, "next_fit": 0, "windows": [], "fit": None}

    def __call__(self, work: Workspace, start: int, stop: int) -> None:
        order = to_numpy(work.order)
        if start == 0:
            with np.errstate(all="ignore"):
                self._proposed = self._propose_all(work)
        else:
            # Only here has a sweep of this move just been judged, if for half of the walkers.
            self._tune(to_numpy(work.acceptance_probabilities)[order[:start]].mean())
        rows = self._ranks[order[start:stop]]
        write_proposals(work, *(part[rows] for part in self._proposed))

    def lend(self) -> Self:
        """Serve a Hamiltonian move, whose trajectories give fresh points for every look."""
        self._sweeps_per_look = 1
        return self

    def factors_for(self, work: Workspace, start: int, stop: int) -> list[Factor]:
        """The fit of each fold in a group; or none, until a longer step shows it to be good."""
        if self.learned["step"] < min(_PROOF_OF_FIT * self._first_step, 1):
            return []
        ranks = np.argsort(to_numpy(work.by_id))
        folds = ranks[to_numpy(work.order)[start:stop]] // -(-len(ranks) // NUM_FOLDS)
        colours = self.learned["fit"][1] if self.learned["fit"] else []
        return [(np.flatnonzero(folds == fold), colour) for fold, colour in enumerate(colours)]

    def _propose_all(self, work: Workspace) -> tuple[HostArray, HostArray]:
        """The same step as the kernel `crank_nicolson`, in order of the walkers' IDs."""
        by_id, ndim = to_numpy(work.by_id), work.positions.shape[1]
        self._ranks = np.argsort(by_id)
        # Copies of the last walker fill the last fold.
        members = by_id.take(np.arange(len(by_id) + -len(by_id) % NUM_FOLDS), mode="clip")
        points = np.asarray(to_numpy(work.positions)[members], float).reshape(NUM_FOLDS, -1, ndim)
        self._learn(points)
        if self.learned["fit"] is None:
            return points.reshape(-1, ndim), np.full(len(members), np.nan)
        (mean, colour, whiten), step = self.learned["fit"], self.learned["step"]
        rng, freedom = group_generator(work, 0), self._freedom
        white = (points - mean) @ whiten
        before = np.vecdot(white, white)
        variates = rng.standard_gamma((freedom + ndim) / 2, before.shape)
        noise = rng.standard_normal(white.shape)
        noise *= step * np.sqrt(0.5 * (freedom + before) / variates)[..., None]
        white *= np.sqrt(1 - step * step)
        white += noise
        growth = (np.vecdot(white, white) - before) / (freedom + before)
        proposals = white @ colour
        proposals += mean
        return proposals.reshape(-1, ndim), 0.5 * (freedom + ndim) * np.log1p(growth).ravel()

    def _learn(self, points: HostArray) -> None:
        sweeps, windows = self.learned["sweeps"], self.learned["windows"]
        changes: dict[str, Any] = {"sweeps": sweeps + 1}
        if sweeps % self._sweeps_per_look == 0:
            windows, latest = [_Moments(*window) for window in windows], _Moments.of(points)
            # A window opens at each power of two, and two are kept, so that burn-in is forgotten.
            if sweeps & (sweeps - 1) == 0:
                windows = [*windows[-1:], latest]
            else:
                windows[-1] = windows[-1].merged(latest)
            changes["windows"] = [tuple(window) for window in windows]
            if sweeps >= self.learned["next_fit"]:
                changes["next_fit"] = sweeps + max(sweeps // 8, points.shape[2] // 2)
                with suppress(np.linalg.LinAlgError):
                    changes["fit"] = _fit(reduce(_Moments.merged, windows).of_other_folds())
        self.learned = self.learned | changes

    def _tune(self, acceptance: float) -> None:
        gain = adaptation_gain(self.learned["sweeps"])
        step = self.learned["step"] * np.exp(gain * (acceptance - _TARGET_ACCEPTANCE))
        self.learned = self.learned | {"step": float(min(step, 1))}


def _fit(moments: _Moments) -> tuple[HostArray, HostArray, HostArray]:
    """The mean, the matrix that takes white rows to the covariance, and its inverse."""
    # Without its units the factor inverts accurately.
    units = np.sqrt(moments.scatter.diagonal(axis1=1, axis2=2))[:, None]
    factor = np.linalg.cholesky(moments.scatter / (units * units.mT), upper=True)
    if not np.isfinite(factor).all():
        raise np.linalg.LinAlgError
    units = units / np.sqrt(moments.size - 1)
    parts = moments.mean, factor * units, np.linalg.inv(factor) / units.mT
    return parts[0], np.ascontiguousarray(parts[1]), np.ascontiguousarray(parts[2])
