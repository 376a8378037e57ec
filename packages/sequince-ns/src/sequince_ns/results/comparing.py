"""Comparing the evidences of two models, and combining runs of one."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, ReliabilityWarning, ResultError
from sequince.weights import logsumexp, normalize
from sequince_ns.nested.shells import LARGEST_GAP
from sequince_ns.results.estimate import Estimate, SingleRun
from sequince_ns.results.findings import WeightedSamples


class BayesFactor(NamedTuple):
    """A difference of log evidences, with its standard error.

    Examples:
        >>> from sequince_ns import BayesFactor
        >>> print(BayesFactor(2.5, 0.01))
        log Bayes factor = 2.500 ± 0.010
    """

    log_bayes_factor: float
    error: float

    def __str__(self) -> str:
        return f"log Bayes factor = {self.log_bayes_factor:.3f} ± {self.error:.3f}"


def bayes_factor(first: Estimate, second: Estimate) -> BayesFactor:
    """The log evidence of `first` minus that of `second`, for runs with different seeds.

    Examples:
        >>> from scipy import stats
        >>> from sequince_ns import bayes_factor, sample
        >>> narrow = sample(lambda x: -2 * x[0] ** 2, [stats.uniform(-5, 10)], seed=0)
        >>> wide = sample(lambda x: -2 * x[0] ** 2, [stats.uniform(-10, 20)], seed=1)
        >>> round(bayes_factor(narrow, wide).log_bayes_factor, 1)
        0.7
    """
    _require_complete([first, second])
    error = math.hypot(first.log_evidence_error, second.log_evidence_error)
    return BayesFactor(first.log_evidence - second.log_evidence, error)


@dataclass(frozen=True, repr=False)
class CombinedResult(Estimate):
    """Independent runs of one model, each counted by the inverse of its variance.

    Examples:
        >>> from scipy import stats
        >>> from sequince_ns import combine, sample
        >>> both = combine([sample(lambda x: -x @ x, [stats.norm()], seed=s) for s in (0, 1)])
        >>> len(both.runs), both.disagreement < 4
        (2, True)
    """

    runs: tuple[Estimate, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.runs[0].names

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Those of the runs, and one more if the runs disagree."""
        own = (
            f"The runs differ by {self.disagreement:.1f} times their error bars. Some may have "
            "missed a mode, or they are not of the same model."
        )
        inherited = dict.fromkeys(warning for run in self.runs for warning in run.warnings)
        return (*inherited, own) if self.disagreement > LARGEST_GAP else tuple(inherited)

    @property
    def _runs(self) -> list[SingleRun]:
        return [single for run in self.runs for single in run._runs]

    @property
    def _annotations(self) -> dict[str, Any]:
        return self.runs[0]._annotations

    @property
    def complete(self) -> bool:
        return True

    @property
    def _estimates(self) -> tuple[HostArray, HostArray]:
        values, errors = np.array([(r.log_evidence, r.log_evidence_error) for r in self.runs]).T
        return values, np.maximum(errors, 1e-12) ** -2

    @property
    def _log_terms(self) -> HostArray:
        values, precisions = self._estimates
        return values + np.log(precisions / precisions.sum())

    @property
    def log_evidence(self) -> float:
        return float(logsumexp(self._log_terms))

    @property
    def disagreement(self) -> float:
        """The root mean square of the runs' deviations, in their own standard errors."""
        values, precisions = self._estimates
        deviations = values - np.average(values, weights=precisions)
        return math.sqrt(precisions @ deviations**2 / max(len(values) - 1, 1))

    @property
    def log_evidence_error(self) -> float:
        return max(self.disagreement, 1.0) / math.sqrt(self._estimates[1].sum())

    @cached_property
    def _posterior(self) -> WeightedSamples:
        parts = [
            run.posterior._replace(weights=share * run.posterior.weights)
            for run, share in zip(self.runs, normalize(self._log_terms), strict=True)
        ]
        columns = zip(*parts, strict=True)
        return WeightedSamples._make(
            None if any(p is None for p in c) else np.concatenate(c) for c in columns
        )

    def __repr__(self) -> str:
        estimate = f"{self.log_evidence:.3f} ± {self.log_evidence_error:.3f}"
        return f"CombinedResult(log Z = {estimate}, {len(self.runs)} runs)"


def combine(runs: Sequence[Estimate]) -> CombinedResult:
    """Merge runs of one model that had different seeds. Their scatter can widen the error bar.

    Examples:
        >>> from scipy import stats
        >>> from sequince_ns import combine, sample
        >>> runs = [sample(lambda x: -0.5 * x @ x, [stats.norm()], seed=seed) for seed in (0, 1)]
        >>> round(combine(runs).log_evidence, 1)
        -0.3
    """
    combined = CombinedResult(tuple(runs))
    _require_complete(combined.runs)
    if len({run.names for run in combined.runs}) != 1:
        raise ArgumentError("combine takes one or more runs that have the same parameters.")
    estimates = [
        (run.log_evidence, run.log_evidence_error)
        for run in combined.runs
        if run.log_evidence_error > 1e-6
    ]
    if len(set(estimates)) < len(estimates):
        raise ArgumentError("Two of the runs are identical. Give each run a seed of its own.")
    if combined.disagreement > LARGEST_GAP:
        warnings.warn(combined.warnings[-1], ReliabilityWarning, stacklevel=2)
    return combined


def _require_complete(runs: Sequence[Estimate]) -> None:
    for run in runs:
        if not isinstance(run, Estimate):
            raise ArgumentError(f"Expected a nested-sampling result; got {type(run).__name__}.")
        if not run.complete:
            raise ResultError("A suspended run lacks part of its evidence. Resume it first.")
