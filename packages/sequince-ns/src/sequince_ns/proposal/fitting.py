"""Fitting a proposal to weighted particles, with as many components as they call for.

The core's expectation maximisation does the fitting. The core keeps the number of components fixed,
so that it can be compiled; here they are merged and split as Akaike's criterion says.

Inside the fit, points are columns, shape (d, n), as in `sequince.proposals.mixture`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Transform
from sequince.proposals import mixture as mixtures
from sequince.proposals.mixture import Components, Mixture
from sequince.statistics.covariance import cholesky
from sequince_ns.proposal.bijections import on_host
from sequince_ns.proposal.distribution import ImportanceProposal, log_density

_MOST_COMPONENTS = 64
_LEAST_GAIN = 0.03
"""What a cut must gain for the points that it concerns, in nats, to be worth its time."""
_OVERLAP = 0.02
"""Components that share less than this part of their points are separate modes."""
_NEGLECT = 30.0
"""A point is neglected if its importance weight is this many times the median, and far out."""
_LEAST_RESCUED = 0.001
_MOST_RESCUES = 3
_MOMENTS = ("weights", "means", "covariances")


class Clusters(NamedTuple):
    """The points of a fit, with their weights and the component of each.

    The next fit starts from these, and not from the components, because its warps may differ.
    """

    points: HostArray
    weights: HostArray
    labels: HostArray


def fit_proposal(
    transform: Transform,
    particles: HostArray,
    log_target: HostArray,
    weights: HostArray,
    *,
    ess: float,
    start: Clusters | None,
    depth: int,
    nearby: HostArray | None = None,
) -> tuple[ImportanceProposal, Clusters]:
    """Improve on the clusters of `start`, cutting each in two up to `depth` times.

    `log_target` is the density to be drawn from, at each particle, and `ess` is the number of
    independent particles that the weighted ones amount to. `nearby` particles, of a slightly wider
    distribution, help to shape the components but not to size them.
    """
    bijection = transform.fit(particles, weights)
    position, log_volume = on_host(bijection.forward)(particles)
    others = position[:0] if nearby is None else on_host(bijection.forward)(nearby)[0]
    fit = _Fit(np.ascontiguousarray(position.T), weights, ess, others.T)
    if start is None:
        components = _of_labels(fit.points, weights, np.zeros(len(weights)), ess)
    else:
        earlier, _ = on_host(bijection.forward)(start.points)
        components = _of_labels(earlier.T, start.weights, start.labels, ess)
    components = fit.improved(components, 2)
    if depth:
        components = fit.split(fit.merged(components), depth)
    mixture = fit.rescued(components, log_target + log_volume)
    labels = fit.shares(mixture).argmax(axis=0)
    return ImportanceProposal(mixture, bijection), Clusters(particles, weights, labels)


def _of_labels(points: HostArray, weights: HostArray, labels: HostArray, ess: float) -> Components:
    shares = (labels == np.unique(labels)[:, None]) * weights
    masses = shares.sum(axis=1)
    means = shares @ points.T / masses[:, None]
    centred = points - means[:, :, None]
    scatter = (centred * shares[:, None, :]) @ centred.mT
    # A cluster may be a single point, so each counts one more at the pooled covariance.
    scatter += scatter.sum(axis=0) / ess
    return mixtures.from_moments(masses, means, scatter / (masses + 1 / ess)[:, None, None])


@dataclass(frozen=True)
class _Fit:
    points: HostArray
    weights: HostArray
    ess: float
    nearby: HostArray

    def improved(self, components: Components, steps: int) -> Components:
        ess = np.float64(self.ess + self.nearby.shape[1])
        points = np.hstack([self.points, self.nearby])
        shares = np.append(self.weights * self.ess, np.ones(self.nearby.shape[1])) / ess
        for _ in range(steps):
            components = mixtures.refine(components, points, shares, ess)
        return components

    def mixture(self, components: Components) -> Mixture:
        counts, ndim = self.ess * components["weights"], len(self.points)
        typical = np.float64(max(counts @ components["weights"], 3 * ndim))
        mixture = mixtures.with_radial_law(components, self.points, self.weights, typical)
        if counts.min() > ndim or counts.max() <= ndim:
            return mixture
        # The points of a tiny component sit at its very centre, and say nothing of the radial law.
        telling = self.weights * ((counts > ndim) @ self.shares(mixture))
        return mixtures.with_radial_law(components, self.points, telling / telling.sum(), typical)

    def shares(self, mixture: Mixture) -> HostArray:
        terms = mixture.log_terms(mixture.whiten(self.points))
        return np.asarray(mixtures.responsibilities(terms)[0])

    def merged(self, components: Components) -> Components:
        """The two components that overlap most as one. A split undoes this if it was a loss."""
        masses = components["weights"]
        if len(masses) == 1:
            return components
        shares = self.shares(self.mixture(components))
        overlaps = np.triu((shares * self.weights) @ shares.T, 1) / np.minimum.outer(masses, masses)
        if overlaps.max() < _OVERLAP:
            return components
        first, second = np.unravel_index(np.argmax(overlaps), overlaps.shape)
        labels = shares.argmax(axis=0)
        labels[labels == second] = first
        return self.improved(_of_labels(self.points, self.weights, labels, self.ess), 1)

    def split(self, components: Components, depth: int) -> Components:
        """Each component cut in up to 2^depth parts, as Akaike's criterion says is best.

        Several cuts are tried at once, since the first cut of a ring or a grid gains nothing.
        """
        ndim, size = len(self.points), len(components["weights"])
        price = (ndim + 1) * (ndim + 2) / 2 / self.ess
        most = min(max(2 * size, 1 / price), 2 * _MOST_COMPONENTS)
        whole = self.mixture(components)
        shares = self.shares(whole) * self.weights
        fits, scores = [components], [shares @ log_density(whole, self.points)]
        for cuts in range(1, min(depth, int(math.log2(most / size))) + 1):
            fits.append(self.improved(_halved(fits[-1]), 4))
            cost = price * (2**cuts - 1) + _LEAST_GAIN * cuts * shares.sum(axis=1)
            scores.append(shares @ log_density(self.mixture(fits[-1]), self.points) - cost)
        best = np.argmax(scores, axis=0)
        # Where there is no room for every cut, those that gain most are made.
        order = np.argsort(scores[0] - np.max(scores, axis=0))
        best[order[np.cumsum(2 ** best[order] - 1) > _MOST_COMPONENTS - size]] = 0
        if not best.any():
            return components
        parts = (
            np.concatenate([fit[name][np.tile(best == k, 2**k)] for k, fit in enumerate(fits)])
            for name in _MOMENTS
        )
        return self.improved(mixtures.from_moments(*parts), 3)

    def rescued(self, components: Components, log_target: HostArray) -> Mixture:
        """The mixture, with components added at the points that it neglects most.

        Such a point may be all that is known of a small mode. A fit by likelihood gives it little
        thought, and draws that never go there cannot show what they miss.
        """
        mixture = self.mixture(components)
        for _ in range(min(_MOST_RESCUES, _MOST_COMPONENTS - len(mixture.weights))):
            log_ratios = log_target - log_density(mixture, self.points)
            middle, high = np.quantile(
                log_ratios, [0.5, 0.84], weights=self.weights, method="inverted_cdf"
            )
            is_neglected = log_ratios > middle + max(math.log(_NEGLECT), 4 * (high - middle))
            if self.weights @ is_neglected < _LEAST_RESCUED:
                break
            worst = self.points[:, np.argmax(log_ratios)]
            added = 1 / self.ess, worst, mixtures.pooled_covariance(components)
            pairs = zip(_MOMENTS, added, strict=True)
            parts = (np.concatenate([components[name], [part]]) for name, part in pairs)
            components = self.improved(mixtures.from_moments(*parts), 2)
            mixture = self.mixture(components)
        return mixture


def _halved(components: Components) -> Components:
    """Each component cut in two across its longest axis."""
    factors = np.asarray(cholesky(components["covariances"]))
    axes = np.linalg.svd(factors).Vh[:, :1]
    # Shrinking the factor keeps a covariance positive, however thin it is. Subtracting may not.
    along = factors @ axes.mT
    offsets, shrunk = 0.8 * along[:, :, 0], factors - 0.4 * along @ axes
    halved = shrunk @ shrunk.mT
    means = np.concatenate([components["means"] + offsets, components["means"] - offsets])
    return mixtures.from_moments(
        np.tile(components["weights"] / 2, 2), means, np.tile(halved, (2, 1, 1))
    )
