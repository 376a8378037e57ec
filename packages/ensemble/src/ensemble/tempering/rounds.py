"""One round of parallel tempering: sweeps and swaps on a fixed ladder.

Walkers move in coordinates where the prior is a standard normal. Each carries its log likelihood
and then its parameters as a blob, so that neither is computed twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from ensemble.engine.kernels.sweep import CUSTOM
from ensemble.engine.lockstep import LockstepDriver
from ensemble.engine.workspace import History, allocate_workspace
from ensemble.generators import CounterGenerator
from ensemble.moves import Move, MoveMixture, default_move
from ensemble.tempering import ladder
from ensemble.tempering.jumps import Jumps, fit_modes
from ensemble.tempering.search import calls_per_start, new_peaks
from sequince.arrays.arguments import require_memory
from sequince.arrays.types import HostArray
from sequince.errors import DensityError
from sequince.kernels import backend_for

Evaluate: TypeAlias = Callable[[HostArray], HostArray]
"""From points of shape (n, d) to their blobs, shape (n, 1 + d)."""

FIRST_LENGTH = 16
_DRAWS_AT_ONCE, _MOST_DRAWS = 512, 2**20
_FIRST_SEARCH, _SEARCH_SHARE, _MOST_START_NUMBERS = 128, 0.25, 2**22
_START, _FIT, _SWEEP = range(3)
_UNSEEN, _COOLING, _WARMING = range(3)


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
    thin: int
    betas: HostArray
    modes: dict[str, HostArray]
    walkers: Walkers
    history: History
    """The cold chain."""
    measures: HostArray
    """What `ladder.measure` gave at each sweep."""

    @property
    def sweep_count(self) -> int:
        """The sweeps of this round and the earlier ones, each half as long as the next."""
        return self.length - FIRST_LENGTH + self.walkers.done

    def export(self) -> dict[str, Any]:
        return vars(self) | {"walkers": self.walkers._asdict(), "history": self.history._asdict()}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        walkers, history = Walkers(**saved.pop("walkers")), History(**saved.pop("history"))
        return cls(**saved, walkers=walkers, history=history)


def _generator(rng: CounterGenerator) -> Callable[[int, int], np.random.Generator]:
    """A function from a purpose and a sweep number to a generator of their own."""
    key = rng.numpy().integers(2**32, size=4).tolist()
    return lambda purpose, sweep: np.random.default_rng([*key, purpose, sweep])


def first_round(rng: CounterGenerator, evaluate: Evaluate, nwalkers: int, ndim: int) -> Round:
    """Start every rung from prior draws whose likelihood is above zero."""
    generator, found = _generator(rng)(_START, 0), np.empty((0, 1 + 2 * ndim))
    for _ in range(_MOST_DRAWS // _DRAWS_AT_ONCE):
        draws = generator.standard_normal((_DRAWS_AT_ONCE, ndim))
        rows = np.hstack([draws, evaluate(draws)])
        if len(found := np.vstack([found, rows[rows[:, ndim] > -np.inf]])) >= nwalkers:
            break
    else:
        raise DensityError(
            f"log_likelihood is above -inf at only {len(found)} of {_MOST_DRAWS:,} prior draws, "
            f"and {nwalkers} walkers must start there. Narrow the prior to where it is."
        )
    betas = ladder.first_ladder(found[:, ndim])
    rungs = np.array([generator.permutation(found)[:nwalkers] for _ in betas])
    modes = fit_modes(found[:, :ndim], generator)
    return _round(FIRST_LENGTH, 1, betas, modes, rungs[..., :ndim], rungs[..., ndim:])


def next_round(rng: CounterGenerator, evaluate: Evaluate, last: Round, most_rows: int) -> Round:
    """A round of twice the length, with the ladder and the modes that `last` suggests."""
    rates = last.measures[last.length // 2 :, ladder.REJECTION].mean(axis=0)
    betas, length = ladder.tuned(last.betas, rates), 2 * last.length
    late, generator = slice(len(last.history.positions) // 2, None), _generator(rng)(_FIT, length)
    modes = fit_modes(np.concatenate(last.history.positions[late]), generator)
    # Each rung starts from the next colder one, where no likelihood is zero.
    source = np.searchsorted(last.betas, betas)
    positions, blobs = last.walkers.positions[source], last.walkers.blobs[source]
    _, nwalkers, ndim = positions.shape
    if length >= _FIRST_SEARCH:
        # Half of the starts are from the prior, and half from round the modes at every temperature.
        most = _MOST_START_NUMBERS / positions.size
        count = math.ceil(min(_SEARCH_SHARE * length / calls_per_start(ndim), most) / 2)
        jumps = Jumps(modes, betas)
        near = np.vstack([rung for _ in range(count) for rung in jumps.draw(generator, nwalkers)])
        starts = np.vstack([near, generator.standard_normal(near.shape)])
        known = fit_modes(np.concatenate(last.history.blobs[late, :, 1:]), generator)
        peaks, their_blobs = new_peaks(evaluate, known, starts, modes["means"], generator)
        # A round may start anywhere. Walkers that are put where there is no mass soon leave.
        count = min(len(peaks), nwalkers // 4)
        positions[-1, :count], blobs[-1, :count] = peaks[:count], their_blobs[:count]
    return _round(length, max(length // most_rows, 1), betas, modes, positions, blobs)


def _round(
    length: int,
    thin: int,
    betas: HostArray,
    modes: dict[str, HostArray],
    positions: HostArray,
    blobs: HostArray,
) -> Round:
    rows, nwalkers = length // thin, positions.shape[1]
    require_memory(
        rows * (positions[0].nbytes + blobs[0].nbytes + 9 * nwalkers) + 24 * length * len(betas),
        f"A round of {length:,} sweeps of {nwalkers:,} walkers",
        "Ask for fewer effective_samples or walkers.",
    )
    history = History(
        np.zeros((rows, *positions.shape[1:])),
        np.zeros((rows, nwalkers)),
        np.zeros((rows, nwalkers), bool),
        np.zeros((rows, *blobs.shape[1:])),
        np.zeros(rows, np.int64),
    )
    walkers = Walkers(positions, blobs, np.full(positions.shape[:2], _UNSEEN))
    return Round(
        length, thin, betas, modes, walkers, history, np.zeros((length, 3, len(betas) - 1))
    )


class _Jump(Move):
    """Stands for `Jumps` in the table of moves."""

    kind = CUSTOM

    def settings(self, ndim: int) -> tuple[float, ...]:
        return ()


def cycle_of_moves(nwalkers: int, ndim: int) -> MoveMixture:
    """A jump before each of the default moves."""
    moves = [
        each
        for move in default_move(nwalkers, ndim, adaptive=False).moves
        for each in (_Jump(), move)
    ]
    return MoveMixture(moves, [1] * len(moves), schedule="cycle")


class Sweeper:
    """Advances a round. The rungs above the prior's are ensembles that share each batch."""

    def __init__(self, rng: CounterGenerator, evaluate: Evaluate, current: Round) -> None:
        self._round, self._evaluate, self._generator = current, evaluate, _generator(rng)
        self._betas, self._jumps = current.betas[1:, None], Jumps(current.modes, current.betas[1:])
        nrungs, nwalkers, ndim = (positions := current.walkers.positions).shape
        moves, ids = cycle_of_moves(nwalkers, ndim), np.arange(nrungs * nwalkers)
        shared = 1 + ndim, moves.table(nwalkers, ndim), rng.stream()
        works = [
            allocate_workspace(backend_for(positions), walkers, own_ids, *shared)
            for walkers, own_ids in zip(positions[1:], np.split(ids, nrungs)[1:], strict=True)
        ]
        self._driver = LockstepDriver(works, moves.period, current.sweep_count)

    def sweep(self) -> None:
        """Move every walker, swap between every second pair of rungs, and record."""
        current, work, old = self._round, self._driver.work, self._round.walkers
        rng, first = self._generator(_SWEEP, current.sweep_count), old.done % 2
        work.positions[...], work.blobs[...] = old.positions[1:], old.blobs[1:]
        work.logdensities[...] = ladder.log_density(self._betas, work.positions, work.blobs)
        move = self._driver.sweep(lambda walkers: self._jumps.propose(rng, walkers), self._fill)
        # The prior's rung is redrawn only for the sweeps in which it swaps.
        hot = old.positions[0] if first else rng.standard_normal(old.positions[0].shape)
        positions = np.concatenate([hot[None], work.positions])
        blobs = np.concatenate([[old.blobs[0] if first else self._evaluate(hot)], work.blobs])
        current.measures[old.done] = ladder.measure(current.betas, blobs[..., 0])

        ratios = ladder.log_swap_ratios(current.betas, blobs[..., 0])[first::2]
        pairs, columns = np.nonzero(-rng.standard_exponential(ratios.shape) < ratios)
        lower, upper = (first + 2 * pairs, columns), (first + 2 * pairs + 1, columns)
        headings = old.headings.copy()
        for array in positions, blobs, headings:
            array[lower], array[upper] = array[upper], array[lower]
        trips = old.round_trips + int((headings[0] == _WARMING).sum())
        headings[0], headings[-1, headings[-1] == _COOLING] = _COOLING, _WARMING

        if (old.done + 1) % current.thin == 0:
            values = ladder.log_density(1.0, positions[-1], blobs[-1])
            latest = positions[-1], values, work.accepted[-1], blobs[-1], move
            for rows, row in zip(current.history, latest, strict=True):
                rows[old.done // current.thin] = row
        current.walkers = Walkers(positions, blobs, headings, old.done + 1, trips)

    def _fill(self, proposals: HostArray) -> tuple[HostArray, HostArray]:
        blobs = self._evaluate(np.concatenate(proposals)).reshape(*proposals.shape[:2], -1)
        return ladder.log_density(self._betas, proposals, blobs), blobs
