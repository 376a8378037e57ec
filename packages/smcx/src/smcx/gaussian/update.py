"""The one Gaussian update under every Kalman filter.

Write the emission and the state over the same independent sources. Regressing on the observed
entries, one at a time, conditions the state; regressing on the state's own entries then leaves it
with one source each. Gaps, correlated or singular noise and a diffuse start need nothing more.

To smooth, the previous state's sources ride along, and come out as a regression on the emission and
the new sources. Unlike the usual smoother gain, that inverts no covariance and amplifies no error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian.factors import (
    Factor,
    covariance_matrix,
    divide,
    eliminate,
    resolution,
    zeroed,
)
from smcx.gaussian.kernel import product


class Spread(NamedTuple):
    """A factor, with the size of the terms that were summed to make it, which bounds its error."""

    factor: Factor
    magnitudes: Array
    """Shape (orders, variables), in the units of a standard deviation."""

    @classmethod
    def of(cls, factor: Factor) -> "Spread":
        return cls(factor, factor.deviations())

    def mapped(self, matrix: Array, noise: Factor) -> "Spread":
        """The spread of matrix @ x + noise, whose first sources are those of x."""
        factor = Factor(product(self.factor.loadings, matrix.T), self.factor.variances).plus(noise)
        magnitudes = product(self.magnitudes, jnp.abs(lax.stop_gradient(matrix)).T)
        own = jnp.pad(noise.deviations(), ((0, len(magnitudes) - 1), (0, 0)))
        return Spread(factor, magnitudes + own)


class Link(NamedTuple):
    """The previous sources, as residual @ gain + sources @ slopes + noise."""

    gain: Array
    slopes: Array
    noise: Array


class Update(NamedTuple):
    """All of a step that does not depend on the values observed."""

    filtered: Factor
    predicted_covariance: Array
    filtered_covariance: Array
    gain: Array
    """Maps a residual to independent innovations, followed by the correction to the mean."""
    inverse_deviations: Array
    """Of the innovations. Zero for one that is missing, diffuse or certain."""
    is_certain: Array
    log_scale: Array
    link: Link | None


def condition(state: Spread, emission: Spread, observed: Array, *, link: bool = False) -> Update:
    """Condition `state` on the `observed` entries of `emission`, whose first sources are its."""
    (shared, size), (total, count) = state.factor.loadings.shape, emission.factor.loadings.shape
    dtype = state.magnitudes.dtype
    variables = [
        emission.factor.loadings,
        jnp.pad(state.factor.loadings, ((0, total - shared), (0, 0))),
    ]
    if link:
        variables.append(jnp.eye(total, size, dtype=dtype))
    joint = Factor(jnp.concatenate(variables, axis=1), emission.factor.variances)
    # Sources without variance, one for each entry, record what the regressions do to a residual.
    markers = jnp.eye(count, joint.loadings.shape[1], dtype=dtype)
    joint = joint.plus(Factor(markers, jnp.zeros((1, count), dtype)))

    # Noise of full rank leaves nothing certain, however small it is beside the prior.
    is_singular = jnp.any(emission.factor.variances[0, -count:] == 0)
    tolerance = resolution(state.magnitudes)
    tolerance = jnp.where(is_singular | (jnp.arange(len(tolerance)) > 0)[:, None], tolerance, 0)
    errors = tolerance * jnp.concatenate([emission.magnitudes, state.magnitudes], axis=1)
    errors = jnp.pad(errors, ((0, 0), (0, size if link else 0)))
    innovations, rest, errors = eliminate(joint, errors, observed)
    remaining = Factor(rest[:total, count:], emission.factor.variances)
    filtered, slopes, rest_of_link = triangularize(remaining, errors[:, count:], size)

    effects = rest[total:]
    gain = jnp.concatenate([effects[:, :count], -effects[:, count : count + size]], axis=1)
    variances = innovations.variances
    scales = jnp.where(variances[-1] != 0, variances[-1], variances[0])
    is_random, is_finite = scales != 0, variances[0] != 0
    log_scales = jnp.log(jnp.where(is_random, scales, 1)) + math.log(2 * math.pi)
    deviations = jnp.sqrt(jnp.where(is_finite, variances[0], 1))
    return Update(
        filtered=filtered,
        predicted_covariance=covariance_matrix(state.factor.moments(), state.magnitudes),
        filtered_covariance=covariance_matrix(filtered.moments(), state.magnitudes),
        gain=gain,
        inverse_deviations=divide(jnp.ones_like(deviations), deviations, is_finite),
        is_certain=observed & ~is_random,
        log_scale=-0.5 * jnp.where(is_random, log_scales, 0).sum(),
        link=Link(-effects[:, count + size :], slopes, rest_of_link.moments()) if link else None,
    )


def triangularize(factor: Factor, errors: Array, size: int) -> tuple[Factor, Array, Factor]:
    """The first `size` variables over one source each, dropping what is below `errors`.

    Also returns the slopes of any further variables on those sources, and what is left of them.
    """
    (loadings, variances), rest, errors = eliminate(factor, errors, jnp.ones(size, bool))
    own = loadings[:, :size]
    # Residue must go now: by the next step, nothing would show that it was once part of a sum.
    is_small = own[None] ** 2 * variances[:, :, None] <= errors[:, None, :size] ** 2
    is_residue = is_small.all(axis=0) & ~jnp.eye(size, dtype=bool)
    triangular = Factor(zeroed(own, is_residue), variances)
    return triangular, loadings[:, size:], Factor(rest[:, size:], factor.variances)


def correct(
    update: Update, mean: Array, residual: Array, magnitude: Callable[[], Array]
) -> tuple[Array, Array]:
    """The filtered mean and the log evidence increment.

    `residual` is zero where the emission is missing. `magnitude()` bounds the terms that made it.
    """
    count = len(residual)
    effects = product(residual, update.gain)
    innovations = effects[:count]

    def is_impossible() -> Array:
        bound = product(magnitude(), jnp.abs(update.gain[:, :count]))
        slack = math.sqrt(jnp.finfo(mean.dtype).eps) * bound
        return jnp.any(update.is_certain & (jnp.abs(innovations) > slack))

    is_ruled_out = lax.cond(update.is_certain.any(), is_impossible, lambda: False)
    increment = update.log_scale - 0.5 * jnp.sum((innovations * update.inverse_deviations) ** 2)
    return mean + effects[count:], jnp.where(is_ruled_out, -jnp.inf, increment)
