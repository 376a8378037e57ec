"""Moving a population over a rugged likelihood, to find peaks and not to mix.

Each level makes the same few sweeps, however many of the moves are accepted. The shells of such a
search are biased. They serve only as leads for the integration.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sequince.arrays.types import HostArray, Key
from sequince.model.priors import log_standard_normal
from sequince.smc import ParticleState, Points, StepContext, current_target
from sequince.steps.base import HostStep, StepResult, record
from sequince_ns import tuning

_PINNED = 0.5
"""A coordinate is pinned down once its spread is under this part of the prior's."""
_SMALLEST_STEP = 1e-5


@dataclass(frozen=True)
class RuggedMoves(HostStep):
    """Sweeps of `propose`, each accepted if it stays above the level's threshold."""

    saved_name: ClassVar[str] = "RuggedMoves"

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        assert isinstance(key, np.random.Generator)
        target = current_target(context, self)
        particles, log_prior, log_likelihood = (np.array(part) for part in state.points)
        for _ in range(tuning.SWEEPS):
            proposed, is_symmetric = propose(particles, key)
            log_ratios = is_symmetric * (log_standard_normal(proposed) - log_prior)
            is_new = (proposed != particles).any(axis=1)
            (rows,) = np.nonzero(is_new & (-key.standard_exponential(len(is_new)) <= log_ratios))
            found, calls = target.evaluate(proposed[rows], context)
            inside = target.log_density(found, context) > -math.inf
            for old, new in zip((particles, log_prior, log_likelihood), found, strict=True):
                old[rows[inside]] = new[inside]
            context = context.count_calls(calls)
        state = state.with_points(Points(particles, log_prior, log_likelihood))
        return state, context, key, record(state, hit_sweep_limit=True)


def propose(particles: HostArray, rng: np.random.Generator) -> tuple[HostArray, HostArray]:
    """A candidate for each particle, and whether the prior's ratio must still be tested."""
    size, ndim = particles.shape
    some = rng.random((size, ndim)) < ndim ** -rng.random((size, 1))
    some[np.arange(size), rng.integers(ndim, size=size)] = True
    first, second = particles[rng.integers(size, size=(2, size))]
    noise, fraction = rng.standard_normal((size, ndim)), rng.random((size, 1))
    quartiles = np.quantile(particles, [0.25, 0.75], axis=0)
    spread = (quartiles[1] - quartiles[0]) / 1.35
    is_loose = spread > _PINNED
    moves = {
        "redraw some": np.where(some, noise, particles),
        "redraw the loose": np.where(is_loose if is_loose.any() else some, noise, particles),
        "step": particles + some * noise * _SMALLEST_STEP**fraction,
        "differential evolution": particles + 0.1**fraction * (first - second),
        "copy": np.where(some, first, particles),
    }
    kinds = np.asarray(rng.choice(len(moves), size, p=tuning.MOVE_SHARES))
    return np.choose(kinds[:, None], list(moves.values())), (kinds == 2) | (kinds == 3)
