"""The work on a group that needs Python: custom proposals, and evaluating only the valid ones."""

from collections.abc import Callable

import numpy as np

from ensemble.engine.kernels.sweep import CUSTOM_PURPOSE, INVALID, lane_of
from ensemble.engine.workspace import Workspace
from ensemble.evaluation.evaluators import Evaluator
from sequince.arrays import backend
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


def propose_custom(move: EnsembleMove, work: Workspace, start: int, stop: int) -> None:
    """Call a custom move on host copies in slot order, which does not depend on storage order."""
    address = np.array(backend.to_numpy(work.stream))
    address[COUNTER + 3] += lane_of(CUSTOM_PURPOSE, start)
    # As 32-bit words the address has a fixed length, so that no two of them give one seed.
    rng = np.random.default_rng(address.astype("<u8").view("<u4"))
    dealt = backend.to_numpy(work.unwrapped[work.order])
    walkers, others = dealt[start:stop], np.concatenate([dealt[:start], dealt[stop:]])
    proposals, terms = checked_proposals(move, rng, walkers, others)
    work.proposals[: len(walkers)] = backend.from_numpy(proposals, work.proposals)
    work.log_hastings[: len(walkers)] = backend.from_numpy(terms, work.log_hastings)
