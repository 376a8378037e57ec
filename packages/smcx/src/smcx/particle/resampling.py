"""The core's weight arithmetic and resamplers, for JAX keys and any kind of array.

A resampler takes `(key, weights, num_samples)` and returns sorted int32 indices. Index i appears
`num_samples * weights[i] / sum(weights)` times on average, and never if its weight is zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sequince import random, weights
from sequince.arrays.arguments import choose, require_count, require_memory
from sequince.errors import ArgumentError
from sequince.statistics import resamplers
from smcx.data import Array, ArrayLike, as_array
from smcx.tracing.keys import Seed, as_key, stage_sampler, wrap
from smcx.tracing.precision import in_precision
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import Callback, compiled, describe, is_plain_call

Result = TypeVar("Result")
ResamplingFn: TypeAlias = Callable[[jax.Array, jax.Array, int], jax.Array]


def log_normalize(log_weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Normalise log weights along the last axis.

    Args:
        log_weights: Shape (..., N).

    Returns:
        Log weights whose exponentials sum to one, and the log of their former sum, shape (...).

    Examples:
        >>> import smcx
        >>> log_weights, total = smcx.log_normalize([0.0, 0.0])
        >>> print(log_weights.round(3), total.round(3))
        [-0.693 -0.693] 0.693
    """
    return _of_log_weights(weights.log_normalize, log_weights)


def normalize(log_weights: ArrayLike) -> jax.Array:
    """Turn log weights into weights that sum to one along the last axis.

    Args:
        log_weights: Shape (..., N).

    Returns:
        The weights, of the same shape.

    Examples:
        >>> import smcx
        >>> smcx.normalize([-1000.0, -1000.0])
        array([0.5, 0.5])
    """
    return _of_log_weights(weights.normalize, log_weights)


def ess(log_weights: ArrayLike) -> jax.Array:
    """The effective sample size (Σw)² / Σw², along the last axis.

    Args:
        log_weights: Shape (..., N).

    Returns:
        A number from 1 to N, shape (...).

    Examples:
        >>> import smcx
        >>> print(smcx.ess([0.0, 0.0, -1000.0]))
        2.0
    """
    return _of_log_weights(weights.ess, log_weights)


def systematic(key: Seed, weights: ArrayLike, num_samples: int) -> Array:
    """Resample at evenly spaced points with one random offset.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        weights: Shape (N,), not negative. They need not sum to one.
        num_samples: How many to draw.

    Returns:
        Sorted indices, shape (num_samples,).

    Examples:
        >>> import smcx
        >>> smcx.systematic(0, [1, 0, 3], 4).tolist()
        [0, 2, 2, 2]
    """
    return _resample("systematic", key, weights, num_samples)


def stratified(key: Seed, weights: ArrayLike, num_samples: int) -> Array:
    """Resample at one independent point in each of `num_samples` equal strata.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        weights: Shape (N,), not negative. They need not sum to one.
        num_samples: How many to draw.

    Returns:
        Sorted indices, shape (num_samples,).

    Examples:
        >>> import smcx
        >>> smcx.stratified(0, [1, 0, 3], 4).tolist()
        [0, 2, 2, 2]
    """
    return _resample("stratified", key, weights, num_samples)


def multinomial(key: Seed, weights: ArrayLike, num_samples: int) -> Array:
    """Resample independently.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        weights: Shape (N,), not negative. They need not sum to one.
        num_samples: How many to draw.

    Returns:
        Sorted indices, shape (num_samples,).

    Examples:
        >>> import smcx
        >>> smcx.multinomial(0, [0, 1, 0], 4).tolist()
        [1, 1, 1, 1]
    """
    return _resample("multinomial", key, weights, num_samples)


def residual(key: Seed, weights: ArrayLike, num_samples: int) -> Array:
    """Keep the whole part of each expected count, and resample the remainder independently.

    Args:
        key: A JAX key, an integer or a NumPy generator.
        weights: Shape (N,), not negative. They need not sum to one.
        num_samples: How many to draw.

    Returns:
        Sorted indices, shape (num_samples,).

    Examples:
        >>> import smcx
        >>> smcx.residual(0, [1, 0, 3], 4).tolist()
        [0, 2, 2, 2]
    """
    return _resample("residual", key, weights, num_samples)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scheme:
    """One of the core's resamplers. Unlike a caller's function, it need not be traced each time."""

    name: str

    def __call__(self, words: jax.Array, values: jax.Array) -> jax.Array:
        return resamplers.RESAMPLERS[self.name](wrap(words), values, len(values))[0]


def stage_resampler(
    resampling_fn: ResamplingFn | str, count: int, dtype: DTypeLike
) -> Scheme | Callback:
    """A function from key words and `count` weights to as many ancestors."""
    if resampling_fn in (systematic, stratified, multinomial, residual):
        resampling_fn = getattr(resampling_fn, "__name__", "")
    if isinstance(resampling_fn, str):
        choose("resampling_fn", resampling_fn, resamplers.RESAMPLERS)
        return Scheme(resampling_fn)

    def check(name: str, returned: object) -> jax.Array:
        indices = as_arrays(name, returned)
        if getattr(indices, "shape", None) != (count,) or indices.dtype.kind not in "iu":
            raise ArgumentError(
                f"{name} must return integers of shape ({count},); got {describe(indices)}."
            )
        return indices.astype(jnp.int32)

    example = jax.ShapeDtypeStruct((count,), dtype)
    return stage_sampler("resampling_fn", resampling_fn, example, bound=(1, count), check=check)


def _floats(values: Array) -> jax.Array:
    return jnp.asarray(values, None if values.dtype.kind == "f" else float)


def _of_log_weights(function: Callable[[jax.Array], Result], given: ArrayLike) -> Result:
    values = as_array("log_weights", given)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ArgumentError(
            f"log_weights must have shape (num_particles,); got shape {values.shape}."
        )
    return in_precision(lambda: function(_floats(values)), values)


def _resample(scheme: str, key: Seed, given: ArrayLike, num_samples: int) -> Array:
    count, values = require_count("num_samples", num_samples), as_array("weights", given)
    require_memory(16 * count, f"Drawing {count:,} indices", "Ask for fewer.", like="jax")
    if values.ndim != 1:
        raise ArgumentError(f"weights must have shape (num_particles,); got shape {values.shape}.")
    if not isinstance(values, jax.core.Tracer):
        # Numba takes a third of a second to import, which a filter need not pay.
        from smcx.particle import host_resampling as host

        wide = np.ascontiguousarray(values, float)
        if not 1e-20 < host.valid_sum(wide) < 1e20:
            if not (np.all(wide >= 0) and 0 < wide.max(initial=0) < np.inf):
                raise ArgumentError(
                    f"weights must be finite, not negative and not all zero; got {values}. "
                    "Pass log weights through smcx.normalize first."
                )
            # Tiny weights would all be zero under a transformation that narrows them.
            values = wide = wide / wide.max()
        if isinstance(key, int | np.integer):
            key = np.random.default_rng(random.as_seed(key, "key"))
        if isinstance(key, np.random.Generator):
            return host.resample(scheme, key, wide, count)
        if is_plain_call():
            return host.resample(scheme, host.KeyDraws(as_key(key)), wide, count)
    return _draw(as_key(key), _floats(values), scheme=scheme, count=count)


@compiled("scheme", "count")
def _draw(key: jax.Array, values: jax.Array, *, scheme: str, count: int) -> jax.Array:
    return resamplers.RESAMPLERS[scheme](key, values, count)[0]
