"""Sharpening the evidence by importance sampling, once exploration has found the posterior.

Each round fits a proposal to all that is known so far, and weights fresh draws from it. A round's
mean weight is then an unbiased estimate of Z. Rounds are averaged with credits that are fixed
before their draws are made, so the average is unbiased too.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sequince import resamplers, weights
from sequince.backend import Array, Key
from sequince.context import StepContext
from sequince.state import ParticleState, Points
from sequince.steps.base import HostStep, StepResult, UseTarget, record
from sequince.targets import Posterior, Target
from sequince.transforms import Transform
from sequince_ns.importance_proposal import fit_proposal
from sequince_ns.shells import Shells

_FIRST_ROUND = 1500
_LARGEST_ROUND = 100_000
_GOOD_EFFICIENCY = 0.6
_WORST_TAIL_INDEX = 0.7
_NEGLIGIBLE_SHARE = 0.003
_TAIL_LENGTH = 300
_OUTSKIRTS_SHARE = 0.2
_FLATTENING = 0.3


@dataclass(frozen=True, eq=False)
class RefinementTarget(Posterior):
    def evidence_refusal(self, context: StepContext) -> str:
        return "This run is a stage of sequince_ns.sample. Read the result that sample returns."


@dataclass(frozen=True, eq=False)
class ImportanceRound(HostStep, UseTarget):
    """One round. The particles are a weighted pool of posterior points, to fit the proposal to."""

    transform: Transform
    precision: float
    effective_samples: int
    max_calls: int

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        # The pool's likelihoods came from exploration, which has counted them.
        state, prepared = super().initialize_functional_state_and_context(state, context)
        return state, prepared.replace(likelihood_calls=context.likelihood_calls)

    def initialize_functional_metadata(
        self, state: ParticleState, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        fresh: dict[str, Any] = {
            "components": None,
            # Shell particles are related to each other, and worth less than their weights suggest.
            "worth": 0.5 * float(state.ess),
            "efficiency": 0.0,
            "size": _FIRST_ROUND,
            "calls": 0,
            "rounds": [],
            "heaviest": [],
        }
        return {"refinement": fresh} | metadata

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        book = context.metadata["refinement"]
        shares = state.weights
        forward, inverse = self.transform.fit(state.particles, shares)
        doublings = 6 if book["components"] is None else int(book["efficiency"] < _GOOD_EFFICIENCY)
        outskirts = np.concatenate([context.metadata["outskirts"], *book["heaviest"]])
        position = np.ascontiguousarray(forward(np.concatenate([state.particles, outskirts]))[0].T)
        evenly = np.full(len(outskirts), _OUTSKIRTS_SHARE / len(outskirts))
        shares = np.concatenate([(1 - _OUTSKIRTS_SHARE) * shares, evenly])
        worth = min(book["worth"], float(state.ess))
        components, proposal = fit_proposal(
            position, shares, worth, book["components"], doublings, key
        )

        drawn = proposal.draw(key, book["size"])
        particles, log_volume = inverse(drawn.T)
        log_mass = self.target.prior_at(particles) + log_volume - proposal.log_density(drawn)
        # Far out in the fringe the prior underflows, and the likelihood is not worth a call.
        needed = log_mass > -700
        log_likelihood, calls = self.target.likelihood_at(particles, needed, context)
        log_weights = log_mass + log_likelihood
        kept = log_weights > -math.inf
        found = Points(particles[kept], self.target.prior_at(particles)[kept], log_likelihood[kept])

        # The first round has no earlier one to judge it by, and so counts for little.
        credit = book["size"] * (
            _precision_per_draw(book["efficiency"]) if book["rounds"] else 1e-3
        )
        this_round = _describe_round(log_weights, credit)
        rounds, calls_so_far = [*book["rounds"], this_round], book["calls"] + int(calls)
        state, worth = _pooled(state, book["worth"], found, log_weights[kept], key)
        size = self._next_size(Rounds(rounds), calls_so_far)
        num_heaviest = min(len(context.metadata["outskirts"]) // 2, book["size"] // 50)
        heaviest = found.particles[np.argsort(-log_weights[kept])[:num_heaviest]]
        after = {
            "components": components,
            "worth": worth,
            "efficiency": 1 / (1 + this_round["variance"] * book["size"]),
            "size": size,
            "calls": calls_so_far,
            "rounds": rounds,
            # The proposal is too thin where the weights are largest, so it is drawn that way.
            "heaviest": [*book["heaviest"][-2:], heaviest],
        }
        output = record(
            state,
            draws=found.particles,
            log_likelihood=found.log_likelihood,
            log_weights=log_weights[kept] + math.log(credit / book["size"]),
        )
        context = context.with_metadata(refinement=after).count_calls(calls)
        return state, context.request_stop(size == 0), key, output

    def _next_size(self, so_far: "Rounds", calls: int) -> int:
        """How many draws the next round should make; zero to stop."""
        drawn = sum(each["size"] for each in so_far.rounds)
        shortfall = max((so_far.error / self.precision) ** 2, self.effective_samples / so_far.ess)
        if so_far.has_heavy_tail or len(so_far.rounds) == 1:
            shortfall = max(shortfall, 2.0)
        # Draws outside the prior cost no calls, so the draws need a limit of their own.
        allowed = min(self.max_calls - calls, 10 * self.max_calls - drawn)
        if shortfall <= 1 or allowed < 2:
            return 0
        wanted = max(1.1 * (shortfall - 1) * drawn, _FIRST_ROUND)
        return int(min(wanted, 1.5 * drawn, _LARGEST_ROUND, allowed))

    def status(self, context: StepContext) -> dict[str, float]:
        so_far = Rounds.of(context)
        return {"log_evidence": so_far.log_evidence, "error": so_far.error}


def _precision_per_draw(efficiency: float) -> float:
    return efficiency / max(1 - efficiency, 0.05)


def _describe_round(log_weights: Array, credit: float) -> dict[str, Any]:
    size = len(log_weights)
    log_shares, log_total = weights.log_normalize(log_weights)
    shares = np.exp(log_shares)
    squares = float(shares @ shares) if log_total > -math.inf else 1.0
    return {
        "size": size,
        "credit": float(credit),
        "log_mean": float(log_total) - math.log(size),
        "variance": max(squares - 1 / size, 0.0),
        "largest_shares": np.sort(shares)[-_TAIL_LENGTH:],
    }


def _pooled(
    pool: ParticleState, worth: float, found: Points, log_weights: Array, key: Key
) -> tuple[ParticleState, float]:
    """The pool with a round's draws added, each part counting as much as it is worth."""
    if not len(log_weights):
        return pool, worth
    # Capping the weights keeps one lucky draw from taking over the fit.
    capped = np.minimum(weights.normalize(log_weights), len(log_weights) ** -0.5)
    added = float(capped.sum() ** 2 / (capped @ capped))
    shares = np.concatenate([pool.weights * worth, capped * (added / capped.sum())])
    points = Points(*map(np.concatenate, zip(pool.points, found, strict=True)))
    return _thinned(points, shares, pool.cache_owner, key), worth + added


