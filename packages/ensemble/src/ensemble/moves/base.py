"""What every move provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.alone import propose_alone
from ensemble.engine.groups import CustomProposer, Proposer
from ensemble.engine.kernels import sweep
from sequince.arrays.arguments import require_count
from sequince.model.gradients import ValueAndGradient


class Move(ABC):
    """How the walkers of one group are proposed, given the frozen others."""

    kind: ClassVar[int]
    num_groups: int = 2

    def min_walkers(self, ndim: int) -> int:
        """The fewest walkers with which the move works in `ndim` dimensions."""
        return max(2 * ndim, 4, self.num_groups)

    @abstractmethod
    def settings(self, ndim: int) -> tuple[float, ...]:
        """The numbers that the proposal kernel reads."""

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Propose once, outside a sweep, so that the move can be an SMC pipeline's mutation."""
        return propose_alone(self.row(np.shape(walkers)[-1]), rng, walkers, others)

    def proposer(self, nwalkers: int, ndim: int, gradient: ValueAndGradient | None) -> Proposer:
        """What proposes for one ensemble, if the move has no kernel."""
        return CustomProposer(self)

    def row(self, ndim: int) -> Array:
        """The move as the kernels read it."""
        row, settings = np.zeros(sweep.NUM_COLUMNS), self.settings(ndim)
        row[sweep.KIND] = self.kind
        row[sweep.NUM_GROUPS] = require_count("num_groups", self.num_groups, 2)
        row[sweep.SETTINGS : sweep.SETTINGS + len(settings)] = settings
        return row


class CustomMove(Move):
    """The base of a move of your own. Write `propose` in NumPy.

    You may also override `num_groups` and `min_walkers`.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> class Jitter(ensemble.CustomMove):
        ...     def propose(self, rng, walkers, others):
        ...         return walkers + others.std(axis=0) * rng.standard_normal(walkers.shape), 0.0
        >>> ensemble.step(ensemble.initialize(0, logdensity, start, move=Jitter()))
        EnsembleState(16 walkers, 2 coordinates, 1 sweeps)
    """

    kind = sweep.CUSTOM

    @abstractmethod
    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Propose a point for each walker, from that walker and `others` alone.

        Args:
            rng: The source of all the move's randomness.
            walkers: Shape (n, d), the group that is being updated.
            others: Shape (m, d), the rest of the ensemble.

        Returns:
            The proposals y, shape (n, d), and log q(x | y) - log q(y | x), shape (n,) or a number.
            A proposal or a term that is not finite is a rejection.
        """

    def settings(self, ndim: int) -> tuple[float, ...]:
        return ()
