"""Sweeps of several ensembles at once, on the CPU."""

from collections.abc import Callable, Sequence

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.compiled import PROPOSE, sweep_loop
from ensemble.engine.kernels.sweep import BLOCKS_PER_SWEEP, MOVE, START, STOP, SWEEP
from ensemble.engine.workspace import Workspace, allocate_history
from sequince.kernels.cpu import compile_for
from sequince.kernels.random import COUNTER


class LockstepDriver:
    """Sweeps of several ensembles with one cycle of moves, whose groups are evaluated as one batch.

    Each runs the same compiled loop as a lone ensemble, on its own slice of `work`.
    """

    def __init__(self, works: Sequence[Workspace], period: int, first_sweep: int) -> None:
        stacked = Workspace(*map(np.stack, zip(*works, strict=True)))
        self.work = work = stacked._replace(unwrapped=stacked.positions)
        """The ensembles' arrays, stacked along a new first axis."""
        work.status[:, SWEEP], work.stream[:, COUNTER] = first_sweep, first_sweep * BLOCKS_PER_SWEEP
        no_addresses = np.zeros(work.moves.shape[1], np.int64)
        rest = period, no_addresses, np.ones(1, np.int64), allocate_history(works[0], 0), 1, 1
        self._arguments = [(Workspace(*arrays), *rest) for arrays in zip(*work, strict=True)]
        self._sweeps = compile_for(sweep_loop, *self._arguments[0])

    def sweep(
        self,
        propose: Callable[[Array], tuple[Array, Array]],
        evaluate: Callable[[Array], tuple[Array, Array]],
    ) -> int:
        """Make one sweep, and return the index of its move.

        Both functions take shape (ensemble, walker, d). `propose` stands for any custom move, and
        returns proposals and Hastings terms. `evaluate` returns values and blobs. An invalid
        proposal is evaluated as the origin, and rejected.
        """
        work, status = self.work, self.work.status[0]
        for requests in zip(*(self._sweeps(*each) for each in self._arguments), strict=True):
            size = status[STOP] - status[START]
            if requests[0] == PROPOSE:
                group = work.order[:, status[START] : status[STOP]]
                walkers = work.positions[np.arange(len(group))[:, None], group]
                work.proposals[:, :size], work.log_hastings[:, :size] = propose(walkers)
            else:
                points = np.where(work.valid[:, :size, None], work.proposals[:, :size], 0)
                work.values[:, :size], work.proposal_blobs[:, :size] = evaluate(points)
        return int(status[MOVE])
