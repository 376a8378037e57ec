"""The moves and their settings. The arithmetic is in `ensemble.engine.kernels.proposals`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from ensemble.engine.alone import propose_alone
from ensemble.engine.kernels import sweep
from sequince.arrays.arguments import choose, require_between, require_count
from sequince.arrays.backend import Array
from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError


class Move(ABC):
    """How the walkers of one group are proposed, given the frozen others."""

    kind: ClassVar[int]
    num_groups: int = 2

    def min_walkers(self, ndim: int) -> int:
        return max(2 * ndim, 4, self.num_groups)

    @abstractmethod
    def settings(self, ndim: int) -> tuple[float, ...]:
        """The numbers that the proposal kernel reads."""

    def propose(self, rng: np.random.Generator, walkers: Array, others: Array) -> tuple[Any, Any]:
        """The core's `EnsembleMove`, by which this can be the mutation of an SMC pipeline."""
        return propose_alone(self.row(np.shape(walkers)[-1]), rng, walkers, others)

    def row(self, ndim: int) -> Array:
        """The move as the kernels read it."""
        row, settings = np.zeros(sweep.NUM_COLUMNS), self.settings(ndim)
        row[sweep.KIND] = self.kind
        row[sweep.NUM_GROUPS] = require_count("num_groups", self.num_groups, 2)
        row[sweep.SETTINGS : sweep.SETTINGS + len(settings)] = settings
        return row


class CustomMove(Move):
    """Subclass this, and write `propose` in NumPy, for a move of your own."""

    kind = sweep.CUSTOM

    @abstractmethod
    def propose(self, rng: np.random.Generator, walkers: Array, others: Array) -> tuple[Any, Any]:
        """See `sequince.proposals.moves.EnsembleMove`."""

    def settings(self, ndim: int) -> tuple[float, ...]:
        return ()


def _set_number(
    move: Move, name: str, low: float, high: float = math.inf, *, closed: bool = False
) -> None:
    value = require_between(name, getattr(move, name), low, high, closed=closed)
    move.__dict__[name] = require_between(name, value)


@dataclass(frozen=True, kw_only=True)
class StretchMove(Move):
    """Stretch a walker away from a companion by a factor between 1/`scale` and `scale`."""

    scale: float = 2.0
    kind = sweep.STRETCH

    def __post_init__(self) -> None:
        _set_number(self, "scale", 1)

    def min_walkers(self, ndim: int) -> int:
        return 2 * ndim

    def settings(self, ndim: int) -> tuple[float, ...]:
        return (self.scale,)


@dataclass(frozen=True, kw_only=True)
class DEMove(Move):
    """Add the difference of two companions, times `gamma0` (1 + `sigma` × a standard normal).

    By default `gamma0` is 2.38 / √(2d).
    """

    gamma0: float | None = None
    sigma: float = 1e-5
    kind = sweep.DIFFERENTIAL

    def __post_init__(self) -> None:
        if self.gamma0 is not None:
            _set_number(self, "gamma0", 0)
        _set_number(self, "sigma", 0, closed=True)

    def settings(self, ndim: int) -> tuple[float, ...]:
        return self.gamma0 or 2.38 / math.sqrt(2 * ndim), self.sigma


@dataclass(frozen=True, kw_only=True)
class DESnookerMove(Move):
    """Move along the line from a reference walker, by `scale` times the projection of the
    difference of two more. It is not affine-equivariant."""

    scale: float = 1.7
    kind = sweep.SNOOKER
    num_groups = 4

    def __post_init__(self) -> None:
        _set_number(self, "scale", 0)

    def settings(self, ndim: int) -> tuple[float, ...]:
        return (self.scale,)


@dataclass(frozen=True, kw_only=True)
class GaussianReplacementMove(Move):
    """Replace a walker with a draw from a Gaussian fitted to the other half.

    The covariance C is shrunk toward tr(C)/d I, which stalls when parameters have different units.
    `shrinkage=None` instead widens it to (1 + d/m) C for a half of size m, and works in any units.
    """

    shrinkage: float | None = 0.5
    kind = sweep.FITTED

    def __post_init__(self) -> None:
        if self.shrinkage is not None:
            _set_number(self, "shrinkage", 0, 1, closed=True)

    def min_walkers(self, ndim: int) -> int:
        return super().min_walkers(ndim) if self.shrinkage else 2 * (ndim + 1)

    def settings(self, ndim: int) -> tuple[float, ...]:
        return 1.0, math.inf, self.shrinkage or 0.0, float(self.shrinkage is None)


@dataclass(frozen=True, kw_only=True)
class CrankNicolsonMove(Move):
    """A t-preconditioned Crank-Nicolson step, about a Student t fitted to the other groups.

    `step` is the share of fresh noise: small steps are local, and 1 is an independent draw. More
    groups give a better fit and smaller batches.
    """

    step: float = 0.7
    degrees_of_freedom: float = 4.0
    num_groups: int = 2
    kind = sweep.FITTED

    def __post_init__(self) -> None:
        _set_number(self, "step", 0)
        _set_number(self, "step", 0, 1, closed=True)
        _set_number(self, "degrees_of_freedom", 1, closed=True)
        self.__dict__["num_groups"] = require_count("num_groups", self.num_groups, 2)

    def min_walkers(self, ndim: int) -> int:
        # The walkers outside the largest group must span the space.
        spanning = math.ceil((ndim + 1) * self.num_groups / (self.num_groups - 1))
        return max(spanning, super().min_walkers(ndim))

    def settings(self, ndim: int) -> tuple[float, ...]:
        return self.step, self.degrees_of_freedom, 0.0, 0.0


@dataclass(frozen=True, init=False)
class MoveMixture:
    """One move for each sweep: drawn by weight, or with `schedule="cycle"` taken in turn, each
    as many times as its weight."""

    moves: tuple[Move, ...]
    weights: tuple[float, ...]
    schedule: str

    def __init__(self, moves: Iterable[Move], weights: Any, *, schedule: str = "random") -> None:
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

    def propose(self, rng: np.random.Generator, walkers: Array, others: Array) -> tuple[Any, Any]:
        """That of one move. There is no count of sweeps here, so a cycle too is drawn by weight."""
        shares = np.divide(self.weights, max(self.weights))
        move = self.moves[rng.choice(len(shares), p=shares / shares.sum())]
        return move.propose(rng, walkers, others)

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


def as_mixture(move: Any) -> MoveMixture:
    if not isinstance(move, Move | MoveMixture):
        raise ArgumentError(
            f"move must be a move, such as StretchMove(), or a MoveMixture; got {move!r}."
        )
    return move if isinstance(move, MoveMixture) else MoveMixture([move], [1])


_BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (StretchMove, DEMove, DESnookerMove, GaussianReplacementMove, CrankNicolsonMove)
}


def describe(mixture: MoveMixture) -> dict[str, Any]:
    """The mixture as plain data. Of a custom move, only the name is kept."""
    moves: list[Any] = list(mixture.moves)
    return {
        "moves": [
            [type(move).__name__, asdict(move) if type(move) in _BUILT_IN.values() else None]
            for move in moves
        ],
        "weights": list(mixture.weights),
        "schedule": mixture.schedule,
    }


def rebuild(description: dict[str, Any]) -> MoveMixture:
    """The inverse of `describe`."""
    for name, settings in description["moves"]:
        if settings is None:
            raise ArgumentError(f"This checkpoint uses the custom move {name}; pass move= again.")
    moves = [_BUILT_IN[name](**settings) for name, settings in description["moves"]]
    return MoveMixture(moves, description["weights"], schedule=description["schedule"])
