"""The result of a run, finished or suspended."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from sequince import random, weights
from sequince.arrays import backend
from sequince.arrays.extras import member_export
from sequince.arrays.types import Array
from sequince.errors import ResultError
from sequince.model.priors import Prior
from sequince.results import Curves, Result
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState
from sequince.smc.targets import SAVED_CACHE, Target
from sequince.statistics.names import as_names
from sequince.statistics.samples import Samples
from sequince.storage.files import PathLike, read_tree, write_tree

if TYPE_CHECKING:
    from sequince_ns import NestedSamplingSMCResult

_FILE_KIND = "SMC result"
_PRIVATE_MARK = re.compile(r"^_+|(?<![\w'])_+(?=\w+[(=,)\]} ])")
_CURVES = {
    "temperature": "temperature",
    "num_observed": "observations",
    "log_prior_volume": "log prior volume",
    "ess": "effective\nsample size",
    "acceptance_rate": "acceptance rate",
    "num_sweeps": "sweeps",
}


@dataclass(frozen=True, eq=False, repr=False)
class SMCResult(Result):
    """A pipeline's last particles, each step's diagnostics, and the means to resume.

    A suspended run gives its evidence and samples only to a call with `partial=True`.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> prior = sq.Prior([stats.norm()])
        >>> smc, _, _ = sq.make_standard_bayesian_smc(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> result = smc.run(sq.ParticleState(prior.sample(4000, rng=0)), rng=0)
        >>> round(result.log_evidence(), 1), result.history("temperature")[-1]
        (-0.7, 1.0)
        >>> result.draws(10).shape
        (10, 1)
    """

    state: ParticleState
    context: StepContext
    random_state: Any
    """An integer, a JAX key, or in a loaded result that key's plain data."""
    num_iterations: int
    num_likelihood_calls: int
    run_id: str
    pipeline: list[str]
    """A description of each step, by which a resumed run checks that they are the same."""
    observations_checksum: int = 0
    warnings: tuple[str, ...] = ()
    saved_refusal: str | None = None
    output_log: list[tuple[Any, ...]] = field(default_factory=list)
    """Shared with the later results of the same run, which append to it. Read `outputs`."""
    saved_names: tuple[str, ...] | None = None
    saved_shortfall: str | None = None
    planned_iterations: float = 0
    """The number of `observations`; infinite until a `StopIf` or an iterator ends; else zero."""
    outside: dict[str, Any] = field(default_factory=dict)
    """From a checkpoint: for each density, points where it was -inf, to check it by."""

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coordinate: those of a `Prior`, or else x0, x1 and so on."""
        prior, ndim = getattr(self.context.target, "log_prior", None), self.state.ndim
        names = prior.names if isinstance(prior, Prior) else self.saved_names or ()
        # A step may have added coordinates since they were named.
        return as_names(names if len(names) == ndim else None, ndim)

    @property
    def outputs(self) -> list[tuple[Any, ...]]:
        """For each iteration, the output of each step."""
        return self.output_log[: self.num_iterations]

    @property
    def complete(self) -> bool:
        """Whether a step ended the run, as opposed to `num_steps` or the end of the data."""
        return bool(self.context.stop_requested)

    def records(self, name: str) -> Iterator[dict[str, Any]]:
        """Every step output with an entry `name`, in order, without those of skipped steps."""
        return _find_records(self.outputs, name)

    def history(self, name: str) -> list[Any]:
        """One diagnostic, such as "ess", "temperature" or "acceptance_rate", over the run."""
        values = (record[name] for record in self.records(name))
        return [backend.to_numpy(v).tolist() if backend.is_array(v) else v for v in values]

    def log_normalizing_constant(self) -> float:
        """The log mass of the current target, relative to that of the initial particles."""
        with backend.on_device(self.state.particles):
            unsettled = weights.logsumexp(self.state.log_weights)
        return float(self.context.log_normalizer) + float(unsettled)

    def log_evidence(self, *, partial: bool = False) -> float:
        """The log evidence. With `partial`, a suspended run gives that of its current target."""
        self._require_posterior(partial)
        return self.log_normalizing_constant()

    def log_evidence_error(self, *, partial: bool = False) -> float:
        """The standard error of `log_evidence()`, estimated from this run alone."""
        self._require_posterior(partial)
        with backend.on_device(self.state.particles):
            errors = self.state.weights - 1 / self.state.num_particles
            _, unsettled = self.state.genealogy.reweighted(errors)
        return math.sqrt(max(float(self.context.log_normalizer_variance) + float(unsettled), 0.0))

    def posterior_samples(self, *, partial: bool = False) -> tuple[Array, Array]:
        """The particles, shape (n, d), and weights that sum to one, shape (n,)."""
        self._require_posterior(partial)
        with backend.on_device(self.state.particles):
            return backend.private_copy(self.state.particles), self.state.weights

    def as_samples(self, *, partial: bool = False) -> Samples:
        particles, shares = map(backend.to_numpy, self.posterior_samples(partial=partial))
        return Samples(
            particles,
            self.names,
            shares,
            statistics={"log_likelihood": self.state.log_likelihood},
            figures={
                "log_evidence": self.log_evidence(partial=partial),
                "log_evidence_error": self.log_evidence_error(partial=partial),
                "num_likelihood_calls": self.num_likelihood_calls,
            },
        )

    def run_curves(self) -> Curves:
        """Each iteration's temperature, least ESS, acceptance rate and so on, where it has them."""

        def least(outputs: Any, name: str) -> float:
            values = (float(record[name]) for record in _find_records(outputs, name))
            return min(values, default=math.nan)

        panels = {
            label: [least(outputs, name) for outputs in self.outputs]
            for name, label in _CURVES.items()
            if any(self.records(name))
        }
        if not panels:
            raise ResultError(f"No step of this run recorded any of {list(_CURVES)}.")
        return Curves("iteration", range(1, self.num_iterations + 1), panels)

    def as_nested_sampling_result(self) -> NestedSamplingSMCResult:
        """The evidence, shells and posterior of nested sampling. It needs `sequince-ns`."""
        return member_export("NestedSamplingSMCResult")(self)

    def save(self, path: PathLike) -> None:
        """Write the whole result to one HDF5 file."""
        write_tree(path, _FILE_KIND, self.to_tree(with_outputs=True))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a saved result as NumPy arrays, whichever library made it."""
        return cls.from_tree(read_tree(path, _FILE_KIND))

    def to_tree(self, *, with_outputs: bool) -> dict[str, Any]:
        """The result as plain data."""
        random_state = self.random_state
        if not isinstance(random_state, dict):
            random_state = random.export_stream(random_state)
        return {
            "state": self.state.array_fields(),
            "context": self.context.array_fields(),
            "outputs": self.outputs if with_outputs else [],
            "placement": backend.placement(self.state.particles),
            "random_state": random_state,
            "num_iterations": self.num_iterations,
            "num_likelihood_calls": self.num_likelihood_calls,
            "run_id": self.run_id,
            "pipeline": self.pipeline,
            "observations_checksum": self.observations_checksum,
            "warnings": self.warnings,
            "saved_refusal": self._refusal(),
            "saved_names": self.names,
            "saved_shortfall": self._shortfall(),
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """The inverse of `to_tree`. A JAX key stays plain data, so that reading needs no JAX."""
        plain = {name: part for name, part in tree.items() if name != "placement"}
        state, context = plain.pop("state"), plain.pop("context")
        if "saved_shortfall" not in plain:
            plain |= _changes_since_format_1(plain)
        owner = None if state["log_likelihood"] is None else SAVED_CACHE
        return cls(
            state=ParticleState.from_fields(state | {"cache_owner": owner}),
            context=StepContext.from_fields(context | {"target": None, "functional": False}),
            output_log=plain.pop("outputs"),
            **plain,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The target stays behind, as it holds the user's functions.
        return self.from_tree, (self.to_tree(with_outputs=True),)

    def _refusal(self) -> str | None:
        target = self.context.target
        if isinstance(target, Target):
            return target.evidence_refusal(self.context)
        return self.saved_refusal

    def _shortfall(self) -> str | None:
        target = self.context.target
        if isinstance(target, Target) and (reason := target.shortfall(self.context)):
            return reason
        if not self.complete and self.num_iterations < self.planned_iterations:
            return f"The run was suspended after {self.num_iterations} iterations, before its end"
        return self.saved_shortfall

    def _require_posterior(self, partial: bool) -> None:
        if refusal := self._refusal():
            raise ResultError(refusal)
        if not partial and (shortfall := self._shortfall()):
            raise ResultError(
                f"{shortfall}. Resume it, or pass partial=True for the distribution reached so far."
            )

    def __repr__(self) -> str:
        parts = [
            f"{self.state.num_particles} particles",
            f"{self.num_iterations} iterations",
            f"{self.num_likelihood_calls} likelihood calls",
        ]
        if self._shortfall():
            parts.append("suspended")
        elif not self._refusal():
            parts.insert(0, f"log Z = {self.log_evidence():.3f} ± {self.log_evidence_error():.3f}")
        if self.warnings:
            parts.append("see .warnings")
        return f"SMCResult({', '.join(parts)})"


def _changes_since_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    # It kept the underscores of private names, and one field for both kinds of refusal.
    changes: dict[str, Any] = {"pipeline": [_PRIVATE_MARK.sub("", s) for s in tree["pipeline"]]}
    reason = tree["saved_refusal"] or ""
    if reason.startswith(("Tempering stopped", "The run has used")):
        changes |= {"saved_refusal": None, "saved_shortfall": reason.split(". Resume")[0]}
    return changes


def _find_records(outputs: Any, name: str) -> Iterator[dict[str, Any]]:
    if isinstance(outputs, list | tuple):
        for output in outputs:
            yield from _find_records(output, name)
    elif isinstance(outputs, dict) and name in outputs and outputs.get("executed", True):
        yield outputs
