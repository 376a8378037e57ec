"""Replacing the particles that a level discards, in about one likelihood call for each.

Chains have to move every particle several times. Here the survivors stay, and fresh points come
from a proposal q fitted to them. A draw is kept with probability min(1, w/c), where w is the prior
over q, before the likelihood is called. That leaves it the weight max(w, c): inside the region
where q is ample the draws follow the prior exactly, and outside it the weights make up for q.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays.types import Array, HostArray, Key
from sequince.model.transforms import Transform
from sequince.proposals import mixture as mixtures
from sequince.smc import ParticleState, Points, StepContext, current_target
from sequince.statistics import resamplers
from sequince.steps.base import HostStep, StepResult, normalize_weights, record
from sequince.steps.mutation import REMAINING_IMPORTANCE, Mutation
from sequince.steps.resampling import Resample
from sequince_ns import tuning
from sequince_ns.likelihood import Sample
from sequince_ns.nested.steps import SurvivorWeighting
from sequince_ns.proposal.distribution import ImportanceProposal
from sequince_ns.proposal.fitting import Clusters, fit_proposal
from sequince_ns.proposal.surrogate import fit_surrogate

_AMPLE = 0.75
"""The share of the survivors at which w is below c."""
_GOOD_EFFICIENCY = 0.4
_WORST_EFFICIENCY = 0.02
"""The effective particles gained for a likelihood call, below which chains are no dearer."""
_ENOUGH = 0.7
"""The share of the wanted effective particles that a level settles for."""
_FEWEST_CALLS, _MOST_CALLS = 0.5, 20
"""A level's budget for each particle, when none and when all of the evidence remains."""
_MOST_DRAWS_PER_CALL = 40
_POINTS_PER_ENTRY = 2
_NEARLY_DONE = 0.1
"""A share of the evidence that may be left to few particles."""
SPARSE = 0.25
"""A population with less than this part of its size is too sparse to go on."""
FOUND_RUGGED = "found_rugged"
"""An entry of the metadata, which ends the search."""


class _Fresh(NamedTuple):
    points: Points
    log_weights: HostArray
    ess: float
    calls: int


