"""Giving the proposal new parts, for the modes that it neglects."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sequince.arrays.types import HostArray
from sequince.model.transforms import Transform
from sequince.statistics import resamplers
from sequince_ns import tuning
from sequince_ns.integration.parts import Part, Proposal
from sequince_ns.likelihood import Likelihood, Sample, Weighted
from sequince_ns.search.ascent import ascend, sample_around
from sequince_ns.search.climbing import climb
from sequince_ns.search.leads import beyond_a_valley, cut_off, dead_ends
from sequince_ns.search.symmetry import generated_group

_CHEAP_PARTS = 8
"""Every part slows every draw, so beyond this many a new one must do more to be added."""
_FEWEST_VALUES = 8
_NEW_PEAK = 0.3
"""A climb has found a new peak if the proposal neglects this part of its sample."""
_DEEPEST_LEAD = 30.0
"""In nats below the log evidence."""
_CANDIDATES_PER_LEAD = 3
_MOST_IMAGES = 600_000


@dataclass(frozen=True)
class Grower:
    """Adds parts that are credited to `search`, and climbs from `num_leads` points at a time."""

    likelihood: Likelihood
    transform: Transform
    swaps: list[HostArray]
    search: int
    num_leads: int
    negligible: float
    """A share of the evidence."""
    rng: np.random.Generator
    is_frugal: bool
    """Whether calls are scarce. It then climbs from one lead, as if the peak were smooth."""
    tolerated: float
    """A point is neglected if its importance weight is over this many times the mean."""
    noise: float

    def add(self, proposal: Proposal, found: Weighted, least_share: float = 0) -> Proposal:
        """With a part for what is neglected of `found`, if that is enough to matter."""
        new = self._neglected(proposal, found, least_share) if proposal.parts else found
        if new is None:
            return proposal
        part = Part.of(new, self.search, self.transform, self.rng)
        return self._with_images(replace(proposal, parts=(*proposal.parts, part)))

    def _neglected(
        self, proposal: Proposal, found: Weighted, least_share: float
    ) -> Weighted | None:
        log_mass = found.log_mass + math.log(len(proposal.group))
        log_share = min(log_mass - proposal.log_evidence, 0)
        if found.sample.log_likelihoods.max() > max(map(_height, proposal.parts)):
            log_share = 0  # However light the highest peak is, the searches must agree on it.
        if log_share < math.log(self.negligible):
            return None
        # Flatter weights bring a light background into view beside a heavy peak.
        flatter = np.sqrt(found.weights)
        rows, counts = np.unique(
            resamplers.systematic(self.rng, flatter, 2000)[0], return_counts=True
        )
        shares = counts * flatter[rows] / (counts @ flatter[rows])
        # Mass adds its share times its weight to the variance. So a light peak that the proposal
        # does reach, if seldom, needs no part of its own.
        price = math.log(max(len(proposal.parts) / _CHEAP_PARTS, 1))
        least = max(math.log(self.tolerated), price - log_share)
        is_new = proposal.neglect(found.sample.take(rows)) > least
        # A search that has not mixed can underrate a background many times over.
        share = shares[is_new].sum()
        if share < max(least_share, self.negligible / 10):
            return None
        sample = found.sample.take(rows[is_new])
        # Relatives share coordinates, and a fit to a few values of one would have no width there.
        if min(len(np.unique(column)) for column in sample.points.T) < _FEWEST_VALUES:
            return None
        return Weighted(sample, shares[is_new] / share, log_mass + math.log(share))

    def _with_images(self, proposal: Proposal) -> Proposal:
        """With the swaps that take its newest part to where it does not yet go."""
        part = proposal.parts[-1]
        sample = part.sample.take(resamplers.systematic(self.rng, part.weights, 50)[0])
        for swap in self.swaps:
            images = Sample(sample.points[:, swap], sample.log_likelihoods)
            if np.mean(proposal.log_weights(images) > proposal.log_weights(sample) + 2) > 0.1:
                # A budget holds more than this back.
                self.likelihood.limit = max(self.likelihood.limit, self.likelihood.num_calls + 3)
                # The swap was found far from the posterior, where small terms may not have shown.
                errors = self.likelihood(images.points[:3]) - sample.log_likelihoods[:3]
                if np.abs(errors).max() < 1:
                    proposal = replace(proposal, group=generated_group(proposal.group, swap))
        return proposal

    def climb_from(self, proposal: Proposal, leads: Sample) -> Proposal:
        """With the peaks above the first few of `leads`."""
        return self.add_peaks(proposal, self.peaks_above(proposal, leads))

    def peaks_above(self, proposal: Proposal, leads: Sample) -> list[Weighted]:
        leads = leads.take(slice(_CANDIDATES_PER_LEAD * self.num_leads))
        if self.is_frugal and leads.size:
            summit = ascend(self.likelihood, leads.take(slice(1)), self.noise)
            is_high = summit.sample.log_likelihoods[0] > proposal.log_evidence - _DEEPEST_LEAD
            return sample_around(self.likelihood, summit, self.rng) if is_high else []
        return climb(self.likelihood, leads.best(leads.size), self.num_leads, self.rng)

    def add_peaks(self, proposal: Proposal, peaks: list[Weighted]) -> Proposal:
        for peak in sorted(peaks, key=lambda peak: -peak.log_mass):
            proposal = self.add(proposal, peak, _NEW_PEAK)
        return proposal

    def reopen(self, proposal: Proposal, known: Sample, ceiling: float) -> Proposal:
        """Climb from the dead ends among `known`, again and again while that adds mass."""
        leads = dead_ends(self.likelihood, known, ceiling)
        climbers = replace(self, num_leads=tuning.DEAD_END_LEADS)
        while leads.size:
            leads = cut_off(self.likelihood, leads, proposal.nearest(leads.points))
            first, leads = map(leads.take, np.split(np.arange(leads.size), [climbers.num_leads]))
            before, proposal = proposal, climbers.climb_from(proposal, first)
            if proposal.log_evidence < before.log_evidence + tuning.NEW_MASS / 3:
                break
        return proposal

    def follow(self, proposal: Proposal, known: Sample) -> Proposal:
        """Climb from the most neglected of `known`, again and again while that adds mass."""
        known = known.take(known.log_likelihoods > proposal.log_evidence - _DEEPEST_LEAD)
        known = known.take(slice(None, None, known.size * len(proposal.group) // _MOST_IMAGES + 1))
        while True:
            neglect = proposal.neglect(known)
            order = np.argsort(-neglect)[: np.count_nonzero(neglect > math.log(tuning.NEGLECT))]
            leads, known = map(known.take, np.split(order, [_CANDIDATES_PER_LEAD * self.num_leads]))
            if not leads.size:
                return proposal
            leads = beyond_a_valley(self.likelihood, leads, proposal.nearest(leads.points))
            before, proposal = proposal, self.climb_from(proposal, leads)
            if proposal.log_evidence < before.log_evidence + tuning.NEW_MASS / 3:
                return proposal


def pruned(proposal: Proposal, negligible: float) -> Proposal:
    """Without the parts that have less than that share of the evidence, but for the highest."""
    least = proposal.log_evidence + math.log(negligible)
    highest = max(proposal.parts, key=_height)
    kept = (part for part in proposal.parts if part.log_mass >= least or part is highest)
    return replace(proposal, parts=tuple(kept))


def _height(part: Part) -> float:
    return float(part.sample.log_likelihoods.max())
