"""The steps of nested-sampling SMC (Salomone, South, Drovandi, Kroese and Johansen).

At level t the particles are draws from the prior restricted to L > l[t-1], a region of prior mass
X. Those with L ≤ l[t] form a shell, which adds X Σ W L to the evidence. The others survive, and X
shrinks by their share of the weight. The last shell takes every particle that is left.
"""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.arguments import require_between, require_callable
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError, ConfigurationError, SequinceError
from sequince.smc import ParticleState, Points, SMCConfig, SMCResult, StepContext, Target
from sequince.steps.base import SMCStep, StepResult, UseTarget, normalize_weights, record
from sequince.steps.mutation import REMAINING_IMPORTANCE
from sequince.steps.resampling import Resample
from sequince_ns.nested.schedules import (
    METADATA_KEY,
    FixedThresholdSchedule,
    QuantileThresholdSchedule,
    ThresholdSchedule,
)


class StopReason(IntEnum):
    """Numeric, so that compiled code can carry it."""

    RUNNING = 0
    EVIDENCE_TOLERANCE = 1
    SCHEDULE_EXHAUSTED = 2
    NO_SURVIVORS = 3
    MIN_LOG_PRIOR_VOLUME = 4


class ThresholdError(SequinceError, ValueError):
    """A schedule returned a threshold that cannot be used."""


@dataclass(frozen=True, eq=False)
class LikelihoodConstrainedPrior(Target):
    """The prior, restricted to likelihoods above the current threshold.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> target = ns.LikelihoodConstrainedPrior(prior, log_likelihood)
        >>> ns.ShellSelection(target).target is target
        True
    """

    is_hard_constraint: ClassVar[bool] = True

    def log_density(self, points: Points, context: StepContext) -> Array:
        inside = points.log_likelihood > context.metadata[METADATA_KEY]["threshold"]
        return backend.namespace(inside).where(inside, points.log_prior, -math.inf)

    def evidence_refusal(self, context: StepContext) -> str:
        return (
            "The particles of nested sampling follow a constrained prior, not the posterior. For "
            "the evidence and the posterior, call result.as_nested_sampling_result(), which gives "
            "a NestedSamplingSMCResult."
        )