@dataclass(frozen=True, eq=False)
class Replenish(HostStep):
    """Brings the effective size back to `size`. Where draws cannot, it resamples and mutates.

    If `tapers`, the last levels, which hold little of the evidence, get fewer calls and may let the
    population dwindle.
    """

    size: int
    transform: Transform
    mutation: Mutation
    tapers: bool
    scan: Callable[[Sample, np.random.Generator], tuple[bool, int]] = field(compare=False)
    """Whether the likelihood is rugged among some particles, and the calls that it took to tell."""

    def initialize_functional_metadata(
        self, state: ParticleState, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        return {"replenishing": {"clusters": None, "efficiency": _GOOD_EFFICIENCY}} | metadata

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        assert isinstance(key, np.random.Generator)
        level, nearby = Sample.of(state), self._discarded(state, context, key)
        state, context = _survivors(state, context, key)
        book, ess = context.metadata["replenishing"], float(state.ess)
        remaining = float(context.metadata[REMAINING_IMPORTANCE]) if self.tapers else 1.0
        # The next fit then has fewer points, which must still be ample for its components.
        num_fitted = 1 if book["clusters"] is None else len(np.unique(book["clusters"]["labels"]))
        has_room = tuning.REFILL_TO * self.size / 4 > _POINTS_PER_ENTRY * num_fitted * state.ndim**2
        alternates = has_room and remaining > 3 * _NEARLY_DONE
        if alternates and ess > tuning.REFILL_BELOW * self.size:
            return state, context, key, None
        order, shares = map(
            np.asarray, mixtures.favour_best(state.weights, state.log_likelihood, state.ndim)
        )
        particles = np.asarray(state.particles)[order]
        proposal, clusters = fit_proposal(
            self.transform,
            particles,
            np.asarray(state.log_prior)[order],
            shares,
            ess=min(ess, 1 / (shares @ shares)),
            start=book["clusters"] and Clusters(*book["clusters"].values()),
            depth=_split_depth(book["efficiency"], int(context.step_index)),
            nearby=nearby,
        )
        log_floor = np.quantile(
            proposal.log_masses(particles), _AMPLE, weights=shares, method="inverted_cdf"
        )
        surrogate = fit_surrogate(
            proposal.bijection, level.points, level.log_likelihoods, state.num_particles
        )
        proposal = replace(proposal, surrogate=surrogate)
        wanted = max(self.size * (tuning.REFILL_TO if alternates else 1) - ess, self.size / 4)
        # A level's error reaches the evidence in proportion to the share that remains.
        budget = self.size * (_FEWEST_CALLS + _MOST_CALLS * remaining**2)
        fresh = self._draw(proposal, log_floor, wanted, budget, context, key)
        efficiency = fresh.ess / max(fresh.calls, 1)
        book = {"clusters": clusters._asdict(), "efficiency": max(efficiency, _WORST_EFFICIENCY)}
        context = context.count_calls(fresh.calls).with_metadata(replenishing=book)

        is_short = fresh.ess < _ENOUGH * wanted
        if is_short and not self._may_dwindle(ess + fresh.ess, remaining):
            # Chains would take millions of calls to mix among many peaks.
            is_rugged, calls = self.scan(Sample.of(state), key)
            context = context.count_calls(calls).with_metadata(**{FOUND_RUGGED: is_rugged})
            if is_rugged:
                return state, context, key, None
            state, context, key, _ = Resample(num_particles=self.size)(state, context, key)
            return self.mutation(state, context, key)
        if not fresh.ess:
            return state, context, key, None
        output = record(
            state, efficiency=efficiency, insertion_score=_insertion_score(state, fresh)
        )
        # A share that followed the draws' own ESS would slight the ones with heavy weights.
        log_share = math.log((fresh.ess if is_short else wanted) / ess)
        added = weights.log_normalize(fresh.log_weights)[0] + log_share
        points = Points(*map(np.concatenate, zip(state.points, fresh.points, strict=True)))
        state = _population(points, np.concatenate([state.log_weights, added]), state)
        return state, context, key, output | {"ess": state.ess}

    def _may_dwindle(self, ess: float, remaining: float) -> bool:
        """Whether `ess` particles will do for the `remaining` share of the evidence."""
        is_sparse = ess < SPARSE * self.size
        return remaining <= _NEARLY_DONE or (remaining < 3 * _NEARLY_DONE and not is_sparse)

    def _discarded(self, state: ParticleState, context: StepContext, key: Key) -> HostArray | None:
        """Some of the level's shell. Above ten dimensions it has nearly the survivors' shape.

        A fit to the survivors alone is then too narrow in some directions, and the weights that
        should make up for it are too rare. That put log Z half a nat high in 30 dimensions.
        """
        count = int(self.size / 2 * min(state.ndim / 10 - 1, 1))
        if count <= 0 or context.step_index == 0:
            return None
        is_out = current_target(context, self).log_density(state.points, context) == -math.inf
        rows, _ = resamplers.systematic(key, state.weights * is_out, count)
        return np.asarray(state.particles)[np.unique(rows)]

    def _draw(
        self,
        proposal: ImportanceProposal,
        log_floor: float,
        wanted: float,
        budget: float,
        context: StepContext,
        key: np.random.Generator,
    ) -> _Fresh:
        """Draws inside the constraint, until they are worth about `wanted` or cost `budget`."""
        target = current_target(context, self)
        efficiency = context.metadata["replenishing"]["efficiency"]
        batches, calls, ess = [], 0, 0.0
        while True:
            count = min((wanted - ess) / efficiency, max(2 * self.size, calls), budget - calls)
            particles, log_masses = _thinned_draws(proposal, log_floor, math.ceil(count), key)
            points, used = target.evaluate(particles, context)
            inside = target.log_density(points, context) > -math.inf
            # One lucky draw should guide the next fit, but not take over the population.
            capped = np.minimum(log_masses, log_floor + math.log(self.size / 10 + 10))
            batches.append([part[inside] for part in (*points, capped)])
            *found, log_weights = map(np.concatenate, zip(*batches, strict=True))
            calls += int(used)
            ess = float(weights.ess(log_weights)) if len(log_weights) else 0.0
            efficiency = ess / calls if len(particles) >= count else 0.0
            if ess >= _ENOUGH * wanted or calls >= budget or efficiency < _WORST_EFFICIENCY:
                return _Fresh(Points(*found), log_weights, ess, calls)


def _split_depth(efficiency: float, level: int) -> int:
    """Trying to cut the components costs more than fitting them, so a good fit is seldom tried."""
    return 6 if efficiency <= _GOOD_EFFICIENCY else int(level % 3 == 0)


def _thinned_draws(
    proposal: ImportanceProposal, log_floor: float, count: int, key: np.random.Generator
) -> tuple[HostArray, HostArray]:
    """`count` particles and their log weights, or fewer if hardly any draws are kept."""
    batches, drawn, kept = [], 0, 0
    while kept < count and drawn < _MOST_DRAWS_PER_CALL * count:
        size = min(int(1.1 * (count - kept) * (drawn + 1) / (kept + 1)) + 50, 4 * count + 50)
        particles, log_masses = proposal.draw(size, key)
        rows = np.flatnonzero(-key.standard_exponential(len(particles)) < log_masses - log_floor)
        batches.append((particles[rows], np.maximum(log_masses[rows], log_floor)))
        drawn, kept = drawn + size, kept + len(rows)
    particles, log_weights = map(np.concatenate, zip(*batches, strict=True))
    return particles[:count], log_weights[:count]


def _insertion_score(survivors: ParticleState, fresh: _Fresh) -> float:
    """The draws' mean rank among the survivors, in standard errors above the middle."""
    order = np.argsort(survivors.log_likelihood)
    below = np.append(0, np.cumsum(survivors.weights[order]))
    known, new = survivors.log_likelihood[order], fresh.points.log_likelihood
    ranks = (below[np.searchsorted(known, new)] + below[np.searchsorted(known, new, "right")]) / 2
    variance = (1 / survivors.ess + 1 / fresh.ess) / 12
    return float((weights.normalize(fresh.log_weights) @ ranks - 0.5) / math.sqrt(variance))


def _survivors(
    state: ParticleState, context: StepContext, key: Key
) -> tuple[ParticleState, StepContext]:
    """The particles above the threshold, with the loss of volume and its variance booked."""
    alive, context = normalize_weights(*SurvivorWeighting()(state, context, key)[:2])
    change = alive.weights - state.weights
    variance = context.log_normalizer_variance + change @ change
    alive = alive.take(np.flatnonzero(alive.log_weights > -math.inf))
    survivors = _population(alive.points, alive.log_weights, alive)
    return survivors, context.replace(log_normalizer_variance=variance)


def _population(points: Points, log_weights: Array, like: ParticleState) -> ParticleState:
    state = ParticleState(points.particles, log_weights).with_points(points)
    return state.replace(cache_owner=like.cache_owner, metadata=like.metadata)
