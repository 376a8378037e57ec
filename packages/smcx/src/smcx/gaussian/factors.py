"""Gaussian vectors as sums of independent sources.

A vector is x = Σ_s z_s loadings[s], with z_s ~ N(0, variances[0, s] + κ variances[1, s]) and κ → ∞.
The second row of variances, which only a diffuse start has, is exact: no large number stands in
for κ. A covariance held this way cannot turn negative, and keeps twice the digits of a dense one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian.kernel import product


class Factor(NamedTuple):
    loadings: Array
    """Shape (sources, variables)."""
    variances: Array
    """Shape (orders, sources): the finite variances, then any diffuse ones."""

    def moments(self) -> Array:
        """The covariance of each order, shape (orders, variables, variables)."""
        return jnp.stack(
            [product(self.loadings.T * v[None], self.loadings) for v in self.variances]
        )

    def deviations(self) -> Array:
        """The standard deviations of each order, for tolerances. They have no derivative."""
        loadings, variances = lax.stop_gradient(self)
        return jnp.sqrt(product(jnp.abs(variances), loadings * loadings))

    def plus(self, other: "Factor") -> "Factor":
        """The sum with an independent vector, which is not diffuse."""
        orders = len(self.variances) - len(other.variances)
        padded = jnp.pad(other.variances, ((0, orders), (0, 0)))
        return Factor(
            jnp.concatenate([self.loadings, other.loadings]),
            jnp.concatenate([self.variances, padded], axis=1),
        )


@jax.custom_jvp
def zeroed(values: Array, where: Array) -> Array:
    """`values` with rounding residue set to zero. An exact zero may still have a derivative."""
    return jnp.where(where, 0, values)


zeroed.defjvp(lambda primals, tangents: (zeroed(*primals), tangents[0]))


def divide(numerator: Array, denominator: Array, where: Array) -> Array:
    """The quotient where `where` holds, and zero elsewhere, with finite derivatives."""
    denominator = jnp.where(where, denominator, 1)
    return jnp.where(where, _quotient(numerator, denominator), 0)


@jax.custom_jvp
def _quotient(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@_quotient.defjvp
def _quotient_derivative(primals: Array, tangents: Array) -> tuple[Array, Array]:
    # JAX's own rule squares the denominator, which leaves the range of float32 in small units.
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def factorize(covariance: Array) -> tuple[Factor, Array]:
    """A factor of a covariance, which may be singular, and whether it is a covariance at all.

    This is LDL' with pivoting. Source i is the part of variable i that earlier pivots leave over.
    Every comparison is with the variable's own variance, so units do not matter.
    """
    size = len(covariance)
    rounding = 2 * size * float(jnp.finfo(covariance.dtype).eps)
    original = lax.stop_gradient(jnp.diagonal(covariance))
    indices = jnp.arange(size)

    def take_pivot(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        rest, loadings, variances, done = carry
        shares = divide(jnp.diagonal(rest), original, original > 0)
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

    start = (covariance + covariance.T) / 2, jnp.zeros_like(covariance), original, indices < 0
    (rest, loadings, variances, _), _ = lax.scan(take_pivot, start, length=size)
    # The slack admits a singular matrix that was rounded to float32 on its way here.
    deviations = jnp.sqrt(original)
    slack = max(1e-5, 4 * rounding) * deviations[:, None] * deviations[None]
    is_valid = jnp.all(jnp.abs(rest) + jnp.abs(covariance - covariance.T) <= slack)
    return Factor(loadings, variances[None]), is_valid


class Elimination(NamedTuple):
    """Variables written as a sum of new sources, one for each pivot, and an independent rest."""

    explained: Factor
    rest: Array
    """Loadings on the old sources. A pivot's column is what earlier pivots left of it."""
    errors: Array


def eliminate(factor: Factor, errors: Array, active: Array) -> Elimination:
    """Regress the variables on each of the first `len(active)` in turn, by Gram-Schmidt.

    A pivot is skipped unless it is active and its standard deviation exceeds its entry of `errors`,
    shape (orders, variables). A diffuse pivot is the limit in which the finite parts drop out.
    """
    columns = jnp.arange(factor.loadings.shape[1])

    def row(matrix: Array, index: Array, axis: int = 0) -> Array:
        return lax.dynamic_index_in_dim(matrix, index, axis, False, allow_negative_indices=False)

    def regress(carry: tuple[Array, ...], pivot: tuple[Array, Array]) -> tuple[Any, Any]:
        # Carrying the pivot's row apart from the matrix lets XLA update the matrix in place.
        (rest, own, errors), (index, is_active) = carry, pivot
        covariances = jnp.stack([product(rest, order * own) for order in factor.variances])
        variance, error = row(covariances, index, 1), row(errors, index, 1)
        used = is_active & ~(jnp.abs(variance) <= error * error)
        if len(used) == 2:
            used = jnp.stack([used[0] & ~used[1], used[1]])
        slopes = divide(covariances, variance[:, None], used[:, None] & (columns > index)[None])
        if len(used) == 2:
            # Neither residue nor the error that a small pivot magnifies may pass for diffuseness.
            own = jnp.where(used[1] | (factor.variances[1] == 0), own, 0)
            inherited = jnp.abs(lax.stop_gradient(slopes[1])) * error[1]
            errors = jnp.stack([errors[0], jnp.maximum(errors[1], inherited)])
        slopes = slopes.sum(axis=0)
        rest -= slopes[:, None] * own[None]
        return (rest, row(rest, index + 1), errors), (slopes, zeroed(variance, ~used))

    start = factor.loadings.T, factor.loadings[:, 0], errors
    pivots = jnp.arange(len(active)), active
    (rest, _, errors), (slopes, variances) = lax.scan(regress, start, pivots)
    loadings = slopes + jnp.eye(len(active), len(columns), dtype=slopes.dtype)
    return Elimination(Factor(loadings, variances.T), rest.T, errors)


def resolution(like: Array) -> Array:
    """For each order, the fraction of a standard deviation that may be rounding error alone.

    A diffuse direction that the data never reach gathers error at every step, so it gets more.
    """
    eps = float(jnp.finfo(like.dtype).eps)
    return jnp.array([[eps**0.85], [eps**0.7]], like.dtype)[: len(like)]


def covariance_matrix(moments: Array, deviations: Array) -> Array:
    """One symmetric matrix, infinite where a diffuse part stands out from `deviations`."""
    finite = (moments[0] + moments[0].T) / 2
    if len(moments) == 1:
        return finite
    diffuse, tolerance = lax.stop_gradient(moments[1]), resolution(deviations)[1]
    identity = jnp.eye(len(diffuse), dtype=bool)
    own = jnp.sqrt(jnp.where(identity, jnp.abs(diffuse), 0).sum(axis=0))
    is_free = own > tolerance * deviations[1]
    is_linked = jnp.abs(diffuse) > (tolerance * own)[:, None] * own[None]
    is_infinite = is_free[:, None] & is_free[None] & is_linked
    return jnp.where(is_infinite, jnp.copysign(jnp.inf, diffuse), finite)
