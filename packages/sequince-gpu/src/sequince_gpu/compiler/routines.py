"""Library functions, written in the Python that the compiler understands, which inlines them."""

import math
from typing import Any

import numpy as np

_ROOT_HALF, _LOG_ROOT_TWO_PI = math.sqrt(0.5), 0.5 * math.log(2 * math.pi)


def sign(x: float) -> float:
    return 1 if x > 0 else -1 if x < 0 else x


def ndtr(x: float) -> float:
    return 0.5 * math.erfc(-x * _ROOT_HALF)


def log_ndtr(x: float) -> float:
    if x > 0:
        return math.log1p(-ndtr(-x))
    if x > -30:
        return math.log(ndtr(x))
    # The tail would soon underflow. This series is 26.2.12 of Abramowitz and Stegun (1964).
    u = 1 / (x * x)
    series = math.log1p(u * (u * (3 + u * (105 * u - 15)) - 1))
    return series - 0.5 * x * x - math.log(-x) - _LOG_ROOT_TWO_PI


def betaln(a: float, b: float) -> float:
    small, large, total = np.minimum(a, b), np.maximum(a, b), a + b
    if small <= 0 or large < 1e4:
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(total)
    # The two large terms would cancel, so their difference comes from Stirling's series.
    difference = small * (1 - math.log(total)) - (large - 0.5) * math.log1p(small / large)
    return math.lgamma(small) + difference + (1 / large - 1 / total) / 12


def interp(x: float, xp: Any, fp: Any, left: float | None, right: float | None) -> float:
    if x < xp[0]:
        return fp[0] if left is None else left
    if x > xp[-1]:
        return fp[-1] if right is None else right
    if math.isnan(x):
        return x
    low, high = 0, len(xp)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle if xp[middle] <= x else low), (high if xp[middle] <= x else middle)
    if x == xp[low] or fp[low] == fp[high]:
        return fp[low]
    slope = (float(fp[high]) - fp[low]) / (xp[high] - xp[low])
    # Measuring from the finite end keeps a table with -inf in it from giving NaN.
    start = high if math.isinf(fp[low]) else low
    return slope * (x - xp[start]) + fp[start]


def polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    total = np.zeros_like(x) if np.shape(x) else 0
    for coefficient in np.asarray(p):
        total = total * x + coefficient
    return total


def var(a: Any, axis: int | None = None, *, ddof: float = 0) -> Any:
    values = np.multiply(a, 1.0)
    mean = np.mean(values, axis)
    if axis is not None and values.ndim > 1:
        mean = mean[(slice(None),) * (axis % values.ndim) + (None,)]
    # Only pandas leaves NaN out of the sum, so in an array the count is then of no account.
    return np.sum((values - mean) ** 2, axis) / (np.sum(values == values, axis) - ddof)


def std(a: Any, axis: int | None = None, *, ddof: float = 0) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof))


def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)
