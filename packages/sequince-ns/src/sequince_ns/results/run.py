"""The result of one run of nested sampling."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sequince import read_checkpoint
from sequince.arrays import backend
from sequince.arrays.types import Array, HostArray
from sequince.errors import ResultError
from sequince.model.constraints import Share
from sequince.model.priors import Prior
from sequince.smc import SMCResult
from sequince.storage.files import PathLike, read_tree, write_tree
from sequince_ns.nested.schedules import METADATA_KEY
from sequince_ns.nested.shells import LARGEST_GAP, NestedSamplingLevel, Shells
from sequince_ns.nested.steps import StopReason
from sequince_ns.results.estimate import Estimate, SingleRun
from sequince_ns.results.findings import (
    FINDINGS,
    IN_NORMAL_COORDINATES,
    STATE,
    Findings,
    SearchReport,
    WeightedSamples,
)
from sequince_ns.results.format_1 import migrate_result, with_findings

_FILE_KIND = "nested sampling result"
_MOST_INFLATION = 4.0


class NestedSamplingSMCResult(Estimate):
    """The evidence and the posterior from `sample`, or from a nested-sampling pipeline.

    Args:
        result: The run of a pipeline, or what `sequince.read_checkpoint` returns.
        prior: For a checkpoint of `sample`, whose particles are the prior's normal coordinates.

    Examples:
        >>> import sequince_ns
        >>> from scipy import stats
        >>> result = sequince_ns.sample(lambda x: -0.5 * x[0] ** 2, {"a": stats.norm()}, seed=0)
        >>> round(result.log_evidence, 1), result.names, result.draws(5).shape
        (-0.3, ('a',), (5, 1))
        >>> result.save("result.h5")
        >>> sequince_ns.NestedSamplingSMCResult.load("result.h5").summary() == result.summary()
        True
    """

    def __init__(self, result: SMCResult, *, prior: Prior | None = None) -> None:
        if not isinstance(result, SMCResult) or METADATA_KEY not in result.context.metadata:
            raise ResultError("This is not the result of a nested-sampling pipeline.")
        self.smc_result, self.shells, self._prior = result, Shells(result), prior
        saved = result.context.metadata.get(FINDINGS)
        self._findings = None if saved is None else Findings.from_tree(saved)
        self._share = Share(*self._findings.share) if self._findings else Share()
        self.names = (prior or self._findings or result).names
        self.warnings = (self._findings or result).warnings

    @property
    def log_evidence(self) -> float:
        """By importance sampling if `sample` made any, and otherwise the sum over the shells."""
        return (self._findings or self.shells).log_evidence

    @property
    def log_evidence_error(self) -> float:
        """The standard error of `log_evidence`, from this run alone."""
        return self._findings.log_evidence_error if self._findings else self.shells.error

    @property
    def shell_log_evidence(self) -> float:
        """The sum over the shells so far. It leaves out the live particles unless `complete`."""
        return self.shells.log_evidence - self._share.log

    @property
    def shell_log_evidence_error(self) -> float:
        """The standard error of `shell_log_evidence`, which holds only if `mixed`."""
        return math.hypot(self.shells.error, self._share.error)

    @property
    def search(self) -> SearchReport | None:
        """The modes that `sample` found, and how thoroughly it searched for them."""
        return self._findings.search if self._findings else None

    @property
    def tail_index(self) -> float | None:
        """The Pareto shape of the largest importance weights. Above 0.7 is a heavy tail."""
        return self._findings.tail_index if self._findings else None

    @property
    def doubt(self) -> str | None:
        """That one of `warnings` which is about the importance sampling, if there is one."""
        return self._findings.doubt if self._findings else None

    @property
    def mixing_inflation(self) -> float:
        """The variance of the prior volumes over that with independent particles: 1 at best.

        It measures how alike the relatives of a particle still are after mutation, of any kind.
        """
        return self.shells.inflation

    @property
    def insertion_score(self) -> float:
        """How high the fresh draws of `sample` ranked among the survivors, in standard errors."""
        scores = self.smc_result.history("insertion_score")
        return sum(scores) / math.sqrt(max(len(scores), 1))

    @property
    def mixed(self) -> bool:
        """Whether the shells' new particles passed both tests, and no mutation was cut short."""
        return (
            self.mixing_inflation < _MOST_INFLATION
            and abs(self.insertion_score) < LARGEST_GAP
            and not any(self.smc_result.history("hit_sweep_limit"))
        )

    @property
    def num_likelihood_calls(self) -> int:
        """The number of points at which the likelihood was evaluated."""
        return (self._findings or self.smc_result).num_likelihood_calls

    @property
    def complete(self) -> bool:
        """Whether the run has ended, as opposed to being suspended or still under way."""
        found = self._findings
        is_under_way = found.is_partial if found else STATE in self.smc_result.context.metadata
        return self.stop_reason is not None and not is_under_way

    @property
    def stop_reason(self) -> str | None:
        """Why the shells ended, or None if they are only suspended.

        One of "evidence_tolerance", "schedule_exhausted", "no_survivors", "min_log_prior_volume".
        """
        reason = StopReason(int(self.smc_result.context.metadata[METADATA_KEY]["stop_reason"]))
        return None if reason is StopReason.RUNNING else reason.name.lower()

    @cached_property
    def _posterior(self) -> WeightedSamples:
        if self._findings and self._findings.posterior:
            return self._findings.posterior
        _, shares, log_likelihoods = self.shells.posterior()
        if self._shell_samples is None:
            raise ResultError(
                "This run came from sequince_ns.sample, so its particles are not yet parameters. "
                "Call sample again with the same checkpoint, or for the shells' samples use "
                "NestedSamplingSMCResult(sequince.read_checkpoint(path), prior=...)."
            )
        return WeightedSamples(self._shell_samples, shares, log_likelihoods)

    @cached_property
    def _shell_samples(self) -> HostArray | None:
        """The shells' particles as parameters, if they were stored and can be mapped."""
        if not self.shells.has_particles or self.shells.log_evidence == -math.inf:
            return None
        particles = self.shells.posterior()[0]
        if self._prior is not None:
            return np.asarray(self._prior.from_normal(particles))
        return None if IN_NORMAL_COORDINATES in self.smc_result.context.metadata else particles

    def posterior_samples(self, *, partial: bool = False) -> tuple[Array, Array]:
        """The samples, and weights that sum to one, in the particles' array library and dtype."""
        like = self.smc_result.state.particles
        samples, shares = super().posterior_samples(partial=partial)
        return backend.asarray(samples, like), backend.asarray(shares, like)

    def levels(self) -> list[NestedSamplingLevel]:
        """One record for each shell, from the lowest likelihood up."""
        # The shells measure volumes in the whole prior, of which a constraint keeps a share.
        shifted = "log_prior_volume", "log_evidence_increment", "log_evidence"
        return [
            replace(level, **{name: getattr(level, name) - self._share.log for name in shifted})
            for level in self.shells.levels(self._shell_samples)
        ]

    @property
    def _annotations(self) -> dict[str, Any]:
        return self._findings.annotations if self._findings else {}

    @property
    def _runs(self) -> list[SingleRun]:
        suffice = not self._findings or self._findings.shells_suffice
        return [SingleRun(self.shells, self.levels(), suffice, self._share.log < 0)]

    def summary(self) -> dict[str, Any]:
        """The headline figures, as plain Python values."""
        return {
            "log_evidence": self.log_evidence,
            "log_evidence_error": self.log_evidence_error,
            "shell_log_evidence": self.shell_log_evidence,
            "shell_log_evidence_error": self.shell_log_evidence_error,
            "complete": self.complete,
            "stop_reason": self.stop_reason,
            "mixed": self.mixed,
            "num_levels": len(self.shells),
            "num_likelihood_calls": self.num_likelihood_calls,
            "warnings": " ".join(self.warnings) or None,
        }

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file, which `load` reads without the prior or the likelihood."""
        write_tree(path, _FILE_KIND, self._to_tree())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote."""
        return cls._from_tree(read_tree(path, _FILE_KIND, migrate_result))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_tree, (self._to_tree(),)

    def _to_tree(self) -> dict[str, Any]:
        is_mapped = IN_NORMAL_COORDINATES in self.smc_result.context.metadata
        return {
            "run": self.smc_result.to_tree(with_outputs=True),
            "names": self.names,
            "shell_samples": self._shell_samples if is_mapped else None,
        }

    @classmethod
    def _from_tree(cls, tree: dict[str, Any]) -> Self:
        result = cls(SMCResult.from_tree(tree["run"]))
        result.names = tuple(map(str, tree["names"]))
        if tree["shell_samples"] is not None:
            result._shell_samples = tree["shell_samples"]
        return result

    def __repr__(self) -> str:
        return (
            f"NestedSamplingSMCResult(log Z = {self.log_evidence:.3f} ± "
            f"{self.log_evidence_error:.3f}, {self.num_likelihood_calls} likelihood calls"
            f"{', no full search' if self.search and not self.search.num_searches else ''}"
            f"{'' if self.complete else ', incomplete'}"
            f"{', see .warnings' if self.warnings else ''})"
        )


def open_checkpoint(path: PathLike) -> NestedSamplingSMCResult:
    """The result in a checkpoint folder of `sample`, or the result so far."""
    run = read_checkpoint(path)
    is_old = not {STATE, FINDINGS} & run.context.metadata.keys()
    return NestedSamplingSMCResult(with_findings(run, path) if is_old else run)
