"""A shortcut for the update, taken only at steps where it loses few digits.

Cholesky's method on the dense covariance of the emission and the state gives the regressions that
Gram-Schmidt does, in a third of the arithmetic and with fast libraries. But its error in a variance
is that of the terms that cancelled to leave it. So it measures them, and if they are too large, or
anything is singular, the step is taken again by Gram-Schmidt.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from smcx.data import Array
from smcx.gaussian.elimination import substitute
from smcx.gaussian.factors import Factor, symmetric
from smcx.gaussian.kernel import can_call_lapack, diagonal, product, row, with_row
from smcx.gaussian.update import Link, Spread, Update, condition, needs_link


class Moments(NamedTuple):
    """Covariances before an update."""

    state: Array
    cross: Array
    """A row for each entry of the emission."""
    emission: Array
    terms: Array
    """The summed squares of the terms that made each of the emission's variances."""


def pays(size: int, count: int) -> bool:
    """Whether the shortcut is worth compiling for this many states and emissions."""
    return size + count >= 6


def decompose(covariance: Array, terms: Array) -> tuple[Factor, Array]:
    """A triangular factor, and how many times each of its variances magnifies rounding error."""
    size, dtype = len(covariance), covariance.dtype
    # Cancelling can build up over pivots that each look sound, which an irregular column shows.
    probe = jnp.sqrt(terms) * np.cos(np.arange(size) ** 2).astype(dtype)
    bordered = jnp.hstack([covariance, probe[:, None]])
    if can_call_lapack():
        corner = jnp.append(probe, jnp.full(1, jnp.finfo(dtype).max, dtype))
        whole = jnp.vstack([bordered, corner[None]]).T
        upper = lax.linalg.cholesky(whole, symmetrize_input=False).T[:size]
        loadings, variances = upper / diagonal(upper)[:, None], diagonal(upper) ** 2
    else:

        def regress(index: Array, held: tuple[Array, Array]) -> tuple[Array, Array]:
            loadings, variances = held
            column = lax.dynamic_index_in_dim(
                loadings, index, 1, False, allow_negative_indices=False
            )
            own = row(bordered, index) - product(column * variances, loadings)
            slopes = jnp.where(jnp.arange(size + 1) >= index, own / row(own, index), 0)
            return with_row(loadings, index, slopes), with_row(variances, index, row(own, index))

        loadings, variances = lax.fori_loop(
            0, size, regress, (jnp.zeros_like(bordered), jnp.zeros_like(terms))
        )
    growths = jnp.maximum(loadings[:, size] ** 2 * variances, terms / variances)
    return Factor(loadings[:, :size], variances), jnp.where(variances > 0, growths, jnp.inf)


def is_sound(factor: Factor, growths: Array, magnitudes: Array) -> Array:
    """Whether seven tenths of the digits are left, and no variance is the residue of a sum."""
    is_accurate = growths <= float(jnp.finfo(growths.dtype).eps) ** -0.3
    return is_accurate.all() & jnp.all(factor.variances > Spread(factor, magnitudes).errors() ** 2)


def try_first(
    moments: Moments,
    magnitudes: Array,
    spreads: Callable[[], tuple[Spread, Spread]],
    observed: Array,
    wanted: frozenset[str],
) -> Update:
    """`condition` on the `spreads()` of the state and the emission, which have these `moments`."""
    count, dtype = len(observed), moments.cross.dtype
    cross = jnp.where(observed[:, None], moments.cross, 0)
    emission = jnp.where(
        observed[:, None] & observed[None], moments.emission, np.eye(count, dtype=dtype)
    )
    terms = jnp.append(jnp.where(observed, moments.terms, 1), diagonal(moments.state))
    joint, growths = decompose(jnp.block([[emission, cross], [cross.T, moments.state]]), terms)
    filtered = Factor(joint.loadings[count:, count:], joint.variances[count:])

    def finish() -> Update:
        whitening, link = substitute(joint.loadings[:count, :count]).T, None
        explained = Factor(joint.loadings[:count, count:], joint.variances[:count])
        if needs_link(wanted):
            link = _link(joint, *spreads(), observed)
        return Update.of(
            wanted,
            filtered,
            (symmetric(moments.state), symmetric(moments.state) - explained.covariance()),
            magnitudes,
            jnp.hstack([whitening, product(whitening, explained.loadings)]),
            jnp.where(observed, explained.variances, 0),
            observed,
            link,
        )._replace(growths=growths[count:])

    return lax.cond(
        is_sound(filtered, growths, magnitudes),
        finish,
        lambda: condition(*spreads(), observed, wanted),
    )


def _link(joint: Factor, state: Spread, emission: Spread, observed: Array) -> Link:
    """Its noise comes from what the regression leaves, as a difference of variances may cancel."""
    variables, weights = emission.joined(state, observed), emission.factor.variances
    inverse, count, size = substitute(joint.loadings), len(observed), len(state.magnitudes)
    slopes = product(inverse, variables[:size].T * weights[None, :size]) / joint.variances[:, None]
    rest = np.eye(len(weights), size, dtype=weights.dtype) - product(
        variables, product(inverse.T, slopes)
    )
    gain = product(inverse[:count, :count].T, slopes[:count])
    return Link(gain, slopes[count:], Factor(rest, weights).covariance())