def starting_pool(shells: Shells, target: Target, key: Key) -> tuple[ParticleState, dict[str, Any]]:
    """The state and metadata that the rounds start from.

    The outskirts are shell particles drawn with much flatter weights than the posterior's. Fitting
    to them as well covers the places that hold a percent of the evidence in a very different
    volume, such as the two ends of a funnel.
    """
    particles, shares, log_likelihoods = shells.posterior()
    points = Points(particles, target.prior_at(particles), log_likelihoods)
    pool = _thinned(points, shares, target, key)
    rows, _ = resamplers.systematic(key, shares**_FLATTENING, pool.num_particles // 2 + 1)
    return pool, {"outskirts": particles[rows]}


def _thinned(points: Points, shares: Array, owner: Any, key: Key) -> ParticleState:
    """As many of the weighted points as a fit has use for."""
    size = max(6000, 25 * points.particles.shape[1] ** 2)
    rows, counts = np.unique(resamplers.systematic(key, shares, size)[0], return_counts=True)
    state = ParticleState(points.particles[rows], np.log(counts))
    return state.with_points(Points(*(part[rows] for part in points))).replace(cache_owner=owner)


@dataclass(frozen=True)
class Rounds:
    """The estimate that the rounds so far add up to."""

    rounds: list[dict[str, Any]]

    @classmethod
    def of(cls, context: StepContext) -> "Rounds":
        return cls(context.metadata["refinement"]["rounds"])

    def _column(self, name: str) -> Array:
        return np.array([each[name] for each in self.rounds])

    @cached_property
    def _log_terms(self) -> Array:
        credits = self._column("credit")
        return self._column("log_mean") + np.log(credits / credits.sum())

    @property
    def log_evidence(self) -> float:
        return float(weights.logsumexp(self._log_terms))

    @property
    def error(self) -> float:
        variance = weights.normalize(self._log_terms) ** 2 @ self._column("variance")
        # A Pareto tail holds about this much beyond its largest draw, which no variance shows.
        index = min(max(self.tail_index, 0.0), 0.85)
        return math.sqrt(variance + (self._largest_shares[-1] * index / (1 - index)) ** 2)

    @property
    def ess(self) -> float:
        squares = self._column("variance") + 1 / self._column("size")
        return float(1 / (weights.normalize(self._log_terms) ** 2 @ squares))

    @cached_property
    def _largest_shares(self) -> Array:
        parts = zip(weights.normalize(self._log_terms), self.rounds, strict=True)
        return np.sort(np.concatenate([part * each["largest_shares"] for part, each in parts]))

    @cached_property
    def tail_index(self) -> float:
        length = min(_TAIL_LENGTH, int(3 * math.sqrt(self._column("size").sum())))
        return pareto_tail_index(self._largest_shares[-length:])

    @property
    def has_heavy_tail(self) -> bool:
        # Nearly equal weights can have any index, and then it does not matter.
        return bool(
            self._largest_shares[-1] > _NEGLIGIBLE_SHARE and self.tail_index > _WORST_TAIL_INDEX
        )


def pareto_tail_index(largest: Array) -> float:
    """The shape of a generalised Pareto law fitted to sorted values (Zhang and Stephens, 2009).

    Above 0.7, a mean of such values is unreliable at any practical sample size.
    """
    excess = largest[1:] - largest[0]
    if len(excess) < 5 or (quartile := excess[len(excess) // 4]) <= 0:
        return math.inf if len(excess) == 0 or excess[-1] > 0 else -math.inf
    grid = np.arange(30 + int(math.sqrt(len(excess)))) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = weights.normalize(len(excess) * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float(np.log1p(-rate * excess).mean())
