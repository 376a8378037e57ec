"""A step of the unscented filter, whose sigma points make each function linear in the sources."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from smcx.data import Array
from smcx.gaussian import dense
from smcx.gaussian.elimination import triangularize
from smcx.gaussian.factors import Factor, congruent
from smcx.gaussian.kernel import diagonal, product
from smcx.gaussian.recursion import Carry, Now
from smcx.gaussian.rules import divide, zeroed
from smcx.gaussian.update import Link, Spread, Update, condition, needs_link
from smcx.staging import Callback

Step: TypeAlias = tuple[Update, Array, Array, Array, Array]
"""The update, the predicted mean, and the emission's mean, covariance and size of terms."""


class SigmaPoints(NamedTuple):
    function: Callback
    reach: Array
    central_weight: Array

    def push(
        self,
        mean: Array,
        state: Factor,
        input_t: Array,
        subtract: Callable[..., Array],
        is_skipped: Array = False,
    ) -> tuple[Array, Factor, Array]:
        """The mean and factor of function(state), and the size of the mean's terms.

        If it `is_skipped` it is not called, and stands for the identity.
        """
        loadings, variances, _ = state
        is_random = variances[:, None] != 0
        lengths = jnp.where(
            is_random, self.reach * jnp.sqrt(jnp.where(is_random, variances[:, None], 1)), 0
        )
        offsets = lengths * loadings
        points = mean[None] + jnp.concatenate([jnp.zeros_like(offsets[:1]), offsets, -offsets])
        evaluate = partial(jax.vmap(self.function, (0, None)), points, input_t)
        values = (
            evaluate()
            if is_skipped is False
            else lax.cond(is_skipped, lambda: jnp.broadcast_to(mean, points.shape), evaluate)
        )
        # Measuring from the central point spares a small alpha its huge weights of both signs.
        ahead, behind = jnp.split(jax.vmap(subtract, (0, None))(values[1:], values[0]), 2)
        bends = (ahead + behind) / (2 * self.reach)
        shift = bends.sum(axis=0) / self.reach
        weights = jnp.append(jnp.ones_like(variances), self.central_weight)
        slopes = divide(ahead - behind, 2 * lengths, is_random)
        slopes = slopes if is_skipped is False else jnp.where(is_skipped, loadings, slopes)
        factor = Factor(slopes, variances).plus(Factor(jnp.vstack([bends, shift[None]]), weights))
        return values[0] + shift, factor, lax.stop_gradient(jnp.abs(values).max(axis=0))


def step(
    transition: SigmaPoints,
    observation: SigmaPoints,
    residual_fn: Callback | None,
    carry: Carry,
    now: Now,
    wanted: frozenset[str],
    shortcuts: bool,
) -> Step:
    """Without `shortcuts`, it has derivatives."""
    input_t, observed, size = now.get("inputs"), now["observed"], len(carry.mean)
    shocks, errors = _noise(now, "transition", shortcuts), _noise(now, "observation", shortcuts)
    shocks = Factor(
        shocks.loadings, *jax.tree.map(partial(jnp.where, carry.is_first, 0), shocks[1:])
    )
    predicted, moved, _ = transition.push(
        carry.mean, carry.factor, input_t, jnp.subtract, carry.is_first
    )
    state = Spread.of(moved).plus(shocks)
    is_dense, covariance = shortcuts and dense.pays(size, len(observed)), state.factor.covariance()

    # The points lie along the lower Cholesky factor, so the state takes that factor's sources.
    link = needs_link(wanted)
    align = partial(triangularize, state.factor.with_sources(size if link else 0), state.errors())
    if is_dense and not link:
        factor, growths = dense.decompose(covariance, diagonal(covariance))
        aligned = lax.cond(
            dense.is_sound(factor, growths, state.magnitudes), lambda: factor, lambda: align()[0]
        )
    else:
        aligned, slopes, rest = align()

    expected, seen, terms = observation.push(
        predicted, aligned, input_t, residual_fn or jnp.subtract
    )
    spreads = state._replace(factor=aligned), Spread.of(seen).plus(errors)
    spread = spreads[1].factor.covariance()
    if is_dense:
        cross = product(aligned.weighted(seen.loadings[:size].T), aligned.loadings)
        moments = dense.Moments(covariance, cross, spread, spreads[1].magnitudes ** 2)
        update = dense.try_first(moments, state.magnitudes, lambda: spreads, observed, wanted)
    else:
        update = condition(*spreads, observed, wanted)
    if update.link is not None:
        gain, inner, noise = update.link
        noise = congruent(noise, slopes) + rest.covariance()
        update = update._replace(link=Link(product(gain, slopes), product(inner, slopes), noise))
    return update, predicted, expected, spread, terms


def _noise(now: Now, stage: str, is_value_only: bool) -> Factor:
    """A stage's noise, with its derivatives in couplings, since a singular factor has none."""
    noise, covariance = now[f"{stage}_noise"], now[f"{stage}_covariance"]
    if is_value_only:
        return noise
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return lax.stop_gradient(noise).plus(
        Factor(identity, 0 * identity[0], zeroed(covariance, True))
    )
