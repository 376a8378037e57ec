"""The backward pass, which carries the moments of each state's sources to the time before."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian.factors import Factor, covariance_matrix
from smcx.gaussian.kernel import product
from smcx.gaussian.steady import Watch, are_moments_near
from smcx.gaussian.update import Link, Update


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
        (shift, moments, covariance, watch, store), (time, mean, trail, is_repeat) = carry, entry
        if in_place:
            trail = trail._replace(packed=lax.dynamic_index_in_dim(store, time, keepdims=False))
        factor = trail.factor()

        def recompute() -> tuple[Any, ...]:
            earlier = trail.noise() + congruent(moments, trail.slopes)
            matrix = covariance_matrix(congruent(moments, factor.loadings), factor.deviations())
            return earlier, matrix, watch and watch.after_step(are_moments_near, moments, earlier)

        if repeats is None:
            moments, covariance, _ = recompute()
        else:
            reused = moments, covariance, watch
            moments, covariance, watch = lax.cond(watch.is_steady, lambda: reused, recompute)
            watch = watch.kept_if(is_repeat)
        if in_place:
            store = lax.dynamic_update_slice_in_dim(store, covariance[None, None], time, 0)
        smoothed = mean + product(shift, factor.loadings), None if in_place else covariance
        shift = trail.shift + product(shift, trail.slopes)
        return (shift, moments, covariance, watch, store), smoothed

    identity = jnp.eye(means.shape[1], dtype=means.dtype)
    moments = trails.variances[-1][:, :, None] * identity[None]
    store, trails = (trails.packed, trails._replace(packed=None)) if in_place else (None, trails)
    watch = None if repeats is None else Watch.of(moments)
    last: Any = jnp.zeros_like(means[-1]), moments, identity, watch, store
    entries = jnp.arange(len(means)), means, trails, repeats
    (*_, store), (smoothed, covariances) = lax.scan(step, last, entries, reverse=True)
    return smoothed, store[:, 0] if in_place else covariances
