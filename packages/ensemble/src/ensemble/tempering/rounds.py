"""A round of parallel tempering, in which nothing adapts, and the tuning between two rounds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.workspace import History
from ensemble.generators import CounterGenerator
from ensemble.tempering import kernels, ladder
from ensemble.tempering.likelihood import Likelihood, log_density
from ensemble.tempering.mixtures import Mixtures, mixtures_for
from ensemble.tempering.peaks import Peaks
from ensemble.tempering.search import search
from sequince.arrays.arguments import require_memory
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.errors import DensityError

FIRST_LENGTH, SHORTEST_LAST_ROUND = 16, 256
_MOST_EXTENSION = 4
_DRAWS_AT_ONCE, _MOST_DRAWS = 512, 2**20
_POINTS_PER_SWEEP, _POINTS_RANGE, _POINTS_PER_DIMENSION = 8, (768, 6144), 150
_JUMP_SHARE_RANGE = 0.2, 0.9
_TUNING_PURPOSE = 6


class Walkers(NamedTuple):
    """The walkers after `done` sweeps of a round. Arrays have axes (rung, walker, ...)."""

    positions: HostArray
    blobs: HostArray
    headings: HostArray
    """Whether each is on its way from the prior, or back to it from the posterior."""
    done: int = 0
    round_trips: int = 0


@dataclass
class Round:
    """All that a run is. A sweep replaces `walkers` last, so an interrupted one leaves no trace."""

    length: int
    """Its least number of sweeps. It may go on for as many as `measures` has rows."""
    thin: int
    earlier_sweeps: int
    betas: HostArray
    jump_shares: HostArray
    """For each rung, the probability that a walker proposes an independent draw."""
    peaks: Peaks
    mixtures: Mixtures
    walkers: Walkers
    history: History
    """The cold chain."""
    measures: HostArray
    """What the kernel `measure` gave at each sweep."""
    snapshots: HostArray
    """Every rung's log likelihoods and positions at some late sweeps, for the next round's fit."""
    num_calls: int = 0
    """The likelihood's calls in all rounds so far."""

    @property
    def sweep_count(self) -> int:
        return self.earlier_sweeps + self.walkers.done

    def export(self) -> dict[str, Any]:
        return vars(self) | {name: getattr(self, name)._asdict() for name in _RECORDS}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        if "modes" in saved:
            saved = _from_one_mixture(saved)
        return cls(**saved | {name: kind(**saved[name]) for name, kind in _RECORDS.items()})


_RECORDS = {"peaks": Peaks, "mixtures": Mixtures, "walkers": Walkers, "history": History}


def _from_one_mixture(saved: dict[str, Any]) -> dict[str, Any]:
    """Earlier files have one mixture for all rungs, and rounds that are never extended."""
    positions, blobs = saved["walkers"]["positions"], saved["walkers"]["blobs"]
    modes = saved.pop("modes")
    return saved | {
        "earlier_sweeps": saved["length"] - FIRST_LENGTH,
        "jump_shares": np.full(len(positions), 0.5),
        "measures": np.pad(saved["measures"], [(0, 0), (0, 1), (0, 0)]),
        "peaks": Peaks.none(positions.shape[2])._asdict(),
        "mixtures": {name: np.array([part] * len(positions)) for name, part in modes.items()},
        "snapshots": np.dstack([blobs[..., :1], positions])[None],
    }


