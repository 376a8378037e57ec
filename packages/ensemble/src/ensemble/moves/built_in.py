"""The moves and their settings. The arithmetic is in `ensemble.engine.kernels.proposals`."""

import math
from dataclasses import dataclass

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.adaptive import NUM_FOLDS, AdaptiveCrankNicolson
from ensemble.engine.groups import Proposer
from ensemble.engine.hamiltonian import Hamiltonian
from ensemble.engine.kernels import sweep
from ensemble.moves.base import CustomMove, Move
from sequince.arrays.arguments import require_between, require_count
from sequince.errors import ArgumentError
from sequince.model.gradients import ValueAndGradient
from sequince.proposals.scaling import OPTIMAL_SCALE, random_walk_scale

_NEEDS_GRADIENT = (
    "HamiltonianMove needs gradient=, or a density from vectorize_jax that JAX can differentiate. "
    "A run that was saved with a gradient needs it again."
)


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
        step = best_step(nwalkers - math.ceil(nwalkers / NUM_FOLDS), ndim)
        return AdaptiveCrankNicolson(step, self.degrees_of_freedom)

    def propose(
        self, rng: np.random.Generator, walkers: Array, others: Array
    ) -> tuple[Array, Array]:
        """Outside a sweep there is no history, so the fit is to `others`."""
        step, freedom = best_step(*np.shape(others)), self.degrees_of_freedom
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


def best_step(size: int, ndim: int) -> float:
    """The Crank-Nicolson step for a fit to `size` points."""
    # An independent draw needs about d²/10 spare walkers in the fit. With fewer, the fit's error
    # acts as a random walk's, and this step is accepted at the best rate, about a quarter.
    spare = max(size - ndim, 1)
    return 1 if 10 * spare >= ndim**2 else OPTIMAL_SCALE * math.sqrt(spare) / ndim
