"""Stand-ins for NumPy's functions of float64, which a CPU can apply to several at once.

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
_SINE_SERIES = tuple((-1) ** (power // 2) / math.factorial(power) for power in range(19, 1, -2))
_COSINE_SERIES = tuple((-1) ** (power // 2) / math.factorial(power) for power in range(18, -1, -2))
_QUARTER_TURN = math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33
_LARGEST_ANGLE = 2.0**50
"""Here neighbouring floats are a quarter of a radian apart."""


def _add_in_any_order(_context: Any, total: Any, term: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, terms: Any) -> Any:
        return builder.fadd(*terms, flags=["reassoc"])

    return numba.float64(numba.float64, numba.float64), generate


def _multiply_and_add(_context: Any, left: Any, right: Any, term: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, operands: Any) -> Any:
        return builder.fma(*operands)

    return numba.float64(numba.float64, numba.float64, numba.float64), generate


add = intrinsic(_add_in_any_order)
_fused = intrinsic(_multiply_and_add)
"""left × right + term, rounded once."""


@_inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@_inlined
def _nearest(x: float) -> tuple[Any, Any]:
    """The nearest whole number, as a float and as an integer."""
    rounded = np.float64(x + _ROUNDER)
    return rounded - _ROUNDER, np.float64(rounded).view(np.int64) - _ROUNDER_BITS


@_inlined
def _exp_of_sum(x: float, small: float) -> Any:
    """2ᵏ exp(r), for x + small = k log 2 + r."""
    bounded = min(max(x, -746.0), 710.0)
    whole, k = _nearest(bounded * (1 / _LOG_TWO))
    rest = (bounded - whole * _LOG_TWO_HIGH) - (whole * _LOG_TWO_LOW - small)
    value = _polynomial(_EXP_SERIES, rest)
    # Scaling in two steps reaches the subnormal numbers and infinity.
    for half in k >> 1, k - (k >> 1):
        value *= np.int64((half + 1023) << 52).view(np.float64)
    return value if x == x else x


@_inlined
def exp(x: float) -> Any:
    return _exp_of_sum(x, 0.0)


@_inlined
def _split(x: float) -> tuple[Any, Any]:
    """k and f, for x = 2ᵏ (1 + f) with 1 + f between √½ and √2."""
    is_tiny = x < 1e-300
    bits = np.float64(x * (2.0**64 if is_tiny else 1.0)).view(np.int64)
    k = (bits - _ROOT_HALF_BITS) >> 52
    return k - 64 * is_tiny, np.int64(bits - (k << 52)).view(np.float64) - 1


@_inlined
def _or_special_log(x: float, value: float) -> Any:
    return value if (x > 0) & (x < np.inf) else -np.inf if x == 0 else x if x > 0 else np.nan


@_inlined
def log(x: float) -> Any:
    """k log 2 + 2 artanh(s), for s = f / (2 + f)."""
    k, f = _split(x)
    s = f / (2 + f)
    series = s * s * _polynomial(_ARTANH_SERIES, s * s)
    return _or_special_log(x, k * _LOG_TWO + (f - s * (f - series)))


@_inlined
def log1p(x: float) -> Any:
    lost = (x - ((1 + x) - 1)) / (1 + x)
    return log(1 + x) + (lost if lost == lost else 0.0)


@_inlined
def power(x: float, y: float) -> Any:
    """exp(y log |x|). The exponential magnifies errors, so its argument is kept in two parts."""
    k, f = _split(abs(x))
    inverse = 1 / (2 + f)
    s = f * inverse
    lost = _fused(-s, f, f - 2 * s) * inverse
    large = k * _LOG_TWO_HIGH + 2 * s
    small = (k * _LOG_TWO_HIGH - large) + 2 * s
    small += (
        k * _LOG_TWO_LOW + 2 * lost + s * s * (2 * lost + s * _polynomial(_ARTANH_SERIES, s * s))
    )
    total = large + small
    product = y * _or_special_log(abs(x), total)
    rest = _fused(y, total, -product) + y * ((large - total) + small)
    value = _exp_of_sum(product, rest if abs(product) < 746 else 0.0)
    is_whole = np.floor(y) == y
    value = 1.0 if (y == 0) | (x == 1) | ((x == -1) & is_whole) else value
    value = math.copysign(value, x) if is_whole & (np.floor(y / 2) != y / 2) else value
    return np.nan if (x < 0) & (x > -np.inf) & (not is_whole) else value


@_inlined
def _sine(x: float, quarter_turns: int) -> Any:
    """±sin r or ±cos r, for x = k π/2 + r. Beyond the limit x counts as a whole number of turns."""
    rest = x if abs(x) < _LARGEST_ANGLE else 0 * x
    whole, k = _nearest(rest * (2 / math.pi))
    for part in _QUARTER_TURN:
        rest = _fused(-whole, part, rest)
    k, square = k + quarter_turns, rest * rest
    sine = rest + rest * square * _polynomial(_SINE_SERIES, square)
    value = _polynomial(_COSINE_SERIES, square) if k & 1 else sine
    return -value if k & 2 else value


@_inlined
def sin(x: float) -> Any:
    return _sine(x, 0)


@_inlined
def cos(x: float) -> Any:
    return _sine(x, 1)
