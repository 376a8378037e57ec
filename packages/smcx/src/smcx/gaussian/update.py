"""The one Gaussian update under every Kalman filter, and the backward pass that undoes its order.

Write the emission and the state over the same independent sources. Regressing on the observed
entries, one at a time, conditions the state; regressing on the state's own entries then leaves it
with one source each. Gaps, correlated or singular noise and a diffuse start need nothing more.

To smooth, the previous state's sources ride along, and come out as a regression on the emission and
the new sources. Unlike the usual smoother gain, that inverts no covariance and amplifies no error.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Trail(NamedTuple):
    """What the backward pass needs from one step."""

    shift: Array
    slopes: Array
    variances: Array
    packed: Array
    """The link's noise, with the filtered loadings in place of its mirrored half."""

    @classmethod
    def of(cls, update: Update, link: Link, residual: Array) -> "Trail":
        loadings, variances = update.filtered
        packed = jnp.where(_above_diagonal(loadings)[None], loadings[None], link.noise)
        return cls(product(residual, link.gain), link.slopes, variances, packed)

    def factor(self) -> Factor:
        identity = jnp.eye(len(self.slopes), dtype=self.slopes.dtype)
        return Factor(
            jnp.where(_above_diagonal(identity), self.packed[0], identity), self.variances
        )

    def noise(self) -> Array:
        return jnp.where(_above_diagonal(self.slopes)[None], self.packed.mT, self.packed)


def _above_diagonal(matrix: Array) -> Array:
    return ~jnp.tri(len(matrix), dtype=bool)


def smooth(means: Array, trails: Trail, repeats: Array, *, in_place: bool) -> tuple[Array, Array]:
    """Smoothed means and covariances, from the filtered means and each step's trail.

    `repeats`, if given, marks the steps whose update is that of the step before. With `in_place`
    the covariances overwrite the trails, since fresh memory costs more than a repeated step.
    """

    def congruent(moments: Array, matrix: Array) -> Array:
        return jnp.stack([product(product(matrix.T, moment), matrix) for moment in moments])

    def step(carry: tuple[Array, ...], entry: tuple[Any, ...]) -> tuple[Any, Any]:
        (shift, moments, covariance, is_steady, store), (time, mean, trail, is_repeat) = (
            carry,
            entry,
        )
        if in_place:
            trail = trail._replace(packed=lax.dynamic_index_in_dim(store, time, keepdims=False))
        factor = trail.factor()

        def recompute() -> tuple[Array, ...]:
            earlier = trail.noise() + congruent(moments, trail.slopes)
            matrix = covariance_matrix(congruent(moments, factor.loadings), factor.deviations())
            return earlier, matrix, repeats is not None and _is_unchanged(moments, earlier)

        if repeats is None:
            moments, covariance, _ = recompute()
        else:
            reused = moments, covariance, True
            moments, covariance, is_steady = lax.cond(is_steady, lambda: reused, recompute)
            is_steady &= is_repeat
        if in_place:
            store = lax.dynamic_update_slice_in_dim(store, covariance[None, None], time, 0)
        smoothed = mean + product(shift, factor.loadings), None if in_place else covariance
        shift = trail.shift + product(shift, trail.slopes)
        return (shift, moments, covariance, is_steady, store), smoothed

    identity = jnp.eye(means.shape[1], dtype=means.dtype)
    moments = trails.variances[-1][:, :, None] * identity[None]
    store, trails = (trails.packed, trails._replace(packed=None)) if in_place else (None, trails)
    last = jnp.zeros_like(means[-1]), moments, identity, jnp.asarray(False), store
    entries = jnp.arange(len(means)), means, trails, repeats
    (*_, store), (smoothed, covariances) = lax.scan(step, last, entries, reverse=True)
    return smoothed, store[:, 0] if in_place else covariances


def _is_unchanged(before: Array, after: Array) -> Array:
    identity = jnp.eye(after.shape[1], dtype=bool)[None]
    deviations = jnp.sqrt(jnp.where(identity, after, 0).sum(axis=1))
    slack = _steady_tolerance(after) * deviations[:, :, None] * deviations[:, None]
    return jnp.all(jnp.abs(after - before) <= slack)


def is_steady(before: Factor, after: Factor) -> Array:
    """Whether a step changed a factor by no more than its own rounding error."""
    moved = Factor(after.loadings - before.loadings, after.variances).deviations()
    change, tolerance = jnp.abs(after.variances - before.variances), _steady_tolerance(moved)
    return jnp.all(
        (change <= tolerance * after.variances) & (moved <= tolerance * after.deviations())
    )


def _steady_tolerance(like: Array) -> float:
    return 4 * float(jnp.finfo(like.dtype).eps)
