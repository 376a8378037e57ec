"""The front door's first stage: nested sampling from a large sample of the prior."""

import math
from dataclasses import dataclass

import numpy as np

from sequince.arrays.backend import Array
from sequince.model.priors import log_standard_normal
from sequince.smc.context import StepContext
from sequince.smc.state import ParticleState, Points
from sequince.smc.targets import Target
from sequince.steps.base import Step
from sequince.steps.mutation import AdaptiveMutation
from sequince.steps.resampling import Resample
from sequince_ns.nested.schedules import QuantileThresholdSchedule
from sequince_ns.nested.steps import ShellSelection, SurvivorWeighting
from sequince_ns.proposal.coordinates import Coordinates
from sequince_ns.search.replenishing import SPARSE, Replenish
from sequince_ns.stages import Start

_INITIAL_DRAWS_PER_SURVIVOR = 16
_MOST_INITIAL_DRAWS = 1_000_000
_MOST_FRUITLESS_DRAWS = 200_000


def exploration(
    target: Target,
    size: int,
    ndim: int,
    coordinates: Coordinates,
    upper_bound: float | None,
    *,
    thorough: bool,
) -> tuple[list[Step], Start]:
    """Chains if `thorough`, and otherwise only what it takes to guide and check a refinement."""
    first_kept = size if thorough else size // 2
    mutation = AdaptiveMutation(
        transform=coordinates.for_chains, correlation=0.25 if thorough else 0.5
    )
    steps: list[Step] = [
        ShellSelection(target, _Halve(size, first_kept), log_likelihood_upper_bound=upper_bound)
    ]
    if thorough:
        steps += [SurvivorWeighting(), Resample(num_particles=size), mutation]
    else:
        steps += [Replenish(size, coordinates.for_replenishing, mutation, upper_bound is None)]
    return steps, lambda rng: (initial_state(target, first_kept, ndim, rng), {})


@dataclass(frozen=True)
class _Halve:
    """Keeps `first_kept` of the large initial sample, and then half, until too few are left."""

    size: int
    first_kept: int

    def __call__(self, log_likelihoods: Array, state: ParticleState, context: StepContext) -> Array:
        if state.num_particles < SPARSE * self.size:
            return math.inf
        discarded = 0.5 if context.step_index else 1 - self.first_kept / state.num_particles
        return QuantileThresholdSchedule(discarded)(log_likelihoods, state, context)


def initial_state(
    target: Target, size: int, ndim: int, generator: np.random.Generator
) -> ParticleState:
    """Draws from the prior, many more than the `size` that the first level keeps.

    Sixteen times as many replace the first four levels, for about as many likelihood calls and with
    no fit that could miss a mode. If the likelihood is flat almost everywhere, drawing goes on
    until enough points are off the plateau.
    """
    fewest = max(min(_INITIAL_DRAWS_PER_SURVIVOR * size, _MOST_INITIAL_DRAWS), 2 * size)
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
