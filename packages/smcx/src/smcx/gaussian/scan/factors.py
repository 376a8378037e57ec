"""Gaussian vectors as sums of independent sources.

A vector is x = Σ_s z_s loadings[s], with z_s ~ N(0, variances[s]). A covariance held this way
cannot turn negative, and keeps twice the digits of a dense one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.scan.loops import diagonal, product
from smcx.gaussian.scan.rules import divide, zeroed


class Factor(NamedTuple):
    loadings: Array
    """Shape (sources, variables)."""
    variances: Array
    couplings: Array | None = None
    """A dense covariance of the last sources, added to theirs. It is zero, but has derivatives."""

    def weighted(self, loadings: Array) -> Array:
        """The covariances of variables with the sources, which run along the last axis of both."""
        weighted = loadings * jnp.expand_dims(self.variances, range(loadings.ndim - 1))
        if self.couplings is None:
            return weighted
        last = slice(-len(self.couplings), None)
        return weighted.at[..., last].add(product(loadings[..., last], self.couplings))

    def covariance(self) -> Array:
        return symmetric(product(self.weighted(self.loadings.T), self.loadings))

    def deviations(self) -> Array:
        """The standard deviations, for tolerances. They have no derivative."""
        loadings, variances = lax.stop_gradient((self.loadings, self.variances))
        return jnp.sqrt(product(jnp.abs(variances), loadings * loadings))

    def with_sources(self, count: int) -> "Factor":
        """This factor, with its first `count` sources appended as further variables."""
        sources = jnp.eye(len(self.loadings), count, dtype=self.loadings.dtype)
        return self._replace(loadings=jnp.hstack([self.loadings, sources]))

    def plus(self, other: "Factor") -> "Factor":
        """The sum with an independent vector, which alone may have couplings."""
        loadings = jnp.concatenate([self.loadings, other.loadings])
        return Factor(loadings, jnp.concatenate([self.variances, other.variances]), other.couplings)


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def congruent(covariance: Array, matrix: Array) -> Array:
    """The covariance of x @ matrix."""
    return product(product(matrix.T, covariance), matrix)


def root(factor: Factor) -> Array:
    """The loadings on sources of unit variance, with finite derivatives where one has none."""
    is_none = factor.variances[:, None] <= 0
    deviations = jnp.sqrt(jnp.where(is_none, 1, factor.variances[:, None]))
    return jnp.where(is_none, 0, deviations) * factor.loadings


def resolution(like: Array) -> float:
    """The fraction of a standard deviation that may be rounding error alone."""
    return float(jnp.finfo(like.dtype).eps) ** 0.85


def factorize(covariance: Array) -> tuple[Factor, Array]:
    """A factor of a covariance, which may be singular, and whether it is a covariance at all.

    This is LDL' with pivoting. Source i is the part of variable i that earlier pivots leave over.
    Every comparison is with the variable's own variance, so units do not matter.
    """
    size = len(covariance)
    rounding = 2 * size * float(jnp.finfo(covariance.dtype).eps)
    original = lax.stop_gradient(diagonal(covariance))
    indices = jnp.arange(size)

    def take_pivot(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        rest, loadings, variances, done = carry
        shares = divide(diagonal(rest), original, original > 0)
        is_pivot = indices == jnp.argmax(jnp.where(done, -jnp.inf, shares))
        column = jnp.where(is_pivot[:, None] & ~done[None], rest, 0).sum(axis=0)
        pivot = jnp.where(is_pivot, column, 0).sum()
        is_positive = jnp.any(is_pivot & (shares > rounding))
        loading = jnp.where(is_pivot, 1, divide(column, pivot, is_positive))
        pivot = zeroed(pivot, ~is_positive)
        return (
            rest - pivot * loading[:, None] * loading[None],
            jnp.where(is_pivot[:, None], loading[None], loadings),
            jnp.where(is_pivot, pivot, variances),
            done | is_pivot,
        ), None

    start: tuple[Array, ...] = (
        symmetric(covariance),
        jnp.zeros_like(covariance),
        original,
        indices < 0,
    )
    (rest, loadings, variances, _), _ = lax.scan(take_pivot, start, length=size)
    # The slack admits a singular matrix that was rounded to float32 on its way here.
    deviations = jnp.sqrt(original)
    slack = max(1e-5, 4 * rounding) * deviations[:, None] * deviations[None]
    is_valid = jnp.all(jnp.abs(rest) + jnp.abs(covariance - covariance.T) <= slack)
    return Factor(loadings, variances), is_valid
