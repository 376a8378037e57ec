"""An evidence with its weighted posterior samples, and what can be worked out from those."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sequince import export
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError, ReliabilityWarning, ResultError
from sequince.plots import Curves
from sequince.results import Result
from sequince.statistics.samples import Samples
from sequince.weights import logsumexp, normalize
from sequince_ns.nested.shells import NestedSamplingLevel

LARGEST_GAP = 4.5
"""Two estimates further apart than this many combined standard errors disagree."""
_NEGLIGIBLE_NATS, _NEGLIGIBLE_SHARE = 1e3, 1e-3


class WeightedSamples(NamedTuple):
    """NumPy arrays with one row for each sample. The weights sum to one."""

    samples: Array
    weights: Array
    log_likelihoods: Array
    blobs: Array | None = None

    def __repr__(self) -> str:
        return "WeightedSamples({} samples of {} parameters)".format(*self.samples.shape)


class Estimate(Result):
    """An evidence with its posterior: one run, or several combined."""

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
        """1 / Σw², over the posterior's weights."""
        return float(1 / (self.posterior.weights @ self.posterior.weights))

    @property
    def information_gain(self) -> float:
        """The Kullback-Leibler divergence from the prior to the posterior, in nats."""
        posterior = self.posterior
        return float(
            posterior.weights @ (posterior.log_likelihoods.astype(float) - self.log_evidence)
        )

    def as_samples(self, *, partial: bool = False) -> Samples:
        samples, weights, log_likelihoods, blobs = self.posterior
        return Samples(
            samples,
            self.names,
            weights,
            statistics={"log_likelihood": log_likelihoods, "blobs": blobs},
            figures={
                "log_evidence": self.log_evidence,
                "log_evidence_error": self.log_evidence_error,
            },
        )

    def to_anesthetic(self, *, names: Any = None, shells: bool | None = None) -> Any:
        """The shells as `anesthetic.NestedSamples`, from which it finds its own evidence.

        With `shells=False` it is the weighted `posterior`, which has the larger effective size if
        the run was refined, as `anesthetic.Samples`. So it is by default, too, if the shells lack
        a mode that the scouts found.
        """
        if shells is None:
            shells = not any(map(_lacks_a_mode, self._single_runs()))
        if not shells:
            return export.to_anesthetic(self, names=names)
        runs = [_dead_points(run) for run in self._single_runs()]
        points, deaths, births = map(np.concatenate, zip(*runs, strict=True))
        contours = {"log_likelihood": deaths, "log_likelihood_birth": births}
        return export.to_anesthetic(Samples(points, self.names, statistics=contours), names=names)

    def run_curves(self) -> Curves:
        """Each shell's likelihood and share of the evidence, against how deep it lies."""
        rows: list[Any] = []
        for levels in (run.levels() for run in self._single_runs()):
            shares = normalize(np.array([level.log_evidence_increment for level in levels]))
            for level, share in zip(levels, shares, strict=True):
                kept = math.nan if level.terminal else level.survival_fraction
                rows.append((-level.log_prior_volume, level.lower_threshold, share, kept))
            rows.append((math.nan,) * 4)
        depth, *columns = np.array(rows).T
        columns[0] -= columns[0][np.isfinite(columns[0])].max(initial=-1e300)
        labels = (
            "log L threshold,\nfrom the highest",
            "share of\nthe evidence",
            "fraction\nthat survived",
        )
        return Curves("−log prior volume", depth, dict(zip(labels, columns, strict=True)))

    def _single_runs(self) -> list[Any]:
        if isinstance(self, CombinedResult):
            return [single for run in self.runs for single in run._single_runs()]
        return [self]


class BayesFactor(NamedTuple):
    """A difference of log evidences, with its standard error."""

    log_bayes_factor: float
    error: float

    def __str__(self) -> str:
        return f"log Bayes factor = {self.log_bayes_factor:.3f} ± {self.error:.3f}"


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


def _lacks_a_mode(run: Any) -> bool:
    metadata = {} if run.refinement is None else run.refinement.context.metadata
    scouted = np.asarray(metadata.get("scouted_log_masses", []))
    return bool((scouted > run.log_evidence + math.log(_NEGLIGIBLE_SHARE)).any())


def _dead_points(run: Any) -> tuple[Array, Array, Array]:
    """The shells as classic nested sampling: points, log likelihoods in order, and birth contours.

    Each shell is resampled to equal prior masses, and becomes a row of deaths. The live count is
    such that they shrink the volume as the level did, and births at the threshold make it up again.
    No particle has a birth contour of its own: they are dealt in order, and fix only those counts.
    """
    levels = run.levels()
    if not levels or not levels[-1].terminal or levels[-1].particles is None:
        raise ResultError("Only a finished run that stored its shells has a nested form.")
    _, weights, values = run.shells.posterior()
    floor = float(values.min()) - max(_NEGLIGIBLE_NATS, 1e-9 * abs(float(values.min())))
    by_level = np.split(weights, np.cumsum([len(level.particles) for level in levels])[:-1])
    parts, later, owed = [], 0, 0.0
    for level, shares in zip(levels[::-1], by_level[::-1], strict=True):
        points, deaths, masses = _whole_shell(level, shares, levels[-1].log_evidence, floor)
        count, survivors = 1 / (masses @ masses) if len(masses) else 0, 0
        if not level.terminal:
            # The live count cannot fall without deaths, so a level is thinned to fit the next.
            kept = level.survival_fraction
            survivors = round(min(count * kept / max(1 - kept, 1e-12), later)) if count else later
            # What rounding leaves of one level's shrinkage is made up in the next.
            owed -= math.log(kept)
            count = max(round((survivors + 1) * math.expm1(owed)), 0) if count else 0
            owed -= math.log1p(count / (survivors + 1))
        marks = (np.arange(round(count)) + 0.5) / max(round(count), 1)
        rows = np.searchsorted(np.cumsum(masses), marks)
        births = np.full(later - survivors, max(level.upper_threshold, floor))
        parts.append((points[rows], deaths[rows], births))
        later = survivors + len(rows)
    points, deaths, births = map(np.concatenate, zip(*reversed(parts), strict=True))
    return points, deaths, np.concatenate([np.full(later, -math.inf), births])


def _whole_shell(
    level: NestedSamplingLevel, shares: Array, log_evidence: float, floor: float
) -> tuple[Array, Array, Array]:
    """A shell's points in order, their log likelihoods, and their parts of its prior mass."""
    # Points of zero likelihood are not stored, yet their volume counts. NaN rows stand for them.
    order = np.argsort(level.log_likelihoods)
    unstored = max(level.num_shell_particles - len(order), 0), 0
    points = np.pad(level.particles[order], (unstored, (0, 0)), constant_values=np.nan)
    deaths = np.pad(level.log_likelihoods[order].astype(float), unstored, constant_values=floor)
    shares = np.pad(shares[order], unstored)
    # A posterior weight gives the prior mass unless it underflowed. The rest share what is left.
    known, masses = shares > 1e-290, np.zeros(len(shares))
    log_masses = np.log(shares[known]) + (log_evidence - deaths[known])
    masses[known] = np.exp(log_masses - level.log_prior_volume)
    masses[~known] = max(1 - level.survival_fraction - masses.sum(), 1e-300) / max(
        (~known).sum(), 1
    )
    return points, deaths, masses / masses.sum()
