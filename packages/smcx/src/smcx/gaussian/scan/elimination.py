"""Regressing variables on some of their number, which is all that a Gaussian update does."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from smcx.gaussian.scan.factors import Factor
from smcx.gaussian.scan.loops import product, row
from smcx.gaussian.scan.rules import divide, zeroed

_MOST_UNROLLED = 8
"""XLA spends longer on a small loop's bookkeeping than on its arithmetic."""


class Eliminated(NamedTuple):
    explained: Factor
    """The variables' part in new sources, one for each pivot."""
    rest: Factor
    """What is left of the variables after the pivots, over the old sources."""
    effects: Array
    """Of each pivot's value on the new sources and on the rest. Empty unless asked for."""


def eliminate(factor: Factor, errors: Array, active: Array, *, effects: bool = False) -> Eliminated:
    """Regress the variables on each of the first `len(active)` in turn, by Gram-Schmidt.

    A pivot is skipped unless it is active and its standard deviation exceeds its entry of `errors`.
    """
    count, dtype, width = len(active), errors.dtype, factor.loadings.shape[1]
    identity, extra = jnp.eye(count, width, dtype=dtype), count if effects else 0
    # Sources without variance, one for each pivot, record what the regressions do to its value.
    marked = Factor(identity[:extra], jnp.zeros(extra, dtype)).plus(factor)

    def regress(carry: tuple[Array, Array], pivot: tuple[Array, ...]) -> tuple[Any, Any]:
        # Carrying the pivot's row apart from the matrix lets XLA update the matrix in place.
        (rest, own), (index, is_active, error) = carry, pivot
        covariances = product(rest, marked.weighted(own))
        variance = row(covariances, index)
        is_used = is_active & ~(jnp.abs(variance) <= error * error)
        slopes = divide(covariances, variance, is_used & (jnp.arange(width) > index))
        rest -= slopes[:, None] * own[None]
        return (rest, row(rest, index + 1)), (slopes, zeroed(variance, ~is_used))

    start, pivots = (marked.loadings.T, marked.loadings[:, 0]), (jnp.arange(count), active, errors)
    (rest, _), (slopes, variances) = lax.scan(
        regress, start, pivots, unroll=count <= _MOST_UNROLLED
    )
    return Eliminated(
        Factor(slopes + identity, variances),
        factor._replace(loadings=rest[count:, extra:].T),
        rest[:, :extra].T,
    )


def triangularize(factor: Factor, errors: Array) -> tuple[Factor, Array, Factor]:
    """The first `len(errors)` variables over one source each, dropping what is below `errors`.

    Also returns the slopes of any further variables on those sources, and what is left of them.
    """
    size = len(errors)
    (loadings, variances, _), rest, _ = eliminate(factor, errors, jnp.ones(size, bool))
    own = loadings[:, :size]
    # Residue must go now: by the next step, nothing would show that it was once part of a sum.
    is_residue = (own**2 * variances[:, None] <= errors[None] ** 2) & ~jnp.eye(size, dtype=bool)
    return Factor(zeroed(own, is_residue), variances), loadings[:, size:], rest


def substitute(loadings: Array) -> Array:
    """The transposed inverse of a unit upper triangle, of which only the part above one is read."""
    identity = np.eye(len(loadings), dtype=loadings.dtype)
    return solve_triangular(loadings, identity, trans=1, unit_diagonal=True)
