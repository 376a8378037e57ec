"""Arithmetic on log weights, along the last axis."""

import math
from typing import NamedTuple

import numpy as np

from sequince.arrays import backend
from sequince.arrays.fused import fusable
from sequince.arrays.types import AnyArray, Array

_LOG_ESS_TOLERANCE = 1e-4
_MAX_SEARCH_STEPS = 60


def _shifted(log_weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Log weights less the largest (zeros, if all are -inf), and the largest."""
    xp = backend.namespace(log_weights)
    peak = xp.max(log_weights, axis=-1, keepdims=True)
    is_empty = peak == -math.inf
    # XLA's maximum of thousands of numbers skips NaN, which must not pass for zero weight.
    kept = xp.where(is_empty & (log_weights == peak), 0.0, log_weights)
    return kept - xp.where(is_empty, 0.0, peak), peak


def relative_weights(log_weights: AnyArray) -> AnyArray:
    """Weights scaled so that the largest is one.

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> weights.relative_weights(np.log([1, 4]))
        array([0.25, 1.  ])
    """
    return backend.namespace(log_weights).exp(_shifted(log_weights)[0])


@fusable
def log_normalize(log_weights: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Log weights that sum to one, shape (..., n), and the log of their former sum, shape (...).

    Weights that are all zero come back equal, with a log sum of -inf.

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> log_weights, log_sum = weights.log_normalize(np.log([1, 3]))
        >>> np.exp(log_weights), round(float(np.exp(log_sum)))
        (array([0.25, 0.75]), 4)
    """
    xp = backend.namespace(log_weights)
    shifted, peak = _shifted(log_weights)
    # Subtracting the two parts in turn keeps the digits that an offset such as -1e9 would cost.
    log_sum = xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))
    return shifted - log_sum, (peak + log_sum)[..., 0]


def logsumexp(log_weights: AnyArray) -> AnyArray:
    """The log of the sum of the weights, shape (...), from log weights of shape (..., n).

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> float(weights.logsumexp(np.array([1000, -np.inf])))
        1000.0
    """
    return log_normalize(log_weights)[1]


def normalize(log_weights: AnyArray) -> AnyArray:
    """Weights that sum to one, from log weights of shape (..., n).

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> weights.normalize(np.log([1, 3]) - 1000)
        array([0.25, 0.75])
    """
    weights = relative_weights(log_weights)
    return weights / backend.namespace(weights).sum(weights, axis=-1, keepdims=True)


@fusable
def ess(log_weights: AnyArray) -> AnyArray:
    """The effective sample size (Σw)² / Σw², shape (...), from log weights of shape (..., n).

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> float(weights.ess(np.array([0, 0, -np.inf])))
        2.0
    """
    xp = backend.namespace(log_weights)
    weights = relative_weights(log_weights)
    return xp.sum(weights, axis=-1) ** 2 / xp.sum(weights * weights, axis=-1)


class _Search(NamedTuple):
    low: Array
    high: Array
    guess: Array
    miss: Array
    steps: Array


@np.errstate(all="ignore")
def temperature_increment(
    log_weights: Array,
    log_ratios: Array,
    limit: Array | float,
    ess_ratio: float,
    *,
    conditional: bool,
) -> Array:
    """The δ at which weights times exp(δ log_ratios) keep a given part of their ESS.

    Args:
        log_weights: Shape (n,).
        log_ratios: Shape (n,). Particles at -inf are lost at any δ, so they are left out.
        limit: The largest δ allowed.
        ess_ratio: The part to keep.
        conditional: Whether to use the conditional ESS of Zhou, Johansen and Aston (2016).

    Returns:
        δ, as a scalar array.

    Examples:
        >>> import numpy as np
        >>> from sequince import weights
        >>> equal, ratios = np.zeros(2), np.array([0.0, -10.0])
        >>> step = weights.temperature_increment(equal, ratios, 1.0, 0.8, conditional=False)
        >>> round(float(weights.ess(step * ratios)), 2)
        1.6
    """
    xp = backend.namespace(log_ratios)
    counted = (log_ratios > -math.inf) & (log_weights > -math.inf)
    weights = normalize(xp.where(counted, log_weights, -math.inf))
    gaps = xp.where(counted, _shifted(xp.where(counted, log_ratios, -math.inf))[0], 0.0)
    second = weights if conditional else weights * weights / xp.sum(weights * weights)
    wanted = math.log(-math.log(ess_ratio))

    def improve(search: _Search) -> _Search:
        # Newton's method on log(-log ESS ratio) against log δ, which is nearly a line of slope 2.
        exponents = xp.exp(search.guess) * gaps
        factors = xp.exp(exponents)
        linear, square = weights * factors, second * factors * factors
        linear_sum, square_sum = xp.sum(linear), xp.sum(square)
        loss = xp.log(square_sum) - 2 * xp.log(linear_sum)
        slope = 2 * (square @ exponents / square_sum - linear @ exponents / linear_sum) / loss
        miss = xp.where(loss > 0, xp.log(loss) - wanted, -math.inf)
        low = xp.where(miss <= 0, search.guess, search.low)
        high = xp.where(miss <= 0, search.high, search.guess)
        newton = search.guess - miss / slope
        guess = xp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        guess = xp.minimum(guess, log_limit)
        is_done = (xp.abs(miss) < _LOG_ESS_TOLERANCE) | (low == log_limit)
        guess = xp.where(is_done, search.guess, guess)
        return _Search(low, high, guess, xp.where(is_done, 0.0, miss), search.steps + 1)

    # The search is in log δ, because a likelihood of -1e300 needs a δ near 1e-300.
    log_limit = xp.log(limit)
    lowest = backend.asarray(math.log(xp.finfo(gaps.dtype).smallest_normal), gaps)
    # For small δ, the loss is δ² times the variance.
    variance = weights @ (gaps - weights @ gaps) ** 2
    first = xp.minimum((wanted - xp.log(variance)) / 2, log_limit)
    first = xp.where(first > lowest, first, xp.minimum(lowest / 2, log_limit))
    start = _Search(lowest, log_limit + 9, first, xp.ones_like(lowest), backend.integer(0, gaps))
    found = backend.while_loop(
        lambda search: (search.miss != 0) & (search.steps < _MAX_SEARCH_STEPS), improve, start, gaps
    )
    return xp.where(found.guess == log_limit, limit, xp.exp(found.guess))
