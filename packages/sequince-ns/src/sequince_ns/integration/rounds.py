"""The evidence that rounds of importance sampling add up to, and how far to trust it.

A round's mean weight is an unbiased estimate of Z. Rounds are averaged with credits that are fixed
before their draws are made, so a round that missed its heaviest weights gains no credit by that.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sequince import weights
from sequince.arrays.types import HostArray
from sequince_ns import tuning
from sequince_ns.integration.parts import Proposal
from sequince_ns.likelihood import Likelihood, Sample

_WORST_TAIL_INDEX = 0.7
_NEGLIGIBLE_SHARE = 0.003
_TAIL_LENGTH = 300
_LARGEST_ROUND = 100_000


@dataclass(frozen=True)
class Round:
    """Those of `size` draws whose likelihood is not zero."""

    draws: Sample
    log_weights: HostArray
    blobs: HostArray | None
    size: int
    credit: float

    @property
    def efficiency(self) -> float:
        """The effective sample size for each draw."""
        return (float(weights.ess(self.log_weights)) if self.draws.size else 1.0) / self.size

    def heavy_draws(self) -> Sample:
        """Those that hold so much of the round's weight that they may lie on an unknown peak."""
        if not self.draws.size:
            return self.draws
        least = max(tuning.NEGLECT / self.size, _NEGLIGIBLE_SHARE)
        return self.draws.take(weights.normalize(self.log_weights) > least)


class Goal(NamedTuple):
    precision: float
    effective_samples: int
    max_calls: float


@dataclass(frozen=True)
class Rounds:
    """The estimate from all the rounds since the proposal last gained a mode."""

    rounds: tuple[Round, ...] = ()

    @property
    def size(self) -> int:
        return sum(each.size for each in self.rounds)

    @property
    def has_draws(self) -> bool:
        return any(each.draws.size for each in self.rounds)

    @cached_property
    def _normalized(self) -> tuple[HostArray, HostArray]:
        total = sum(each.credit for each in self.rounds)
        scaled = [r.log_weights + math.log(r.credit / total / r.size) for r in self.rounds]
        log_shares, log_evidence = weights.log_normalize(np.concatenate(scaled))
        return np.exp(log_shares), log_evidence

    @property
    def shares(self) -> HostArray:
        """The weights of all the rounds' draws, which sum to one."""
        return self._normalized[0]

    @property
    def log_evidence(self) -> float:
        return float(self._normalized[1])

    @cached_property
    def error(self) -> float:
        ends = np.cumsum([each.draws.size for each in self.rounds])
        pairs = zip(np.split(self.shares, ends[:-1]), self.rounds, strict=True)
        variance = sum(max(w @ w - w.sum() ** 2 / each.size, 0.0) for w, each in pairs)
        # A Pareto tail holds about this much beyond its largest draw, which no variance shows.
        index = min(max(self.tail_index, 0.0), 0.85)
        return math.sqrt(variance + (self.shares.max() * index / (1 - index)) ** 2)

    @property
    def ess(self) -> float:
        return float(1 / (self.shares @ self.shares))

    @cached_property
    def tail_index(self) -> float:
        length = min(_TAIL_LENGTH, int(3 * math.sqrt(self.size)))
        return pareto_tail_index(np.sort(self.shares)[-length:])

    @property
    def has_heavy_tail(self) -> bool:
        # Nearly equal weights can have any index, and then it does not matter.
        return bool(self.shares.max() > _NEGLIGIBLE_SHARE and self.tail_index > _WORST_TAIL_INDEX)

    @property
    def information(self) -> float:
        values = np.concatenate([each.draws.log_likelihoods for each in self.rounds])
        return float(self.shares @ values) - self.log_evidence

    def shortfall(self, goal: Goal) -> float:
        """How many times the draws so far the goal needs."""
        least = 2.0 if self.has_heavy_tail or len(self.rounds) == 1 else 0.0
        return max((self.error / goal.precision) ** 2, goal.effective_samples / self.ess, least)

    def next_size(self, goal: Goal, calls_made: int, num_parts: int) -> int:
        """How many draws the next round should make; zero to stop."""
        first = tuning.FIRST_ROUND * math.sqrt(num_parts)
        # Draws outside the prior cost no calls, so the draws need a limit of their own.
        allowed = min(goal.max_calls - calls_made, 10 * goal.max_calls - self.size)
        if not self.has_draws:
            # The first round counts for little, so it must not use up a small budget.
            return int(max(min(first, allowed / 5), 0))
        shortfall = self.shortfall(goal)
        if shortfall <= 1 or allowed < max(goal.max_calls / 50, 2):
            return 0
        wanted = max(1.1 * (shortfall - 1) * self.size, first)
        return int(min(wanted, 1.5 * self.size, _LARGEST_ROUND, allowed))

    def extended(
        self, proposal: Proposal, likelihood: Likelihood, size: int, rng: np.random.Generator
    ) -> tuple["Rounds", Proposal]:
        """With one more round; and the proposal, once its parts have taken in their draws."""
        counts = rng.multinomial(size, proposal.shares)
        pairs = zip(proposal.parts, counts, strict=True)
        batches, own_log_masses = zip(
            *(part.draw(count, rng) for part, count in pairs), strict=True
        )
        labels = np.repeat(np.arange(len(batches)), [len(batch) for batch in batches])
        unpermuted = np.concatenate(batches)
        orders = proposal.group[rng.integers(len(proposal.group), size=len(labels))]
        points = np.take_along_axis(unpermuted, orders, axis=1)
        values, blobs = likelihood.with_blobs(points)
        kept = values > -math.inf
        draws, own = (Sample(each, values).take(kept) for each in (points, unpermuted))
        # No weight exceeds that under its own part alone. Mapping a draw back through very thin
        # warps loses digits, and could otherwise make one enormous.
        own_shares = proposal.shares[labels] / len(proposal.group)
        bounds = values + np.concatenate(own_log_masses) - np.log(own_shares)
        log_weights = np.minimum(proposal.log_weights(draws), bounds[kept])
        # The first round has no earlier one to judge it by, and so counts for little.
        efficiency = self.rounds[-1].efficiency if self.rounds else 1e-3
        credit = size * efficiency / max(1 - efficiency, 0.05)
        latest = Round(draws, log_weights, None if blobs is None else blobs[kept], size, credit)
        parts = (
            part.after(own.take(rows), log_weights[rows] - math.log(size), rng)
            for part, rows in zip(
                proposal.parts, labels[kept] == np.c_[: len(batches)], strict=True
            )
        )
        return Rounds((*self.rounds, latest)), replace(proposal, parts=tuple(parts))


def pareto_tail_index(largest: HostArray) -> float:
    """The shape of a generalised Pareto law fitted to sorted values (Zhang and Stephens, 2009).

    Above 0.7, a mean of such values is unreliable at any practical sample size.
    """
    excess = largest[1:] - largest[0]
    if len(excess) < 5 or (quartile := excess[len(excess) // 4]) <= 1e-200:
        return math.inf if len(excess) == 0 or excess[-1] > 0 else -math.inf
    grid = np.arange(30 + int(math.sqrt(len(excess)))) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = weights.normalize(len(excess) * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float(np.log1p(-rate * excess).mean())
