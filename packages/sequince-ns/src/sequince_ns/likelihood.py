"""The user's likelihood, as every part of `sample` calls it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.types import Array, HostArray
from sequince.model.constraints import Share, where_allowed
from sequince.model.evaluation import BatchEvaluator, Evaluated, join
from sequince.model.priors import Prior, log_standard_normal
from sequince.smc import ParticleState
from sequince.storage.journal import CallJournal
from sequince.storage.rechecking import keep_outside

_PRIOR_REACH, _REACH_BEYOND_KNOWN = 7.0, 2.0
"""Both in standard deviations of the prior's normal coordinates."""


class Sample(NamedTuple):
    """Points in the prior's standard normal coordinates, with their log likelihoods."""

    points: HostArray
    log_likelihoods: HostArray

    @classmethod
    def of(cls, state: ParticleState) -> "Sample":
        return cls(np.asarray(state.particles), np.asarray(state.log_likelihood))

    @property
    def log_posteriors(self) -> HostArray:
        return np.asarray(log_standard_normal(self.points)) + self.log_likelihoods

    @property
    def size(self) -> int:
        return len(self.log_likelihoods)

    @property
    def num_above_floor(self) -> int:
        return int(np.count_nonzero(self.log_likelihoods > self.log_likelihoods.min()))

    def take(self, rows: HostArray | slice) -> "Sample":
        return Sample(self.points[rows], self.log_likelihoods[rows])

    def best(self, count: int = 1) -> "Sample":
        return self.take(np.argsort(-self.log_likelihoods)[:count])


class Weighted(NamedTuple):
    """A rough sample of one part of the posterior, and the log evidence in that part."""

    sample: Sample
    weights: HostArray
    log_mass: float


def joined(*parts: Sample) -> Sample:
    return Sample(*map(np.concatenate, zip(*parts, strict=True)))


def within_reach(points: HostArray, known: HostArray) -> HostArray:
    """False far out in the prior's tails, unless the `known` points of the posterior come near.

    There is no mass to speak of there, and a likelihood may well overflow, so it is not called.
    """
    reach = np.maximum(np.abs(known).max(axis=0) + _REACH_BEYOND_KNOWN, _PRIOR_REACH)
    return np.asarray((np.abs(points) < reach).all(axis=-1))


class OutOfCalls(BaseException):
    """A batch would pass the limit, and was not begun. The stage keeps what it has so far."""


@dataclass(eq=False)
class Likelihood:
    """A function of the prior's standard normal coordinates, which counts its calls.

    In these coordinates a prior needs no density or inverse, so discrete parameters and transforms
    of the unit cube work like any other.
    """

    evaluator: BatchEvaluator
    prior: Prior
    share: Share = field(default_factory=Share)
    """What the prior's constraint leaves. The evidence is divided by it only in the findings."""
    annotations: dict[str, Any] = field(default_factory=dict)
    """For the result's `Samples`."""
    report: Callable[[int], object] = lambda calls: None
    """It is given the number of calls, as they are made."""
    at_rest: Callable[[], object] = lambda: None
    """It is called whenever the journal has new calls, and may stop the run."""
    journal: CallJournal | None = None
    outside: HostArray | None = None
    """With a journal: some points of zero likelihood, for a resumed run to check."""
    num_calls: int = 0
    num_spared: int = 0
    """The points that the prior's constraint forbade. They cost no call."""
    limit: float = math.inf

    def __call__(self, points: Array) -> HostArray:
        """Shape (..., d) to shape (...)."""
        points = np.asarray(points)
        return self.with_blobs(points.reshape(-1, self.prior.ndim))[0].reshape(points.shape[:-1])

    @property
    def calls_left(self) -> float:
        return self.limit - self.num_calls

    def require_calls(self, count: int) -> None:
        if count > self.calls_left:
            raise OutOfCalls

    def count(self, calls: int) -> None:
        self.num_calls += calls
        self.report(calls)

    def at(self, points: HostArray) -> Sample:
        return Sample(points, self(points))

    def parameters(self, points: HostArray) -> HostArray:
        return np.asarray(self.prior.from_normal(points))

    def with_blobs(self, points: HostArray) -> tuple[HostArray, HostArray | None]:
        if not len(points):
            return np.empty(0), None
        before, constraint = self.num_calls, self.prior.constraint
        values, blobs = where_allowed(constraint, self._counted, self.parameters(points))
        self.num_spared += len(points) - (self.num_calls - before)
        if self.journal is not None:
            self.outside = keep_outside(self.outside, points, values)
        return values, blobs

    def _counted(self, parameters: HostArray) -> Evaluated:
        self.require_calls(len(parameters))
        pieces = []
        if self.journal is None:
            made: Iterable[tuple[Evaluated, bool]] = (
                (piece, False) for piece in self.evaluator.pieces(parameters)
            )
        else:
            made = self.journal.pieces(self.evaluator, parameters)
        for piece, is_recorded in made:
            pieces.append(piece)
            if piece.blobs is not None:
                join([pieces[0], piece])  # Blobs of unlike shapes are refused at once.
            self.count(len(piece.values))
            if is_recorded:
                self.at_rest()
        return join(pieces)
