"""Pseudo-marginal Metropolis-Hastings, and the proposal that `pmmh` tunes for it.

A filter's likelihood estimate is unbiased, so a chain that keeps each accepted estimate has the
exact posterior as its target, however few the particles (Andrieu, Doucet and Holenstein, 2010).
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from sequince.arrays.types import HostArray
from sequince.proposals.scaling import random_walk_scale
from smcx.parameters.bank import Filters

_DOF = 7
_NUM_KINDS, _INDEPENDENT = 4, 0
_LEAST_SHARE = 0.04


def accept(
    rng: Generator,
    current: Filters,
    proposed: Filters,
    log_hastings: HostArray | float = 0.0,
    power: float = 1.0,
) -> tuple[Filters, HostArray]:
    """The filters after a Metropolis-Hastings test, and which of them were replaced."""
    old, new = current.log_density(power), proposed.log_density(power)
    moved = new + log_hastings > old - rng.standard_exponential(len(old))
    return proposed.where(moved, current), moved


class Proposal(NamedTuple):
    """An independent Student-t draw, a differential evolution step or one of two random walks.

    The core's adaptive mutation makes similar moves, but needs a population to tune them by, and
    for a few chains costs as much as their filters.
    """

    points: HostArray
    """Recent positions of the chains, to take differences of."""
    mean: HostArray
    factor: HostArray
    """The lower Cholesky factor of the posterior's covariance."""
    shares: HostArray = np.array([0.4, 0.2, 0.2, 0.2])
    """The chance of each kind of move."""
    distances: HostArray = np.full(_NUM_KINDS, 1e-3)
    """How far each kind has lately moved the chains, in its number of `trials`."""
    trials: HostArray = np.ones(_NUM_KINDS)

    def draw(self, rng: Generator, positions: HostArray) -> tuple[HostArray, ...]:
        """The proposals, their log Hastings terms, their kinds and their mean square lengths."""
        (count, size), whitener = positions.shape, np.linalg.inv(self.factor).T
        kinds = (rng.random((count, 1)) > self.shares.cumsum()[:-1]).sum(axis=1)
        before, noise = (positions - self.mean) @ whitener, rng.standard_normal((count, size))
        # A difference of two points has the scale of one mode, and a whole one can leap to another.
        first, second = self.points[rng.integers(len(self.points), size=(2, count))]
        reach = np.where(rng.random((count, 1)) < 0.25, 1, random_walk_scale(2 * size))
        student = noise * np.sqrt(_DOF / rng.chisquare(_DOF, (count, 1)))
        walk = random_walk_scale(size) * noise
        options = student - before, reach * (first - second) @ whitener, walk, walk / 5
        steps = np.choose(kinds[:, None], options)
        new, old = (np.log1p((at**2).sum(axis=1) / _DOF) for at in (before + steps, before))
        log_hastings = np.where(kinds == _INDEPENDENT, (_DOF + size) / 2 * (new - old), 0)
        return positions + steps @ self.factor.T, log_hastings, kinds, (steps**2).mean(axis=1)

    def tallied(self, kinds: HostArray, distances: HostArray) -> Self:
        # The cap keeps one long jump from deciding the shares.
        return self._replace(
            distances=self.distances + np.bincount(kinds, np.minimum(distances, 2), _NUM_KINDS),
            trials=self.trials + np.bincount(kinds, minlength=_NUM_KINDS),
        )

    def with_new_shares(self) -> Self:
        """Favour the kinds that have moved the chains furthest, and halve the tallies."""
        gains = self.distances / self.trials
        shares = np.maximum(gains / gains.sum(), _LEAST_SHARE)
        return self._replace(
            shares=shares / shares.sum(),
            distances=self.distances / 2 + 1e-3,
            trials=self.trials / 2 + 1,
        )
