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
from smcx.gaussian.update import BackwardKernel, Spread, Update, condition, is_smoothing

_MOST_DRIFT = 3e-3
"""The share of a variance to which rounding may add up."""


class Moments(NamedTuple):
    """Covariances before an update."""

    state: Array
    cross: Array
    """A row for each entry of the emission."""
    emission: Array
    terms: Array
    """The summed squares of the terms that made each of the emission's variances."""
    magnitudes: Array
    """Those of the state's `Spread`."""
    shocks: Array
    """The part of each of the state's variances that this step added."""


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
            own = row(bordered, index) - product(row(loadings, index, 1) * variances, loadings)
            slopes = jnp.where(jnp.arange(size + 1) >= index, own / row(own, index), 0)
            return with_row(loadings, index, slopes), with_row(variances, index, row(own, index))

        blank = jnp.zeros_like(bordered), jnp.zeros_like(terms)
        loadings, variances = lax.fori_loop(0, size, regress, blank)
    growths = jnp.maximum(loadings[:, size] ** 2 * variances, terms / variances)
    return Factor(loadings[:, :size], variances), jnp.where(variances > 0, growths, jnp.inf)


def is_sound(factor: Factor, growths: Array, magnitudes: Array) -> Array:
    """Whether seven tenths of the digits are left, and no variance is the residue of a sum."""
    is_accurate = growths <= float(jnp.finfo(growths.dtype).eps) ** -0.3
    return is_accurate.all() & jnp.all(factor.variances > Spread(factor, magnitudes).errors() ** 2)


def is_forgotten(growths: Array, renewed: Array, variances: Array) -> Array:
    """Whether the rounding of many such steps stays small, if each replaces `renewed` variance.

    A state that hardly changes keeps every step's error, for which float64 has digits to spare.
    """
    if growths.dtype != jnp.float32:
        return True
    return jnp.finfo(growths.dtype).eps * growths.max() <= _MOST_DRIFT * (renewed / variances).min()


def try_first(
    moments: Moments,
    spreads: Callable[[], tuple[Spread, Spread]],
    observed: Array,
    wanted: frozenset[str],
) -> Update:
    """`condition` on the `spreads()` of the state and the emission, which have these `moments`."""
    count, (state, cross, emission, terms, magnitudes, shocks) = len(observed), moments
    cross, identity = jnp.where(observed[:, None], cross, 0), np.eye(count, dtype=state.dtype)
    emission = jnp.where(observed[:, None] & observed[None], emission, identity)
    terms = jnp.append(jnp.where(observed, terms, 1), diagonal(state))
    joint, growths = decompose(jnp.block([[emission, cross], [cross.T, state]]), terms)
    filtered = Factor(joint.loadings[count:, count:], joint.variances[count:])
    variances = jnp.where(observed, joint.variances[:count], 0)
    explained = Factor(joint.loadings[:count, count:], variances)

    def finish() -> Update:
        whitening = substitute(joint.loadings[:count, :count]).T
        covariances = symmetric(state), symmetric(state) - explained.covariance()
        innovations = (
            jnp.hstack([whitening, product(whitening, explained.loadings)]),
            explained.variances,
        )
        backward = _backward_kernel(joint, *spreads(), observed) if is_smoothing(wanted) else None
        update = Update.of(
            filtered, covariances, magnitudes, innovations, observed, backward, wanted
        )
        return update._replace(growths=growths[count:])

    is_kept = is_sound(filtered, growths, magnitudes)
    is_kept &= is_forgotten(growths[count:], shocks + explained.deviations() ** 2, diagonal(state))
    return lax.cond(is_kept, finish, lambda: condition(*spreads(), observed, wanted))


def _backward_kernel(
    joint: Factor, state: Spread, emission: Spread, observed: Array
) -> BackwardKernel:
    """Its noise comes from what the regression leaves, as a difference of variances may cancel."""
    variables, weights = emission.joined(state, observed), emission.factor.variances
    inverse, count, size = substitute(joint.loadings), len(observed), len(state.magnitudes)
    slopes = product(inverse, variables[:size].T * weights[None, :size]) / joint.variances[:, None]
    explained = product(variables, product(inverse.T, slopes))
    rest = Factor(np.eye(len(weights), size, dtype=weights.dtype) - explained, weights)
    gain = product(inverse[:count, :count].T, slopes[:count])
    return BackwardKernel(gain, slopes[count:], rest.covariance())
