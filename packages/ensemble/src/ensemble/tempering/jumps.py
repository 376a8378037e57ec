"""Jumps between the modes that the cold chain has found.

Swaps alone move walkers into a narrow mode only as fast as the hot rungs stumble on it. So between
rounds a mixture is fitted to the cold chain, and each rung proposes from it, widened to its own
temperature. All of this is in coordinates where the prior is a standard normal.
"""

import numpy as np

from sequince.arrays.types import HostArray
from sequince.proposals import mixture

_MOST_POINTS, _MOST_COMPONENTS, _REASSIGNMENTS, _LAST_STEPS = 2048, 16, 10, 3
_FREEDOM = 10.0
_EVEN_SHARE = 0.3


def fit_modes(points: HostArray, rng: np.random.Generator) -> dict[str, HostArray]:
    """The weights, means and covariances of a mixture for `points`, shape (n, d)."""
    chosen = points[rng.permutation(len(points))[:_MOST_POINTS]]
    (size, ndim), centre, scale = chosen.shape, chosen.mean(axis=0), chosen.std(axis=0)
    scale[scale == 0] = 1
    columns, weights = ((chosen - centre) / scale).T.copy(), np.full(size, 1 / size)
    distinct = len(np.unique(columns.sum(axis=0)))
    count = min(mixture.num_components(size, ndim), _MOST_COMPONENTS)
    parts = mixture.initial_components(columns, count)
    for step in range(_REASSIGNMENTS + _LAST_STEPS):
        if 0 < step < _REASSIGNMENTS:
            parts, _ = mixture.reassign_spare(parts, rng.standard_normal((ndim,)))
        parts = mixture.refine(parts, columns, weights, distinct)
    return {
        "weights": parts["weights"],
        "means": centre + scale * parts["means"],
        "covariances": parts["covariances"] * np.outer(scale, scale),
    }


class Jumps:
    """For each of `betas`, a mixture of Student t's. Arrays have axes (rung, component, ...)."""

    def __init__(self, modes: dict[str, HostArray], betas: HostArray) -> None:
        # prior^(1 - β) × component^β is a Gaussian with the component's axes.
        variances, axes = np.linalg.eigh(modes["covariances"])
        variances = np.maximum(variances, 1e-15 * variances[:, -1:] + 1e-30)
        along, beta = np.einsum("cij,ci->cj", axes, modes["means"]), betas[:, None, None]
        blend = beta + (1 - beta) * variances
        scales = np.sqrt(variances / blend)
        self._means = np.einsum("cij,kcj->kci", axes, beta * along / blend)
        self._factors = axes * scales[:, :, None, :]
        self._whiteners = axes / scales[:, :, None, :]
        log_volumes = np.log(scales).sum(axis=2)
        falls = beta * (np.log(variances) + (1 - beta) * along**2 / blend) / 2
        log_masses = betas[:, None] * np.log(modes["weights"]) + log_volumes - falls.sum(axis=2)
        shares = np.exp(log_masses - np.logaddexp.reduce(log_masses, axis=1, keepdims=True))
        # A mode that has just been found has far less than its share of the fit.
        weights = (1 - _EVEN_SHARE) * shares + _EVEN_SHARE / shares.shape[1]
        self._thresholds = weights.cumsum(axis=1)[:, None, :-1]
        self._log_peaks = np.log(weights) - log_volumes

    def draw(self, rng: np.random.Generator, size: int) -> HostArray:
        """Shape (rung, size, d)."""
        nrungs, _, ndim = self._means.shape
        labels = (rng.random((nrungs, size, 1)) > self._thresholds).sum(axis=2)
        picks = np.arange(nrungs)[:, None], labels
        noise = rng.standard_normal((nrungs, size, ndim))
        noise *= np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, (nrungs, size, 1)))
        return self._means[picks] + (self._factors[picks] @ noise[..., None])[..., 0]

    def propose(self, rng: np.random.Generator, walkers: HostArray) -> tuple[HostArray, HostArray]:
        """Independent draws, shape (rung, walker, d) like `walkers`, and their Hastings terms."""
        draws = self.draw(rng, walkers.shape[1])
        before, after = np.split(self._log_density(np.hstack([walkers, draws])), 2, axis=1)
        return draws, before - after

    def _log_density(self, points: HostArray) -> HostArray:
        white = (points[:, None] - self._means[:, :, None]) @ self._whiteners
        falls = np.log1p(np.einsum("kcwi,kcwi->kcw", white, white) / _FREEDOM)
        terms = self._log_peaks[:, :, None] - (_FREEDOM + points.shape[2]) / 2 * falls
        peak = terms.max(axis=1)
        return peak + np.log(np.exp(terms - peak[:, None]).sum(axis=1))
