"""Draws that models of counts need, and JAX lacks. They are for use inside samplers."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from sequince.errors import ArgumentError


def euler_multinomial(key: Array, count: ArrayLike, rates: ArrayLike, dt: ArrayLike) -> Array:
    """Draw how many leave a compartment by each route, in a short time (Bretó et al., 2009).

    Each individual leaves with probability 1 - exp(-dt Σ rates), by a route chosen in proportion to
    its rate. So no more leave than there are.

    Args:
        key: A JAX key.
        count: The number in the compartment, or in each of several, shape (...).
        rates: The rate of leaving for one individual. Shape (...) for one route, or (..., R) for R
            routes that compete.
        dt: The length of the step.

    Returns:
        Whole numbers as floats, in the shape of `rates`. A negative count or rate gives NaN.

    Examples:
        >>> import jax.random as jr, smcx
        >>> smcx.euler_multinomial(jr.key(0), 100, [0.0, 1e9], 0.1).tolist()
        [0.0, 100.0]
    """
    count, rates = jnp.asarray(count, float), jnp.asarray(rates, float)
    if rates.shape in ((), count.shape):
        return jax.random.binomial(key, count, -jnp.expm1(-rates * dt))
    if rates.shape[:-1] != count.shape:
        raise ArgumentError(
            f"rates must have the shape of count, {count.shape}, or one more axis at the end for "
            f"the routes; got shape {rates.shape}."
        )
    routes = jnp.moveaxis(jnp.where(rates < 0, jnp.nan, rates), -1, 0)
    # The total rate of each route and those after it.
    totals = jnp.cumsum(routes[::-1], axis=0)[::-1]
    keys = jax.random.split(key, len(routes))

    def divide(left: Array, route: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        key, rate, total = route
        taken = jax.random.binomial(key, left, jnp.where(rate == total, 1, rate / total))
        return left - taken, taken

    leaving = euler_multinomial(keys[-1], count, totals[0], dt)
    last, others = jax.lax.scan(divide, leaving, (keys[:-1], routes[:-1], totals[:-1]))
    return jnp.moveaxis(jnp.concatenate([others, last[None]]), 0, -1)


def negative_binomial(key: Array, mean: ArrayLike, size: ArrayLike) -> Array:
    """Draw counts whose variance is mean + mean² / size, as Poisson draws with a gamma mean.

    Args:
        key: A JAX key.
        mean: Of any shape, and not negative.
        size: The dispersion, above zero, as in R's `rnbinom`. It broadcasts with `mean`.

    Returns:
        Whole numbers as floats. They are NaN where the parameters are invalid.

    Examples:
        >>> import jax.random as jr, smcx
        >>> smcx.negative_binomial(jr.key(0), [0, 0], 2.5).tolist()
        [0.0, 0.0]
    """
    mean, size = jnp.broadcast_arrays(jnp.asarray(mean, float), jnp.asarray(size, float))
    first, second = jax.random.split(key)
    rate = mean * jnp.where(size == jnp.inf, 1, jax.random.gamma(first, size) / size)
    # JAX's draws are integers, which overflow. Long before that only their spread matters.
    held = jnp.minimum(rate, jnp.iinfo(jnp.result_type(int)).max / 2)
    draws = jax.random.poisson(second, held).astype(float)
    draws = jnp.where(rate > held, rate + (draws - held) * jnp.sqrt(rate / held), draws)
    return jnp.where(rate >= 0, draws, jnp.nan)
