"""The evidence and the posterior, read from the shells of a run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from sequince import backend, weights
from sequince.backend import Array
from sequince.errors import ResultError
from sequince.priors import Prior
from sequince.results import SMCResult
from sequince.storage import PathLike, read_tree, write_tree
from sequince_ns.schedules import METADATA_KEY
from sequince_ns.steps import StopReason

_FILE_KIND = "nested sampling result"


@dataclass(frozen=True)
class NestedSamplingLevel:
    """One shell: the particles with `lower_threshold < log L <= upper_threshold`."""

    index: int
    lower_threshold: float
    upper_threshold: float
    log_prior_volume: float
    """The prior mass above the lower threshold."""
    survival_fraction: float
    """The part of that mass which is above the upper threshold."""
    num_shell_particles: int
    num_survivors: int
    log_shell_expectation: float
    """The mean, over the mass above the lower threshold, of L inside the shell and 0 outside."""
    log_evidence_increment: float
    log_evidence: float
    """The evidence in this shell and the earlier ones."""
    terminal: bool
    particles: Any = field(default=None, repr=False, compare=False)
    """The shell's particles of nonzero likelihood, as a NumPy array, if they were stored."""
    log_likelihoods: Any = field(default=None, repr=False, compare=False)


class NestedSamplingSMCResult:
    """A view of an `SMCResult` from a nested-sampling pipeline.

    With `prior`, the run's particles are that prior's standard normal coordinates, and are mapped
    to parameters here.
    """

    def __init__(self, result: SMCResult, *, prior: Prior | None = None) -> None:
        if not isinstance(result, SMCResult) or METADATA_KEY not in result.context.metadata:
            raise ResultError("This is not the result of a nested-sampling pipeline.")
        self.smc_result = result
        self.names: tuple[str, ...] | None = None if prior is None else prior.names
        """The name of each column of the samples, if the prior gave them."""
        self._to_parameters = None if prior is None else prior.from_normal

    @property
    def log_evidence(self) -> float:
        """The sum over the shells so far. It leaves out the live particles unless `complete`."""
        return float(self._running_evidence[-1]) if self._shells else -math.inf

    @cached_property
    def log_evidence_error(self) -> float:
        """The standard error of `log_evidence`, estimated from this run alone."""
        if self.log_evidence == -math.inf:
            return math.inf
        return math.sqrt(_evidence_variance(self._records, self.log_evidence))

    @property
    def num_likelihood_calls(self) -> int:
        return self.smc_result.num_likelihood_calls

    @property
    def complete(self) -> bool:
        """Whether the last live particles have been added to the evidence."""
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        """Why the run ended, or None if it is only suspended.

        One of "evidence_tolerance", "schedule_exhausted", "no_survivors", "min_log_prior_volume".
        """
        reason = StopReason(int(self.smc_result.context.metadata[METADATA_KEY]["stop_reason"]))
        return None if reason is StopReason.RUNNING else reason.name.lower()

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.smc_result.warnings

    def posterior_samples(self) -> tuple[Array, Array]:
        """The particles of all the shells so far, and weights that sum to one."""
        if self._shells and "particles" not in self._shells[0]:
            raise ResultError("The run kept no samples. Run it with store_shell_particles=True.")
        if self.log_evidence == -math.inf:
            raise ResultError("No shell has any evidence yet. Resume the run.")
        shell_weights = weights.normalize(self._increments)
        sample_weights = np.concatenate(
            [
                share * np.exp(shell["log_shares"].astype(float))
                for share, shell in zip(shell_weights, self._shells, strict=True)
            ]
        )
        like = self.smc_result.state.particles
        samples = backend.asarray(np.concatenate(self._parameters), like)
        return samples, backend.asarray(sample_weights / sample_weights.sum(), like)

    def levels(self) -> list[NestedSamplingLevel]:
        return [
            NestedSamplingLevel(
                index=index,
                lower_threshold=float(shell["lower_threshold"]),
                upper_threshold=float(shell["upper_threshold"]),
                log_prior_volume=shell["log_prior_volume"],
                survival_fraction=math.exp(shell["log_survival"]),
                num_shell_particles=int(shell["size"]),
                num_survivors=shell["num_survivors"],
                log_shell_expectation=float(self._increments[index]) - shell["log_prior_volume"],
                log_evidence_increment=float(self._increments[index]),
                log_evidence=float(self._running_evidence[index]),
                terminal=shell["num_survivors"] == 0,
                particles=self._parameters[index].copy() if "particles" in shell else None,
                log_likelihoods=shell["log_likelihood"].copy() if "particles" in shell else None,
            )
            for index, shell in enumerate(self._shells)
        ]

    def summary(self) -> dict[str, Any]:
        """The headline figures, as plain Python values."""
        return {
            "log_evidence": self.log_evidence,
            "log_evidence_error": self.log_evidence_error,
            "complete": self.complete,
            "stop_reason": self.stop_reason,
            "num_levels": len(self._shells),
            "num_likelihood_calls": self.num_likelihood_calls,
            "warnings": " ".join(self.warnings) or None,
        }

    def save(self, path: PathLike) -> None:
        """Write one HDF5 file, which `load` reads without the prior or the likelihood."""
        is_mapped = self._to_parameters is not None or self.names is not None
        tree = {
            "run": self.smc_result.to_tree(with_outputs=True),
            "names": self.names,
            "parameters": self._parameters if is_mapped else None,
        }
        write_tree(path, _FILE_KIND, tree)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        tree = read_tree(path, _FILE_KIND)
        result = cls(SMCResult.from_tree(tree["run"]))
        result.names = tree["names"]
        if tree["parameters"] is not None:
            result._parameters = tree["parameters"]
        return result

    def __repr__(self) -> str:
        return (
            f"NestedSamplingSMCResult(log Z = {self.log_evidence:.3f} ± "
            f"{self.log_evidence_error:.3f}, {len(self._shells)} levels, "
            f"{self.num_likelihood_calls} likelihood calls, {self.stop_reason or 'incomplete'})"
        )

    @cached_property
    def _records(self) -> list[dict[str, Any]]:
        return backend.map_arrays(backend.to_numpy, list(self.smc_result.records("shell")))

    @cached_property
    def _shells(self) -> list[dict[str, Any]]:
        return [_compact(shell) for record in self._records for shell in _shells_of(record)]

    @cached_property
    def _increments(self) -> Any:
        return np.array([shell["log_evidence_increment"] for shell in self._shells], dtype=float)

    @cached_property
    def _running_evidence(self) -> Any:
        return np.logaddexp.accumulate(self._increments)

    @cached_property
    def _parameters(self) -> list[Any]:
        stored = [shell["particles"] for shell in self._shells if "particles" in shell]
        if self._to_parameters is None or not stored:
            return stored
        ends = np.cumsum([len(particles) for particles in stored])
        return np.split(self._to_parameters(np.concatenate(stored)), ends[:-1])


