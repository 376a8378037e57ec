"""Replacing weighted particles with equally weighted copies."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial

from sequince.arrays import backend
from sequince.arrays.arguments import require_between, require_count, require_memory
from sequince.arrays.types import Array, Key
from sequince.errors import ConfigurationError
from sequince.smc import ParticleState, SMCConfig, SMCResult, StepContext
from sequince.statistics.resamplers import Resampler, as_resampler
from sequince.steps.base import SMCStep, StepResult, normalize_weights, record
from sequince.steps.control import apply_if

_FEWEST_EFFECTIVE_PARTICLES = 5


@dataclass(frozen=True, eq=False)
class Resample(SMCStep):
    """Replaces the weighted particles with equally weighted copies.

    Args:
        method: "systematic", "stratified", "multinomial" or "residual"; or a function from
            `(key, weights, num_samples)` to `(indices, key)`.
        ess_threshold: Resample only if the effective sample size is below this part of the
            population. By default, always.
        num_particles: A new size for the population, which only the eager driver allows.

    Examples:
        >>> import numpy as np
        >>> import sequince as sq
        >>> state = sq.ParticleState([0, 1], log_weights=np.log([1, 3]))
        >>> smc = sq.SequentialMonteCarlo([sq.steps.Resample(num_particles=4)])
        >>> smc.run(state, rng=0, num_steps=1).state.particles.ravel()
        array([0., 1., 1., 1.])
    """

    method: str | Resampler = "systematic"
    _: KW_ONLY
    ess_threshold: float | None = None
    num_particles: int | None = None

    def __post_init__(self) -> None:
        as_resampler(self.method)
        if self.ess_threshold is not None:
            require_between("ess_threshold", self.ess_threshold, 0, 1, closed=True)
        if self.num_particles is not None:
            require_count("num_particles", self.num_particles)

    def validate_functional_configuration(self, config: SMCConfig, state: ParticleState) -> None:
        if self.num_particles not in (None, state.num_particles):
            raise ConfigurationError(
                f"The functional driver cannot change the population from {state.num_particles} "
                f"to {self.num_particles} particles. Use smc.run, or leave num_particles unset."
            )

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        state, context = normalize_weights(state, context)
        weights = backend.namespace(state.particles).exp(state.log_weights)
        ess = 1 / (weights @ weights)
        size = int(self.num_particles or state.num_particles)
        is_due = backend.flag(True, ess)
        if self.ess_threshold is None or size != state.num_particles:
            state, context, key, _ = self._resample(state, context, key, weights, size)
        else:
            is_due = ess < self.ess_threshold * size
            state, context, key, _ = apply_if(
                is_due, partial(self._resample, weights=weights, size=size), state, context, key
            )
        return state, context, key, record(state, ess=ess, resampled=is_due)

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        return diagnose_collapse(result)

    def _resample(
        self, state: ParticleState, context: StepContext, key: Key, weights: Array, size: int
    ) -> StepResult:
        resized = size != state.num_particles
        if resized:
            require_memory(
                8 * size * (state.ndim + 6),
                f"{size:,} particles",
                "Ask for fewer.",
                state.particles,
            )
        genealogy, variance = state.genealogy.reweighted(weights - 1 / state.num_particles)
        indices, key = as_resampler(self.method)(key, weights, size)
        fresh = genealogy.resampled(indices, restart=resized)._asdict()
        state = state.take(
            indices, log_weights=backend.full(size, -math.log(size), weights), **fresh
        )
        context = context.replace(
            log_normalizer_variance=context.log_normalizer_variance + variance
        )
        return state, context, key, None


def diagnose_collapse(result: SMCResult) -> Iterable[str]:
    """Report a reweighting that left so few particles that no error bar can be trusted."""
    fewest = min(_FEWEST_EFFECTIVE_PARTICLES, result.state.num_particles / 50)
    if (ess := min(result.history("ess"), default=math.inf)) < fewest:
        yield (
            f"The effective sample size fell to {ess:.1f}, so the evidence may be far less "
            "accurate than its error bar says. Use more particles, or smaller steps."
        )
