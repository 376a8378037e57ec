"""The one Gaussian update under every Kalman filter.

Write the emission and the state over the same independent sources. Regressing on the observed
entries, one at a time, conditions the state; regressing on the state's own entries then leaves it
with one source each. Gaps and correlated or singular noise need nothing more.

To smooth, the previous state's sources ride along, and come out as a regression on the emission and
the new sources. Unlike the usual smoother gain, that inverts no covariance and amplifies no error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from smcx.data import Array
from smcx.gaussian.factors import Factor, divide, eliminate, resolution, zeroed
from smcx.gaussian.kernel import product


class Spread(NamedTuple):
    """A factor, with the size of the terms that were summed to make it, which bounds its error."""

    factor: Factor
    magnitudes: Array
    """One for each variable, in the units of a standard deviation."""

    @classmethod
    def of(cls, factor: Factor) -> "Spread":
        return cls(factor, factor.deviations())

    def mapped(self, matrix: Array, noise: Factor) -> "Spread":
        """The spread of matrix @ x + noise, whose first sources are those of x."""
        factor = self.factor._replace(loadings=product(self.factor.loadings, matrix.T)).plus(noise)
        magnitudes = product(self.magnitudes, jnp.abs(lax.stop_gradient(matrix)).T)
        return Spread(factor, magnitudes + noise.deviations())

    def errors(self) -> Array:
        return resolution(self.magnitudes) * self.magnitudes


class Link(NamedTuple):
    """The previous sources, as residual @ gain + sources @ slopes + noise of this covariance."""

    gain: Array
    slopes: Array
    noise: Array


class Update(NamedTuple):
    """All of a step that does not depend on the values observed."""

    filtered: Factor
    predicted_covariance: Array
    filtered_covariance: Array
    magnitudes: Array
    """Of the predicted state."""
    gain: Array
    """Maps a residual to independent innovations, followed by the correction to the mean."""
    inverse_deviations: Array
    """Of the innovations. Zero for one that is missing or certain."""
    is_certain: Array
    log_scale: Array
    link: Link | None


def condition(state: Spread, emission: Spread, observed: Array, *, link: bool = False) -> Update:
    """Condition `state` on the `observed` entries of `emission`, whose first sources are its."""
    (shared, size), (total, count) = state.factor.loadings.shape, emission.factor.loadings.shape
    dtype, weights = state.magnitudes.dtype, emission.factor.variances
    variables = [
        emission.factor.loadings,
        jnp.pad(state.factor.loadings, ((0, total - shared), (0, 0))),
    ]
    if link:
        variables.append(jnp.eye(total, size, dtype=dtype))
    joint = emission.factor._replace(loadings=jnp.concatenate(variables, axis=1))
    # Sources without variance, one for each entry, record what the regressions do to a residual.
    markers = jnp.eye(count, joint.loadings.shape[1], dtype=dtype)
    joint = joint.plus(Factor(markers, jnp.zeros(count, dtype)))

    # Noise of full rank leaves nothing certain, however small it is beside the prior.
    is_singular = jnp.any(weights[-count:] == 0)
    innovations, rest = eliminate(joint, jnp.where(is_singular, emission.errors(), 0), observed)
    conditioned = emission.factor._replace(loadings=rest[:total, count:])
    errors, backward = jnp.where(is_singular, state.errors(), 0), None
    if link:
        filtered, slopes, unexplained = triangularize(conditioned, errors)
        backward = Link(-rest[total:, count + size :], slopes, unexplained.covariance())
    elif state.factor.couplings is None:
        filtered = triangularize(conditioned, errors)[0]
    else:
        filtered = _over_fixed_sources(conditioned, errors)

    effects, is_random = rest[total:], innovations.variances != 0
    variances = jnp.where(is_random, innovations.variances, 1)
    return Update(
        filtered=filtered,
        predicted_covariance=state.factor.covariance(),
        filtered_covariance=filtered.covariance(),
        magnitudes=state.magnitudes,
        gain=jnp.concatenate([effects[:, :count], -effects[:, count : count + size]], axis=1),
        inverse_deviations=divide(jnp.ones_like(variances), jnp.sqrt(variances), is_random),
        is_certain=observed & ~is_random,
        log_scale=-0.5 * jnp.where(is_random, jnp.log(variances) + math.log(2 * math.pi), 0).sum(),
        link=backward,
    )


def triangularize(factor: Factor, errors: Array) -> tuple[Factor, Array, Factor]:
    """The first `len(errors)` variables over one source each, dropping what is below `errors`.

    Also returns the slopes of any further variables on those sources, and what is left of them.
    """
    size = len(errors)
    (loadings, variances, _), rest = eliminate(factor, errors, jnp.ones(size, bool))
    own = loadings[:, :size]
    # Residue must go now: by the next step, nothing would show that it was once part of a sum.
    is_residue = (own**2 * variances[:, None] <= errors[None] ** 2) & ~jnp.eye(size, dtype=bool)
    triangular = Factor(zeroed(own, is_residue), variances)
    return triangular, loadings[:, size:], factor._replace(loadings=rest[:, size:])


def _over_fixed_sources(factor: Factor, errors: Array) -> Factor:
    """`triangularize`, with the whole derivative in the couplings, so that no pivot divides it."""
    fixed = triangularize(lax.stop_gradient(factor._replace(couplings=None)), errors)[0]
    sources = solve_triangular(fixed.loadings, factor.loadings.T, trans=1, unit_diagonal=True)
    return fixed._replace(couplings=zeroed(factor._replace(loadings=sources.T).covariance(), True))


def correct(
    update: Update, mean: Array, residual: Array, magnitude: Callable[[], Array]
) -> dict[str, Array]:
    """One time's entry of each field of a filter's result, given the predicted mean.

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
    standardized = innovations * update.inverse_deviations
    increment = update.log_scale - 0.5 * jnp.sum(standardized**2)
    return {
        "predicted_means": mean,
        "predicted_covariances": update.predicted_covariance,
        "filtered_means": mean + effects[count:],
        "filtered_covariances": update.filtered_covariance,
        "log_evidence_increments": jnp.where(is_ruled_out, -jnp.inf, increment),
        "standardized_innovations": jnp.where(
            update.inverse_deviations != 0, standardized, jnp.nan
        ),
    }
