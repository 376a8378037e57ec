"""A variational fit with independent coordinates, near one mode of a posterior.

The mode itself is no guide: in a hierarchical model it lies in the neck of a funnel, far from the
mass. A distribution that maximises the evidence's lower bound goes where the mass is.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import optimize

from sequince.arrays.types import HostArray

LogPosterior: TypeAlias = Callable[[HostArray], tuple[HostArray, HostArray]]
"""From points (n, d) in the prior's normal coordinates to values (n,) and gradients (n, d). Where
the value is -inf, the gradient is zero."""

PAIRS = 8
_ITERATIONS, _MOST_RESTARTS = 40, 25
SETTLED = 0.1
"""A gain in the lower bound, in nats."""


class Peak(NamedTuple):
    """A fit with independent coordinates."""

    mean: HostArray
    log_scales: HostArray
    bound: float


def fit_peak(
    log_posterior: LogPosterior, start: HostArray, rng: np.random.Generator, width: float = 0.05
) -> Peak:
    """Maximise the bound over fixed draws, so that L-BFGS can (Giordano and others, 2024).

    The first fit has this `width` around `start`, and does not see peaks that are much narrower.
    """
    ndim, signs = len(start), _signs(len(start), rng)
    peak = Peak(start, np.full(ndim, math.log(width)), -math.inf)

    def loss(change: HostArray) -> tuple[float, HostArray]:
        unit = np.exp(peak.log_scales)
        log_scales = np.minimum(peak.log_scales + change[ndim:], 1.0)
        offsets = signs * np.exp(log_scales)
        values, slopes = log_posterior(peak.mean + unit * change[:ndim] + offsets)
        if not (bound := values.mean() + log_scales.sum()) > -1e100:
            return worst, np.zeros(2 * ndim)
        both = np.append(unit * slopes.mean(axis=0), (slopes * offsets).mean(axis=0) + 1)
        # Far out, the bound spans many powers of ten, which would defeat a line search.
        gap = (-bound - origin) / size
        return size * math.asinh(gap), -both / math.hypot(1, gap)

    if (bound := _bound(log_posterior, peak, signs)) == -math.inf:
        return peak
    for _ in range(_MOST_RESTARTS):
        # Each restart measures the mean in the scales so far.
        origin = -bound
        size = abs(origin) + ndim
        worst = 300 * size
        options = {"maxiter": _ITERATIONS, "maxcor": 20, "ftol": 1e-12}
        change = optimize.minimize(
            loss, np.zeros(2 * ndim), jac=True, method="L-BFGS-B", options=options
        ).x
        mean = peak.mean + np.exp(peak.log_scales) * change[:ndim]
        peak = Peak(mean, np.minimum(peak.log_scales + change[ndim:], 1.0), bound)
        if (bound := _bound(log_posterior, peak, signs)) < peak.bound + 5 * SETTLED:
            break
    return peak._replace(bound=bound)


def are_apart(
    log_posterior: LogPosterior, one: Peak, other: Peak, rng: np.random.Generator
) -> bool:
    """Whether the bound dips on the way from one fit to the other."""
    signs = _signs(len(one.mean), rng)
    way = np.linspace(one.mean, other.mean, 7), np.linspace(one.log_scales, other.log_scales, 7)
    bounds = [_bound(log_posterior, Peak(m, s, 0), signs) for m, s in zip(*way, strict=True)]
    return min(bounds) < min(bounds[0], bounds[-1]) - 2


def _signs(ndim: int, rng: np.random.Generator) -> HostArray:
    """Draws whose mean and variance are exact in every coordinate."""
    signs = rng.choice([-1.0, 1.0], (PAIRS, ndim))
    return np.concatenate([signs, -signs])


def _bound(log_posterior: LogPosterior, peak: Peak, signs: HostArray) -> float:
    values, _ = log_posterior(peak.mean + signs * np.exp(peak.log_scales))
    return float(values.mean() + peak.log_scales.sum())
