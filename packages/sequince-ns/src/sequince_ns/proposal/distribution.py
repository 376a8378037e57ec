"""A fitted mixture with a wide fringe, which bounds the importance weights of its draws.

Inside the mixture, points are columns, shape (d, n), as in `sequince.proposals.mixture`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from sequince.arrays.types import HostArray
from sequince.model.priors import log_standard_normal
from sequince.model.transforms import Bijection
from sequince.proposals import mixture as mixtures
from sequince.proposals.mixture import Mixture
from sequince_ns.proposal.bijections import on_host
from sequince_ns.proposal.surrogate import Surrogate

_RADIAL_FRINGE = 0.08
"""The share of draws whose radius has a far heavier tail."""
_AXIAL_FRINGE = 0.08
"""The share whose whitened coordinates are independent Student-t variates. In many dimensions only
these get far along one direction while staying near in the others, as a ridge or a tail does."""
_DEGREES_OF_FREEDOM = 3
_VALUES_AT_ONCE = 200_000


@dataclass(frozen=True)
class ImportanceProposal:
    """A distribution of particles: `mixture`, in the coordinates that `bijection` maps them to."""

    mixture: Mixture
    bijection: Bijection
    surrogate: Surrogate | None = None

    def draw(self, size: int, generator: np.random.Generator) -> tuple[HostArray, HostArray]:
        """Those of `size` draws that are kept, and the log of prior over proposal."""
        position, log_chances = draw_points(self.mixture, size, generator), np.zeros(size)
        if self.surrogate is not None:
            log_chances = self.surrogate.log_chances(position)
            passes = -generator.standard_exponential(size) <= log_chances
            position, log_chances = position[:, passes], log_chances[passes]
        particles, log_volume = on_host(self.bijection.inverse)(position.T)
        log_prior = log_volume + log_standard_normal(particles) - log_chances
        allowed = log_prior > -math.inf
        log_masses = log_prior[allowed] - log_density(self.mixture, position[:, allowed])
        return particles[allowed], log_masses

    def log_masses(self, particles: HostArray) -> HostArray:
        """The log of prior over proposal."""
        position, log_volume = on_host(self.bijection.forward)(particles)
        return log_standard_normal(particles) + log_volume - log_density(self.mixture, position.T)


def draw_points(mixture: Mixture, size: int, generator: np.random.Generator) -> HostArray:
    ndim = mixture.means.shape[1]
    quantiles, kinds = generator.random((2, size))
    is_radial, is_axial = kinds < _RADIAL_FRINGE, kinds > 1 - _AXIAL_FRINGE
    radii = np.where(is_radial, _blunted(mixture).radius(quantiles), mixture.radius(quantiles))
    points = generator.standard_normal((ndim, size))
    points *= radii / np.linalg.norm(points, axis=0)
    axial = generator.standard_t(_DEGREES_OF_FREEDOM, (ndim, np.count_nonzero(is_axial)))
    points[:, is_axial] = _axial_scale(mixture) * axial
    shares, means, factors = map(np.asarray, (mixture.weights, mixture.means, mixture.factors))
    labels = generator.choice(len(shares), size, p=shares)
    for label, (mean, factor) in enumerate(zip(means, factors, strict=True)):
        points[:, labels == label] = mean[:, None] + factor @ points[:, labels == label]
    return points


def log_density(mixture: Mixture, points: HostArray) -> HostArray:
    """The log density of `draw_points`."""
    ndim, half = len(points), _DEGREES_OF_FREEDOM / 2
    log_ball = ndim / 2 * math.log(math.pi) - special.gammaln(ndim / 2 + 1)
    width = _axial_scale(mixture) * math.sqrt(_DEGREES_OF_FREEDOM)
    log_volumes = np.log(np.linalg.diagonal(mixture.factors) * width).sum(axis=1)
    axial_peaks = np.log(mixture.weights) - log_volumes - ndim * special.betaln(0.5, half)

    def of_chunk(chunk: HostArray) -> HostArray:
        whitened = mixture.whiten(chunk)
        with np.errstate(over="ignore"):
            falloff = np.log(np.prod(1 + whitened * whitened / width**2, axis=1))
        terms = (
            mixture.log_terms(whitened) + (math.log(1 - _RADIAL_FRINGE - _AXIAL_FRINGE) - log_ball),
            _blunted(mixture).log_terms(whitened) + (math.log(_RADIAL_FRINGE) - log_ball),
            (axial_peaks + math.log(_AXIAL_FRINGE))[:, None] - (half + 0.5) * falloff,
        )
        return np.asarray(mixtures.responsibilities(np.concatenate(terms))[1])

    parts = points.size * len(mixture.weights) // _VALUES_AT_ONCE + 1
    chunks = [chunk for chunk in np.array_split(points, parts, axis=1) if chunk.size]
    return np.concatenate([np.empty(0), *map(of_chunk, chunks)])


def _blunted(mixture: Mixture) -> Mixture:
    return mixture._replace(sharpness=np.maximum(mixture.sharpness / 3, 1.0))


def _axial_scale(mixture: Mixture) -> float:
    return float(mixture.radius(np.array(0.5))) / math.sqrt(mixture.means.shape[1])
