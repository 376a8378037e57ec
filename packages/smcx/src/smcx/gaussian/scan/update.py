"""The factored Gaussian update, by weighted Gram-Schmidt.

Write the emission and the state over the same independent sources. Regressing on the observed
entries, one at a time, conditions the state; regressing on the state's own entries then leaves it
with one source each. Gaps and correlated or singular noise need nothing more.

To smooth, the previous state's sources ride along, and come out as a regression on the emission and
the new sources. Unlike the usual smoother gain, that inverts no covariance and amplifies no error.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.arguments import Fields
from smcx.gaussian.scan.elimination import cleaned, eliminate, substitute
from smcx.gaussian.scan.factors import Factor, resolution
from smcx.gaussian.scan.loops import product
from smcx.gaussian.scan.rules import divide
from smcx.gaussian.tasks import SMOOTHED
from smcx.tracing import precision

_PREDICTED = frozenset({"predicted_covariances", "observation_covariances"})


class Spread(NamedTuple):
    """A factor, with the size of the terms that were summed to make it, which bounds its error."""

    factor: Factor
    magnitudes: Array
    """One for each variable, in the units of a standard deviation."""
    is_noise_singular: Array | bool = False
    """Of the noise that was added last."""

    @classmethod
    def of(cls, factor: Factor) -> "Spread":
        return cls(factor, factor.deviations())

    @classmethod
    def of_noise(cls, factor: Factor) -> "Spread":
        """For a factor from `factorize`."""
        return cls(factor, factor.deviations(), jnp.any(factor.variances == 0))

    def unless(self, is_absent: Array) -> "Spread":
        """This noise, or none."""
        loadings, *sizes = self.factor
        sizes, magnitudes = jax.tree.map(partial(jnp.where, is_absent, 0), (sizes, self.magnitudes))
        return Spread(Factor(loadings, *sizes), magnitudes)

    def mapped(self, matrix: Array) -> "Spread":
        """The spread of matrix @ x, over the same sources."""
        factor = self.factor._replace(loadings=product(self.factor.loadings, matrix.T))
        return Spread(factor, product(self.magnitudes, jnp.abs(lax.stop_gradient(matrix)).T))

    def plus(self, noise: "Spread") -> "Spread":
        factor, magnitudes = self.factor.plus(noise.factor), self.magnitudes + noise.magnitudes
        return Spread(factor, magnitudes, noise.is_noise_singular)

    def errors(self) -> Array:
        return resolution(self.magnitudes) * self.magnitudes


class BackwardKernel(NamedTuple):
    """The previous sources given the new: residual @ gain + sources @ slopes + N(0, noise)."""

    gain: Array
    slopes: Array
    noise: Any
    """In the pass for derivatives this is a `Scoring`, and the kernel is between scores."""


class Update(NamedTuple):
    """All of a step that does not depend on the values observed."""

    filtered: Any
    """A `Factor`, or in the pass for derivatives, a `Correlated`."""
    predicted_covariance: Array | None
    filtered_covariance: Array | None
    magnitudes: Array
    """Of the predicted state."""
    gain: Array
    """Maps a residual to independent innovations, followed by the correction to the mean."""
    inverse_deviations: Array
    """Of the innovations. Zero for one that is missing or certain."""
    is_certain: Array
    log_scale: Array
    backward: BackwardKernel | None
    unloading: Array | None
    """The inverse of the filtered loadings, for derivatives."""

    def for_derivatives(self) -> "Update":
        return self._replace(predicted_covariance=None, filtered_covariance=None, backward=None)


def is_smoothing(wanted: frozenset[str]) -> bool:
    return not wanted.isdisjoint(SMOOTHED | {"backwards"})


def condition(state: Spread, emission: Spread, observed: Array, wanted: frozenset[str]) -> Update:
    """Condition `state` on the `observed` entries of `emission`, whose first sources are its."""
    count, size, smooths = len(observed), len(state.magnitudes), is_smoothing(wanted)
    extra = len(emission.factor.loadings) - len(state.factor.loadings)
    own = jnp.where(observed[None], emission.factor.loadings, 0)
    both = jnp.hstack([own, jnp.pad(state.factor.loadings, ((0, extra), (0, 0)))])
    joint = emission.factor._replace(loadings=both)
    # Noise of full rank leaves nothing certain, however small it is beside the prior.
    errors = [jnp.where(emission.is_noise_singular, part.errors(), 0) for part in (emission, state)]
    pivots = jnp.concatenate(errors), jnp.append(observed, jnp.ones(size, bool))
    found, rest, whitening = eliminate(joint.with_sources(smooths * size), *pivots, count)
    filtered, slopes = cleaned(found.loadings[count:, count:], found.variances[count:], errors[1])
    effects = product(whitening, found.loadings[:count, count:])
    backward = BackwardKernel(effects[:, size:], slopes, rest.covariance()) if smooths else None
    is_random = found.variances[:count] != 0
    variances = jnp.where(is_random, found.variances[:count], 1)
    logs = jnp.where(is_random, jnp.log(variances) + math.log(2 * math.pi), 0)
    return Update(
        filtered=filtered,
        predicted_covariance=state.factor.covariance() if wanted & _PREDICTED else None,
        filtered_covariance=filtered.covariance() if "filtered_covariances" in wanted else None,
        magnitudes=state.magnitudes,
        gain=jnp.hstack([whitening, effects[:, :size]]),
        inverse_deviations=divide(jnp.ones_like(variances), jnp.sqrt(variances), is_random),
        is_certain=observed & ~is_random,
        log_scale=-0.5 * logs.sum(),
        backward=backward,
        unloading=substitute(filtered.loadings).T if "update" in wanted else None,
    )


def correct(update: Update, mean: Array, residual: Array, magnitude: Callable[[], Array]) -> Fields:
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
    if mean.dtype == jnp.float32 and precision.is_checked.value:
        # The magnitude counts both emission and prediction, and eps is two to four roundings.
        blur = float(jnp.finfo(mean.dtype).eps) / 5 * magnitude() * update.inverse_deviations
        effects *= jnp.where(blur.max() > precision.TOLERANCE, jnp.nan, jnp.ones((), mean.dtype))
        innovations = effects[:count]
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
