"""Checking a compiled density against the plain function that it came from.

The compiler treats data as NumPy's arrays or pandas' series. A library that gives the operators
other meanings, as xarray and `np.matrix` do, shows here.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import HostArray
from sequince_gpu.errors import TranslationError

# Both are far below what a sampler can notice, and above the rounding of float32.
_NATS, _RELATIVE = 1e-4, 1e-6


def compare(function: Callable[[HostArray], Any], point: HostArray, compiled: float) -> None:
    """Raise `TranslationError` if `function(point)` is not `compiled`, beyond rounding."""
    try:
        plain = _evaluate(function, point)
    except Exception as error:
        # Where `math` or Python's own numbers raise, a kernel goes on with NumPy's value.
        is_math = isinstance(error, ArithmeticError) or re.match("math |expected a", str(error))
        if is_math or not math.isfinite(compiled):
            return
        raise _mismatch(point, compiled, f"raises {error!r}") from error
    if np.isclose(compiled, plain, _RELATIVE, _NATS, equal_nan=True):
        return
    if not abs(compiled - plain) <= 4 * _rounding_noise(function, point, plain) < math.inf:
        raise _mismatch(point, compiled, f"gives {plain}")


def _evaluate(function: Callable[[HostArray], Any], point: HostArray) -> float:
    with np.errstate(all="ignore"):
        value = function(point.astype(float))
    return float(np.asarray(backend.to_numpy(value) if backend.is_array(value) else value).item())


def _rounding_noise(function: Callable[[HostArray], Any], point: HostArray, value: float) -> float:
    """The roughness of `function` on a fine grid, which is large where huge terms cancel.

    High differences leave nothing of a smooth function (Moré and Wild, 2011).
    """
    try:
        near = [_evaluate(function, point * (1 + 1e-7 * step)) for step in range(9)]
    except (ArithmeticError, ValueError):
        return 0.0
    with np.errstate(invalid="ignore"):
        return float(np.abs(np.diff(near, 4)).max()) if near[0] == value else 0.0


def _mismatch(point: HostArray, compiled: float, outcome: str) -> TranslationError:
    return TranslationError(
        f"The compiled density gives {compiled} at {point.tolist()}, where the plain function "
        f"{outcome}. `batched` treats data as NumPy arrays or pandas series of floats, so convert "
        "other kinds (xarray, np.matrix, nullable or float32 columns) with np.asarray(data, float) "
        "beforehand. The function must also give the same value at every call."
    )
