"""The core's weight arithmetic and resamplers, for JAX keys and any kind of array.

A resampler takes `(key, weights, num_samples)` and returns sorted int32 indices. Index i appears
`num_samples * weights[i] / sum(weights)` times on average, and never if its weight is zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from sequince import weights
from sequince.arrays.arguments import choose, require_count, require_memory
from sequince.errors import ArgumentError
from sequince.statistics import resamplers
from smcx.data import Array, ArrayLike, as_array
from smcx.tracing.keys import as_key, stage_sampler, wrap
from smcx.tracing.precision import in_precision
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import Callback, compiled, describe

ResamplingFn: TypeAlias = Callable[[jax.Array, jax.Array, int], jax.Array]


def log_normalize(log_weights: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Log weights that sum to one along the last axis, and the log of their former sum."""
    return _of_log_weights(weights.log_normalize, log_weights)


def normalize(log_weights: ArrayLike) -> jax.Array:
    """Weights that sum to one along the last axis."""
    return _of_log_weights(weights.normalize, log_weights)


def ess(log_weights: ArrayLike) -> jax.Array:
    """The effective sample size (Σw)² / Σw², along the last axis."""
    return _of_log_weights(weights.ess, log_weights)


def systematic(key: jax.Array, weights: ArrayLike, num_samples: int) -> jax.Array:
    """Resample at evenly spaced points with one random offset."""
    return _resample("systematic", key, weights, num_samples)


def stratified(key: jax.Array, weights: ArrayLike, num_samples: int) -> jax.Array:
    """Resample at one independent point in each of `num_samples` equal strata."""
    return _resample("stratified", key, weights, num_samples)


def multinomial(key: jax.Array, weights: ArrayLike, num_samples: int) -> jax.Array:
    """Resample independently."""
    return _resample("multinomial", key, weights, num_samples)


def residual(key: jax.Array, weights: ArrayLike, num_samples: int) -> jax.Array:
    """Keep the whole part of each expected count, and resample the remainder independently."""
    return _resample("residual", key, weights, num_samples)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scheme:
    """One of the core's resamplers. Unlike a caller's function, it need not be traced each time."""

    name: str

    def __call__(self, words: jax.Array, values: jax.Array) -> jax.Array:
        return resamplers.RESAMPLERS[self.name](wrap(words), values, len(values))[0]


def stage_resampler(resampling_fn: ResamplingFn | str, count: int, dtype: Any) -> Scheme | Callback:
    """A function from key words and `count` weights to as many ancestors."""
    if resampling_fn in (systematic, stratified, multinomial, residual):
        resampling_fn = getattr(resampling_fn, "__name__", "")
    if isinstance(resampling_fn, str):
        choose("resampling_fn", resampling_fn, resamplers.RESAMPLERS)
        return Scheme(resampling_fn)

    def check(name: str, returned: Any) -> jax.Array:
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


def _of_log_weights(function: Callable[[Any], Any], given: ArrayLike) -> Any:
    values = as_array("log_weights", given)
    if values.ndim == 0 or values.shape[-1] == 0:
        raise ArgumentError(
            f"log_weights must have shape (num_particles,); got shape {values.shape}."
        )
    return in_precision(lambda: function(_floats(values)), values)


def _resample(scheme: str, key: jax.Array, given: ArrayLike, num_samples: int) -> jax.Array:
    count, values = require_count("num_samples", num_samples), as_array("weights", given)
    require_memory(16 * count, f"Drawing {count:,} indices", "Ask for fewer.")
    if values.ndim != 1:
        raise ArgumentError(f"weights must have shape (num_particles,); got shape {values.shape}.")
    if not isinstance(values, jax.core.Tracer):
        values = np.asarray(values)
        if not (np.all(values >= 0) and 0 < values.max(initial=0) < np.inf):
            raise ArgumentError(
                f"weights must be finite, not negative and not all zero; got {values}. "
                "Pass log weights through smcx.normalize first."
            )
        # Tiny weights would all be zero under a transformation that narrows them.
        values = values / values.max()
    key = as_key(key)
    return in_precision(lambda: _draw(key, _floats(values), scheme=scheme, count=count), values)


@compiled("scheme", "count")
def _draw(key: jax.Array, values: jax.Array, *, scheme: str, count: int) -> jax.Array:
    return resamplers.RESAMPLERS[scheme](key, values, count)[0]
