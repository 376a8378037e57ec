"""A step of the unscented filter, whose sigma points make each function linear in the sources."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcx.gaussian.scan.elimination import triangularize
from smcx.gaussian.scan.factors import Factor, congruent
from smcx.gaussian.scan.loops import diagonal, product
from smcx.gaussian.scan.recursion import Carry, Now
from smcx.gaussian.scan.rules import divide, zeroed
from smcx.gaussian.scan.terms import poison
from smcx.gaussian.scan.update import BackwardKernel, Spread, Update, condition, is_smoothing
from smcx.tracing import precision
from smcx.tracing.staging import Callback

Step: TypeAlias = tuple[Update, Array, Array, Array | None, Array]
"""The update, the predicted mean, and the emission's mean, covariance and size of terms."""

_LEAST_JUMP = 4
"""In deviations of the noise, which hides smaller ones."""


class Unscented(NamedTuple):
    reach: Array
    central_weight: Array
    transition_mean_fn: Callback
    observation_mean_fn: Callback
    residual_fn: Callback | None
    state_residual_fn: Callback | None

    def step(self, carry: Carry, now: Now, wanted: frozenset[str], is_value_only: bool) -> Step:
        observed, size = now["observed"], len(carry.mean)
        shocks = _noise(now, "transition", is_value_only).unless(carry.is_first)
        predicted, state = self._predict(carry, now, shocks)
        # The points lie along the lower Cholesky factor, so the state takes that factor's sources.
        sources = state.factor.with_sources(is_smoothing(wanted) * size)
        aligned, slopes, rest = triangularize(sources, state.errors())
        values = self._at_points("observation", predicted, aligned, now)
        expected, seen = self._moments(values, aligned, self.residual_fn or jnp.subtract)
        emission = Spread.of(seen).plus(_noise(now, "observation", is_value_only))
        spread = emission.factor.covariance()
        update = condition(state._replace(factor=aligned), emission, observed, wanted)
        if update.backward is not None:
            gain, inner, noise = update.backward
            noise = congruent(noise, slopes) + rest.covariance()
            update = update._replace(
                backward=BackwardKernel(product(gain, slopes), product(inner, slopes), noise)
            )
        sizes = lax.stop_gradient(jnp.abs(values).max(axis=0))
        is_blurred = self._is_blurred(sizes, jnp.where(observed, diagonal(spread), 0), size)
        moved = jnp.where(shocks.magnitudes > 0, diagonal(state.factor.covariance()), 0)
        is_blurred |= self._is_blurred(jnp.abs(predicted), moved, size)
        return update, predicted * poison(~is_blurred, predicted), expected, spread, sizes

    def _is_blurred(self, sizes: Array, variances: Array, count: int) -> Array:
        """Whether points this close together magnify rounding beyond some nonzero deviation."""
        gain = (count / self.reach**2 - 1) * float(jnp.finfo(sizes.dtype).eps)
        is_blurred = gain * sizes > precision.TOLERANCE * jnp.sqrt(lax.stop_gradient(variances))
        return jnp.any(is_blurred & (variances > 0)) & precision.is_checked.value

    def _predict(self, carry: Carry, now: Now, shocks: Spread) -> tuple[Array, Spread]:
        """The callback need not be valid at the first time, which no transition leads into."""
        mean, size, first = carry.mean, len(carry.mean), carry.is_first
        move = partial(self._at_points, "transition", mean, carry.factor, now)
        values = lax.cond(first, lambda: jnp.tile(mean, (2 * size + 1, 1)), move)
        mean, moved = self._moments(values, carry.factor, self.state_residual_fn or jnp.subtract)
        kept = jnp.pad(carry.factor.loadings, ((0, size + 1), (0, 0)))
        moved = moved._replace(loadings=jnp.where(first, kept, moved.loadings))
        return mean, Spread.of(moved).plus(shocks)

    def _lengths(self, state: Factor) -> Array:
        is_random = state.variances != 0
        return jnp.where(
            is_random, self.reach * jnp.sqrt(jnp.where(is_random, state.variances, 1)), 0
        )

    def _at_points(self, stage: str, mean: Array, state: Factor, now: Now) -> Array:
        """A stage's function at the points. It is NaN if it jumps with no residual function."""
        function, inputs = getattr(self, f"{stage}_mean_fn"), now.get("inputs")
        offsets = self._lengths(state)[:, None] * state.loadings
        points = mean[None] + jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets, -offsets])
        values = jax.vmap(function, (0, None))(points, inputs)
        if self.state_residual_fn if stage == "transition" else self.residual_fn:
            return values
        is_judged = stage == "transition" or now["observed"]
        least = _LEAST_JUMP * jnp.where(is_judged, now[f"{stage}_noise"].magnitudes, jnp.inf)
        has_jump = _has_jump(*lax.stop_gradient((function, inputs, points, values, least)))
        return values * poison(~has_jump, values)

    def _moments(self, values: Array, state: Factor, subtract: Any) -> tuple[Array, Factor]:
        """The mean and factor of a function that has these `values` at the points."""
        # Measuring from the central point spares a small alpha its huge weights of both signs.
        ahead, behind = jnp.split(jax.vmap(subtract, (0, None))(values[1:], values[0]), 2)
        bends, lengths = (ahead + behind) / (2 * self.reach), self._lengths(state)[:, None]
        shift = bends.sum(axis=0) / self.reach
        slopes = Factor(divide(ahead - behind, 2 * lengths, lengths != 0), state.variances)
        weights = jnp.append(jnp.ones_like(state.variances), self.central_weight)
        return values[0] + shift, slopes.plus(Factor(jnp.vstack([bends, shift[None]]), weights))


def _has_jump(
    function: Callback, inputs: Array | None, points: Array, values: Array, least: Array
) -> Array:
    """Whether the sharpest bend between opposite points survives when their distance shrinks."""
    ahead, behind = jnp.split(values[1:] - values[:1], 2)
    bends = jnp.abs(ahead + behind)
    # A function that wraps changes the same way in both directions.
    is_suspect = (bends > least[None]) & (ahead * behind >= 0)

    def bisect() -> Array:
        worst = jnp.argmax(
            jnp.where(is_suspect, bends / (least[None] + bends.max(axis=0)[None]), 0)
        )
        source, entry = jnp.unravel_index(worst, bends.shape)
        is_behind = jnp.abs(behind[source, entry]) > jnp.abs(ahead[source, entry])
        far = 1 + source + jnp.where(is_behind, len(bends), 0)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = ends[0].mean(axis=0)
            value = function(middle, inputs)[entry]
            nearer = jnp.argmin(jnp.abs(ends[1] - value))
            return ends[0].at[nearer].set(middle), ends[1].at[nearer].set(value)

        start = jnp.stack([points[0], points[far]]), jnp.stack([values[0], values[far]])[:, entry]
        low, high = lax.fori_loop(0, 16, halve, start)[1]
        rounding = 64 * float(jnp.finfo(values.dtype).eps) * jnp.abs(high)
        return jnp.abs(high - low) > bends[source, entry] / 2 + rounding

    return lax.cond(is_suspect.any(), bisect, lambda: False)


def _noise(now: Now, stage: str, is_value_only: bool) -> Spread:
    """A stage's noise, with its derivatives in couplings, since a singular factor has none."""
    noise, covariance = now[f"{stage}_noise"], now[f"{stage}_covariance"]
    if is_value_only:
        return noise
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    coupled = Factor(identity, 0 * identity[0], zeroed(covariance, True))
    return noise._replace(factor=lax.stop_gradient(noise.factor).plus(coupled))
