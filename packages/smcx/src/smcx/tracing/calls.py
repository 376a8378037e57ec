"""What a call may ask about JAX without importing it. Only a program that has can be traced."""

import functools
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from sequince.errors import ArgumentError, ConfigurationError

TOLERANCE = 0.02
"""The most that rounding may change a log density, or a mean in standard deviations."""


def is_jax_array(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_traced(value: object) -> bool:
    """Whether `value`, or any entry of nested lists, is being traced."""
    if (jax := sys.modules.get("jax")) is None or type(value) is np.ndarray:
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_plain_call() -> bool:
    """Whether the caller is outside `jit`, `grad` and `vmap`, so that values can be read."""
    return "jax" not in sys.modules or _is_untransformed()()


@functools.cache
def _is_untransformed() -> Callable[[], bool]:
    import jax.extend.core

    with jax.core.eval_context():
        outside = jax.extend.core.get_opaque_trace_state()
    return lambda: jax.extend.core.get_opaque_trace_state() == outside


def require_plain_call(reason: str) -> None:
    if not is_plain_call():
        raise ConfigurationError(
            f"{reason}, so it cannot run under jit, grad or vmap. Call it plainly: it compiles "
            "its own steps."
        )


def unresolved_error(where: str, dtype: DTypeLike = np.float32, hint: str = "") -> ArgumentError:
    remedy = (
        "Pass the data as float64, and make the model's arrays with NumPy, since jax.numpy rounds "
        "them to float32 unless jax_enable_x64 is on. Or subtract"
    )
    return ArgumentError(
        f"{np.dtype(dtype)} cannot resolve the model's noise {where}: rounding alone changes the "
        f"result. {remedy if dtype == np.float32 else 'Subtract'} the data's offset.{hint}"
    )
