"""An evidence with its weighted posterior samples, and what can be worked out from those."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sequince import random, resamplers
from sequince.arguments import require_count, require_memory
from sequince.backend import Array
from sequince.errors import ArgumentError, ReliabilityWarning, ResultError
from sequince.weights import logsumexp, normalize

LARGEST_GAP = 4.5
"""Two estimates further apart than this many combined standard errors disagree."""


class WeightedSamples(NamedTuple):
    """NumPy arrays with one row for each sample. The weights sum to one."""

    samples: Array
    weights: Array
    log_likelihoods: Array
    blobs: Array | None = None


class Estimate(ABC):
    names: tuple[str, ...] | None
    """The name of each column of the samples, if the prior gave them."""

    @property
    @abstractmethod
    def log_evidence(self) -> float: ...

    @property
    @abstractmethod
    def log_evidence_error(self) -> float: ...

    @property
    @abstractmethod
    def complete(self) -> bool: ...

    @property
    @abstractmethod
    def posterior(self) -> WeightedSamples: ...

    def posterior_samples(self) -> tuple[Array, Array]:
        """The samples, and weights that sum to one."""
        return self.posterior.samples.copy(), self.posterior.weights.copy()

    @property
    def effective_sample_size(self) -> float:
        return float(1 / (self.posterior.weights @ self.posterior.weights))

    @property
    def information_gain(self) -> float:
        """The Kullback-Leibler divergence from the prior to the posterior, in nats."""
        posterior = self.posterior
        return float(
            posterior.weights @ (posterior.log_likelihoods.astype(float) - self.log_evidence)
        )

    def draws(self, size: int | None = None, *, seed: Any = 0) -> Array:
        """Equally weighted samples in random order; by default, the effective sample size."""
        size = int(self.effective_sample_size) if size is None else require_count("size", size)
        require_memory(
            8 * size * (self.posterior.samples.shape[1] + 2), f"{size:,} draws", "Ask for fewer."
        )
        generator = np.random.default_rng(random.as_seed(seed, "seed"))
        rows, _ = resamplers.systematic(generator, self.posterior.weights, size)
        return self.posterior.samples[generator.permutation(rows)]

    def table(self) -> str:
        """The mean, standard deviation and quantiles of each parameter, as text."""
        samples, weights = self.posterior.samples.astype(float), self.posterior.weights
        means = weights @ samples
        spreads = np.sqrt(weights @ (samples - means) ** 2)
        quantiles = np.quantile(
            samples, [0.025, 0.5, 0.975], axis=0, weights=weights, method="inverted_cdf"
        )
        names = self.names or [f"x{index}" for index in range(len(means))]
        rows = [["", "mean", "sd", "2.5%", "median", "97.5%"]]
        for name, mean, spread, points in zip(names, means, spreads, quantiles.T, strict=True):
            # Enough digits to show three of the standard deviation, however far it is from zero.
            digits = 3 + int(np.clip(np.log10(max(abs(mean) / (spread or math.inf), 1)) + 1, 0, 14))
            rows.append(
                [name, f"{mean:.{digits}g}", f"{spread:.3g}", *(f"{p:.{digits}g}" for p in points)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


class BayesFactor(NamedTuple):
    log_bayes_factor: float
    error: float


def bayes_factor(first: Estimate, second: Estimate) -> BayesFactor:
    """The log evidence of `first` minus that of `second`, for runs with different seeds."""
    _require_complete([first, second])
    error = math.hypot(first.log_evidence_error, second.log_evidence_error)
    return BayesFactor(first.log_evidence - second.log_evidence, error)


@dataclass(frozen=True, repr=False)
class CombinedResult(Estimate):
    """Independent runs of one model, each counted by the inverse of its variance."""

    runs: tuple[Estimate, ...]

    @property
    def names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.runs[0].names

    @property
    def complete(self) -> bool:
        return True

    @property
    def _estimates(self) -> tuple[Array, Array]:
        values, errors = np.array([(r.log_evidence, r.log_evidence_error) for r in self.runs]).T
        return values, np.maximum(errors, 1e-12) ** -2

    @property
    def _log_terms(self) -> Array:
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

    @property
    def posterior(self) -> WeightedSamples:
        parts = [
            run.posterior._replace(weights=share * run.posterior.weights)
            for run, share in zip(self.runs, normalize(self._log_terms), strict=True)
        ]
        columns = zip(*parts, strict=True)
        return WeightedSamples(
            *(None if any(p is None for p in c) else np.concatenate(c) for c in columns)
        )

    def __repr__(self) -> str:
        estimate = f"{self.log_evidence:.3f} ± {self.log_evidence_error:.3f}"
        return f"CombinedResult(log Z = {estimate}, {len(self.runs)} runs)"


def combine(runs: Sequence[Estimate]) -> CombinedResult:
    """Merge runs of one model that had different seeds. Their scatter can widen the error bar."""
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
        warnings.warn(
            f"The runs differ by {combined.disagreement:.1f} times their error bars. Some may have "
            "missed a mode, or they are not of the same model.",
            ReliabilityWarning,
            stacklevel=2,
        )
    return combined


def _require_complete(runs: Sequence[Estimate]) -> None:
    for run in runs:
        if not isinstance(run, Estimate):
            raise ArgumentError(f"Expected a nested-sampling result; got {type(run).__name__}.")
        if not run.complete:
            raise ResultError("A suspended run lacks part of its evidence. Resume it first.")
