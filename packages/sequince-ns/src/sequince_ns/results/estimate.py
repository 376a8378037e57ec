"""An evidence with its weighted posterior samples, and what can be worked out from those."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from sequince import export
from sequince.arrays.types import Array
from sequince.errors import ResultError
from sequince.results import Curves, Result
from sequince.statistics.samples import Samples
from sequince.weights import normalize
from sequince_ns.nested.shells import NestedSamplingLevel, Shells
from sequince_ns.results.dead_points import dead_points
from sequince_ns.results.findings import WeightedSamples


class SingleRun(NamedTuple):
    shells: Shells
    levels: list[NestedSamplingLevel]
    shells_suffice: bool
    is_constrained: bool


class Estimate(Result):
    """An evidence with its posterior: one run, or several combined."""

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
    def _posterior(self) -> WeightedSamples: ...

    @property
    @abstractmethod
    def _runs(self) -> list["SingleRun"]: ...

    @property
    @abstractmethod
    def _annotations(self) -> dict[str, Any]: ...

    def _checked(self, partial: bool) -> WeightedSamples:
        if not (partial or self.complete):
            raise ResultError(
                "The run is suspended, so its samples do not yet follow the posterior. Resume it, "
                "or pass partial=True for the samples so far."
            )
        return self._posterior

    @property
    def posterior(self) -> WeightedSamples:
        """The weighted samples, with their log likelihoods and blobs."""
        return self._checked(partial=False)

    def posterior_samples(self, *, partial: bool = False) -> tuple[Array, Array]:
        """The samples, shape (n, d), and weights that sum to one."""
        posterior = self._checked(partial)
        return posterior.samples.copy(), posterior.weights.copy()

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
        samples, weights, log_likelihoods, blobs = self._checked(partial)
        return Samples(
            samples,
            self.names,
            weights,
            statistics={"log_likelihood": log_likelihoods, "blobs": blobs},
            figures={
                "log_evidence": self.log_evidence,
                "log_evidence_error": self.log_evidence_error,
            },
            annotations=self._annotations,
        )

    def to_anesthetic(
        self, *, names: Any = None, shells: bool | None = None, partial: bool = False
    ) -> Any:
        """The shells as `anesthetic.NestedSamples`, from which it finds its own evidence.

        With `shells=False` it is the weighted `posterior`, which has the larger effective size if
        the run was refined, as `anesthetic.Samples`. So it is by default, too, if the shells lack
        a mode or come from a rugged search.
        """
        if shells is None:
            shells = all(run.shells_suffice for run in self._runs)
        if not shells:
            return super().to_anesthetic(names=names, partial=partial)
        if any(run.is_constrained for run in self._runs):
            raise ResultError(
                "From the shells, anesthetic would find an evidence that is not normalised for "
                "the prior's constraint. Pass shells=False."
            )
        runs = [dead_points(run.shells, run.levels) for run in self._runs]
        points, deaths, births = map(np.concatenate, zip(*runs, strict=True))
        contours = {"log_likelihood": deaths, "log_likelihood_birth": births}
        return export.to_anesthetic(Samples(points, self.names, statistics=contours), names=names)

    def run_curves(self) -> Curves:
        """Each shell's likelihood and share of the evidence, against how deep it lies."""
        rows: list[Any] = []
        for levels in (run.levels for run in self._runs):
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