def _shells_of(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    log_volume, log_survival = float(record["log_prior_volume"]), float(record["log_survival"])
    yield record["shell"] | {
        "log_prior_volume": log_volume,
        "log_survival": log_survival,
        "num_survivors": int(record["num_survivors"]),
    }
    if "tail" in record and record["tail"]["valid"]:
        rest = {"log_survival": -math.inf, "num_survivors": 0}
        yield record["tail"] | rest | {"log_prior_volume": log_volume + log_survival}


def _compact(shell: dict[str, Any]) -> dict[str, Any]:
    if "mask" not in shell:
        return shell
    stored = ("particles", "log_likelihood", "log_shares")
    return shell | {name: shell[name][shell["mask"]] for name in stored}


def _evidence_variance(records: list[dict[str, Any]], log_evidence: float) -> float:
    """The variance of log Z, to first order.

    Each level estimates all the evidence from there on by a mean over its particles: a shell
    particle contributes its likelihood, and the survivors share the later evidence equally. With
    perfect mixing the errors of these means are independent, and their variances add. The sum is
    then scaled up by how much the genealogy says that the prior volumes exceed that ideal.
    """

    def fraction(shell: dict[str, Any]) -> float:
        return math.exp(float(shell["log_evidence_increment"]) - log_evidence)

    ideal, observed, expected, later = 0.0, 0.0, 0.0, 0.0
    variances = [0.0, *(float(record["log_volume_variance"]) for record in records)]
    for record, added in reversed(list(zip(records, np.diff(variances), strict=True))):
        size, survival = float(record["live_ess"]), math.exp(record["log_survival"])
        shells = list(_shells_of(record))
        squares = sum(fraction(shell) ** 2 * float(shell["sum_squared_shares"]) for shell in shells)
        if survival > 0:
            squares += later**2 / (survival * size)
        later += sum(map(fraction, shells))
        variance = max(squares - later**2 / size, 0.0)
        ideal += variance
        if survival > 0:
            observed += later**2 * added
            expected += later**2 * (1 - survival) / (survival * size)
    return ideal * (max(observed / expected, 1.0) if expected > 1e-12 else 1.0)
