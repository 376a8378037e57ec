"""Sweeps on the CPU, in one compiled generator that yields whenever it needs Python.

Resuming a generator costs a fraction of a call with thirty arrays. With a Numba density it yields
only between sweeps, so that Ctrl-C works, and less often if they are quick.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.groups import Proposer, evaluate_valid, prepare_evaluation
from ensemble.engine.kernels.sweep import (
    CUSTOM,
    FAULT,
    INVALID,
    KIND,
    MOVE,
    NUM_GROUPS,
    START,
    STOP,
    SWEEP,
    choose_move,
)
from ensemble.engine.stages import (
    accept_group,
    deal_groups,
    group_bounds,
    propose_group,
    unwrap_walkers,
)
from ensemble.engine.workspace import History, Workspace, allocate_history
from ensemble.evaluation.evaluators import Evaluator
from ensemble.evaluation.native import call_address
from sequince.kernels.cpu import compile_for

# What the loop yields. Any other number asks for a whole group's values: it is the group's size,
# plus the move's index times the number of walkers.
_PAUSE, PROPOSE, _EVALUATE_VALID = -1, -2, -3
_QUICK_SECONDS, _QUICK_SWEEPS = 1e-3, 16


class CompiledDriver:
    def __init__(
        self, work: Workspace, proposers: Sequence[Proposer], period: int, evaluator: Evaluator
    ) -> None:
        pauses, no_history = _Pauses(), allocate_history(work, 0)
        # A journal must see every call.
        addresses = np.zeros_like(evaluator.addresses) if evaluator.journal else evaluator.addresses
        self._fixed = work, period, addresses, pauses.sweeps
        self._sweeps = compile_for(sweep_loop, *self._fixed, no_history, 0, 0, 1)
        self._handlers: dict[int, Callable[[], object]] = {
            _PAUSE: pauses.adjust,
            PROPOSE: partial(_propose, work, proposers),
            _EVALUATE_VALID: partial(_evaluate_valid, work, evaluator),
        }
        nwalkers = len(work.order)
        for index, num_groups in enumerate(work.moves[:, NUM_GROUPS].astype(int).tolist()):
            for size in {nwalkers // num_groups, -(-nwalkers // num_groups)}:
                evaluate = prepare_evaluation(evaluator, work, index, size)
                self._handlers[size + index * nwalkers] = evaluate

    def advance(self, first: int, end: int, history: History, thin: int) -> None:
        handlers = self._handlers
        for request in self._sweeps(*self._fixed, history, first, end, thin):
            handlers[request]()


class _Pauses:
    """How many sweeps the compiled loop makes before it lets Python hear a signal."""

    def __init__(self) -> None:
        self.sweeps, self._last = np.ones(1, np.int64), -np.inf

    def adjust(self) -> None:
        last, self._last = self._last, time.perf_counter()
        self.sweeps[0] = _QUICK_SWEEPS if self._last - last < _QUICK_SECONDS else 1


def _propose(work: Workspace, proposers: Sequence[Proposer]) -> None:
    proposers[work.status[MOVE]](work, work.status[START], work.status[STOP])


def _evaluate_valid(work: Workspace, evaluator: Evaluator) -> None:
    evaluate_valid(evaluator, work, work.status[MOVE], work.status[STOP] - work.status[START])


def sweep_loop(
    work: Workspace,
    period: int,
    addresses: Array,
    sweeps_per_pause: Array,
    history: History,
    first: int,
    end: int,
    thin: int,
) -> Iterator[int]:
    nwalkers = len(work.order)
    for sweep in range(first, end):
        move = choose_move(0, work.status[SWEEP], period, work.moves, work.stream)
        deal_groups(_launch, work, move)
        for group in range(int(work.moves[move, NUM_GROUPS])):
            start, stop = group_bounds(work.moves[move], group, nwalkers)
            work.status[START], work.status[STOP] = start, stop
            unwrap_walkers(_launch, work, start, stop)
            if work.moves[move, KIND] == CUSTOM:
                yield PROPOSE
            # Numba optimises a stage again for each function that wraps it, so none does.
            propose_group(_launch, work, work.moves[move], start, stop)
            if work.status[INVALID]:
                yield _EVALUATE_VALID
            elif not _evaluate(work.proposals, work.values, stop - start, addresses[move]):
                yield stop - start + move * nwalkers
            accept_group(_launch, work, start, stop, sweep == end - 1)
            if work.status[FAULT]:
                return
        _count(work, move)
        if len(history.move_indices) and (sweep + 1) % thin == 0:
            _record(work, history, sweep // thin)
        if addresses[move] and (sweep - first) % sweeps_per_pause[0] == 0:
            yield _PAUSE


def _launch(kernel: Any, size: int, arguments: tuple[Any, ...]) -> None:
    for item in range(size):
        kernel(item, *arguments)


def _evaluate(points: Array, values: Array, size: int, address: int) -> bool:
    """Whether the values are in. If a Numba density fails, Python repeats it to get the error."""
    return address != 0 and (
        call_address(address, points.ctypes.data, values.ctypes.data, size, points.shape[1]) != 0
    )


def _count(work: Workspace, move: int) -> None:
    total = 0
    for walker in range(len(work.accepted)):
        total += work.accepted[walker]
    work.attempts[move] += len(work.accepted)
    work.acceptances[move] += total


def _record(work: Workspace, history: History, row: int) -> None:
    _copy(work.positions, history.positions[row])
    _copy(work.logdensities, history.logdensities[row])
    _copy(work.accepted, history.accepted[row])
    _copy(work.blobs, history.blobs[row])
    history.move_indices[row] = work.status[MOVE]


def _copy(source: Array, target: Array) -> None:
    read, write = source.flat, target.flat
    for index in range(source.size):
        write[index] = read[index]
