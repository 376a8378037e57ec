"""The proposal for the whole posterior: one fitted part for each sample that a search brought.

Peaks can differ in width by many powers of ten, so each part has its own warps and mixture, and
learns only from its own draws.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.model.transforms import Transform
from sequince.statistics import resamplers
from sequince_ns import tuning
from sequince_ns.likelihood import Sample, Weighted, joined, within_reach
from sequince_ns.proposal.bends import Bend
from sequince_ns.proposal.distribution import ImportanceProposal
from sequince_ns.proposal.fitting import Clusters, fit_proposal

_FLATTENING = 0.3
_GOOD_EFFICIENCY = 0.6
_WORTH_A_FIT = 0.2
_EVEN_SHARE = 0.15


class Fit(NamedTuple):
    distribution: ImportanceProposal
    clusters: Clusters
    ess: float
    """That of the part when this was fitted."""


@dataclass(frozen=True, eq=False)
class Part:
    """A weighted sample of one region, and the distribution fitted to it."""

    sample: Sample
    weights: HostArray
    ess: float
    """Of all the points that `sample` was thinned from."""
    outskirts: tuple[Sample, ...]
    """Points drawn with much flatter weights, then the heaviest draws of the last three rounds.
    They cover places that hold a percent of the evidence in a very different volume, such as the
    two ends of a funnel."""
    log_mass: float
    efficiency: float
    search: int
    """The search that found it where the proposal did not go, counting from 1; or else 0."""
    fit: Fit
    bend: Bend | None = None
    """Its own coordinates, in place of those that are fitted to its points."""

    @classmethod
    def of(
        cls, found: Weighted, search: int, transform: Transform, rng: np.random.Generator
    ) -> "Part":
        sample, shares = _thinned(found.sample, found.weights, rng)
        rows, _ = resamplers.systematic(rng, found.weights**_FLATTENING, sample.size // 2 + 1)
        outskirts = (found.sample.take(rows),)
        # The points of a search are related to each other, and count for less than their weights.
        ess = 0.5 / (shares @ shares)
        fit = _fit(sample, shares, outskirts, ess, transform, start=None, depth=6)
        return cls(sample, shares, ess, outskirts, found.log_mass, 1.0, search, fit)

    def after(self, draws: Sample, log_weights: HostArray, rng: np.random.Generator) -> "Part":
        """With its own draws from a round taken in. Their weights add up to its mass."""
        if not draws.size:
            return self
        log_shares, log_mass = weights.log_normalize(log_weights)
        shares = np.exp(log_shares)
        # Capping the weights keeps one lucky draw from taking over the fit.
        capped = np.minimum(shares, draws.size**-0.5)
        added = float(capped.sum() ** 2 / (capped @ capped))
        both = np.concatenate([self.weights * self.ess, capped * (added / capped.sum())])
        sample, kept = _thinned(joined(self.sample, draws), both, rng)
        heaviest = draws.take(np.argsort(-shares)[: min(sample.size // 4, draws.size // 50)])
        # The earlier mass counts only while a round has too few effective draws to measure it.
        is_first = len(self.outskirts) == 1  # Its mass is then a search's, and may be nats out.
        earlier = 1e-300 if is_first and added > 30 else min(30 / (30 + added), 0.5)
        return replace(
            self,
            sample=sample,
            weights=kept,
            ess=self.ess + added,
            outskirts=(self.outskirts[0], *self.outskirts[1:][-2:], heaviest),
            log_mass=float(
                np.logaddexp.reduce(
                    np.log([earlier, 1 - earlier]) + np.array([self.log_mass, log_mass])
                )
            ),
            efficiency=1 / (shares @ shares) / draws.size,
        )

    def refitted(self, transform: Transform) -> "Part":
        known = self.sample, self.weights, self.outskirts, self.ess
        depth = 0 if self.efficiency >= _GOOD_EFFICIENCY else 3
        fit = _fit(*known, self.bend or transform, start=self.fit.clusters, depth=depth)
        return replace(self, fit=fit)

    def with_bend(self, bend: Bend) -> "Part":
        known = self.sample, self.weights, self.outskirts, self.ess
        return replace(self, bend=bend, fit=_fit(*known, bend, start=None, depth=3))

    @np.errstate(over="ignore", invalid="ignore")
    def draw(self, size: int, rng: np.random.Generator) -> tuple[HostArray, HostArray]:
        """Those of `size` draws that are within reach, and the log of prior over this part."""
        if not size:
            return self.sample.points[:0], np.empty(0)
        points, log_masses = self.fit.distribution.draw(size, rng)
        is_near = within_reach(points, self.fit.clusters.points)
        return points[is_near], log_masses[is_near]


def _thinned(
    sample: Sample, shares: HostArray, rng: np.random.Generator
) -> tuple[Sample, HostArray]:
    """As many of the weighted points as a fit has use for."""
    ndim = sample.points.shape[1]
    size = max(min(1500 * ndim, 6000), 25 * ndim**2)
    rows, counts = np.unique(resamplers.systematic(rng, shares, size)[0], return_counts=True)
    return sample.take(rows), counts / size


def _fit(
    sample: Sample,
    shares: HostArray,
    outskirts: tuple[Sample, ...],
    ess: float,
    transform: Transform,
    *,
    start: Clusters | None,
    depth: int,
) -> Fit:
    known, outer = joined(sample, *outskirts), tuning.OUTSKIRTS_SHARE
    count = known.size - sample.size
    distribution, clusters = fit_proposal(
        transform,
        known.points,
        known.log_posteriors,
        np.append((1 - outer) * shares, np.full(count, outer / count)),
        ess=max(min(ess, 1 / (shares @ shares)), 2.0),
        start=start,
        depth=depth,
    )
    return Fit(distribution, clusters, ess)


@dataclass(frozen=True, eq=False)
class Proposal:
    """A mixture of `parts`, and of their images under each permutation in `group`."""

    group: HostArray
    parts: tuple[Part, ...] = ()

    @property
    def log_evidence(self) -> float:
        """A rough value, from the parts' masses."""
        return float(np.logaddexp.reduce([part.log_mass for part in self.parts]))

    @property
    def shares(self) -> HostArray:
        """Each part's share of the draws.

        The variance is least if these go as the root mean square weights (Neyman, 1934). A few
        draws are spread more evenly, in case a mass is underrated.
        """
        needs = np.array([part.log_mass - 0.5 * math.log(part.efficiency) for part in self.parts])
        return np.array([1 - _EVEN_SHARE, _EVEN_SHARE]) @ weights.normalize(
            np.outer([1, 0.25], needs)
        )

    def refitted(self, transform: Transform) -> "Proposal":
        """With a new fit for each part that has learnt enough, for its share, to repay the time."""
        parts = (
            part.refitted(transform)
            if share * (part.ess / part.fit.ess - 1) > _WORTH_A_FIT * part.efficiency
            else part
            for part, share in zip(self.parts, self.shares, strict=True)
        )
        return replace(self, parts=tuple(parts))

    def images(self, points: HostArray) -> HostArray:
        """Shape (n, d) to shape (image × n, d)."""
        return points[:, self.group].swapaxes(0, 1).reshape(-1, points.shape[1])

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def log_terms(self, points: HostArray) -> HostArray:
        """The terms of the log of proposal over prior, shape (part × image, point)."""
        images = self.images(points)
        terms = [
            math.log(share / len(self.group)) - part.fit.distribution.log_masses(images)
            for part, share in zip(self.parts, self.shares, strict=True)
        ]
        return np.fmax(terms, -1e300).reshape(len(terms) * len(self.group), len(points))

    def log_weights(self, found: Sample) -> HostArray:
        if not found.size:
            return found.log_likelihoods
        return found.log_likelihoods - weights.logsumexp(self.log_terms(found.points).T)

    def neglect(self, found: Sample) -> HostArray:
        """The log of each point's importance weight over the mean weight."""
        return self.log_weights(found) - self.log_evidence

    def nearest(self, points: HostArray) -> HostArray:
        """For each point, the nearest sample of the part and image most likely to draw it."""
        labels, images = np.divmod(self.log_terms(points).argmax(axis=0), len(self.group))
        nearest = np.empty_like(points)
        for row, (label, order) in enumerate(zip(labels, self.group[images], strict=True)):
            known = self.parts[label].sample.points
            known = known[:: len(known) // 1000 + 1]
            gaps = (known - points[row, order]) / (known.std(axis=0) + 1e-100)
            nearest[row, order] = known[np.argmin((gaps * gaps).sum(axis=1))]
        return nearest
