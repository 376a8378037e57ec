"""The front door's first stage: nested sampling from a large sample of the prior."""

import math
from dataclasses import dataclass

import numpy as np

from sequince.backend import Array
from sequince.context import StepContext
from sequince.priors import log_standard_normal
from sequince.state import ParticleState, Points
from sequince.steps.base import Step
from sequince.steps.mutation import AdaptiveMutation
from sequince.steps.resampling import Resample
from sequince.targets import Target
from sequince.transforms import Transform
from sequince_ns.schedules import QuantileThresholdSchedule
from sequince_ns.steps import ShellSelection, SurvivorWeighting

_INITIAL_DRAWS_PER_PARTICLE = 16
_MOST_INITIAL_DRAWS = 1_000_000
_MOST_FRUITLESS_DRAWS = 200_000


def exploration_steps(
    target: Target, size: int, transform: Transform, upper_bound: float | None, *, thorough: bool
) -> list[Step]:
    """Unless `thorough`, the mutation mixes only well enough to guide and check a refinement."""
    mutation = AdaptiveMutation(transform=transform, correlation=0.25 if thorough else 0.5)
    return [
        ShellSelection(target, _KeepAtMost(size), log_likelihood_upper_bound=upper_bound),
        SurvivorWeighting(),
        Resample(num_particles=size),
        mutation,
    ]


@dataclass(frozen=True)
class _KeepAtMost:
    """Keeps half the particles, or `size` of the larger initial sample."""

    size: int

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        schedule = QuantileThresholdSchedule(max(0.5, 1 - self.size / state.num_particles))
        return schedule(log_likelihoods, state, context)


def initial_state(
    target: Target, size: int, ndim: int, generator: np.random.Generator
) -> ParticleState:
    """Draws from the prior, many more than the `size` that later levels have.

    Sixteen times as many replace the first four levels, for about as many likelihood calls, with
    half the variance and no mutation. If the likelihood is flat almost everywhere, drawing goes on
    until enough points are off the plateau.
    """
    fewest = min(_INITIAL_DRAWS_PER_PARTICLE * size, _MOST_INITIAL_DRAWS)
    batches: list[Array] = []
    values: list[Array] = []
    floor, num_on_floor = math.inf, 0
    while True:
        batches.append(generator.standard_normal((size, ndim)))
        values.append(target.log_likelihood(batches[-1]))
        if values[-1].min() < floor:
            floor, num_on_floor = values[-1].min(), 0
        num_on_floor += int(np.count_nonzero(values[-1] == floor))
        num_drawn = size * len(batches)
        if (num_found := num_drawn - num_on_floor) > 0:
            is_enough = num_found >= size / 8 or num_drawn >= _MOST_INITIAL_DRAWS
        else:
            is_enough = num_drawn >= _MOST_FRUITLESS_DRAWS
        if is_enough and num_drawn >= fewest:
            break
    state = ParticleState(np.concatenate(batches))
    points = Points(state.particles, log_standard_normal(state.particles), np.concatenate(values))
    return state.with_points(points).replace(cache_owner=target)
