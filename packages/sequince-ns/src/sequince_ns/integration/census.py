"""The posterior's separate modes, and which searches reached each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.statistics import resamplers
from sequince_ns.integration.parts import Proposal
from sequince_ns.likelihood import Sample, joined

_OVERLAP = 0.02
"""Components that share less than this part of their points belong to separate modes."""
_SAMPLE = 1500


class Census(NamedTuple):
    """One row for each mode, heaviest first."""

    masses: HostArray
    peaks: Sample
    num_searches: HostArray


def take_census(proposal: Proposal, searches: Sequence[Sample], rng: np.random.Generator) -> Census:
    """A mode is a connected set of the proposal's components, with its images.

    A search reached it if one of the search's points lies there, as high as its samples do.
    """
    samples, shares = [], []
    for part, share in zip(proposal.parts, proposal.shares, strict=True):
        rows = resamplers.systematic(rng, part.weights, 30 + int(_SAMPLE * share))[0]
        samples.append(part.sample.take(rows))
        shares.append(np.full(len(rows), part.log_mass - np.log(len(rows))))
    sample, sample_weights = joined(*samples), weights.normalize(np.concatenate(shares))
    memberships = _memberships(proposal, sample.points)
    masses = memberships @ sample_weights
    overlaps = (memberships * sample_weights) @ memberships.T
    _, modes = csgraph.connected_components(overlaps > _OVERLAP * np.minimum.outer(masses, masses))
    labels = modes[memberships.argmax(axis=0)]
    totals = np.bincount(labels, sample_weights)
    order = np.argsort(-totals)[: np.count_nonzero(totals)]
    heights = [np.where(labels == mode, sample.log_likelihoods, np.nan) for mode in order]
    floors, counts = np.nanquantile(heights, 0.1, axis=1), np.zeros(len(order), int)
    for search in searches:
        high = search.take(search.log_likelihoods >= floors.min())
        high = high.take(np.argsort(-high.log_likelihoods)[:: max(high.size // _SAMPLE, 1)])
        if high.size:
            is_in = modes[_memberships(proposal, high.points).argmax(axis=0)] == order[:, None]
            counts += (is_in & (high.log_likelihoods >= floors[:, None])).any(axis=1)
    return Census(totals[order], sample.take(np.nanargmax(heights, axis=1)), counts)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _memberships(proposal: Proposal, points: HostArray) -> HostArray:
    """Each component's share of each point, shape (component, point)."""
    images = proposal.images(points)
    terms = []
    for part in proposal.parts:
        mixture = part.fit.distribution.mixture
        position, log_volume = part.fit.distribution.bijection.forward(images)
        terms.append(mixture.log_terms(mixture.whiten(position.T)) - log_volume + part.log_mass)
    by_image = np.fmax(np.concatenate(terms), -1e300).reshape(-1, len(proposal.group), len(points))
    return weights.normalize(by_image.max(axis=1).T).T
