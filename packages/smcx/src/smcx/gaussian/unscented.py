"""A step of the unscented filter, whose sigma points make each function linear in the sources."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian import dense
from smcx.gaussian.arguments import poison
from smcx.gaussian.elimination import triangularize
from smcx.gaussian.factors import Factor, congruent
from smcx.gaussian.kernel import diagonal, product
from smcx.gaussian.recursion import Carry, Now
from smcx.gaussian.rules import divide, zeroed
from smcx.gaussian.update import BackwardKernel, Spread, Update, condition, is_smoothing
from smcx.tracing import precision
from smcx.tracing.staging import Callback

Step: TypeAlias = tuple[Update, Array, Array, Array, Array]
"""The update, the predicted mean, and the emission's mean, covariance and size of terms."""


class Unscented(NamedTuple):
    reach: Array
    central_weight: Array
    transition_mean_fn: Callback
    observation_mean_fn: Callback
    residual_fn: Callback | None

    def step(self, carry: Carry, now: Now, wanted: frozenset[str], shortcuts: bool) -> Step:
        """Without `shortcuts`, it has derivatives."""
        observed, size, smooths = now["observed"], len(carry.mean), is_smoothing(wanted)
        is_dense = shortcuts and dense.pays(size, len(observed))
        predicted, state = self._predict(carry, now, _noise(now, "transition", shortcuts))
        # The points lie along the lower Cholesky factor, so the state takes that factor's sources.
        align = partial(triangularize, state.factor.with_sources(smooths * size), state.errors())
        covariance, shocks = state.factor.covariance(), diagonal(now["transition_covariance"])
        if is_dense and not smooths:
            factor, growths = dense.decompose(covariance, diagonal(covariance))
            is_sound = dense.is_sound(factor, growths, state.magnitudes)
            is_sound &= dense.is_forgotten(growths, shocks, diagonal(covariance))
            aligned = lax.cond(is_sound, lambda: factor, lambda: align()[0])
        else:
            aligned, slopes, rest = align()

        values = self._at_points(self.observation_mean_fn, predicted, aligned, now)
        expected, seen = self._moments(values, aligned, self.residual_fn or jnp.subtract)
        state = state._replace(factor=aligned)
        emission = Spread.of(seen).plus(_noise(now, "observation", shortcuts))
        spread = emission.factor.covariance()
        if is_dense:
            cross = product(aligned.weighted(seen.loadings[:size].T), aligned.loadings)
            moments = dense.Moments(
                covariance, cross, spread, emission.magnitudes**2, state.magnitudes, shocks
            )
            update = dense.try_first(moments, lambda: (state, emission), observed, wanted)
        else:
            update = condition(state, emission, observed, wanted)
        if update.backward is not None:
            gain, inner, noise = update.backward
            noise = congruent(noise, slopes) + rest.covariance()
            update = update._replace(
                backward=BackwardKernel(product(gain, slopes), product(inner, slopes), noise)
            )
        sizes = lax.stop_gradient(jnp.abs(values).max(axis=0))
        is_blurred = self._is_blurred(sizes, jnp.where(observed, diagonal(spread), 0), size)
        moved = jnp.where((shocks > 0) & ~carry.is_first, diagonal(covariance), 0)
        is_blurred |= self._is_blurred(jnp.abs(predicted), moved, size)
        return update, predicted * poison(~is_blurred, predicted), expected, spread, sizes

    def _is_blurred(self, sizes: Array, variances: Array, count: int) -> Array:
        """Whether points this close together magnify rounding beyond some nonzero deviation."""
        gain = (count / self.reach**2 - 1) * float(jnp.finfo(sizes.dtype).eps)
        is_blurred = gain * sizes > precision.TOLERANCE * jnp.sqrt(lax.stop_gradient(variances))
        return jnp.any(is_blurred & (variances > 0)) & precision.is_checked.value

    def _predict(self, carry: Carry, now: Now, shocks: Factor) -> tuple[Array, Spread]:
        """The callback need not be valid at the first time, which no transition leads into."""
        mean, size, first = carry.mean, len(carry.mean), carry.is_first
        move = partial(self._at_points, self.transition_mean_fn, mean, carry.factor, now)
        values = lax.cond(first, lambda: jnp.tile(mean, (2 * size + 1, 1)), move)
        mean, moved = self._moments(values, carry.factor, jnp.subtract)
        kept = jnp.pad(carry.factor.loadings, ((0, size + 1), (0, 0)))
        moved = moved._replace(loadings=jnp.where(first, kept, moved.loadings))
        shocks = Factor(shocks.loadings, *jax.tree.map(partial(jnp.where, first, 0), shocks[1:]))
        return mean, Spread.of(moved).plus(shocks)

    def _lengths(self, state: Factor) -> Array:
        is_random = state.variances != 0
        return jnp.where(
            is_random, self.reach * jnp.sqrt(jnp.where(is_random, state.variances, 1)), 0
        )

    def _at_points(self, function: Callback, mean: Array, state: Factor, now: Now) -> Array:
        offsets = self._lengths(state)[:, None] * state.loadings
        points = mean[None] + jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets, -offsets])
        return jax.vmap(function, (0, None))(points, now.get("inputs"))

    def _moments(self, values: Array, state: Factor, subtract: Any) -> tuple[Array, Factor]:
        """The mean and factor of a function that has these `values` at the points."""
        # Measuring from the central point spares a small alpha its huge weights of both signs.
        ahead, behind = jnp.split(jax.vmap(subtract, (0, None))(values[1:], values[0]), 2)
        bends, lengths = (ahead + behind) / (2 * self.reach), self._lengths(state)[:, None]
        shift = bends.sum(axis=0) / self.reach
        slopes = Factor(divide(ahead - behind, 2 * lengths, lengths != 0), state.variances)
        weights = jnp.append(jnp.ones_like(state.variances), self.central_weight)
        return values[0] + shift, slopes.plus(Factor(jnp.vstack([bends, shift[None]]), weights))


def _noise(now: Now, stage: str, is_value_only: bool) -> Factor:
    """A stage's noise, with its derivatives in couplings, since a singular factor has none."""
    noise, covariance = now[f"{stage}_noise"], now[f"{stage}_covariance"]
    if is_value_only:
        return noise
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return lax.stop_gradient(noise).plus(
        Factor(identity, 0 * identity[0], zeroed(covariance, True))
    )
