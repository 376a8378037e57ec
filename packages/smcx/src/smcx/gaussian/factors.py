"""Gaussian vectors as sums of independent sources.

A vector is x = Σ_s z_s loadings[s], with z_s ~ N(0, variances[s]). A covariance held this way
cannot turn negative, and keeps twice the digits of a dense one.

The loadings of a source with little or no variance cannot carry a change in its covariances.
So for derivatives a factor also has `couplings`, a dense covariance of the sources that is added to
theirs, and whose value is always zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.linalg import block_diag

from smcx.data import Array
from smcx.gaussian.kernel import product, row


class Factor(NamedTuple):
    loadings: Array
    """Shape (sources, variables)."""
    variances: Array
    couplings: Array = None
    """None unless derivatives may be taken."""

    def covariance(self) -> Array:
        weighted = self.loadings.T * self.variances[None]
        if self.couplings is not None:
            weighted += product(self.loadings.T, self.couplings)
        return symmetric(product(weighted, self.loadings))

    def deviations(self) -> Array:
        """The standard deviations, for tolerances. They have no derivative."""
        loadings, variances = lax.stop_gradient((self.loadings, self.variances))
        return jnp.sqrt(product(jnp.abs(variances), loadings * loadings))

    def plus(self, other: "Factor") -> "Factor":
        """The sum with an independent vector."""
        loadings = jnp.concatenate([self.loadings, other.loadings])
        total = Factor(loadings, jnp.concatenate([self.variances, other.variances]))
        if self.couplings is None and other.couplings is None:
            return total
        blocks = [
            jnp.diag(jnp.zeros_like(part.variances)) if part.couplings is None else part.couplings
            for part in (self, other)
        ]
        return total._replace(couplings=block_diag(*blocks))


def uncoupled(tree: Any) -> Any:
    """`tree` without the couplings of its factors, which only derivatives need."""

    def is_factor(part: Any) -> bool:
        return isinstance(part, Factor)

    def strip(part: Any) -> Any:
        return part._replace(couplings=None) if is_factor(part) else part

    return jax.tree.map(strip, tree, is_leaf=is_factor)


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


def zeroed(values: Array, where: Array) -> Array:
    """`values` with rounding residue set to zero. An exact zero may still have a derivative."""
    return jnp.where(where, _zero.bind(values), values)


# Zero, with the derivatives of its argument. JAX drops a `custom_jvp` rule when it splits a scan
# for reverse mode, which would make second derivatives wrong.
_zero = Primitive("zero_with_derivatives")
_zero.def_impl(jnp.zeros_like)
_zero.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_zero, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
batching.primitive_batchers[_zero] = lambda values, axes: (_zero.bind(*values), axes[0])
ad.primitive_jvps[_zero] = lambda values, tangents: (_zero.bind(*values), tangents[0])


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

    start = symmetric(covariance), jnp.zeros_like(covariance), original, indices < 0
    (rest, loadings, variances, _), _ = lax.scan(take_pivot, start, length=size)
    # The slack admits a singular matrix that was rounded to float32 on its way here.
    deviations = jnp.sqrt(original)
    slack = max(1e-5, 4 * rounding) * deviations[:, None] * deviations[None]
    is_valid = jnp.all(jnp.abs(rest) + jnp.abs(covariance - covariance.T) <= slack)
    return Factor(loadings, variances, zeroed(rest, True)), is_valid


def eliminate(factor: Factor, errors: Array, active: Array) -> tuple[Factor, Array]:
    """Regress the variables on each of the first `len(active)` in turn, by Gram-Schmidt.

    A pivot is skipped unless it is active and its standard deviation exceeds its entry of `errors`.
    The results are the variables' part in new sources, one for each pivot, and the loadings of the
    rest on the old ones. There, a pivot's column is what earlier pivots left of it.
    """
    columns = jnp.arange(factor.loadings.shape[1])

    def regress(carry: tuple[Array, Array], pivot: tuple[Array, ...]) -> tuple[Any, Any]:
        # Carrying the pivot's row apart from the matrix lets XLA update the matrix in place.
        (rest, own), (index, is_active, error) = carry, pivot
        weighted = factor.variances * own
        if factor.couplings is not None:
            weighted += product(own, factor.couplings)
        covariances = product(rest, weighted)
        variance = row(covariances, index)
        is_used = is_active & ~(jnp.abs(variance) <= error * error)
        slopes = divide(covariances, variance, is_used & (columns > index))
        rest -= slopes[:, None] * own[None]
        return (rest, row(rest, index + 1)), (slopes, zeroed(variance, ~is_used))

    start = factor.loadings.T, factor.loadings[:, 0]
    pivots = jnp.arange(len(active)), active, errors[: len(active)]
    (rest, _), (slopes, variances) = lax.scan(regress, start, pivots)
    loadings = slopes + jnp.eye(len(active), len(columns), dtype=slopes.dtype)
    return Factor(loadings, variances), rest.T
