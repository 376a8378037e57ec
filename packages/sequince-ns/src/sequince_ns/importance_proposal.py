"""The proposal of the refinement stage: a mixture fitted to the posterior, with a wide fringe.

Points are columns here, shape (d, n), as in `sequince.mixture`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from sequince import mixture as mixtures
from sequince.backend import Array
from sequince.covariance import weighted_moments
from sequince.mixture import Components, Mixture

_FRINGE = 0.08
"""The share of draws from a copy of the mixture with far heavier tails, to bound the weights."""
_MOST_COMPONENTS = 64
_FIT_STEPS = 5
_VALUES_AT_ONCE = 500_000


@dataclass(frozen=True)
class ImportanceProposal:
    mixture: Mixture

    @property
    def _fringe(self) -> Mixture:
        return self.mixture._replace(sharpness=np.maximum(self.mixture.sharpness / 3, 1.0))

    def draw(self, generator: np.random.Generator, size: int) -> Array:
        num_components, ndim = self.mixture.means.shape
        quantiles, in_fringe = generator.random(size), generator.random(size) < _FRINGE
        radii = np.where(in_fringe, self._fringe.radius(quantiles), self.mixture.radius(quantiles))
        points = generator.standard_normal((ndim, size))
        points *= radii / np.linalg.norm(points, axis=0)
        labels = generator.choice(num_components, size, p=self.mixture.weights)
        for label, (mean, factor) in enumerate(
            zip(self.mixture.means, self.mixture.factors, strict=True)
        ):
            points[:, labels == label] = mean[:, None] + factor @ points[:, labels == label]
        return points

    def log_density(self, points: Array) -> Array:
        ndim = points.shape[0]
        log_ball = ndim / 2 * math.log(math.pi) - special.gammaln(ndim / 2 + 1)
        parts = math.ceil(points.size * len(self.mixture.weights) / _VALUES_AT_ONCE)
        chunks = np.array_split(points, parts, axis=1)
        return np.concatenate([self._log_density_times_ball(chunk) for chunk in chunks]) - log_ball

    def _log_density_times_ball(self, points: Array) -> Array:
        whitened = self.mixture.whiten(points)
        core, fringe = (
            mixtures.responsibilities(part.log_terms(whitened))[1]
            for part in (self.mixture, self._fringe)
        )
        return np.logaddexp(core + math.log(1 - _FRINGE), fringe + math.log(_FRINGE))


def fit_proposal(
    points: Array,
    weights: Array,
    worth: float,
    start: Components | None,
    doublings: int,
    generator: np.random.Generator,
) -> tuple[Components, ImportanceProposal]:
    """Improve `start`, doubling its components up to `doublings` times, and keep the best fit.

    `worth` is the number of independent points that the weighted ones amount to. Fits are compared
    by Akaike's estimate of their log density at new points.
    """
    ndim = points.shape[0]
    parameters_each = (ndim + 1) * (ndim + 2) / 2
    components = start or _one_component(points, weights)
    fits = []
    while True:
        for _ in range(_FIT_STEPS):
            if len(components["weights"]) > 2:
                components, _ = mixtures.reassign_spare(components, generator.standard_normal(ndim))
            components = mixtures.refine(components, points, weights, np.float64(worth))
        proposal = ImportanceProposal(
            mixtures.with_radial_law(components, points, weights, np.float64(worth))
        )
        size = len(components["weights"])
        score = weights @ proposal.log_density(points) - size * parameters_each / worth
        fits.append((score, components, proposal))
        is_supported = 2 * size <= min(_MOST_COMPONENTS, max(worth / parameters_each / 2, 2))
        if len(fits) > doublings or not is_supported:
            return max(fits, key=lambda fit: fit[0])[1:]
        components = _doubled(components)


def _one_component(points: Array, weights: Array) -> Components:
    mean, covariance = weighted_moments(points.T, weights)
    return mixtures.from_moments(np.ones(1), mean[None], covariance[None])


def _doubled(components: Components) -> Components:
    """Each component cut in two across its longest axis."""
    variances, axes = np.linalg.eigh(components["covariances"])
    offsets = 0.8 * np.sqrt(variances[:, -1:]) * axes[:, :, -1]
    halved = components["covariances"] - offsets[:, :, None] * offsets[:, None, :]
    means = np.concatenate([components["means"] + offsets, components["means"] - offsets])
    return mixtures.from_moments(
        np.tile(components["weights"] / 2, 2), means, np.tile(halved, (2, 1, 1))
    )
