"""The ladder of inverse temperatures β, from 0 to 1: its tuning, and the evidence that it gives.

Rung k holds prior × likelihood^βₖ.
"""

import math

import numpy as np

from ensemble.diagnostics import autocorrelation_time
from ensemble.tempering.kernels import BACKWARD, FORWARD
from sequince.arrays.types import HostArray

_FEWEST_RUNGS, _MOST_RUNGS, _MOST_FIRST_RUNGS = 3, 256, 32
_RUNGS_PER_BARRIER = 2
"""Half of the swaps are then rejected, which gives the most round trips for the work."""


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


def evidence(measures: HostArray) -> tuple[float, float]:
    """log Z and its standard error, from the kernel `measure` at each sweep.

    Each step's ratio is a geometric bridge (Meng and Wong, 1996). The error is that of the mean of
    the sweeps' first-order effects, so it allows for correlation in time and across rungs.
    """
    log_weights = measures[:, [FORWARD, BACKWARD]]
    means = np.logaddexp.reduce(log_weights) - math.log(len(measures))
    estimate = float((means[0] - means[1]).sum())
    if not np.isfinite(estimate):
        return estimate, math.inf
    effects = np.exp(log_weights - means).sum(axis=2) @ [1, -1]
    # Swaps alternate, so sweeps are taken in pairs.
    pairs = effects[: len(effects) // 2 * 2].reshape(-1, 2).mean(axis=1)
    time = max(float(autocorrelation_time(pairs)), 1) if pairs.std() > 1e-12 else 1
    return estimate, math.sqrt(pairs.var() * time / len(pairs))