class Planner(NamedTuple):
    """Sets up each round, on the host."""

    rng: CounterGenerator
    evaluate: Likelihood
    nwalkers: int
    search_draws: int
    most_rows: int

    def first_round(self) -> Round:
        """Start every rung from prior draws whose likelihood is above zero."""
        rng, ndim = self.generator(0), self.evaluate.prior.ndim
        # Even the shortest ladder keeps some fifty copies of the walkers in its first round.
        require_memory(400 * ndim * self.nwalkers, f"{self.nwalkers:,} walkers", "Ask for fewer.")
        found: list[HostArray] = []
        most = max(_MOST_DRAWS, 2 * self.nwalkers)
        for _ in range(most // _DRAWS_AT_ONCE):
            draws = rng.standard_normal((_DRAWS_AT_ONCE, ndim))
            rows = np.hstack([draws, self.evaluate(draws)])
            found.extend(rows[rows[:, ndim] > -np.inf])
            if len(found) >= self.nwalkers:
                break
        else:
            raise DensityError(
                f"log_likelihood is above -inf at only {len(found)} of {most:,} prior "
                f"draws, and {self.nwalkers} walkers must start there. Narrow the prior to where "
                "it is."
            )
        points, blobs = np.hsplit(np.array(found), [ndim])
        betas, size = ladder.first_ladder(blobs[:, 0]), self._draws(FIRST_LENGTH)
        peaks = search(self.evaluate, Peaks.none(ndim), (points, blobs), size, rng)
        # The prior's own draws stand for both ends of a ladder, with weights that favour neither.
        rows = np.array([np.c_[np.zeros(len(points)), points]] * 2)
        mixtures = mixtures_for(betas, peaks, np.array([0.0, 1.0]), rows, rng)
        chosen = np.array([rng.permutation(len(points))[: self.nwalkers] for _ in betas])
        plan = betas, np.full(len(betas), 0.5), peaks, mixtures
        return self._round(FIRST_LENGTH, 0, plan, points[chosen], blobs[chosen])

    def next_round(self, last: Round) -> Round:
        """A round of twice the length, with the ladder and the mixtures that `last` suggests."""
        done, length = last.walkers.done, 2 * last.length
        rates = last.measures[done // 2 : done, [kernels.REJECTION, kernels.JUMPED]].mean(axis=0)
        betas, rng = ladder.tuned(last.betas, rates[0]), self.generator(length)
        # Jumps go farthest, but only local moves free a walker from where the mixture is thin.
        success = np.interp(betas, last.betas[1:], rates[1] / last.jump_shares[1:])
        shares = np.clip(1.2 * np.sqrt(success), *_JUMP_SHARE_RANGE)
        late = slice(done // last.thin // 4, done // last.thin)
        cold = (
            np.concatenate(last.history.positions[late]),
            np.concatenate(last.history.blobs[late]),
        )
        peaks = search(self.evaluate, last.peaks, cold, self._draws(length), rng)
        mixtures = mixtures_for(betas, peaks, last.betas, np.hstack([*last.snapshots]), rng)
        # Each rung starts from the next colder one, where no likelihood is zero.
        source = np.searchsorted(last.betas, betas)
        walkers = last.walkers.positions[source], last.walkers.blobs[source]
        return self._round(length, last.sweep_count, (betas, shares, peaks, mixtures), *walkers)

    def generator(self, length: int) -> np.random.Generator:
        """The stream for planning the round of this length. Shorter ones serve the set-up."""
        return self.rng.partition(_TUNING_PURPOSE).partition(length.bit_length()).numpy()

    def _draws(self, length: int) -> int:
        """They add up to about `search_draws` by the first round that may be the last."""
        share = min(length, SHORTEST_LAST_ROUND) / (2 * SHORTEST_LAST_ROUND)
        return math.ceil(self.search_draws * share)

    def _round(
        self,
        length: int,
        earlier_sweeps: int,
        plan: tuple[HostArray, HostArray, Peaks, Mixtures],
        positions: HostArray,
        blobs: HostArray,
    ) -> Round:
        nrungs, nwalkers, ndim = positions.shape
        room = length * (_MOST_EXTENSION if length >= SHORTEST_LAST_ROUND else 1)
        thin = 1 << max((room // self.most_rows).bit_length() - 1, 0)
        # A posterior that needs long rounds has a shape that is worth a finer fit.
        points = max(
            np.clip(_POINTS_PER_SWEEP * length, *_POINTS_RANGE), _POINTS_PER_DIMENSION * ndim
        )
        rows, count = room // thin, min(math.ceil(points / nwalkers), length // 2)
        require_memory(
            rows * (positions[0].nbytes + blobs[0].nbytes + 9 * nwalkers)
            + 32 * room * nrungs
            + (8 + 2 * count) * positions.nbytes,
            f"A round of {room:,} sweeps of {nwalkers:,} walkers on each of {nrungs} rungs",
            "Ask for fewer effective_samples or walkers.",
        )
        history = History(
            np.zeros((rows, nwalkers, ndim)),
            np.zeros((rows, nwalkers)),
            np.zeros((rows, nwalkers), bool),
            np.zeros((rows, *blobs.shape[1:])),
            np.zeros(rows, np.int64),
        )
        walkers = Walkers(positions, blobs, np.full((nrungs, nwalkers), kernels.UNSEEN))
        measures = np.zeros((room, kernels.NUM_MEASURES, nrungs - 1))
        snapshots = np.zeros((count, nrungs, nwalkers, 1 + ndim))
        return Round(length, thin, earlier_sweeps, *plan, walkers, history, measures, snapshots)


class Sweeper:
    """Advances a round on the likelihood's device, and keeps its record on the host."""

    def __init__(self, rng: CounterGenerator, evaluate: Likelihood, current: Round) -> None:
        self._round, self._evaluate, device = current, evaluate, evaluate.device
        nrungs, nwalkers, ndim = current.walkers.positions.shape
        size, trips = nrungs * nwalkers, np.zeros(nwalkers, np.int64)
        trips[0] = current.walkers.round_trips

        def place(*arrays: HostArray) -> list[Array]:
            return [device.asarray(array.copy()) for array in arrays]

        positions, blobs, headings, trips = place(*current.walkers[:3], trips)
        clock, stream, betas = place(np.zeros(1, np.int64), rng.stream(), current.betas)
        moves = place(current.jump_shares, *current.mixtures.for_kernels())
        shares, noise, proposals, new_blobs, thresholds = (
            device.empty((size, *shape), float)
            for shape in (moves[1].shape[1:], (3, ndim), (ndim,), blobs.shape[2:], ())
        )
        jumps, accepted = (device.empty((nrungs, nwalkers), bool) for _ in range(2))
        measures = device.empty(current.measures.shape[1:], float)
        drawn, walkers = (clock, stream), (positions, blobs)
        outputs = shares, noise, proposals, thresholds, jumps
        proposed = proposals, new_blobs, thresholds
        self._steps = (
            device.prepare(kernels.propose, size, *drawn, positions, *moves, *outputs),
            lambda: evaluate.fill(proposals, new_blobs),
            device.prepare(kernels.accept, size, betas, *proposed, *walkers, accepted),
            device.prepare(kernels.measure, nrungs - 1, betas, blobs, jumps, accepted, measures),
            device.prepare(kernels.swap, nwalkers, *drawn, betas, *walkers, headings, trips),
        )
        self._clock, self._outcome = clock, (positions, blobs, headings, trips, accepted, measures)

    def sweep(self) -> None:
        current, done = self._round, self._round.walkers.done
        with self._evaluate.device.active():
            self._clock[0] = current.sweep_count
            for step in self._steps:
                step()
            positions, blobs, headings, trips, accepted, current.measures[done] = (
                np.array(to_numpy(array)) for array in self._outcome
            )
        if (done + 1) % current.thin == 0:
            latest = positions[-1], log_density(positions[-1], blobs[-1]), accepted[-1], blobs[-1]
            for rows, row in zip(current.history[:4], latest, strict=True):
                rows[done // current.thin] = row
        count = len(current.snapshots)
        slot, rest = divmod(done + 1, max(current.length * 3 // 4 // count, 1))
        if not rest:
            snapshot = current.snapshots[slot % count]
            snapshot[..., 0], snapshot[..., 1:] = blobs[..., 0], positions
        current.walkers = Walkers(positions, blobs, headings, done + 1, int(trips.sum()))
