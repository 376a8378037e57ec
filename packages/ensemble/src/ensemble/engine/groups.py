"""The work on a group that needs Python: proposals in NumPy, and evaluating only the valid ones."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ensemble.engine.kernels.sweep import CUSTOM_PURPOSE, INVALID, lane_of
from ensemble.engine.workspace import Workspace
from ensemble.evaluation.evaluators import Evaluator
from sequince.arrays import backend
from sequince.arrays.types import HostArray
from sequince.kernels import read_only
from sequince.kernels.random import COUNTER
from sequince.proposals.moves import EnsembleMove, checked_proposals


def prepare_evaluation(
    evaluator: Evaluator, work: Workspace, move: int, size: int
) -> Callable[[], object]:
    """A function that evaluates all of a group's proposals, with no copy."""
    points = read_only(work.proposals[:size])
    return evaluator.prepare(move, points, work.values[:size], work.proposal_blobs[:size])


def evaluate_valid(evaluator: Evaluator, work: Workspace, move: int, size: int) -> None:
    """Compact the valid proposals on their device, and evaluate those alone."""
    work.status[INVALID] = 0
    (rows,) = work.valid[:size].nonzero()
    if len(rows):
        values, blobs = work.values[rows], work.proposal_blobs[rows]
        evaluator.prepare(move, read_only(work.proposals[rows]), values, blobs)()
        work.values[rows], work.proposal_blobs[rows] = values, blobs


class Proposer(Protocol):
    """Writes the proposals of a move that has no kernel, for one ensemble."""

    learned: dict[str, Any]
    """What it has adapted, as plain data. Saving needs no copy, since it is only ever replaced."""

    def __call__(self, work: Workspace, start: int, stop: int) -> None: ...


class CustomProposer(Proposer):
    def __init__(self, move: EnsembleMove) -> None:
        self._move, self.learned = move, {}

    def __call__(self, work: Workspace, start: int, stop: int) -> None:
        rng, walkers = group_generator(work, start), split_walkers(work, start, stop)
        write_proposals(work, *checked_proposals(self._move, rng, *walkers))


def group_generator(work: Workspace, start: int) -> np.random.Generator:
    address = np.array(backend.to_numpy(work.stream))
    address[COUNTER + 3] += lane_of(CUSTOM_PURPOSE, start)
    # As 32-bit words the address has a fixed length, so that no two of them give one seed.
    return np.random.default_rng(address.astype("<u8").view("<u4"))


def split_walkers(work: Workspace, start: int, stop: int) -> tuple[HostArray, HostArray]:
    """Host copies of the group and the rest, in slot order, which storage order does not affect."""
    dealt = backend.to_numpy(work.unwrapped[work.order])
    return dealt[start:stop], np.concatenate([dealt[:start], dealt[stop:]])


def write_proposals(work: Workspace, proposals: HostArray, terms: HostArray) -> None:
    work.proposals[: len(terms)] = backend.from_numpy(proposals, work.proposals)
    work.log_hastings[: len(terms)] = backend.from_numpy(terms, work.log_hastings)


def adaptation_gain(updates: int) -> float:
    """A Robbins-Monro gain: large enough at first to mend any start, and falling to zero."""
    return float((1 + updates / 16) ** -0.75)
