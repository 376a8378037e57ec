"""A normal distribution near one mode of the posterior, fitted by variational inference."""

import math
from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import LOG_ROOT_TWO_PI
from sequince.proposals.mean_field import PAIRS, SETTLED, LogPosterior, Peak

_MOST_NEWTON_STEPS = 30
_WIDENING_DRAWS = 400


class Reference(NamedTuple):
    """The law of `mean + factor @ u`, for standard normal u."""

    mean: HostArray
    factor: HostArray
    log_volume: float
    """The log of the factor's determinant."""

    def log_density(self, points: HostArray) -> HostArray:
        whitened = np.linalg.solve(self.factor, (points - self.mean).T)
        return self.log_density_of(whitened.T)

    def log_density_of(self, whitened: HostArray) -> HostArray:
        squares = np.einsum("ij,ij->i", whitened, whitened)
        return -0.5 * squares - (self.log_volume + len(self.mean) * LOG_ROOT_TWO_PI)


def with_correlations(
    log_posterior: LogPosterior, peak: Peak, most_calls: float, rng: np.random.Generator
) -> Reference:
    """Newton steps on the bound: the precision becomes the mean curvature under the fit."""
    ndim = len(peak.mean)
    mean, factor, log_volume = peak.mean, np.diag(np.exp(peak.log_scales)), peak.log_scales.sum()
    # Orthogonal draws, in opposite pairs, measure a quadratic exactly. In a few dimensions they are
    # all too alike in length, but then the annealing is short anyway.
    design = math.sqrt(ndim) * np.linalg.qr(rng.standard_normal((ndim, ndim))).Q
    for _ in range(int(min(_MOST_NEWTON_STEPS, most_calls // (3 * ndim + 200)))):
        draws = design[:, rng.permutation(ndim)] * rng.choice([-1, 1], ndim)
        offsets = np.concatenate([draws, -draws]) @ factor.T
        values, slopes = log_posterior(mean + offsets)
        if not np.isfinite(values).all():
            break
        curvature = draws.T @ ((slopes[ndim:] - slopes[:ndim]) @ factor) / (2 * ndim)
        sizes, axes = np.linalg.eigh(_without_noise(curvature))
        sizes = np.maximum(np.abs(sizes), 0.01)
        newton = factor @ axes @ (slopes.mean(axis=0) @ factor @ axes / sizes)
        few = np.concatenate([draws[:PAIRS], -draws[:PAIRS]])
        fits = [Reference(mean, factor, log_volume)]
        for share in (1.0, 0.4, 0.1):
            # A symmetric root leaves each whitened coordinate near its own parameter.
            wider = factor @ (axes * sizes ** (-share / 2)) @ axes.T
            volume = log_volume - share / 2 * np.log(sizes).sum()
            fits.append(Reference(mean + share * newton, wider, volume))
            if _gain(log_posterior, fits[0], fits[-1], few) > -1:
                break
        else:
            break
        mean, factor, log_volume = fits[-1]
        change = np.sum(np.log(sizes) ** 2) / 4 + newton @ slopes.mean(axis=0) / 2
        if change < SETTLED + ndim / 1000:
            break
    return _widened(log_posterior, Reference(mean, factor, float(log_volume)), rng)


def _widened(log_posterior: LogPosterior, fit: Reference, rng: np.random.Generator) -> Reference:
    """The fit, stretched along the few directions of scale parameters, where it is too narrow.

    A marginal's curvature is the mean curvature less the variance of the slope (Louis, 1982).
    """
    draws = rng.standard_normal((_WIDENING_DRAWS, len(fit.mean)))
    values, slopes = log_posterior(fit.mean + draws @ fit.factor.T)
    unexplained = (slopes @ fit.factor + draws) * (values > -math.inf)[:, None]
    _, sizes, axes = np.linalg.svd(unexplained - unexplained.mean(axis=0), full_matrices=False)
    variances = sizes**2 / _WIDENING_DRAWS
    stands_out = variances > 0.05 + 4 * np.quantile(variances, 0.9)
    axes, scales = axes[stands_out], (1 - np.minimum(variances[stands_out], 0.9)) ** -0.5
    factor = fit.factor + (fit.factor @ axes.T * (scales - 1)) @ axes
    return Reference(fit.mean, factor, fit.log_volume + float(np.log(scales).sum()))


def _gain(log_posterior: LogPosterior, old: Reference, new: Reference, draws: HostArray) -> float:
    """How much the bound rises, at its most favourable within the error of a few draws."""
    before, after = (log_posterior(fit.mean + draws @ fit.factor.T)[0] for fit in (old, new))
    if not np.isfinite([before, after]).all():
        return -math.inf
    gains = (after - before).reshape(2, -1).mean(axis=0)
    return float(np.median(gains) + new.log_volume - old.log_volume)


def _without_noise(curvature: HostArray) -> HostArray:
    """The diagonal, and those eigenvalues of the rest that stand out from the sampling noise.

    A true curvature is symmetric, so the antisymmetric part shows how large the noise is.
    """
    diagonal, skew = np.diag(np.diag(curvature)), (curvature - curvature.T) / 2
    noise = math.sqrt(max(np.linalg.eigvalsh(skew @ skew.T)[-1], 0))
    sizes, axes = np.linalg.eigh(curvature - skew - diagonal)
    return diagonal + (axes * sizes * (np.abs(sizes) > 1.2 * noise)) @ axes.T
