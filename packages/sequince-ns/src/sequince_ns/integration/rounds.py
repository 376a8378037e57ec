"""The evidence that rounds of importance sampling add up to, and how far to trust it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sequince import weights
from sequince.arrays.backend import Array
from sequince.smc.context import StepContext

_WORST_TAIL_INDEX = 0.7
_NEGLIGIBLE_SHARE = 0.003
_TAIL_LENGTH = 300


def describe_round(log_weights: Array, size: int, credit: float) -> dict[str, Any]:
    """What is kept of `size` draws, of which those with no weight are left out."""
    log_weights = np.append(log_weights, np.full(size - len(log_weights), -math.inf))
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
    if len(excess) < 5 or (quartile := excess[len(excess) // 4]) <= 1e-200:
        return math.inf if len(excess) == 0 or excess[-1] > 0 else -math.inf
    grid = np.arange(30 + int(math.sqrt(len(excess)))) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = weights.normalize(len(excess) * (np.log(-rates / shapes) - shapes - 1)) @ rates
    return float(np.log1p(-rate * excess).mean())
