"""The result of nested sampling."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.backend import Array
from sequince.errors import ResultError
from sequince.model.priors import Prior
from sequince.smc.results import SMCResult
from sequince.storage.files import PathLike, read_tree, write_tree
from sequince_ns.integration.rounds import Rounds
from sequince_ns.nested.schedules import METADATA_KEY
from sequince_ns.nested.shells import NestedSamplingLevel, Shells
from sequince_ns.nested.steps import StopReason
from sequince_ns.results.estimates import LARGEST_GAP, Estimate, WeightedSamples
from sequince_ns.stages import IN_NORMAL_COORDINATES

_FILE_KIND = "nested sampling result"
_MOST_INFLATION = 4.0


class NestedSamplingSMCResult(Estimate):
    """A view of an `SMCResult` from a nested-sampling pipeline.

    The keywords are the front door's. Its particles are the standard normal coordinates of `prior`,
    `refinement` is its run of importance sampling, `other_calls` went into its other stages, and
    `shell_blobs` go with the shells' particles.
    """

    def __init__(
        self,
        result: SMCResult,
        *,
        prior: Prior | None = None,
        refinement: SMCResult | None = None,
        other_calls: int = 0,
        shell_blobs: Array | None = None,
    ) -> None:
        if not isinstance(result, SMCResult) or METADATA_KEY not in result.context.metadata:
            raise ResultError("This is not the result of a nested-sampling pipeline.")
        self.smc_result, self.refinement = result, refinement
        named = prior or getattr(result.context.target, "log_prior", None)
        self.names = named.names if isinstance(named, Prior) else None
        self._prior, self._other_calls, self._shell_blobs = prior, other_calls, shell_blobs
        self.shells = Shells(result)
        self._rounds = None if refinement is None else Rounds.of(refinement.context)

    @property
    def log_evidence(self) -> float:
        """The refined estimate if there is one to trust, and otherwise `shell_log_evidence`."""
        return (
            self._rounds.log_evidence
            if self._rounds and not self.doubt
            else self.shells.log_evidence
        )

    @property
    def log_evidence_error(self) -> float:
        """The standard error, from this run alone. If there is `doubt`, it spans both estimates."""
        if self._rounds is None:
            return self.shells.error
        if not self.doubt:
            return self._rounds.error
        return max(self.shells.error, abs(self._rounds.log_evidence - self.shells.log_evidence))

    @property
    def shell_log_evidence(self) -> float:
        """The sum over the shells so far. It leaves out the live particles unless `complete`."""
        return self.shells.log_evidence

    @property
    def shell_log_evidence_error(self) -> float:
        return self.shells.error

    @property
    def tail_index(self) -> float | None:
        """The Pareto shape of the refinement's largest weights. Above 0.7 is a heavy tail."""
        return None if self._rounds is None else self._rounds.tail_index

    @cached_property
    def doubt(self) -> str | None:
        """Why the refined estimate cannot be trusted, if it cannot."""
        if (rounds := self._rounds) is None or self.refinement is None:
            return None
        # The shells lack any modes that scouting found, whose masses are known to about a nat.
        scouted = np.add(self.refinement.context.metadata.get("scouted_log_masses", []), 1)
        most = weights.logsumexp(np.append(scouted, self.shells.log_evidence))
        gap = max(self.shells.log_evidence - rounds.log_evidence, rounds.log_evidence - most)
        if not gap <= LARGEST_GAP * math.hypot(rounds.error, self.shells.error):
            reason = "they disagree"
        elif rounds.has_heavy_tail:
            reason = f"the weights have a heavy tail (Pareto index {rounds.tail_index:.2f})"
        else:
            return None
        return (
            f"Importance sampling gave log Z = {rounds.log_evidence:.3f} ± {rounds.error:.3f} and "
            f"the shells {self.shells.log_evidence:.3f} ± {self.shells.error:.3f}, but {reason}. "
            "The result is the shells', with an error bar that spans both. Use more particles."
        )

    @property
    def mixing_inflation(self) -> float:
        """The variance of the prior volumes over that with independent particles: 1 at best.

        It measures how alike the relatives of a particle still are after mutation, of any kind.
        """
        return self.shells.inflation

    @property
    def insertion_score(self) -> float:
        """How high the front door's fresh draws ranked among the survivors, in standard errors."""
        scores = self.smc_result.history("insertion_score")
        return sum(scores) / math.sqrt(max(len(scores), 1))

    @property
    def mixed(self) -> bool:
        """Whether the new particles passed both tests, and no mutation ran out of sweeps."""
        return (
            self.mixing_inflation < _MOST_INFLATION
            and abs(self.insertion_score) < LARGEST_GAP
            and not any(self.smc_result.history("hit_sweep_limit"))
        )

    @property
    def num_likelihood_calls(self) -> int:
        runs = (run for run in (self.smc_result, self.refinement) if run is not None)
        return self._other_calls + sum(run.num_likelihood_calls for run in runs)

    @property
    def complete(self) -> bool:
        """Whether the last live particles have been added to the evidence."""
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        """Why the shells ended, or None if the run is only suspended.

        One of "evidence_tolerance", "schedule_exhausted", "no_survivors", "min_log_prior_volume".
        """
        reason = StopReason(int(self.smc_result.context.metadata[METADATA_KEY]["stop_reason"]))
        return None if reason is StopReason.RUNNING else reason.name.lower()

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.smc_result.warnings + ((self.doubt,) if self.doubt else ())

    @cached_property
    def posterior(self) -> WeightedSamples:
        """The refinement's draws if they can be trusted, and otherwise the shells' particles."""
        if self.refinement is None or self.doubt:
            return self._shell_posterior
        records = list(self.refinement.records("draws"))
        draws, log_weights, log_likelihoods, blobs = (
            _joined(records, name) for name in ("draws", "log_weights", "log_likelihood", "blobs")
        )
        shares = weights.normalize(log_weights)
        return WeightedSamples(self._parameters(draws), shares, log_likelihoods, blobs)

    def posterior_samples(self) -> tuple[Array, Array]:
        """The samples, and weights that sum to one, in the particles' array library and dtype."""
        samples, shares = super().posterior_samples()
        like = self.smc_result.state.particles
        return backend.asarray(samples, like), backend.asarray(shares, like)

    def levels(self) -> list[NestedSamplingLevel]:
        return self.shells.levels(self._shell_posterior.samples if self._has_samples else None)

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
        return cls._from_tree(read_tree(path, _FILE_KIND))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_tree, (self._to_tree(),)

    def _to_tree(self) -> dict[str, Any]:
        is_mapped = self.names is not None and self._has_samples
        return {
            "run": self.smc_result.to_tree(with_outputs=True),
            "refinement": self.refinement and self.refinement.to_tree(with_outputs=True),
            "other_calls": self._other_calls,
            "names": self.names,
            "posteriors": [tuple(self._shell_posterior), tuple(self.posterior)]
            if is_mapped
            else None,
        }

    @classmethod
    def _from_tree(cls, tree: dict[str, Any]) -> Self:
        result = cls(
            SMCResult.from_tree(tree["run"]),
            refinement=tree["refinement"] and SMCResult.from_tree(tree["refinement"]),
            other_calls=tree["other_calls"],
        )
        result.names = tree["names"]
        if tree["posteriors"] is not None:
            result._shell_posterior, result.posterior = map(
                WeightedSamples._make, tree["posteriors"]
            )
        return result

    def __repr__(self) -> str:
        return (
            f"NestedSamplingSMCResult(log Z = {self.log_evidence:.3f} ± "
            f"{self.log_evidence_error:.3f}, {len(self.shells)} levels, "
            f"{self.num_likelihood_calls} likelihood calls, {self.stop_reason or 'incomplete'})"
        )

    @property
    def _has_samples(self) -> bool:
        return self.shells.has_particles and self.shells.log_evidence > -math.inf

    @cached_property
    def _shell_posterior(self) -> WeightedSamples:
        particles, shares, log_likelihoods = self.shells.posterior()
        return WeightedSamples(
            self._parameters(particles), shares, log_likelihoods, self._shell_blobs
        )

    def _parameters(self, particles: Array) -> Array:
        if self._prior is not None:
            return self._prior.from_normal(particles)
        if IN_NORMAL_COORDINATES in self.smc_result.context.metadata:
            raise ResultError(
                "This run came from sequince_ns.sample, so its particles are not yet parameters. "
                "Read it with NestedSamplingSMCResult(run, prior=Prior(...))."
            )
        return particles


def _joined(records: Sequence[dict[str, Any]], name: str) -> Array:
    parts: list[Any] = [record.get(name) for record in records if len(record["draws"])]
    return None if parts[0] is None else np.concatenate(parts)
