"""The peaks of the posterior, each as the Gaussian that has its height and curvature.

They only guide proposals, so a poor one costs efficiency and never accuracy.
"""

from typing import NamedTuple, Self

import numpy as np

from ensemble.islands import NEGLIGIBLE
from ensemble.tempering.likelihood import Likelihood, log_density
from sequince.arrays.types import HostArray

_MOST_PEAKS, _MOST_NEWTON_STEPS = 48, 12
_STEP_FRACTIONS = np.array([0, 1, 0.5, 0.1, 0.01])[:, None]
_DROP_OUTSIDE = 2.0
"""What a point of zero likelihood counts as, below the centre: it narrows the peak a little."""


class Peaks(NamedTuple):
    """In coordinates where the prior is a standard normal. Arrays have axes (peak, ...)."""

    means: HostArray
    factors: HostArray
    """A covariance is F F'."""
    heights: HostArray

    @classmethod
    def none(cls, ndim: int) -> Self:
        return cls(np.empty((0, ndim)), np.empty((0, ndim, ndim)), np.empty(0))

    def squared_distances(self, points: HostArray) -> HostArray:
        """Shape (peak, point)."""
        white = np.linalg.inv(self.factors) @ (points.T - self.means[:, :, None])
        return np.einsum("cin,cin->cn", white, white)

    def explain(self, point: HostArray, height: float) -> bool:
        """Whether this point is on the slope of a peak. A spike on that slope is higher."""
        near = self.squared_distances(point[None])[:, 0] < 2 * len(point) + 6
        return bool((near & (height < self.heights + 0.5)).any())

    def including(self, evaluate: Likelihood, points: HostArray, steps: HostArray) -> "Peaks":
        """These and the peaks above `points`, but for any that hold no mass.

        `steps` has the shape of `points`, and is a first guess of each coordinate's width.
        """
        peaks: Peaks = self
        for point, step in zip(points, steps, strict=True):
            if found := peaks._summit(evaluate, point, np.diag(np.clip(abs(step), 1e-9, 1))):
                peaks = Peaks(*map(np.concatenate, zip(peaks, found, strict=True)))
        log_masses = peaks.heights + np.linalg.slogdet(peaks.factors).logabsdet
        kept = np.argsort(-log_masses, kind="stable")[:_MOST_PEAKS]
        kept = kept[log_masses[kept] > log_masses.max(initial=-np.inf) - NEGLIGIBLE]
        return Peaks(*(array[kept] for array in peaks))

    def _summit(self, evaluate: Likelihood, point: HostArray, factor: HostArray) -> "Peaks | None":
        """Newton's method, with differences of one standard deviation. None for a known peak."""
        unit, (first, second) = np.eye(len(point)), np.triu_indices(len(point), 1)
        stencil, trials = np.vstack([unit, unit[first] + unit[second]]), point[None]
        height, is_settled = -np.inf, False
        for count in range(_MOST_NEWTON_STEPS + 1):
            values = log_density(trials, evaluate(trials))
            point, before, height = trials[values.argmax()], height, values.max()
            if height == -np.inf or self.explain(point, height):
                return None
            if count == _MOST_NEWTON_STEPS or (is_settled and height < before + 0.2):
                break
            probes = point + np.vstack([stencil, -stencil]) @ factor.T
            rises = log_density(probes, evaluate(probes)) - height
            ahead, behind = np.split(np.where(rises > -np.inf, rises, -_DROP_OUTSIDE), 2)
            own, mixed = np.split(-(ahead + behind), [len(point)])
            hessian = np.diag(own)
            hessian[second, first] = (mixed - own[first] - own[second]) / 2
            curvatures, axes = np.linalg.eigh(hessian)
            curvatures = np.maximum(abs(curvatures), 1e-2)
            is_settled = bool(abs(np.log(curvatures)).max() < 0.7)
            step = factor @ (axes / curvatures) @ axes.T @ (ahead - behind)[: len(point)] / 2
            trials = point + _STEP_FRACTIONS * step / max(abs(step).max(), 1)
            # A peak is no wider than the prior, and a covariance has only so many digits.
            axes, widths, _ = np.linalg.svd(factor @ axes / np.sqrt(np.minimum(curvatures, 1e2)))
            factor = axes * np.clip(widths, 1e-14, 1)
        return Peaks(point[None], factor[None], np.array([height]))
