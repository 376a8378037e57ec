"""Several moves, taken in turn or at random."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ensemble.arrays import Array
from ensemble.engine.adaptive import AdaptiveCrankNicolson
from ensemble.engine.groups import Proposer
from ensemble.engine.hamiltonian import Hamiltonian
from ensemble.engine.kernels import sweep
from ensemble.moves.base import Move
from sequince.arrays.arguments import choose
from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError
from sequince.model.gradients import ValueAndGradient


@dataclass(frozen=True, init=False)
class MoveMixture:
    """Several moves, of which each sweep uses one. The weights never adapt.

    Args:
        moves: The moves, none of them a mixture.
        weights: One for each move, in any scale.
        schedule: "random" draws a move by weight. "cycle" takes them in turn, each as many times
            as its weight, which must be whole.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> moves = [ensemble.StretchMove(), ensemble.DEMove()]
        >>> cycle = ensemble.MoveMixture(moves, [2, 1], schedule="cycle")
        >>> ensemble.sample(ensemble.initialize(0, logdensity, start, move=cycle), 6).move_indices
        array([0, 0, 1, 0, 0, 1])
    """

    moves: tuple[Move, ...]
    weights: tuple[float, ...]
    schedule: str

    def __init__(
        self, moves: Iterable[Move], weights: ArrayLike, *, schedule: str = "random"
    ) -> None:
        cyclic = choose("schedule", schedule, {"random": False, "cycle": True})
        members = tuple(moves) if isinstance(moves, Iterable) else ()
        if not members or not all(isinstance(move, Move) for move in members):
            raise ArgumentError(
                f"moves must be a list of one or more moves, none of them a mixture; got {moves!r}."
            )
        given = np.asarray(as_float_array(weights, "weights"), float)
        if given.shape != (len(members),):
            raise ArgumentError(f"There must be one weight for each move; got {weights!r}.")
        if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
            raise ArgumentError(
                f"weights must be finite and not negative, and not all zero; got {weights!r}."
            )
        if cyclic and ((given % 1).any() or given.max() > 2**53 / len(given)):
            raise ArgumentError(
                f"A cycle needs whole weights, with a sum below 2**53; got {weights!r}."
            )
        self.__dict__.update(moves=members, weights=tuple(given.tolist()), schedule=schedule)

    @property
    def period(self) -> int:
        """The length of the cycle, or 0 for a random schedule."""
        return int(sum(self.weights)) if self.schedule == "cycle" else 0

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Propose with one move, drawn by weight: outside a sweep, a cycle has no phase."""
        shares = np.divide(self.weights, max(self.weights))
        move = self.moves[rng.choice(len(shares), p=shares / shares.sum())]
        return move.propose(rng, walkers, others)

    def proposers(
        self, nwalkers: int, ndim: int, gradient: ValueAndGradient | None
    ) -> list[Proposer]:
        """One for each move, for one ensemble. Trajectories may borrow the fit to its history."""
        made = [move.proposer(nwalkers, ndim, gradient) for move in self.moves]
        for borrower, lender in itertools.product(made, made):
            if isinstance(borrower, Hamiltonian) and isinstance(lender, AdaptiveCrankNicolson):
                borrower.history = lender.lend()
        return made

    def table(self, nwalkers: int, ndim: int) -> Array:
        """A row for each move, as the kernels read it. Too few walkers is an error."""
        table = np.array([move.row(ndim) for move in self.moves])
        for move in self.moves:
            if nwalkers < (needed := max(move.min_walkers(ndim), move.num_groups)):
                raise ArgumentError(
                    f"{type(move).__name__} needs at least {needed} walkers in {ndim} dimensions; "
                    f"got {nwalkers}. Positions have shape (walker, coordinate)."
                )
        totals = np.cumsum(np.divide(self.weights, 1 if self.period else max(self.weights)))
        table[:, sweep.THRESHOLD] = totals if self.period else totals / totals[-1]
        return table


def as_mixture(move: object) -> MoveMixture:
    if not isinstance(move, Move | MoveMixture):
        raise ArgumentError(
            f"move must be a move, such as StretchMove(), or a MoveMixture; got {move!r}."
        )
    return move if isinstance(move, MoveMixture) else MoveMixture([move], [1])