@dataclass(frozen=True, eq=False)
class ShellSelection(UseTarget):
    """Chooses the next threshold, adds the shell below it to the evidence, and ends the run.

    The run ends once the live particles can add at most `evidence_tolerance` times the evidence
    so far, judged by their best likelihood or by `log_likelihood_upper_bound`; when the log prior
    volume falls to `min_log_prior_volume`; or when nothing survives.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> from sequince import SequentialMonteCarlo, steps
        >>> target = ns.LikelihoodConstrainedPrior(prior, log_likelihood)
        >>> level = [ns.ShellSelection(target), ns.SurvivorWeighting(), steps.Resample()]
        >>> smc = SequentialMonteCarlo([*level, steps.AdaptiveMutation()])
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0)
        >>> run.as_nested_sampling_result().stop_reason
        'evidence_tolerance'
    """

    schedule: ThresholdSchedule = field(default_factory=QuantileThresholdSchedule)
    _: KW_ONLY
    evidence_tolerance: float | None = 0.01
    log_likelihood_upper_bound: float | None = None
    min_log_prior_volume: float | None = None
    store_shell_particles: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_callable("schedule", self.schedule)
        for name, low, high in (
            ("evidence_tolerance", 0, math.inf),
            ("log_likelihood_upper_bound", -math.inf, math.inf),
            ("min_log_prior_volume", -math.inf, 0),
        ):
            if getattr(self, name) is not None:
                require_between(name, getattr(self, name), low, high)

    def validate_functional_configuration(self, config: SMCConfig, state: ParticleState) -> None:
        if any(
            isinstance(step, Resample) and step.ess_threshold is not None for step in config.steps
        ):
            raise ConfigurationError(
                "Functional nested sampling resamples at every level. Pass always_resample=True."
            )

    def initialize_functional_metadata(
        self, state: ParticleState, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        like = state.particles
        fresh = {
            "level": backend.integer(0, like),
            "threshold": backend.asarray(-math.inf, like),
            "previous_threshold": backend.asarray(-math.inf, like),
            "log_prior_volume": backend.asarray(0.0, like),
            "log_evidence": backend.asarray(-math.inf, like),
            "best_log_likelihood": backend.asarray(-math.inf, like),
            "stop_reason": backend.integer(StopReason.RUNNING.value, like),
        }
        defaults = {REMAINING_IMPORTANCE: backend.asarray(1.0, like)}
        return defaults | metadata | {METADATA_KEY: fresh | metadata.get(METADATA_KEY, {})}

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        state, context = super().initialize_functional_state_and_context(state, context)
        return (state if METADATA_KEY in state.metadata else _snapshot(state, context)), context

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        state, context = normalize_weights(*self.target.cached(state, context))
        threshold, is_exhausted = self._next_threshold(state, context)
        xp = backend.namespace(threshold)
        before = context.metadata[METADATA_KEY]
        is_live = state.log_weights > -math.inf
        best = xp.max(xp.where(is_live, state.log_likelihood, -math.inf))
        bound = best if self.log_likelihood_upper_bound is None else self.log_likelihood_upper_bound
        log_tolerance = math.log(self.evidence_tolerance) if self.evidence_tolerance else -math.inf
        has_converged = bound + context.log_normalizer < before["log_evidence"] + log_tolerance
        survives = is_live & (state.log_likelihood > threshold) & ~has_converged
        output, log_increment, is_deep = self._integrate(state, context, threshold, survives)
        is_terminal = output["num_survivors"] == 0

        reason = before["stop_reason"]
        for holds, overriding in (
            (is_deep, StopReason.MIN_LOG_PRIOR_VOLUME),
            (is_terminal, StopReason.NO_SURVIVORS),
            (has_converged, StopReason.EVIDENCE_TOLERANCE),
            (is_exhausted, StopReason.SCHEDULE_EXHAUSTED),
        ):
            reason = xp.where(holds, overriding.value, reason)
        log_volume = context.log_normalizer + xp.where(is_terminal, 0.0, output["log_survival"])
        log_evidence = xp.logaddexp(before["log_evidence"], log_increment)
        after = {
            "level": before["level"] + 1,
            "threshold": threshold,
            "previous_threshold": before["threshold"],
            "log_prior_volume": log_volume,
            "log_evidence": log_evidence,
            "best_log_likelihood": best,
            "stop_reason": reason,
        }
        remaining = weights.normalize(xp.stack([bound + log_volume, log_evidence]))[0]
        entries = {METADATA_KEY: before | after, REMAINING_IMPORTANCE: remaining}
        stops = is_terminal | is_deep
        context = context.with_metadata(**entries).request_stop_immediately(stops)
        return _snapshot(state, context, stops), context, key, output

    def _integrate(
        self, state: ParticleState, context: StepContext, threshold: Array, survives: Array
    ) -> tuple[dict[str, Any], Array, Array]:
        """The level's output, the log evidence that it adds, and whether it took the tail too."""
        xp = backend.namespace(threshold)
        is_terminal = ~xp.any(survives)
        infinity = backend.asarray(math.inf, threshold)
        lower = context.metadata[METADATA_KEY]["threshold"]
        in_shell = (state.log_weights > -math.inf) & xp.logical_not(survives)
        shell = self._shell(
            state, context, in_shell, lower, xp.where(is_terminal, infinity, threshold)
        )
        log_kept, log_survival = weights.log_normalize(
            xp.where(survives, state.log_weights, -math.inf)
        )
        _, unsettled = state.genealogy.reweighted(xp.exp(log_kept) - 1 / state.num_particles)
        output = record(
            state,
            shell=shell,
            log_prior_volume=context.log_normalizer,
            log_survival=log_survival,
            num_survivors=backend.count(survives),
            live_ess=1 / xp.sum(xp.exp(2 * state.log_weights)),
            log_volume_variance=context.log_normalizer_variance + unsettled,
        )
        log_increment = shell["log_evidence_increment"]
        if self.min_log_prior_volume is None:
            return output, log_increment, backend.flag(False, threshold)
        is_deep = ~is_terminal & (
            context.log_normalizer + log_survival <= self.min_log_prior_volume
        )
        tail = self._shell(state, context, survives & is_deep, threshold, infinity)
        log_increment = xp.logaddexp(log_increment, tail["log_evidence_increment"])
        return output | {"tail": tail | {"valid": is_deep}}, log_increment, is_deep

    def _next_threshold(self, state: ParticleState, context: StepContext) -> tuple[Array, Array]:
        like = state.log_likelihood
        is_exhausted = backend.flag(False, like)
        if isinstance(self.schedule, FixedThresholdSchedule):
            is_exhausted = self.schedule.is_exhausted(context)
        try:
            returned = self.schedule(backend.private_copy(like), state, context)
        except StopIteration:
            returned, is_exhausted = math.inf, backend.flag(True, like)
        if returned is None or np.ndim(returned) != 0:
            raise ThresholdError(f"A schedule must return one number; got {returned!r:.200}.")
        threshold = backend.asarray(returned, like)
        if not backend.is_traced(threshold):
            before = context.metadata[METADATA_KEY]
            _check_threshold(threshold, before["threshold"], int(before["level"]))
        return threshold, is_exhausted

    def _shell(
        self, state: ParticleState, context: StepContext, mask: Array, lower: Array, upper: Array
    ) -> dict[str, Array]:
        xp = backend.namespace(mask)
        log_terms = xp.where(mask, state.log_weights + state.log_likelihood, -math.inf)
        log_shares, log_expectation = weights.log_normalize(log_terms)
        shares = xp.exp(log_shares)
        shell = {
            "lower_threshold": lower,
            "upper_threshold": upper,
            "size": backend.count(mask),
            "log_expectation": log_expectation,
            "log_evidence_increment": context.log_normalizer + log_expectation,
            "sum_squared_shares": shares @ shares,
        }
        if not self.store_shell_particles:
            return shell
        stored = {
            "particles": state.particles,
            "log_likelihood": state.log_likelihood,
            "log_shares": log_shares,
        }
        # Particles of zero likelihood carry nothing, and can be nearly all of the first shell.
        mask = log_terms > -math.inf
        if context.functional:
            return shell | stored | {"mask": mask}
        (rows,) = xp.nonzero(mask)
        return shell | {name: xp.take(array, rows, axis=0) for name, array in stored.items()}

    def validate_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> None:
        super().validate_functional_state_and_context(state, context)
        book = context.metadata[METADATA_KEY]
        if context.functional and (level := int(book["level"])) > 0:
            _check_threshold(book["threshold"], book["previous_threshold"], level - 1)
        if (bound := self.log_likelihood_upper_bound) is not None:
            best = float(book["best_log_likelihood"])
            eps = float(backend.namespace(state.particles).finfo(state.particles.dtype).eps)
            if best > bound + 1e-3 + 16 * eps * abs(bound):
                raise ArgumentError(
                    f"log_likelihood_upper_bound is {bound}, but a particle has reached {best}."
                )

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        yield from super().diagnose(result)
        book = result.context.metadata[METADATA_KEY]
        reason, bound = int(book["stop_reason"]), self.log_likelihood_upper_bound
        if reason == StopReason.NO_SURVIVORS and bound is not None:
            log_unseen = float(book["log_prior_volume"]) - math.log(result.state.num_particles)
            if bound + log_unseen > float(book["log_evidence"]):
                yield (
                    f"The particles found no way up from {float(book['best_log_likelihood']):.6g}, "
                    f"so a peak as high as log_likelihood_upper_bound={bound} could still be "
                    "hidden among them. Use more particles, or a tighter bound."
                )
        if result.complete and reason == StopReason.RUNNING:
            yield (
                "Another step ended the run, so the evidence lacks the live particles. To stop "
                "early, have the threshold schedule return infinity."
            )

    def status(self, context: StepContext) -> dict[str, float]:
        book = context.metadata[METADATA_KEY]
        return {
            name: float(book[name]) for name in ("log_evidence", "log_prior_volume", "threshold")
        }


@dataclass(frozen=True)
class SurvivorWeighting(SMCStep):
    """Gives zero weight to the particles at or below the current threshold.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> from sequince import SequentialMonteCarlo
        >>> target = ns.LikelihoodConstrainedPrior(prior, log_likelihood)
        >>> smc = SequentialMonteCarlo([ns.ShellSelection(target), ns.SurvivorWeighting()])
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, num_steps=1)
        >>> int((run.state.weights > 0).sum())
        100
    """

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        xp = backend.namespace(state.particles)
        survives = state.log_likelihood > context.metadata[METADATA_KEY]["threshold"]
        state = state.replace(log_weights=xp.where(survives, state.log_weights, -math.inf))
        return _snapshot(state, context), context, key, None


def _snapshot(
    state: ParticleState, context: StepContext, when: Array | None = None
) -> ParticleState:
    book = dict(context.metadata[METADATA_KEY])
    if when is not None:
        xp, earlier = backend.namespace(when), state.metadata[METADATA_KEY]
        book = {name: xp.where(when, value, earlier[name]) for name, value in book.items()}
    return state.replace(metadata=state.metadata | {METADATA_KEY: book})


def _check_threshold(threshold: Array, previous: Array, level: int) -> None:
    new, old = float(threshold), float(previous)
    if math.isnan(new) or (level > 0 and new <= old):
        raise ThresholdError(
            f"The schedule returned {new} at level {level}, after {old}. "
            "Each threshold must be a number above the last."
        )
