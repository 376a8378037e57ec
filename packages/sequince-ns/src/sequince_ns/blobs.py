"""The derived quantities of a posterior's samples."""

from dataclasses import dataclass, field

import numpy as np

from sequince.arrays.backend import Array, Key
from sequince.model.evaluation import BatchEvaluator
from sequince.model.priors import Prior
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState
from sequince.steps.base import StepResult, record
from sequince_ns.stages import PosteriorStep

_ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class WithBlobs:
    """The user's likelihood with its blobs, in the prior's standard normal coordinates."""

    evaluate: BatchEvaluator
    prior: Prior

    def __call__(self, particles: Array) -> tuple[Array, Array]:
        """The log likelihoods, and the blobs of the rows where they are above -inf."""
        if not len(particles):
            return np.empty(0), np.empty(0)
        return self.evaluate.with_blobs(self.prior.from_normal(particles))


@dataclass(frozen=True, eq=False)
class CollectBlobs(PosteriorStep):
    """Calls the likelihood again at `samples`, since the chains that made them carry no blobs."""

    with_blobs: WithBlobs = field(compare=False)
    samples: Array

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        first = int(context.step_index) * _ROWS_AT_ONCE
        values, found = self.with_blobs(self.samples[first : first + _ROWS_AT_ONCE])
        # A noisy likelihood can now be zero at a sample, whose row must stay all the same.
        blobs = np.full((len(values), *found.shape[1:]), np.nan)
        blobs[values > -np.inf] = found
        context = context.count_calls(len(values))
        is_over = first + _ROWS_AT_ONCE >= len(self.samples)
        return state, context.request_stop(is_over), key, record(state, blobs=blobs)
