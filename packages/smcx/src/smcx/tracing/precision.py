"""The one rule of precision: a plain call computes in float64 unless its data are float32.

JAX narrows float64 unless `jax_enable_x64` is on, so a plain call turns that on while it lasts.
Under the caller's own `jit`, `grad` or `vmap`, the caller's setting governs.

Float32 is checked wherever it remains, as the caller's choice or in arrays that a callback closed
over. Its numbers are moved by one rounding step, and if a log density then changes by more than a
few hundredths, the result is NaN. A plain call turns that NaN into an error.
"""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sequince.errors import DensityError
from smcx.tracing.calls import TOLERANCE as TOLERANCE
from smcx.tracing.calls import unresolved_error as unresolved_error
from smcx.tracing.staging import PyTree, is_plain_call

Result = TypeVar("Result")

_EXACT_BITS = 12
"""A float32 that ends in this many zero bits, such as 1 or 0.25, is taken not to be rounded."""

is_checked = jax.make_user_context(True)
"""Whether compiled code gives NaN where rounding hides the noise."""
_is_widened = ContextVar("is_widened", default=False)


def in_precision(run: Callable[[], Result], data: PyTree = None) -> Result:
    """Call `run` in float64, unless the floats among the arrays of `data` are all float32.

    If that takes turning `jax_enable_x64` on, the result's arrays come back as NumPy arrays, since
    JAX would narrow its own at their first use.
    """
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        # Callbacks are traced in any case, and the loops cannot run without compiling.
        with jax.disable_jit(False):
            return in_precision(run, data)
    if jax.enable_x64.value or not is_plain_call() or _is_single(data):
        return run()
    token = _is_widened.set(True)
    try:
        # The caller's float32 constants now meet float64, through no fault of the caller's.
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            return jax.tree.map(_to_numpy, run())
    except TypeError as error:
        if "float32" in str(error) or "int32" in str(error):
            error.add_note(
                "smcx computes in float64 unless the data are float32. Make the arrays that your "
                "functions close over with NumPy, since jax.numpy makes them 32 bits wide."
            )
        raise
    finally:
        _is_widened.reset(token)


def _is_single(data: PyTree) -> bool:
    dtypes = {getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(data)}
    return np.dtype(np.float32) in dtypes and np.dtype(np.float64) not in dtypes


def _to_numpy(leaf: object) -> object:
    is_numeric = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
    return np.asarray(leaf)[()] if is_numeric else leaf


def widened(array: jax.Array) -> jax.Array:
    """What a callback returned, 64 bits wide if the caller never asked JAX for 32."""
    if _is_widened.get() and array.dtype in (np.float32, np.int32):
        return array.astype(np.float64 if array.dtype == np.float32 else np.int64)
    return array


def has_float32(tree: PyTree) -> bool:
    return any(leaf.dtype == np.float32 for leaf in jax.tree.leaves(tree))


def nudged(tree: PyTree, where: jax.Array | bool = True) -> PyTree:
    """`tree`, with each float32 number that may have been rounded one step further from zero."""

    def nudge(leaf: jax.Array) -> jax.Array:
        if leaf.dtype != np.float32:
            return leaf
        bits = leaf.view(np.int32)
        is_rounded = (bits % 2**_EXACT_BITS != 0) | (abs(leaf) > 2**_EXACT_BITS)
        is_moved = is_rounded & (abs(leaf) < np.inf) & where
        return (bits + is_moved.astype(np.int32)).view(np.float32)

    return jax.tree.map(nudge, tree)


def is_unresolved(log_densities: jax.Array, after: jax.Array, weights: jax.Array) -> jax.Array:
    """Whether nudging changed these log densities, of normalised `weights`, by too much.

    A point z deviations out has z times the slope, so it is allowed z times the change.
    """
    size = jnp.abs(log_densities)
    allowed = TOLERANCE * jnp.sqrt(1 + size) + 4 * np.finfo(np.float32).eps.item() * size
    excess = jnp.abs(after - log_densities) / allowed
    # A density of whole numbers is zero beside them, which says nothing about rounding.
    return jnp.sum(jnp.where(jnp.isfinite(excess), weights * excess, 0)) > 1


def skips_whole_numbers(cloud: PyTree) -> jax.Array:
    """Whether float32 particles differ by only a few rounding steps, each of 2 or more.

    Counts that large lose their increments, even where no density looks at them.
    """
    found = jnp.asarray(False)
    for leaf in filter(has_float32, jax.tree.leaves(cloud)):
        size, spread = jnp.abs(leaf).max(axis=0), jnp.ptp(leaf, axis=0)
        found |= jnp.any((size > 2.0**24) & (spread > 0) & (spread < size * 2.0**-18))
    return found


def is_finite_unchecked(run: Callable[[], jax.Array | float]) -> bool:
    """Whether the number that `run` gave as NaN was only refused by a check of rounding."""
    with is_checked(False):
        return not np.isnan(run())


def with_series(run: Callable[..., Result], *series: PyTree, like: PyTree = None) -> Result:
    """Call `run` on the series as JAX arrays, in the precision of `like` or else the first series.

    Whole numbers become floats, since squaring a count of 50,000 overflows an int32 in silence. A
    series that the model cannot be traced with that way, such as one of indices, stays whole.
    """

    def forms(part: PyTree) -> list[jax.Array | None]:
        if part is None or part.dtype.kind == "f":
            return [None if part is None else jnp.asarray(part)]
        floats, whole = jnp.asarray(part, float), jnp.asarray(part)
        has_wrapped = isinstance(part, np.ndarray) and np.any(part.astype(whole.dtype) != part)
        return [floats] if has_wrapped else [floats, whole]

    def first_that_traces() -> Result:
        *preferred, last = itertools.product(*map(forms, series))
        for choice in preferred:
            try:
                return run(*choice)
            except DensityError:
                raise
            except (TypeError, IndexError, ValueError):
                continue
        return run(*last)

    return in_precision(first_that_traces, series[0] if like is None else like)
