"""Sweeps as kernel launches, on any back end. Every array stays on the device.

The host chooses the moves, from its own copy of the stream. It reads one flag for each group, to
learn whether the proposals need compacting, unless the density has `batch_where`. Then a whole
sweep is a fixed list of launches, which the back end may capture and replay.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ensemble.engine.groups import Proposer, evaluate_valid, prepare_evaluation
from ensemble.engine.kernels.sweep import (
    CUSTOM,
    FAULT,
    INVALID,
    KIND,
    NUM_GROUPS,
    choose_moves,
    copy_row,
    tally,
)
from ensemble.engine.stages import (
    accept_group,
    deal_groups,
    group_bounds,
    propose_group,
    unwrap_walkers,
)
from ensemble.engine.workspace import History, Workspace
from ensemble.evaluation.evaluators import Evaluator
from sequince.arrays.backend import to_numpy
from sequince.kernels import Kernel, backend_for, is_on_host, launch, read_only

_SWEEPS_BETWEEN_CHECKS = 256


class LaunchDriver:
    def __init__(
        self, work: Workspace, proposers: Sequence[Proposer], period: int, evaluator: Evaluator
    ) -> None:
        self._work, self._period, self._evaluator = work, period, evaluator
        self._device = device = backend_for(work.positions)
        self._table = to_numpy(work.moves)
        self._tallies = device.asarray(np.zeros((len(proposers), len(work.order)), np.int32))
        # A device has no read-only views, so there a density is lent a copy of the proposals.
        self._lent = work.proposals if is_on_host(work.proposals) else work.proposals.copy()
        self._sweeps = [self._plan(index, each) for index, each in enumerate(proposers)]

    def advance(self, first: int, end: int, history: History, thin: int) -> None:
        work, recording = self._work, len(history.move_indices) > 0
        for start in range(first, end, _SWEEPS_BETWEEN_CHECKS):
            moves = self._next_moves(min(_SWEEPS_BETWEEN_CHECKS, end - start))
            for sweep, move in enumerate(moves, start):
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
            counts = self._tallies[move]
            self._work.attempts[move] += nsweeps * len(counts)
            self._work.acceptances[move] += counts.sum()
            counts[...] = 0

    def _next_moves(self, count: int) -> list[int]:
        moves = np.zeros(count, np.int64)
        if len(self._sweeps) > 1:
            status, stream = to_numpy(self._work.status), to_numpy(self._work.stream)
            launch(choose_moves, count, status, self._period, self._table, stream, moves)
        return moves.tolist()

    def _plan(self, index: int, proposer: Proposer) -> Callable[[], None]:
        """A function that makes one sweep with one move."""
        work, row = self._work, self._table[index]
        batch_where = self._evaluator.batch_where
        steps: list[Callable[[], object]] = []

        def add_launch(kernel: Kernel, size: int, arguments: tuple[Any, ...]) -> None:
            steps.append(self._device.prepare(kernel, size, *arguments))

        def sweep() -> None:
            for step in steps:
                step()

        deal_groups(add_launch, work, index)
        for group in range(int(row[NUM_GROUPS])):
            start, stop = group_bounds(row, group, len(work.order))
            size = stop - start
            unwrap_walkers(add_launch, work, start, stop)
            if row[KIND] == CUSTOM:
                steps.append(partial(proposer, work, start, stop))
            propose_group(add_launch, work, row, start, stop)
            if batch_where is None:
                steps.append(self._evaluation(index, size))
            else:
                if self._lent is not work.proposals:
                    add_launch(copy_row, size, (work.proposals, self._lent))
                points, mask = read_only(self._lent[:size]), read_only(work.valid[:size])
                steps.append(partial(batch_where, work.values[:size], points, mask))
            accept_group(add_launch, work, start, stop)
        add_launch(tally, len(work.order), (work.accepted, self._tallies[index]))
        return sweep if row[KIND] == CUSTOM or batch_where is None else self._device.capture(sweep)

    def _evaluation(self, move: int, size: int) -> Callable[[], object]:
        whole = prepare_evaluation(self._evaluator, self._work, move, size)
        compacted = partial(evaluate_valid, self._evaluator, self._work, move, size)
        return lambda: compacted() if self._work.status[INVALID] else whole()
