"""The choice of moves for an ensemble of a given size."""

import math

from ensemble.moves.base import Move
from ensemble.moves.built_in import (
    AdaptiveCrankNicolsonMove,
    CrankNicolsonMove,
    DEMove,
    HamiltonianMove,
    StretchMove,
    best_step,
)
from ensemble.moves.mixture import MoveMixture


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
    step, weights = best_step(size, ndim), [7, 2, 1]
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
