"""From single points up to the peaks above them.

A normal distribution starts small at each point, and is fitted again and again to its own draws,
weighted towards the posterior by a power that keeps their effective size up. This is the
cross-entropy method (Rubinstein, 1999). It needs no gradient, so it copes with steps and edges.
"""

import math

import numpy as np

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.statistics.covariance import cholesky
from sequince_ns.likelihood import Likelihood, Sample, Weighted, within_reach

_POWERS = 0.7 ** np.arange(60)
_KEPT_ESS = 0.3
_PATIENCE = 4
"""A climb ends after this many generations without progress."""
_SAME_PEAK = 8.0
"""Points within this many steps of each other, along every axis, are on one peak."""


def climb(
    likelihood: Likelihood, leads: Sample, most: int, rng: np.random.Generator
) -> list[Weighted]:
    """The peaks above the first `most` leads that lie apart. All climb in the same batches."""
    if not leads.size:
        return []
    steps, slopes = widths_and_slopes(likelihood, leads)
    is_near = (np.abs(leads.points - leads.points[:, None]) < _SAME_PEAK * steps[:, None]).all(-1)
    rows = np.flatnonzero(~np.triu(is_near, 1).any(axis=0))[:most]
    ndim = steps.shape[1]
    # On a steep slope the first steps are short, so that they stay in the lead's own basin.
    steps /= np.maximum(np.linalg.norm(slopes, axis=1, keepdims=True) / 5, 1)
    means, factors = leads.points[rows], steps[rows, None] * np.eye(ndim) / math.sqrt(ndim)
    records, idle = np.full(len(rows), -math.inf), np.zeros(len(rows))
    size, peaks, reached = 20 + 6 * ndim, [], means
    for remaining in reversed(range(40 + 5 * ndim)):
        noise = rng.standard_normal((len(means), size, ndim))
        points = means[:, None] + noise @ factors.mT
        values, is_near = np.full(points.shape[:2], -math.inf), within_reach(points, reached)
        values[is_near] = likelihood(points[is_near])
        log_volumes = np.log(np.linalg.diagonal(factors)).sum(axis=1, keepdims=True)
        log_weights = values + log_volumes + 0.5 * (noise**2 - points**2).sum(axis=-1)
        shares, powers = tempered(log_weights)
        heights = np.quantile(log_weights, 0.7, axis=1, method="higher")
        # A low power means that the distribution is still far from the shape of the peak.
        idle = np.where(heights > records + 0.1, 0, idle + np.where(powers > 0.2, 1, 0.25))
        is_rising, records = heights > records, np.maximum(records, heights)
        is_over = (idle >= _PATIENCE) | (remaining == 0)
        for k in np.flatnonzero(is_over & (values > -math.inf).any(axis=1)):
            kept = values[k] > -math.inf
            log_mass = float(weights.logsumexp(log_weights[k])) - math.log(size)
            peaks.append(
                Weighted(Sample(points[k, kept], values[k, kept]), shares[k, kept], log_mass)
            )
        means, factors = (shares[:, None] @ points)[:, 0], factors @ stretch(noise, shares)
        reached = np.vstack([reached, means[is_rising]])
        means, factors, records, idle = (a[~is_over] for a in (means, factors, records, idle))
        if not len(means):
            break
    return peaks


def stretch(noise: HostArray, shares: HostArray) -> HostArray:
    """The change to each distribution's Cholesky factor, given its weighted standard draws."""
    ndim = noise.shape[-1]
    # Measured from the old mean, the spread grows along a slope and does not collapse.
    spread = 0.5 * (np.eye(ndim) + (noise.mT * shares[:, None]) @ noise)
    # A mean that moves further than chance would move it is on a slope, so all steps grow. This is
    # the step-size rule of Hansen and Ostermeier (2001), with no memory.
    drift = ((shares[:, None] @ noise) ** 2).mean(axis=(1, 2)) / (shares**2).sum(axis=1)
    return np.asarray(cholesky(spread)) * np.exp(0.2 * np.clip(drift - 1.3, 0, 2))[:, None, None]


@np.errstate(invalid="ignore")
def widths_and_slopes(likelihood: Likelihood, leads: Sample) -> tuple[HostArray, HostArray]:
    """For each lead and axis, a step over which the log likelihood bends by about a nat, found by
    bisection; and how much it rises over that step."""
    ndim = leads.points.shape[1]
    log_steps, slopes = np.full(leads.points.shape, -15.0), np.zeros(leads.points.shape)
    for growth in (8, 4, 2, 1):
        steps = np.exp(log_steps + growth)[:, None] * np.eye(ndim)
        values = likelihood(leads.points[:, None] + np.stack([steps, -steps]))
        ahead, behind = np.maximum(values - leads.log_likelihoods[:, None], -1e100)
        is_small = np.abs(ahead + behind) < 3
        log_steps, slopes = (
            log_steps + growth * is_small,
            np.where(is_small, (ahead - behind) / 2, slopes),
        )
    return np.exp(log_steps), slopes


def tempered(log_weights: HostArray) -> tuple[HostArray, HostArray]:
    """Each row's weights to the highest power that keeps enough of its ESS, and that power."""
    candidates = _POWERS[:, None, None] * log_weights
    wanted = _KEPT_ESS * (log_weights > -1e100).sum(axis=1)
    chosen = np.argmax(weights.ess(candidates) >= wanted, axis=0)
    return weights.normalize(candidates[chosen, np.arange(len(chosen))]), _POWERS[chosen]
