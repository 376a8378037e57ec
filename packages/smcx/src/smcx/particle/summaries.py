"""Weighted means, variances and quantiles of particles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sequince import weights
from sequince.arrays.xla.selection import select
from sequince.errors import ArgumentError
from smcx.data import Array, ArrayLike, as_array
from smcx.tracing.precision import in_precision
from smcx.tracing.staging import PyTree, compiled


def weighted_mean(result: object, values: PyTree = None) -> PyTree:
    """The weighted mean of each coordinate.

    Args:
        result: A record, or the result of a particle filter, a smoother or a sampler.
        values: A PyTree to use in place of the particles, with the same leading axes.

    Returns:
        A PyTree like one particle, with a first axis for time if the result has one.

    Examples:
        >>> import numpy as np, smcx
        >>> record = smcx.ParticleFilterRecord(np.array([0, 4.0]), np.log([0.75, 0.25]), [0, 1], 0)
        >>> print(smcx.weighted_mean(record).round(6))
        1.0
    """
    return _summarize(_mean, result, values)


def weighted_variance(result: object, values: PyTree = None) -> PyTree:
    """The variance of each coordinate under the weights, with no correction for sample size.

    Args:
        result: A record, or the result of a particle filter, a smoother or a sampler.
        values: A PyTree to use in place of the particles, with the same leading axes.

    Returns:
        A PyTree like one particle, with a first axis for time if the result has one.

    Examples:
        >>> import numpy as np, smcx
        >>> record = smcx.ParticleFilterRecord(np.array([0, 4.0]), np.log([0.75, 0.25]), [0, 1], 0)
        >>> print(smcx.weighted_variance(record).round(6))
        3.0
    """
    return _summarize(_variance, result, values)


def weighted_quantile(result: object, q: ArrayLike, values: PyTree = None) -> PyTree:
    """For each coordinate, the smallest value with at least `q` of the weight at or below it.

    Args:
        result: A record, or the result of a particle filter, a smoother or a sampler.
        q: A level in [0, 1], or a list of them.
        values: A PyTree to use in place of the particles, with the same leading axes.

    Returns:
        A PyTree like one particle, with a first axis for time if the result has one. Several levels
        add an axis after it.

    Examples:
        >>> import numpy as np, smcx
        >>> record = smcx.ParticleFilterRecord(np.array([0, 4.0]), np.log([0.75, 0.25]), [0, 1], 0)
        >>> smcx.weighted_quantile(record, [0.5, 0.9])
        array([0., 4.])
    """
    levels = as_array("q", q)
    is_traced = isinstance(levels, jax.core.Tracer)
    is_in_range = is_traced or np.all(np.abs(np.asarray(levels) - 0.5) <= 0.5)
    if levels.ndim > 1 or levels.size == 0 or not is_in_range:
        raise ArgumentError(f"q must be a number in [0, 1], or a list of them; got {q!r}.")
    return _summarize(_quantiles, result, values, levels)


def _summarize(
    statistic: Callable[..., Array], result: object, values: PyTree, *rest: Array
) -> PyTree:
    prefix = next((p for p in ("smoothed_", "filtered_") if hasattr(result, f"{p}log_weights")), "")
    if not hasattr(result, f"{prefix}log_weights"):
        raise ArgumentError(
            "result must be a particle posterior or a ParticleFilterRecord; "
            f"got {type(result).__name__}."
        )
    log_weights = as_array("log_weights", getattr(result, f"{prefix}log_weights"))

    def of_leaf(leaf: ArrayLike) -> Array:
        leaf = as_array("values", leaf)
        if leaf.shape[: log_weights.ndim] != log_weights.shape:
            raise ArgumentError(
                f"values must have shapes that start with {log_weights.shape}, like the weights; "
                f"got shape {leaf.shape}."
            )
        given = log_weights, leaf
        return in_precision(lambda: _over_clouds(*given, *rest, statistic=statistic), given)

    return jax.tree.map(
        of_leaf, getattr(result, f"{prefix}particles") if values is None else values
    )


@compiled("statistic")
def _over_clouds(
    log_weights: jax.Array, leaf: jax.Array, *rest: Array, statistic: Callable[..., jax.Array]
) -> jax.Array:
    if log_weights.ndim > 1 and statistic is not _mean:
        # One cloud at a time needs no copy of the history. A mean makes none in any case.
        clouds = log_weights, leaf
        return lax.map(lambda cloud: _over_clouds(*cloud, *rest, statistic=statistic), clouds)
    dtype = leaf.dtype if leaf.dtype in (jnp.float32, jnp.float64) else log_weights.dtype
    odds = weights.relative_weights(log_weights).astype(dtype)
    found = statistic(odds, leaf.reshape(*odds.shape, -1).astype(dtype), *rest)
    return found.reshape(found.shape[:-1] + leaf.shape[odds.ndim :])


def _mean(odds: jax.Array, rows: jax.Array) -> jax.Array:
    def total(rows: jax.Array) -> jax.Array:
        if rows.dtype == jnp.float32:
            # A product is faster, but adds its terms in turn, which float32 has too few digits for.
            return jnp.sum(odds[..., None, :] * rows.mT, axis=-1)
        # XLA's library is quicker with the weights as a column than as a vector.
        return jnp.einsum("...nd,...nk->...dk", rows, odds[..., None])[..., 0]

    def without_weightless(rows: jax.Array) -> jax.Array:
        # A particle may have lost its weight by becoming infinite.
        return total(jnp.where(odds[..., None] == 0, 0, rows))

    return lax.cond(odds.min() > 0, total, without_weightless, rows) / odds.sum(-1, keepdims=True)


def _variance(odds: jax.Array, rows: jax.Array) -> jax.Array:
    return _mean(odds, (rows - _mean(odds, rows)[None]) ** 2)


def _quantiles(odds: jax.Array, rows: jax.Array, levels: jax.Array) -> jax.Array:
    return jax.vmap(_quantile, (None, 0, None), -1)(odds / odds.sum(), rows.T, levels)


def _quantile(shares: jax.Array, column: jax.Array, levels: jax.Array) -> jax.Array:
    levels, is_weighted = levels.astype(shares.dtype), shares > 0
    indices = select(*lax.stop_gradient((shares, column, levels.ravel())))
    found = column[indices].reshape(levels.shape)
    # The selection rounds tiny weights to zero, which only the two extremes can tell.
    found = jnp.where(levels == 0, column.min(where=is_weighted, initial=jnp.inf), found)
    found = jnp.where(levels == 1, column.max(where=is_weighted, initial=-jnp.inf), found)
    is_valid = (levels >= 0) & (levels <= 1) & jnp.isfinite(shares.sum())
    return jnp.where(is_valid & ~jnp.isnan(column).any(where=is_weighted), found, jnp.nan)
