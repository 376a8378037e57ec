"""Pseudo-marginal Metropolis-Hastings moves, which tune themselves.

A filter's likelihood estimate is unbiased, so a chain that keeps each accepted estimate has the
exact posterior as its target, however few the particles (Andrieu, Doucet and Holenstein, 2010).
"""

import math
from typing import NamedTuple, Self

import numpy as np

from sequince.statistics.covariance import cholesky, weighted_moments
from smcx.data import Array
from smcx.parameters.bank import Bank, Filters

_DOF = 7
_NUM_KINDS, _INDEPENDENT = 4, 0
_LEAST_SHARE = 0.04


class Fit(NamedTuple):
    """Points like the posterior's, and the location and scale for proposals."""

    points: Array
    mean: Array
    factor: Array

    @classmethod
    def of(cls, points: Array) -> Self:
        mean, covariance = weighted_moments(points, np.full(len(points), 1 / len(points)))
        return cls(points, mean, cholesky(covariance))

    def propose(
        self, rng: np.random.Generator, positions: Array, kinds: Array
    ) -> tuple[Array, ...]:
        """The proposals, their log Hastings terms, and their mean square whitened distances."""
        (count, size), whitener = positions.shape, np.linalg.inv(self.factor).T
        before, noise = (positions - self.mean) @ whitener, rng.standard_normal((count, size))
        stride = 2.38 / math.sqrt(size)
        # A difference of two points has the scale of one mode, and a whole one can leap to another.
        first, second = self.points[rng.integers(len(self.points), size=(2, count))]
        reach = np.where(rng.random((count, 1)) < 0.25, 1, stride / math.sqrt(2))
        student = noise * np.sqrt(_DOF / rng.chisquare(_DOF, (count, 1)))
        options = student - before, reach * (first - second) @ whitener, stride * noise
        steps = np.choose(kinds[:, None], [*options, stride / 5 * noise])
        new, old = (np.log1p((at**2).sum(axis=1) / _DOF) for at in (before + steps, before))
        log_hastings = np.where(kinds == _INDEPENDENT, (_DOF + size) / 2 * (new - old), 0)
        return positions + steps @ self.factor.T, log_hastings, (steps**2).mean(axis=1)


class Mixture:
    """Chooses among the kinds of proposal, by how far each has moved the chains.

    They are an independent Student-t draw, a differential evolution step and two random walks.
    """

    def __init__(self) -> None:
        self._distances, self._trials = np.full(_NUM_KINDS, 1e-3), np.ones(_NUM_KINDS)
        self._shares = np.array([0.4, 0.2, 0.2, 0.2])

    def adapt(self) -> None:
        """Take account of the moves so far, and halve their say in later choices."""
        gains = self._distances / self._trials
        shares = np.maximum(gains / gains.sum(), _LEAST_SHARE)
        self._shares = shares / shares.sum()
        self._distances, self._trials = self._distances / 2 + 1e-3, self._trials / 2 + 1

    def move(
        self, bank: Bank, current: Filters, fits: list[Fit], stop: int, power: float = 1.0
    ) -> tuple[Filters, Array]:
        """One step of each chain, and which of them moved. Each fit serves a block of chains."""
        kinds = np.searchsorted(self._shares.cumsum()[:-1], bank.rng.random(len(current.positions)))
        blocks = (np.array_split(rows, len(fits)) for rows in (current.positions, kinds))
        parts = [fit.propose(bank.rng, *block) for fit, *block in zip(fits, *blocks, strict=True)]
        positions, log_hastings, distances = map(np.concatenate, zip(*parts, strict=True))
        proposed = bank.run(positions, stop)
        moved = decide(bank.rng, current, proposed, log_hastings, power)
        # The cap keeps one long jump from deciding the shares.
        self._distances += np.bincount(kinds, np.minimum(distances, 2) * moved, _NUM_KINDS)
        self._trials += np.bincount(kinds, minlength=_NUM_KINDS)
        return (proposed.where(moved, current) if moved.any() else current), moved


def decide(
    rng: np.random.Generator,
    current: Filters,
    proposed: Filters,
    log_hastings: Array = 0.0,
    power: float = 1.0,
) -> Array:
    """Which proposals to accept."""
    old, new = current.log_density(power), proposed.log_density(power)
    return new + log_hastings > old - rng.standard_exponential(len(old))
