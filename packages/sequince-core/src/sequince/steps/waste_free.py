"""Waste-free SMC (Dau and Chopin, 2022).

Of n particles, only n/P are resampled. Each starts a Markov chain of length P, and every state of
every chain joins the next population, where ordinary SMC keeps the last state alone.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sequince.arrays import backend
from sequince.arrays.arguments import require_count
from sequince.arrays.types import Array, Key
from sequince.errors import ArgumentError
from sequince.smc import Metadata, ParticleState, Points, SMCResult, StepContext, current_target
from sequince.statistics.autocorrelation import summed_autocovariance
from sequince.statistics.resamplers import Resampler, as_resampler
from sequince.steps.base import Step, StepResult, normalize_weights, record
from sequince.steps.control import Wrapper
from sequince.steps.resampling import diagnose_collapse


@dataclass(frozen=True, eq=False)
class WasteFree(Wrapper):
    """Resamples few particles, and keeps every state of their chains (Dau and Chopin, 2022).

    It takes the place of resampling and mutation. The variance of the evidence is estimated from
    the autocovariances of the weights along the chains.

    Args:
        mutation: The step that advances the chains by one state.
        chain_length: The number of states in a chain. It must divide the number of particles.
        resampling: As the `method` of `Resample`.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> from sequince import steps
        >>> prior = sq.Prior([stats.norm()])
        >>> target = sq.TemperedPosterior(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> chains = steps.WasteFree(steps.RandomWalk(1.0, num_steps=1), chain_length=20)
        >>> smc = sq.SequentialMonteCarlo([steps.AdaptiveTempering(target), chains])
        >>> state = sq.ParticleState(prior.sample(4000, rng=0))
        >>> round(smc.run(state, rng=0).log_evidence(), 1)  # Z is 1/2.
        -0.7
    """

    mutation: Step
    chain_length: int
    resampling: str | Resampler = "systematic"

    def wrapped(self) -> Sequence[Step]:
        require_count("chain_length", self.chain_length, minimum=2)
        as_resampler(self.resampling)
        return [self.mutation]

    def initialize_functional_metadata(self, state: ParticleState, metadata: Metadata) -> Metadata:
        if state.num_particles % self.chain_length:
            raise ArgumentError(
                f"The number of particles, {state.num_particles}, must be a multiple of "
                f"chain_length, {self.chain_length}."
            )
        return super().initialize_functional_metadata(self._as_many_as_chains(state), metadata)

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        starts = self._as_many_as_chains(state)
        return state, super().initialize_functional_state_and_context(starts, context)[1]

    def _as_many_as_chains(self, state: ParticleState) -> ParticleState:
        length = int(self.chain_length)
        return state.take(backend.arange(state.num_particles // length, state.particles) * length)

    def diagnose(self, result: SMCResult) -> Iterable[str]:
        return [*super().diagnose(result), *diagnose_collapse(result)]

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        state, context = normalize_weights(*current_target(context, self).cached(state, context))
        xp = backend.namespace(state.particles)
        size, length = state.num_particles, int(self.chain_length)
        num_chains = size // length
        weights = xp.exp(state.log_weights)
        errors = xp.reshape(weights - 1 / size, (num_chains, length))
        variance = size * xp.clip(summed_autocovariance(errors), 0.0, None)
        context = context.replace(
            log_normalizer_variance=context.log_normalizer_variance + variance
        )
        indices, key = as_resampler(self.resampling)(key, weights, num_chains)
        starts = state.take(indices, log_weights=backend.full(num_chains, 0.0, weights))

        def link(carry: tuple[ParticleState, StepContext, Key]) -> tuple[Any, Any]:
            moved, context, key, output = self.inner[0](*carry)
            return (moved, context, key), (moved.points, output)

        (_, context, key), (links, outputs) = backend.scan(
            link, (starts, context, key), length - 1, weights
        )

        def by_chain(first: Array, rest: Array) -> Array:
            stacked = xp.moveaxis(xp.concat([first[None, ...], rest]), 0, 1)
            return xp.reshape(stacked, (size, *first.shape[1:]))

        state = state.with_points(Points(*map(by_chain, starts.points, links))).replace(
            log_weights=backend.full(size, -math.log(size), weights),
            families=backend.arange(size, weights) // length,
            family_errors=xp.zeros_like(weights),
        )
        output = record(state, ess=1 / (weights @ weights))
        if isinstance(outputs, dict) and "hit_sweep_limit" in outputs:
            output["acceptance_rate"] = xp.mean(outputs["acceptance_rate"])
            output["hit_sweep_limit"] = xp.any(outputs["hit_sweep_limit"])
        return state, context, key, output
