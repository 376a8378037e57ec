"""Keeping diffuse coefficients accurate, whatever the size of their regressors.

A regressor is an entry of the observation matrix that varies in time.
"""

import warnings

import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince.errors import ReliabilityWarning
from smcx.data import Array
from smcx.gaussian.factors import resolution, zeroed


def log_units(observation: Array, diffuse: Array) -> Array:
    """For each state, the log of the unit in which its diffuse variance is one.

    A flat prior is the same in any units, but rounding would hide a coefficient whose regressor is
    far larger or smaller than the rest of its row. Those are measured in units that make it alike.
    """
    if observation.ndim == 2:
        return jnp.zeros(len(diffuse), observation.dtype)
    entries = jnp.where(diffuse[None, None], lax.stop_gradient(observation), 0)
    is_regressor = (entries != entries[:1]).any(axis=0)
    is_early = jnp.cumsum(entries != 0, axis=0) <= len(diffuse) + 2
    early, largest = (jnp.abs(a).max(axis=0) for a in (jnp.where(is_early, entries, 0), entries))
    fixed = jnp.where(is_regressor, 0, early).max(axis=1, keepdims=True)
    usual = jnp.log(jnp.where(fixed > 0, fixed, early.max(axis=1, keepdims=True)))
    # A regressor is large only if it starts so, and small only if it stays so.
    excess = jnp.clip(jnp.zeros_like(early), jnp.log(early) - usual, jnp.log(largest) - usual)
    excess = jnp.where(early > 0, excess, jnp.inf)
    least = jnp.take_along_axis(excess, jnp.abs(excess).argmin(axis=0)[None], axis=0)[0]
    limit = -0.4 * jnp.log(resolution(jnp.zeros(2, early.dtype))[1])
    return jnp.where(is_regressor.any(axis=0) & (jnp.abs(least) > limit), -least, 0)


def with_constants_held(
    means: Array, covariances: Array, transition: Array, noise: Array, drift: Array
) -> tuple[Array, Array]:
    """Smoothed moments in which the states that never move have their last ones throughout.

    A regressor that starts near zero makes the first filtered moments of its coefficient enormous,
    and the backward pass loses every digit in cancelling them.
    """
    size = means.shape[1]
    changes = transition.reshape(-1, size, size) - jnp.eye(size, dtype=means.dtype)[None]
    moves = (changes != 0).any(axis=(0, 2)) | (noise.reshape(-1, size, size) != 0).any(axis=(0, 2))
    if drift is not None:
        moves |= (drift != 0).any(axis=0)

    def held(moments: Array, where: Array) -> Array:
        last = jnp.where(where, lax.stop_gradient(moments[-1]), 0)
        return zeroed(moments, where[None]) + last[None]

    return held(means, ~moves), held(covariances, ~moves[:, None] & ~moves[None])


def warn_of_lost_digits(filtered_covariances: Array) -> None:
    """Warn if a variance falls so far that the backward pass cannot have cancelled it."""
    variances = np.einsum("tii->ti", np.asarray(filtered_covariances))
    rounding = np.finfo(variances.dtype).eps * np.where(np.isfinite(variances), variances, 0)
    times, states = np.nonzero((rounding > variances[-1]) & (variances[-1] > 0))
    if len(times):
        warnings.warn(
            f"The regressor of diffuse state {states[-1]} starts so near zero that the smoothed "
            f"moments up to about step {times[-1]} are lost to rounding. The filtered moments and "
            "the likelihood are sound. Give that state a proper prior.",
            ReliabilityWarning,
            stacklevel=4,
        )
