"""Sharpening the evidence by importance sampling, once exploration has found the posterior.

Each round fits a proposal to all that is known so far, and weights fresh draws from it. A round's
mean weight is then an unbiased estimate of Z. Rounds are averaged with credits that are fixed
before their draws are made, so a round that missed its heaviest weights gains no credit by that.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sequince.arrays.backend import Array, Key
from sequince.model.priors import log_standard_normal
from sequince.model.transforms import Transform
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState, Points
from sequince.steps.base import StepResult, record
from sequince_ns.blobs import WithBlobs
from sequince_ns.integration.rounds import Rounds, describe_round
from sequince_ns.posterior_pool import pooled
from sequince_ns.proposal.clustering import Clusters, fit_proposal
from sequince_ns.proposal.importance_proposal import ImportanceProposal
from sequince_ns.stages import PosteriorStep

FEWEST_CALLS = 1000
"""With a smaller budget, the rounds could not show their own error or tail."""
_FIRST_ROUND = 1500
_LARGEST_ROUND = 100_000
_GOOD_EFFICIENCY = 0.6
_OUTSKIRTS_SHARE = 0.2
_PRIOR_REACH = 7.0
_REACH_BEYOND_KNOWN = 2.0
"""Both in standard deviations of the prior's normal coordinates."""


@dataclass(frozen=True, eq=False)
class ImportanceRound(PosteriorStep):
    """One round. The particles are a weighted pool of posterior points, to fit the proposal to."""

    transform: Transform
    precision: float
    effective_samples: int
    max_calls: int
    with_blobs: WithBlobs | None = field(default=None, compare=False)

    def initialize_functional_metadata(
        self, state: ParticleState, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        fresh: dict[str, Any] = {
            "clusters": None,
            # Shell particles are related to each other, and worth less than their weights suggest.
            "worth": 0.5 * float(state.ess),
            "efficiency": 0.0,
            # The first round counts for little, so it must not use up a small budget.
            "size": min(_FIRST_ROUND, self.max_calls // 4),
            "calls": 0,
            "rounds": [],
            "heaviest": [],
        }
        return {"refinement": fresh} | metadata

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        book = context.metadata["refinement"]
        size, outskirts = book["size"], context.metadata["outskirts"]
        proposal, clusters = self._fit(state, context)
        particles, log_masses = proposal.draw(size, key)
        is_near = _is_within_reach(particles, clusters["particles"])
        particles, log_masses = particles[is_near], log_masses[is_near]
        if self.with_blobs is None:
            log_likelihood, blobs = self.target.evaluate(particles, context)[0].log_likelihood, None
        else:
            log_likelihood, blobs = self.with_blobs(particles)
        calls, kept = len(particles), log_likelihood > -math.inf
        found = Points(particles[kept], log_standard_normal(particles[kept]), log_likelihood[kept])
        log_weights = log_masses[kept] + found.log_likelihood

        # The first round has no earlier one to judge it by, and so counts for little.
        credit = size * (_precision_per_draw(book["efficiency"]) if book["rounds"] else 1e-3)
        this_round = describe_round(log_weights, size, credit)
        rounds, calls_so_far = [*book["rounds"], this_round], book["calls"] + calls
        state, worth = pooled(state, book["worth"], found, log_weights, key)
        rows = np.argsort(-log_weights)[: min(len(outskirts[0]) // 2, size // 50)]
        after = {
            "clusters": clusters,
            "worth": worth,
            "efficiency": 1 / (1 + this_round["variance"] * size),
            "size": self._next_size(Rounds(rounds), calls_so_far),
            "calls": calls_so_far,
            "rounds": rounds,
            # The proposal is too thin where the weights are largest, so it is drawn that way.
            "heaviest": [*book["heaviest"][-2:], tuple(part[rows] for part in found)],
        }
        output = record(
            state,
            draws=found.particles,
            log_likelihood=found.log_likelihood,
            log_weights=log_weights + math.log(credit / size),
            blobs=blobs,
        )
        context = context.with_metadata(refinement=after).count_calls(calls)
        return state, context.request_stop(after["size"] == 0), key, output

    def _fit(
        self, pool: ParticleState, context: StepContext
    ) -> tuple[ImportanceProposal, Clusters]:
        book = context.metadata["refinement"]
        parts = zip(pool.points, context.metadata["outskirts"], *book["heaviest"], strict=True)
        points = Points(*map(np.concatenate, parts))
        count = len(points.particles) - pool.num_particles
        shares = np.append(
            (1 - _OUTSKIRTS_SHARE) * pool.weights, np.full(count, _OUTSKIRTS_SHARE / count)
        )
        later_depth = 0 if book["efficiency"] >= _GOOD_EFFICIENCY else 3
        return fit_proposal(
            self.transform,
            points.particles,
            points.log_prior + points.log_likelihood,
            shares,
            worth=min(book["worth"], float(pool.ess)),
            start=book["clusters"] or context.metadata["first_clusters"],
            depth=later_depth if book["rounds"] else 6,
        )

    def _next_size(self, so_far: Rounds, calls: int) -> int:
        """How many draws the next round should make; zero to stop."""
        drawn = sum(each["size"] for each in so_far.rounds)
        shortfall = max((so_far.error / self.precision) ** 2, self.effective_samples / so_far.ess)
        if so_far.has_heavy_tail or len(so_far.rounds) == 1:
            shortfall = max(shortfall, 2.0)
        # Draws outside the prior cost no calls, so the draws need a limit of their own.
        allowed = min(self.max_calls - calls, 10 * self.max_calls - drawn)
        if shortfall <= 1 or allowed < max(self.max_calls / 50, 2):
            return 0
        wanted = max(1.1 * (shortfall - 1) * drawn, _FIRST_ROUND)
        return int(min(wanted, 1.5 * drawn, _LARGEST_ROUND, allowed))

    def status(self, context: StepContext) -> dict[str, float]:
        so_far = Rounds.of(context)
        return {"log_evidence": so_far.log_evidence, "error": so_far.error}


def _is_within_reach(draws: Array, known: Array) -> Array:
    """False far out in the prior's tails, unless the posterior is known to come near.

    The fringe goes where there is no mass to speak of, and where a likelihood may well overflow or
    a prior transform round to its edge.
    """
    reach = np.maximum(np.abs(known).max(axis=0) + _REACH_BEYOND_KNOWN, _PRIOR_REACH)
    return (np.abs(draws) < reach).all(axis=1)


def _precision_per_draw(efficiency: float) -> float:
    """One over the relative variance of a weight, given the ESS for each draw."""
    return efficiency / max(1 - efficiency, 0.05)
