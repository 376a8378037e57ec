"""The moves and their settings. The arithmetic is in `ensemble.engine.kernels.proposals`."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ensemble.arrays import Array
from ensemble.engine.adaptive import NUM_FOLDS, AdaptiveCrankNicolson
from ensemble.engine.alone import propose_alone
from ensemble.engine.groups import CustomProposer, Proposer
from ensemble.engine.hamiltonian import Hamiltonian
from ensemble.engine.kernels import sweep
from sequince.arrays.arguments import choose, require_between, require_count
from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError
from sequince.model.gradients import ValueAndGradient
from sequince.proposals.scaling import OPTIMAL_SCALE, random_walk_scale

_NEEDS_GRADIENT = (
    "HamiltonianMove needs gradient=, or a density from vectorize_jax that JAX can differentiate. "
    "A run that was saved with a gradient needs it again."
)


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


def _set_number(
    move: Move, name: str, low: float, high: float = math.inf, *, closed: bool = False
) -> None:
    value = require_between(name, getattr(move, name), low, high, closed=closed)
    move.__dict__[name] = require_between(name, value)


@dataclass(frozen=True, kw_only=True)
class StretchMove(Move):
    """Stretch a walker away from a companion (Goodman and Weare, 2010).

    Args:
        scale: Above 1. The factor lies between 1/`scale` and `scale`.

    Examples:
        >>> import ensemble
        >>> ensemble.StretchMove(scale=3).min_walkers(5)
        10
    """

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
    """Differential evolution: add γ times the difference of two companions (ter Braak, 2006).

    Args:
        gamma0: The mean of γ; by default, 2.38 / √(2d).
        sigma: The standard deviation of γ, as a share of `gamma0`.

    Examples:
        >>> import ensemble
        >>> ensemble.DEMove(gamma0=1)  # Jumps between modes.
        DEMove(gamma0=1.0, sigma=1e-05)
    """

    gamma0: float | None = None
    sigma: float = 1e-5
    kind = sweep.DIFFERENTIAL

    def __post_init__(self) -> None:
        if self.gamma0 is not None:
            _set_number(self, "gamma0", 0)
        _set_number(self, "sigma", 0, closed=True)

    def settings(self, ndim: int) -> tuple[float, ...]:
        return self.gamma0 or random_walk_scale(2 * ndim), self.sigma


@dataclass(frozen=True, kw_only=True)
class DESnookerMove(Move):
    """Move along the line through a reference walker (ter Braak and Vrugt, 2008).

    It uses four groups, and is not affine-equivariant.

    Args:
        scale: The step, as a multiple of the difference of two more walkers, projected on the line.

    Examples:
        >>> import ensemble
        >>> ensemble.DESnookerMove()
        DESnookerMove(scale=1.7)
    """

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

    Args:
        shrinkage: From 0 to 1, how far the covariance C is pulled toward tr(C)/d I. That stalls
            when parameters have different units. None instead widens it to (1 + d/m) C for a half
            of size m, and works in any units.

    Examples:
        >>> import ensemble
        >>> ensemble.GaussianReplacementMove(shrinkage=None).min_walkers(5)
        12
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
    """A t-preconditioned Crank-Nicolson step (Grumitt, Karamanis and Seljak, 2024), about a
    Student t fitted to the other groups.

    Args:
        step: The share of fresh noise. Small steps are local, and 1 is an independent draw.
        degrees_of_freedom: Those of the Student t, at least 1.
        num_groups: More groups give a better fit and smaller batches.

    Examples:
        >>> import ensemble
        >>> ensemble.CrankNicolsonMove(step=1, num_groups=4)
        CrankNicolsonMove(step=1.0, degrees_of_freedom=4.0, num_groups=4)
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


