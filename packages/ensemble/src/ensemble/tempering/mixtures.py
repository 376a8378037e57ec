"""The mixture from which each rung proposes, in coordinates where the prior is a standard normal.

Swaps alone move walkers into a narrow mode only as fast as the hot rungs stumble on it. So part of
a rung's mixture is the peaks that the search has found, widened to its temperature. The rest is
fitted to the last round's walkers, and follows whatever shape they had.
"""

from typing import NamedTuple

import numpy as np

from ensemble.tempering.kernels import FREEDOM
from ensemble.tempering.peaks import Peaks
from sequince.arrays.types import HostArray
from sequince.proposals import mixture
from sequince.statistics.covariance import cholesky, weighted_moments

_MOST_COMPONENTS, _POINTS_PER_COMPONENT, _FIRST_STEPS, _LATER_STEPS = 16, 150, 10, 2
_PEAKS_SHARE, _EVEN_SHARE = 0.3, 0.2


class Mixtures(NamedTuple):
    """Student t mixtures. Arrays have axes (rung, component, ...)."""

    weights: HostArray
    means: HostArray
    covariances: HostArray

    def for_kernels(self) -> tuple[HostArray, HostArray, HostArray]:
        """The weights, the log of each over its volume, and fits as `crank_nicolson` reads them."""
        factors = cholesky(self.covariances)
        scales = np.linalg.diagonal(factors)
        fits = np.concatenate([factors.mT, self.means[:, :, None], 1 / scales[:, :, None]], axis=2)
        log_peaks = np.log(self.weights) - np.log(scales).sum(axis=2)
        return self.weights, log_peaks, np.ascontiguousarray(fits)


def mixtures_for(
    betas: HostArray, peaks: Peaks, old_betas: HostArray, rows: HostArray, rng: np.random.Generator
) -> Mixtures:
    """`rows` are samples of the old rungs, shape (rung, n, 1 + d): log likelihood and position."""
    parts = [(_PEAKS_SHARE, _tempered(peaks, betas))] * (len(peaks.means) > 0)
    parts.append((1 - _PEAKS_SHARE, _fitted(betas, old_betas, rows, rng)))
    # A small mode needs more than its share of the proposals, or its few walkers never move.
    weights = np.hstack(
        [
            share * ((1 - _EVEN_SHARE) * part.weights + _EVEN_SHARE / part.weights.shape[1])
            for share, part in parts
        ]
    )
    means, covariances = (np.hstack([part[field] for _, part in parts]) for field in (1, 2))
    return Mixtures(weights / weights.sum(axis=1, keepdims=True), means, covariances)


def _tempered(peaks: Peaks, betas: HostArray) -> Mixtures:
    """prior^(1 - β) × peak^β, which is a Gaussian with the peak's axes."""
    axes, widths, _ = np.linalg.svd(peaks.factors)
    along, beta = np.einsum("cij,ci->cj", axes, peaks.means), betas[:, None, None]
    blend = beta + (1 - beta) * widths**2
    variances = widths**2 / blend
    terms = np.log(variances) - beta * (1 - beta) * along**2 / blend
    log_masses = betas[:, None] * peaks.heights + terms.sum(axis=2) / 2
    # A Student t is wider than the Gaussian of the same matrix.
    return Mixtures(
        np.exp(log_masses - np.logaddexp.reduce(log_masses, axis=1, keepdims=True)),
        np.einsum("cij,kcj->kci", axes, beta * along / blend),
        (axes * variances[:, :, None]) @ axes.mT * (FREEDOM - 1) / FREEDOM,
    )


def _fitted(
    betas: HostArray, old_betas: HostArray, rows: HostArray, rng: np.random.Generator
) -> Mixtures:
    """From the coldest rung to the hottest, with each fit starting from the one before."""
    fits: list[mixture.Components] = []
    for beta in betas[:0:-1]:
        points, weights = _reweighted(beta, old_betas, rows)
        ndim, columns = points.shape[1], points.T.copy()
        distinct = len(np.unique(points[:, 0])) / (len(points) * (weights @ weights))
        if not fits:
            size = int(
                np.clip(distinct // max(_POINTS_PER_COMPONENT, 10 * ndim**1.5), 1, _MOST_COMPONENTS)
            )
            spread = weighted_moments(points, weights)[1] + 1e-24 * np.eye(ndim)
            centres = rng.choice(points, size, p=weights)
            parts = mixture.from_moments(
                np.full(size, 1 / size), centres, np.array([spread] * size)
            )
        for step in range(_LATER_STEPS if fits else _FIRST_STEPS):
            if step < (1 if fits else _FIRST_STEPS - _LATER_STEPS):
                parts, _ = mixture.reassign_spare(parts, rng.standard_normal((ndim,)))
            parts = mixture.refine(parts, columns, weights, max(distinct, 1))
        fits.append(parts)
    # The prior's rung needs none.
    return Mixtures(
        *(np.array([f[name] for f in [parts, *fits[::-1]]]) for name in Mixtures._fields)
    )


def _reweighted(beta: float, old_betas: HostArray, rows: HostArray) -> tuple[HostArray, HostArray]:
    """Points and weights for `beta`, from whichever old rung beside it gives more even ones."""
    colder, options = int(np.searchsorted(old_betas, beta)), []
    for rung in colder - 1, colder:
        log_weights = (beta - old_betas[rung]) * np.maximum(rows[rung, :, 0], -1e300)
        weights = np.exp(log_weights - log_weights.max())
        options.append((rows[rung, :, 1:], weights / weights.sum()))
    return min(options, key=lambda option: option[1] @ option[1])
