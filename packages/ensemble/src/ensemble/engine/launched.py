"""Sweeps as kernel launches, on any back end. Every array stays on the device.

The host chooses the moves, from its own copy of the stream. It reads one flag for each group, to
learn whether the proposals need compacting, unless the density has `batch_where`. Then a whole
sweep is a fixed list of launches, which the back end may capture and replay.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ensemble.engine.groups import evaluate_valid, prepare_evaluation, propose_custom
from ensemble.engine.kernels.sweep import FAULT, INVALID, choose_moves
from ensemble.engine.stages import accept_group, deal_groups, group_bounds, propose_group
from ensemble.engine.workspace import History, Workspace
from ensemble.evaluation.executors import Evaluator
from ensemble.moves import CustomMove, MoveMixture
from sequince.arrays.backend import Array, to_numpy
from sequince.kernels import Backend, Kernel, launch, read_only

_SWEEPS_BETWEEN_CHECKS = 256


class LaunchDriver:
    def __init__(
        self, device: Backend, work: Workspace, mixture: MoveMixture, evaluator: Evaluator
    ) -> None:
        self._device, self._work, self._mixture, self._evaluator = device, work, mixture, evaluator
        self._table = to_numpy(work.moves)
        # Each walker counts its own acceptances, so that a sweep needs no sum over the walkers.
        self._tallies = device.empty((len(mixture.moves), len(work.order)), np.int32)
        self._tallies[...] = 0
        self._sweeps = [self._plan(index) for index in range(len(mixture.moves))]

    def advance(self, nsweeps: int, history: History, thin: int) -> None:
        work, recording = self._work, len(history.move_indices) > 0
        for first in range(0, nsweeps, _SWEEPS_BETWEEN_CHECKS):
            moves = self._next_moves(min(_SWEEPS_BETWEEN_CHECKS, nsweeps - first))
            for sweep, move in enumerate(moves, first):
                self._sweeps[move]()
                if recording and (sweep + 1) % thin == 0:
                    latest = work.positions, work.logdensities, work.accepted, work.blobs, move
                    for rows, row in zip(history, latest, strict=True):
                        rows[sweep // thin] = row
            self._count(moves)
            if work.status[FAULT]:
                return

    def _count(self, moves: list[int]) -> None:
        for move, nsweeps in Counter(moves).items():
            tally = self._tallies[move]
            self._work.attempts[move] += nsweeps * len(tally)
            self._work.acceptances[move] += tally.sum()
            tally[...] = 0

    def _next_moves(self, count: int) -> list[int]:
        moves = np.zeros(count, np.int64)
        if len(self._sweeps) > 1:
            status, stream = to_numpy(self._work.status), to_numpy(self._work.stream)
            launch(choose_moves, count, status, self._mixture.period, self._table, stream, moves)
        return moves.tolist()

    def _plan(self, index: int) -> Callable[[], None]:
        """A function that makes one sweep with one move."""
        work, move, row = self._work, self._mixture.moves[index], self._table[index]
        steps: list[Callable[[], object]] = []

        def add_launch(kernel: Kernel, size: int, arguments: tuple[Any, ...]) -> None:
            steps.append(self._device.prepare(kernel, size, *arguments))

        def sweep() -> None:
            for step in steps:
                step()

        deal_groups(add_launch, work, index)
        for group in range(move.num_groups):
            start, stop = group_bounds(row, group, len(work.order))
            if isinstance(move, CustomMove):
                steps.append(partial(propose_custom, move, work, start, stop))
            propose_group(add_launch, work, row, start, stop)
            steps.append(self._evaluation(index, stop - start))
            accept_group(add_launch, work, start, stop)
        add_launch(_tally, len(work.order), (work.accepted, self._tallies[index]))
        needs_host = isinstance(move, CustomMove) or self._evaluator.density.batch_where is None
        return sweep if needs_host else self._device.capture(sweep)

    def _evaluation(self, move: int, size: int) -> Callable[[], object]:
        work, evaluator = self._work, self._evaluator
        if (batch_where := evaluator.density.batch_where) is not None:
            points, mask = read_only(work.proposals[:size]), read_only(work.valid[:size])
            return partial(batch_where, work.values[:size], points, mask)
        whole = prepare_evaluation(evaluator, work, move, size)
        compacted = partial(evaluate_valid, evaluator, work, move, size)
        return lambda: compacted() if work.status[INVALID] else whole()


def _tally(walker: int, accepted: Array, tally: Array) -> None:
    if accepted[walker]:
        tally[walker] += 1
