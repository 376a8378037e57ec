"""Stand-ins for NumPy's functions of one float64, which a CPU can apply to several at once.

A call of the C library, or a sum in a fixed order, holds a loop to one element at a time. These are
branch-free polynomials, within two units of the last place. On CUDA, `simd` is NumPy itself.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

_inlined: Callable[[Callable[..., Any]], Callable[..., Any]]
_inlined = numba.njit(forceinline=True, error_model="numpy")

_LOG_TWO = math.log(2)
# The first part has so few bits that its product with an exponent is exact.
_LOG_TWO_HIGH, _LOG_TWO_LOW = 0.6931471803691238, 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52
"""Adding this rounds a number to a whole one, and leaves it in the lowest bits."""
_ROUNDER_BITS, _ROOT_HALF_BITS = np.array([_ROUNDER, math.sqrt(0.5)]).view(np.int64)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ARTANH_SERIES = tuple(2 / power for power in range(21, 1, -2))


def _add_in_any_order(_context: Any, total: Any, term: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, terms: Any) -> Any:
        return builder.fadd(*terms, flags=["reassoc"])

    return numba.float64(numba.float64, numba.float64), generate


add = intrinsic(_add_in_any_order)


@_inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_inlined
def exp(x: float) -> Any:
    """2ᵏ exp(r), for x = k log 2 + r."""
    bounded = min(max(x, -746.0), 710.0)
    rounded = np.float64(bounded * (1 / _LOG_TWO) + _ROUNDER)
    whole, k = rounded - _ROUNDER, np.float64(rounded).view(np.int64) - _ROUNDER_BITS
    value = _polynomial(_EXP_SERIES, (bounded - whole * _LOG_TWO_HIGH) - whole * _LOG_TWO_LOW)
    # Scaling in two steps reaches the subnormal numbers and infinity.
    for half in k >> 1, k - (k >> 1):
        value *= np.int64((half + 1023) << 52).view(np.float64)
    return value if x == x else x


@_inlined
def log(x: float) -> Any:
    """k log 2 + 2 artanh(s), for x = 2ᵏ (1 + f) and s = f / (2 + f)."""
    is_tiny = x < 1e-300
    bits = np.float64(x * (2.0**64 if is_tiny else 1.0)).view(np.int64)
    k = (bits - _ROOT_HALF_BITS) >> 52
    f = np.int64(bits - (k << 52)).view(np.float64) - 1
    s = f / (2 + f)
    value = (k - 64 * is_tiny) * _LOG_TWO + (
        f - s * (f - s * s * _polynomial(_ARTANH_SERIES, s * s))
    )
    return value if (x > 0) & (x < np.inf) else -np.inf if x == 0 else x if x > 0 else np.nan


@_inlined
def log1p(x: float) -> Any:
    lost = (x - ((1 + x) - 1)) / (1 + x)
    return log(1 + x) + (lost if lost == lost else 0.0)
