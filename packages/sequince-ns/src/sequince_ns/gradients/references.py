"""A normal distribution near one mode of the posterior, fitted by variational inference."""

import math
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import LOG_ROOT_TWO_PI
from sequince.proposals.mean_field import PAIRS, SETTLED, LogPosterior, Peak
from sequince_ns.proposal.bends import Bend, fit_bend

_MOST_NEWTON_STEPS = 30
_WIDENING_DRAWS = _JUDGING_DRAWS = 400
_WORTH_A_BEND = 0.2
"""In nats of the bound."""
_SAME_PEAK = 4.0
"""In standard deviations."""
_SAME_HEIGHT = 2.0
"""In nats of the importance weight."""


class Reference(NamedTuple):
    """The law of `mean + factor @ u`, for standard normal u; then bent, if it has a bend."""

    mean: HostArray
    factor: HostArray
    log_volume: float
    """The log of the factor's determinant."""
    bend: Bend | None = None

    def to_tree(self) -> dict[str, Any]:
        return self._asdict() | {"bend": self.bend and vars(self.bend)}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Reference":
        restored: dict[str, Any] = {"bend": tree.get("bend") and Bend(**tree["bend"])}
        return cls(**tree | restored)

    def log_density(self, points: HostArray) -> HostArray:
        straight, log_volumes = self.bend.straightened(points) if self.bend else (points, 0)
        values = self.log_density_of(np.linalg.solve(self.factor, (straight - self.mean).T).T)
        return np.fmax(values - log_volumes, -1e300)

    def explains(self, other: "Reference", log_posterior: LogPosterior) -> bool:
        """Whether it is bent through the middle of the other, which is then of the same peak.

        A narrow peak may stand on the ridge, so the posterior there must be no higher than it says.
        """
        if self.bend is None:
            return False
        centres = np.vstack([fit.bent(fit.mean[None])[0] for fit in (self, other)])
        straight = self.bend.straightened(centres)[0][1]
        if not np.linalg.norm(np.linalg.solve(self.factor, straight - self.mean)) < _SAME_PEAK:
            return False
        own, others = log_posterior(centres)[0] - self.log_density(centres)
        return bool(others < own + _SAME_HEIGHT)

    def bent(self, straight: HostArray) -> tuple[HostArray, HostArray]:
        """The points, and the log volume at each."""
        return self.bend.bent(straight)[:2] if self.bend else (straight, np.zeros(len(straight)))

    def of_straight(self, log_posterior: LogPosterior) -> LogPosterior:
        return self.bend.of_straight(log_posterior) if self.bend else log_posterior

    def log_density_of(self, whitened: HostArray) -> HostArray:
        squares = np.einsum("ij,ij->i", whitened, whitened)
        return -0.5 * squares - (self.log_volume + len(self.mean) * LOG_ROOT_TWO_PI)


def with_bend(
    log_posterior: LogPosterior, peak: Peak, plain: Reference, rng: np.random.Generator
) -> Reference:
    """A bent reference, if its bound is clearly higher than that of the plain one.

    On a thin curved ridge the plain one fits a short stretch well, so its weights show no fault.
    """
    if (bend := fit_bend(log_posterior, peak._replace(mean=plain.mean), rng)) is None:
        return plain
    standard = Peak(0 * peak.mean, 0 * peak.mean, 0)
    bent = with_correlations(bend.of_straight(log_posterior), standard, math.inf, rng)
    bent = bent._replace(bend=bend)
    new, old = bounds_of(log_posterior, [bent, plain], rng)
    return bent if new > old + _WORTH_A_BEND else plain


def bounds_of(
    log_posterior: LogPosterior, fits: list[Reference], rng: np.random.Generator
) -> HostArray:
    """Roughly each fit's lower bound on the log evidence. A few wild draws do not count."""
    draws = rng.standard_normal((_JUDGING_DRAWS, len(fits[0].mean)))
    values = [
        fit.of_straight(log_posterior)(fit.mean + draws @ fit.factor.T)[0]
        - fit.log_density_of(draws)
        for fit in fits
    ]
    return np.median(values, axis=1)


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
        mean, factor, log_volume, _ = fits[-1]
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
