"""Rules that choose the next likelihood threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.arguments import require_between
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import Array
from sequince.errors import ArgumentError
from sequince.smc import ParticleState, StepContext

METADATA_KEY = "nested_sampling"


class ThresholdSchedule(Protocol):
    """Returns the next threshold, which must be above the last. Particles above it survive.

    To integrate the live particles and finish, return +inf, or under the eager driver raise
    `StopIteration`. A compiled schedule must be a pure JAX function.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> schedule = lambda log_likelihoods, state, context: log_likelihoods.mean()
        >>> smc = ns.make_nested_sampling_smc(prior, log_likelihood, threshold_schedule=schedule)[0]
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, num_steps=3)
        >>> levels = run.as_nested_sampling_result().levels()
        >>> len(levels)
        3
    """

    def __call__(
        self, log_likelihoods: Array, state: ParticleState, context: StepContext, /
    ) -> float | Array: ...


@dataclass(frozen=True, init=False, eq=False)
class FixedThresholdSchedule:
    """The given increasing thresholds, one at each level.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> schedule = ns.FixedThresholdSchedule([-20, -5])
        >>> smc = ns.make_nested_sampling_smc(prior, log_likelihood, threshold_schedule=schedule)[0]
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0)
        >>> levels = run.as_nested_sampling_result().levels()
        >>> [level.upper_threshold for level in levels]
        [-20.0, -5.0, inf]
    """

    thresholds: Any

    def __init__(self, thresholds: Sequence[float]) -> None:
        values = np.array(backend.to_numpy(as_float_array(thresholds, "threshold_schedule")), float)
        if values.ndim != 1 or np.isnan(values).any() or not np.all(values[1:] > values[:-1]):
            raise ArgumentError(
                f"threshold_schedule must be a strictly increasing list; got {values.tolist()}."
            )
        self.__dict__.update(thresholds=values)

    def is_exhausted(self, context: StepContext) -> Array:
        return context.metadata[METADATA_KEY]["level"] >= len(self.thresholds)

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        if not context.functional and self.is_exhausted(context):
            raise StopIteration
        xp = backend.namespace(log_likelihoods)
        padded = backend.asarray(np.append(self.thresholds, math.inf), log_likelihoods)
        level = context.metadata[METADATA_KEY]["level"]
        return xp.take(padded, xp.clip(level, 0, len(self.thresholds))[None])[0]


@dataclass(frozen=True)
class QuantileThresholdSchedule:
    """Discards the fraction `quantile` of the weight at each level.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> schedule = ns.QuantileThresholdSchedule(0.25)
        >>> smc = ns.make_nested_sampling_smc(prior, log_likelihood, threshold_schedule=schedule)[0]
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, num_steps=1)
        >>> run.as_nested_sampling_result().levels()[0].num_survivors
        150
    """

    quantile: float = 0.5

    def __post_init__(self) -> None:
        require_between("threshold_quantile", self.quantile, 0, 1)

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        xp = backend.namespace(log_likelihoods)
        order = xp.argsort(log_likelihoods, stable=False)
        # Equal weights are exactly one here, so their running sum has no rounding error.
        running = xp.cumulative_sum(xp.take(weights.relative_weights(state.log_weights), order))
        rank = backend.count(running < self.quantile * running[-1])
        threshold = xp.take(log_likelihoods, xp.take(order, rank[None]))[0]
        # If the quantile falls on the best value, discard only what lies below that.
        live = xp.where(state.log_weights > -math.inf, log_likelihoods, -math.inf)
        best = xp.max(live)
        below = (state.log_weights > -math.inf) & (live < best)
        runner_up = xp.max(xp.where(below, live, -math.inf))
        return xp.where((threshold == best) & xp.any(below), runner_up, threshold)


@dataclass(frozen=True)
class WorstParticleSchedule:
    """Discards the lowest likelihood at each level, as classic nested sampling does.

    Examples:
        >>> from scipy import stats
        >>> from sequince import ParticleState, Prior
        >>> import sequince_ns as ns
        >>> prior, log_likelihood = Prior([stats.norm()]), lambda x: -50 * x[:, 0] ** 2
        >>> schedule = ns.WorstParticleSchedule()
        >>> smc = ns.make_nested_sampling_smc(prior, log_likelihood, threshold_schedule=schedule)[0]
        >>> run = smc.run(ParticleState(prior.sample(200, rng=0)), rng=0, num_steps=1)
        >>> run.as_nested_sampling_result().levels()[0].num_survivors
        199
    """

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        xp = backend.namespace(log_likelihoods)
        return xp.min(xp.where(state.log_weights > -math.inf, log_likelihoods, math.inf))


def as_schedule(schedule: Any, quantile: float | None) -> ThresholdSchedule:
    """Resolve the `threshold_schedule` and `threshold_quantile` arguments."""
    if schedule is None:
        return QuantileThresholdSchedule(0.5 if quantile is None else quantile)
    if quantile is not None:
        raise ArgumentError("Give threshold_schedule or threshold_quantile, not both.")
    if callable(schedule):
        return schedule
    if not isinstance(schedule, str):
        return FixedThresholdSchedule(schedule)
    if schedule == "worst":
        return WorstParticleSchedule()
    raise ArgumentError(
        f'threshold_schedule must be a list, a function or "worst"; got {schedule!r}.'
    )
