"""A test that a Markov kernel leaves a distribution invariant, for our moves and for yours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import Array, HostArray

_CRITICAL_SCORE = 4.5
"""With 30 replicates and five statistics, a correct move exceeds this once in 2,000 tests."""


@dataclass(frozen=True)
class KnownTarget:
    """A distribution with exact draws: x = scale × A g(z), for a standard normal z.

    A correlates neighbouring coordinates. g is the identity, or for a `skewed` target the
    log-normal (exp(z/2) - 1) × 2, whose support is bounded on one side.

    Examples:
        >>> from sequince.testing import KnownTarget
        >>> known = KnownTarget(ndim=3, skewed=True)
        >>> known.log_density(known.draw(100, seed=0)).shape
        (100,)
    """

    ndim: int
    skewed: bool = False
    scale: float = 1.0
    correlation: float = 0.6

    @property
    def mixing(self) -> HostArray:
        """scale × A."""
        lags = np.abs(np.subtract.outer(np.arange(self.ndim), np.arange(self.ndim)))
        return self.scale * np.linalg.cholesky(self.correlation**lags)

    def draw(self, size: int, seed: int | list[int] | np.random.Generator) -> HostArray:
        normal = np.random.default_rng(seed).standard_normal((size, self.ndim))
        return (2 * np.expm1(normal / 2) if self.skewed else normal) @ self.mixing.T

    def to_normal(self, points: Array) -> Array:
        """The z of each point, in any array library. It is -inf outside the support."""
        xp = backend.namespace(points)
        unmixed = points @ backend.asarray(np.linalg.inv(self.mixing).T, points)
        if not self.skewed:
            return unmixed
        inside = unmixed > -2
        return xp.where(inside, 2 * xp.log1p(xp.where(inside, unmixed, 0.0) / 2), -np.inf)

    def log_density(self, points: Array) -> Array:
        """Unnormalised, for one point or a batch."""
        shifted = self.to_normal(points) + 0.5 * self.skewed
        return -0.5 * backend.namespace(points).sum(shifted * shifted, axis=-1)


def invariance_score(
    move: Callable[[HostArray, int], Array],
    target: KnownTarget,
    *,
    size: int = 400,
    replicates: int = 30,
) -> float:
    """How many standard errors a move shifts the moments of exact draws, at most.

    Args:
        move: From exact draws, shape (size, d), and an integer seed to the moved points.
        target: The distribution that `move` should preserve.
        size: The number of points in one call. They may interact.
        replicates: The number of independent calls, from which the errors come.

    Examples:
        >>> from sequince.testing import KnownTarget, invariance_score
        >>> invariance_score(lambda x, seed: 0.9 * x, KnownTarget(3)) > 10
        True
    """
    shifts = []
    for seed in range(replicates):
        before = target.draw(size, [seed, size])
        after = backend.to_numpy(move(before.copy(), seed)).astype(float)
        if not np.isfinite(backend.to_numpy(target.log_density(after))).all():
            return np.inf
        if np.isclose(after, before, rtol=1e-5, atol=0).all(axis=1).mean() > 0.9:
            raise AssertionError(
                "The move changed under a tenth of the points, which tests nothing."
            )
        shifts.append(_moments(target.to_normal(after)) - _moments(target.to_normal(before)))
    errors = np.std(shifts, axis=0, ddof=1) / np.sqrt(replicates)
    return float(np.max(np.abs(np.mean(shifts, axis=0)) / errors))


def assert_invariant(
    move: Callable[[HostArray, int], Array], target: KnownTarget, **sizes: int
) -> None:
    """Raise `AssertionError` if `invariance_score` shows that a move changes the target.

    Args:
        move: From exact draws, shape (size, d), and an integer seed to the moved points.
        target: The distribution that `move` should preserve.
        sizes: `size` and `replicates`, as for `invariance_score`.

    Examples:
        >>> from sequince.testing import KnownTarget, assert_invariant
        >>> known = KnownTarget(3)
        >>> assert_invariant(lambda x, seed: 0.6 * x + 0.8 * known.draw(len(x), seed), known)
    """
    if not (score := invariance_score(move, target, **sizes)) < _CRITICAL_SCORE:
        raise AssertionError(
            f"The move is not invariant: a moment moved {score:.1f} standard errors."
        )


def _moments(normal: Any) -> HostArray:
    first, neighbours = normal[:, 0], normal * np.roll(normal, 1, axis=1)
    return np.array([part.mean() for part in (normal, normal**2, first, first**2, neighbours)])
