"""Regressing variables on some of their number, which is all that a Gaussian update does."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from smcx.gaussian.scan.factors import Factor
from smcx.gaussian.scan.loops import diagonal, product, row
from smcx.gaussian.scan.rules import anywhere, divide, with_derivatives, zeroed

_MOST_UNROLLED = 6
"""XLA spends longer on a small loop's bookkeeping, or a library's, than on its arithmetic."""
_MOST_GROWTH = {"float64": 5e4, "float32": 16.0}
"""Of the rounding in a variance. A state that hardly changes keeps every step's error."""


class Eliminated(NamedTuple):
    explained: Factor
    """The variables' part in new sources, one for each pivot."""
    rest: Factor
    """What is left of the variables after the pivots, over the old sources."""
    whitening: Array
    """The effects of the first few pivots' values on their new sources."""


def eliminate(factor: Factor, errors: Array, active: Array, whitened: int = 0) -> Eliminated:
    """Regress the variables on each of the first `len(active)` in turn.

    A pivot is skipped unless it is active and its standard deviation exceeds its entry of `errors`.
    The first `whitened` pivots get a whitening.
    """
    slowly = partial(_by_gram_schmidt, extra=whitened)

    def quickly(*given: Any) -> Eliminated:
        found, is_sound = partial(_by_cholesky, extra=whitened)(*given)
        return lax.cond(anywhere(~is_sound), slowly, lambda *_: found, *given)

    run = slowly if len(active) <= _MOST_UNROLLED else with_derivatives(quickly, slowly)
    return run(factor, errors, active)


def _by_cholesky(
    factor: Factor, errors: Array, active: Array, extra: int
) -> tuple[Eliminated, Array]:
    """All pivots at once, and whether they are far enough from collinear for that."""
    count, own = len(active), factor.loadings[:, : len(active)]
    identity = np.eye(count, dtype=own.dtype)
    covariances = jnp.where(active[:, None], product(factor.weighted(own.T), factor.loadings), 0)
    square = jnp.where(active[:, None] & active[None], covariances[:, :count], identity)
    lower = lax.linalg.cholesky(square.T, symmetrize_input=False)
    # Cancelling can build up over pivots that each look sound, which an irregular column shows.
    deviations, spreads = diagonal(lower.T), jnp.sqrt(diagonal(square))
    probe = spreads * np.cos(np.arange(count) ** 2).astype(own.dtype)
    columns = jnp.hstack([probe[:, None], identity[:, :extra], covariances[:, count:]])
    probe, inverse, others = jnp.split(
        solve_triangular(lower, columns, lower=True), [1, 1 + extra], 1
    )
    growths = jnp.maximum(jnp.abs(probe[:, 0]), spreads / deviations) ** 2
    slopes = solve_triangular(lower, others, trans=1, lower=True) if others.size else others
    return Eliminated(
        Factor(
            jnp.hstack([lower.T, others]) / deviations[:, None], jnp.where(active, deviations**2, 0)
        ),
        factor._replace(loadings=factor.loadings[:, count:] - product(own, slopes)),
        (inverse * deviations[:, None])[:extra].T,
    ), jnp.all((growths <= _MOST_GROWTH[own.dtype.name]) & ((deviations > errors) | ~active))


def _by_gram_schmidt(factor: Factor, errors: Array, active: Array, extra: int) -> Eliminated:
    count, dtype, width = len(active), errors.dtype, factor.loadings.shape[1]
    identity: Any = np.eye(count, width, dtype=dtype)
    # Sources without variance, one for each pivot, record what the regressions do to its value.
    marked = Factor(identity[:extra], jnp.zeros(extra, dtype)).plus(factor)

    def regress(carry: tuple[Array, Array], pivot: tuple[Any, ...]) -> tuple[Any, Any]:
        # Carrying the pivot's row apart from the matrix lets XLA update the matrix in place.
        (rest, own), (index, following, is_later, is_active, error) = carry, pivot
        covariances = product(rest, marked.weighted(own))
        variance = row(covariances, index)
        is_used = is_active & ~(jnp.abs(variance) <= error * error)
        slopes = divide(covariances, variance, is_used & is_later)
        rest -= slopes[:, None] * own[None]
        return (rest, row(rest, following)), (slopes, zeroed(variance, ~is_used))

    start, pivots = (
        (marked.loadings.T, marked.loadings[:, 0]),
        (np.arange(count), np.arange(count) + 1, ~np.tri(count, width, dtype=bool), active, errors),
    )
    (rest, _), (slopes, variances) = lax.scan(
        regress, start, pivots, unroll=count <= _MOST_UNROLLED
    )
    return Eliminated(
        Factor(slopes + identity, variances),
        factor._replace(loadings=rest[count:, extra:].T),
        rest[:extra, :extra].T,
    )


def triangularize(factor: Factor, errors: Array) -> tuple[Factor, Array, Factor]:
    """The first `len(errors)` variables over one source each, dropping what is below `errors`.

    Also returns the slopes of any further variables on those sources, and what is left of them.
    """
    (loadings, variances, _), rest, _ = eliminate(factor, errors, jnp.ones(len(errors), bool))
    return *cleaned(loadings, variances, errors), rest


def cleaned(loadings: Array, variances: Array, errors: Array) -> tuple[Factor, Array]:
    """The triangle at the left of `loadings`, without what is below `errors`, and the rest."""
    own, slopes = jnp.split(loadings, [size := len(errors)], axis=1)
    # Residue must go now: by the next step, nothing would show that it was once part of a sum.
    is_residue = (own**2 * variances[:, None] <= errors[None] ** 2) & ~np.eye(size, dtype=bool)
    return Factor(zeroed(own, is_residue), variances), slopes


def substitute(loadings: Array) -> Array:
    """The transposed inverse of a unit upper triangle, of which only the part above one is read."""
    identity = np.eye(len(loadings), dtype=loadings.dtype)
    return solve_triangular(loadings, identity, trans=1, unit_diagonal=True)