@dataclass(frozen=True, kw_only=True)
class AdaptiveCrankNicolsonMove(CustomMove):
    """A Crank-Nicolson step about a Student t fitted to the chain so far, with a tuned length.

    It suits many dimensions, where the ensemble alone is too small for a good fit. It adapts less
    and less as the chain grows, and takes no periodic coordinates.

    Args:
        degrees_of_freedom: Those of the Student t, at least 1.

    Examples:
        >>> import ensemble
        >>> ensemble.default_move(200, 100).moves[0]
        AdaptiveCrankNicolsonMove(degrees_of_freedom=4.0)
    """

    degrees_of_freedom: float = 4.0

    def __post_init__(self) -> None:
        _set_number(self, "degrees_of_freedom", 1, closed=True)

    def min_walkers(self, ndim: int) -> int:
        return max(2 * ndim, 10)

    def proposer(self, nwalkers: int, ndim: int, gradient: ValueAndGradient | None) -> Proposer:
        step = _best_step(nwalkers - math.ceil(nwalkers / NUM_FOLDS), ndim)
        return AdaptiveCrankNicolson(step, self.degrees_of_freedom)

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Outside a sweep there is no history, so the fit is to `others`."""
        step, freedom = _best_step(*np.shape(others)), self.degrees_of_freedom
        move = CrankNicolsonMove(step=step, degrees_of_freedom=freedom)
        return move.propose(rng, walkers, others)


@dataclass(frozen=True, kw_only=True)
class HamiltonianMove(CustomMove):
    """An affine-invariant Hamiltonian trajectory, shaped by the other walkers (Chen, 2025).

    It needs `gradient=`, or a density from `vectorize_jax`. It tunes its own leapfrog step, less
    and less as the chain grows.

    Args:
        duration: The mean time of a trajectory, in which a walker goes about that many of the
            ensemble's standard deviations. It is shortened if most trajectories leave the support.
        max_steps: The most leapfrog steps in a trajectory. Each is a call of the gradient.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> options = {"move": ensemble.HamiltonianMove(), "gradient": lambda x: -x}
        >>> ensemble.step(ensemble.initialize(0, lambda x: -x @ x / 2, start, **options), 10)
        EnsembleState(16 walkers, 2 coordinates, 10 sweeps)
    """

    duration: float = 2.0
    max_steps: int = 64

    def __post_init__(self) -> None:
        _set_number(self, "duration", 0)
        self.__dict__["max_steps"] = require_count("max_steps", self.max_steps)

    def proposer(self, nwalkers: int, ndim: int, gradient: ValueAndGradient | None) -> Proposer:
        if gradient is None:
            raise ArgumentError(_NEEDS_GRADIENT)
        return Hamiltonian(gradient, ndim, self.duration, self.max_steps)

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Outside a sweep there is no gradient, so this is an error."""
        raise ArgumentError("HamiltonianMove cannot be a pipeline's mutation: it has no gradient.")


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


def default_move(
    nwalkers: int, ndim: int, *, adaptive: bool = True, gradient: bool = False
) -> MoveMixture:
    """The moves that `run` uses unless it is given one.

    Args:
        nwalkers: The number of walkers.
        ndim: The number of coordinates.
        adaptive: Fit to the chain's history if the ensemble is too small for a good fit. `run`
            does, unless a coordinate is periodic.
        gradient: Add a Hamiltonian move. `run` does if it is given `gradient`, or from 10
            dimensions if the density comes from `vectorize_jax`.

    Returns:
        A mixture of Crank-Nicolson, DE, stretch and perhaps Hamiltonian moves, in that order.

    Examples:
        >>> import ensemble
        >>> ensemble.default_move(64, 5).weights
        (7.0, 2.0, 1.0)
    """
    # Half of a small ensemble gives a poor fit, so three quarters are used.
    num_groups = 4 if nwalkers < max(ndim**2, 4 * (ndim + 1)) else 2
    size = nwalkers - math.ceil(nwalkers / num_groups)
    step, weights = _best_step(size, ndim), [7, 2, 1]
    fitted: Move = CrankNicolsonMove(step=step, num_groups=num_groups)
    if step < 1 and adaptive:
        fitted = AdaptiveCrankNicolsonMove()
    elif step < 1 and size < 1.75 * ndim:
        # A local step goes about size/d times as far as DE's, at a cost that grows as d².
        weights = [1, 8, 1]
    # DE follows curves that the fit cannot, and stretch is the quickest to spread a tight start.
    moves = [fitted, DEMove(), StretchMove()]
    if gradient:
        return MoveMixture([*moves, HamiltonianMove()], [6, 1, 1, 12])
    return MoveMixture(moves, weights)


def _best_step(size: int, ndim: int) -> float:
    """The Crank-Nicolson step for a fit to `size` points."""
    # An independent draw needs about d²/10 spare walkers in the fit. With fewer, the fit's error
    # acts as a random walk's, and this step is accepted at the best rate, about a quarter.
    spare = max(size - ndim, 1)
    return 1 if 10 * spare >= ndim**2 else OPTIMAL_SCALE * math.sqrt(spare) / ndim


def as_mixture(move: object) -> MoveMixture:
    if not isinstance(move, Move | MoveMixture):
        raise ArgumentError(
            f"move must be a move, such as StretchMove(), or a MoveMixture; got {move!r}."
        )
    return move if isinstance(move, MoveMixture) else MoveMixture([move], [1])


# Files hold these public names, with the moves' public arguments.
_BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        StretchMove,
        DEMove,
        DESnookerMove,
        GaussianReplacementMove,
        CrankNicolsonMove,
        AdaptiveCrankNicolsonMove,
        HamiltonianMove,
    )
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
