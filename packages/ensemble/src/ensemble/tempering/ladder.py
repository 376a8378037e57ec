"""The ladder of inverse temperatures β, from 0 to 1: its tuning, and the evidence that it gives.

Rung k holds prior × likelihood^βₖ. Arrays of log likelihoods have shape (rung, walker).
"""

import math

import numpy as np

from ensemble.diagnostics import autocorrelation_time
from sequince.arrays.types import HostArray

_FEWEST_RUNGS, _MOST_RUNGS, _MOST_FIRST_RUNGS = 3, 256, 32
_RUNGS_PER_BARRIER = 2
"""Half of the swaps are then rejected, which gives the most round trips for the work."""
REJECTION, FORWARD, BACKWARD = range(3)


def log_density(betas: HostArray | float, positions: HostArray, blobs: HostArray) -> HostArray:
    """For standard normal `positions`, whose blobs begin with the log likelihood."""
    return betas * blobs[..., 0] - np.einsum("...i,...i", positions, positions) / 2


def first_ladder(log_likelihoods: HostArray) -> HostArray:
    """A geometric ladder, whose first step is small beside the spread of these prior draws."""
    lowest = 1 / max(np.ptp(np.quantile(log_likelihoods, [0.25, 0.75])), 4)
    size = min(math.ceil(-math.log(lowest)) + 1, _MOST_FIRST_RUNGS)
    return np.r_[0, np.geomspace(lowest, 1, size)]


def tuned(betas: HostArray, rejection_rates: HostArray) -> HostArray:
    """A ladder of the best length, whose swaps are rejected equally (Syed and others, 2022)."""
    barrier = np.r_[0, np.cumsum(rejection_rates + 1e-6)]
    size = np.clip(math.ceil(_RUNGS_PER_BARRIER * barrier[-1]) + 1, _FEWEST_RUNGS, _MOST_RUNGS)
    # The barrier grows as log β once the likelihood outweighs the prior, and as β before.
    offset = betas[1] * max(1 - rejection_rates[0], 1e-3)
    inner = np.interp(np.linspace(0, barrier[-1], size)[1:-1], barrier, np.log1p(betas / offset))
    return np.r_[0, offset * np.expm1(inner), 1]


def log_swap_ratios(betas: HostArray, log_likelihoods: HostArray) -> HostArray:
    """For each walker and the same one on the next rung, shape (rung - 1, walker)."""
    return np.diff(betas)[:, None] * (log_likelihoods[:-1] - log_likelihoods[1:])


def measure(betas: HostArray, log_likelihoods: HostArray) -> HostArray:
    """One sweep's rejection rates, and log mean weights to halfway up and down: (3, rung - 1)."""
    rejections = -np.expm1(np.minimum(log_swap_ratios(betas, log_likelihoods), 0))
    # No spacing helps a prior draw of zero likelihood, so it must not attract rungs.
    counted = log_likelihoods[:-1] > -np.inf
    rates = (rejections * counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    half = np.diff(betas)[:, None] / 2
    log_weights = np.array([half * log_likelihoods[:-1], -half * log_likelihoods[1:]])
    return np.vstack([rates, _log_mean_exp(log_weights, axis=2)])


def evidence(measures: HostArray) -> tuple[float, float]:
    """log Z and its standard error, from `measure` at each sweep.

    Each step's ratio is a geometric bridge (Meng and Wong, 1996). The error is that of the mean of
    the sweeps' first-order effects, so it allows for correlation in time and across rungs.
    """
    log_weights = measures[:, [FORWARD, BACKWARD]]
    means = _log_mean_exp(log_weights, axis=0)
    estimate = float((means[0] - means[1]).sum())
    if not np.isfinite(estimate):
        return estimate, math.inf
    effects = np.exp(log_weights - means).sum(axis=2) @ [1, -1]
    # Swaps alternate, so sweeps are taken in pairs.
    pairs = effects[: len(effects) // 2 * 2].reshape(-1, 2).mean(axis=1)
    time = max(float(autocorrelation_time(pairs)), 1) if pairs.std() > 1e-12 else 1
    return estimate, math.sqrt(pairs.var() * time / len(pairs))


@np.errstate(divide="ignore")
def _log_mean_exp(values: HostArray, axis: int) -> HostArray:
    peak = np.maximum(values.max(axis=axis, keepdims=True), -1e300)
    return np.log(np.exp(values - peak).mean(axis=axis)) + peak.squeeze(axis)
