"""A Markov chain for each particle, and the Metropolis-Hastings test that advances them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from sequince import random
from sequince.arrays import backend
from sequince.arrays.types import Array, Key
from sequince.model.transforms import Bijection
from sequince.smc import Metadata, Points, StepContext, Target


class Chains(NamedTuple):
    """The present state of a Markov chain for each particle, and the counts of their sweeps."""

    points: Points
    position: Array
    """The particles in the transformed coordinates."""
    log_density: Array
    """The target's density in those coordinates."""
    calls: Array
    sweeps: Array
    acceptance: Array
    """The sum over sweeps of the fraction accepted."""
    unmixed: Array
    """Whether the sweeps ran out before the chains had forgotten their start."""

    def counted(self, calls: Array | int, sweeps: int, acceptance: Array | float) -> "Chains":
        return self._replace(
            calls=self.calls + calls,
            sweeps=self.sweeps + sweeps,
            acceptance=self.acceptance + acceptance,
        )


Moved: TypeAlias = tuple[Chains, Metadata, Key]
"""The chains after a move, the entries to replace in the context's metadata, and the next key."""


class Decision(NamedTuple):
    """For each chain, whether its proposal needed the likelihood, and whether it was accepted."""

    evaluated: Array
    accepted: Array


@dataclass(frozen=True)
class Space:
    """The current target, seen in a mutation's coordinates."""

    target: Target
    context: StepContext
    bijection: Bijection

    def start(self, points: Points) -> Chains:
        position, log_volume = self.bijection.forward(points.particles)
        log_density = self.target.log_density(points, self.context) + log_volume
        none = backend.integer(0, position)
        zero, no = backend.asarray(0.0, position), backend.flag(False, position)
        return Chains(points, position, log_density, none, none, zero, no)

    def evaluate(self, position: Array) -> tuple[Points, Array, Array]:
        """The points at `position`, their log density there, and the likelihood calls made."""
        particles, log_volume = self.bijection.inverse(position)
        log_prior = self.target.prior_at(particles)
        return self._complete(particles, log_prior, log_volume, log_prior + log_volume > -math.inf)

    def _complete(
        self, particles: Array, log_prior: Array, log_volume: Array, needed: Array
    ) -> tuple[Points, Array, Array]:
        log_likelihood, calls = self.target.likelihood_at(particles, needed, self.context)
        points = Points(particles, log_prior, log_likelihood)
        return points, self.target.log_density(points, self.context) + log_volume, calls

    def metropolis(
        self, chains: Chains, proposed: Array, log_hastings: Array | float, key: Key
    ) -> tuple[Chains, Decision, Key]:
        """Accept or reject a proposal for each chain. `log_hastings` is log q(x|y) - log q(y|x)."""
        xp = backend.namespace(proposed)
        log_uniform, key = random.log_uniform(key, (proposed.shape[0],), proposed)
        particles, log_volume = self.bijection.inverse(proposed)
        log_prior = self.target.prior_at(particles)
        with np.errstate(invalid="ignore"):
            to_beat = chains.log_density + (log_uniform - log_hastings)
        floor = to_beat if self.target.is_hard_constraint else -math.inf
        evaluated = log_prior + log_volume > floor
        points, log_density, calls = self._complete(particles, log_prior, log_volume, evaluated)
        accepted = evaluated & (log_density > to_beat)
        if backend.is_traced(accepted):
            # Compiled code cannot raise, so a bad value is kept for the host's check to find.
            accepted = (accepted | xp.logical_not(_is_valid(points))) & _is_valid(chains.points)

        choose = partial(backend.where_rows, accepted)
        points = Points(*map(choose, points, chains.points))
        chains = chains._replace(
            points=points,
            position=points.particles
            if particles is proposed
            else choose(proposed, chains.position),
            log_density=choose(log_density, chains.log_density),
        )
        rate = xp.astype(backend.count(accepted), proposed.dtype) / proposed.shape[0]
        return chains.counted(calls, 1, rate), Decision(evaluated, accepted), key


def _is_valid(points: Points) -> Array:
    return (points.log_prior < math.inf) & (points.log_likelihood < math.inf)
