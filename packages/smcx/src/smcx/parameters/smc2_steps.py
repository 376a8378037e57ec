"""SMC² as steps of the core's runner, after Chopin, Jacob and Papaspiliopoulos (2013).

Each parameter particle carries a filter, and is weighted by that filter's estimate of each new
emission's likelihood. When the weights grow uneven, the particles are resampled and moved by
particle Metropolis-Hastings. An emission that would leave too few of them enters by degrees, as a
rising power of its estimate, which is exact because the filters are part of the target.

The context's metadata holds the "filters", the number of emissions that they have seen ("time"),
and the "power" of the last one. The state holds a copy of their positions and densities.
"""

from dataclasses import dataclass, field
from typing import ClassVar, cast

import jax
import numpy as np
from numpy.random import Generator

from sequince import ParticleState, Posterior, StepContext
from sequince.arrays.types import Array, HostArray, Key
from sequince.errors import ArgumentError, CollapseError
from sequince.smc import Metadata, Points
from sequince.statistics import resamplers
from sequince.steps import AdaptiveMutation, Resample, SMCStep, StepResult
from sequince.steps.base import normalize_weights
from sequince.steps.mutation import Chains, Decision, Reference, Space
from sequince.steps.weighting import next_exponent
from smcx.display import brief
from smcx.parameters import overflow, pytrees
from smcx.parameters.bank import MOST_PARTICLES, Bank, Filters
from smcx.parameters.moves import accept
from smcx.parameters.pipelines import draw
from smcx.tracing.staging import Callback

_ESS_SHARE = 0.5
_RESTART_VARIANCE = 2.5


class PosteriorSoFar(Posterior):
    """The posterior given the emissions that have entered."""

    def shortfall(self, context: StepContext) -> str | None:
        if context.stop_requested:
            return None
        return f"The run has reached emission {context.metadata['time']}. Call smc2 to finish it."


@dataclass(frozen=True, eq=False)
class Assimilate(SMCStep):
    """Weights the particles by the next emission, or by as much of it as keeps half the ESS."""

    bank: Bank = field(compare=False)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        rng = cast(Generator, key)
        self.bank.resize(context.metadata["num_particles"])
        filters = Filters(**context.metadata["filters"])
        time, before = context.metadata["time"], context.metadata["power"]
        if before == 1:
            filters, time, before = self.bank.advance(rng, filters, time), time + 1, 0.0
        if np.max(filters.latest + state.log_weights) == -np.inf:
            if filters.is_undefined.any():
                position = filters.positions[filters.is_undefined.argmax()]
                raise overflow.undefined_at(self.bank, position)
            raise CollapseError(
                f"Every filter had zero weight at step {time - 1}. Check that emission, or use "
                "more particles, a guided filter or a wider prior."
            )
        power = float(
            next_exponent(state, filters.latest, np.array(before), _ESS_SHARE, conditional=False)
        )
        so_far = context.log_normalizer
        state = state.reweighted((power - before) * filters.latest)
        state, context = normalize_weights(state, context.with_metadata(time=time, power=power))
        output = {
            "time": time - 1,
            "increment": float(context.log_normalizer - so_far),
            "ess": float(state.ess),
            "undefined_share": float(filters.is_undefined.mean()) if before == 0 else 0.0,
        }
        return *_holding(state, context, filters), rng, output

    def status(self, context: StepContext) -> dict[str, float]:
        return {"emission": context.metadata["time"], "of": self.bank.length}


def _holding(
    state: ParticleState, context: StepContext, filters: Filters
) -> tuple[ParticleState, StepContext]:
    state = state.with_points(_points(filters, context)).replace(cache_owner=context.target)
    return state, context.with_metadata(filters=filters._asdict())


def _points(filters: Filters, context: StepContext) -> Points:
    log_likelihood = filters.log_likelihood(context.metadata["power"])
    return Points(filters.positions, filters.log_prior, log_likelihood)


def is_uneven(state: ParticleState, context: StepContext) -> HostArray:
    """Whether the particles are due to be resampled and moved."""
    return (context.metadata["power"] < 1) | (state.ess < _ESS_SHARE * state.num_particles)


@dataclass(frozen=True, eq=False)
class ResampleMove(AdaptiveMutation):
    """The core's resampling and default mutation, with each particle's filter carried along."""

    bank: Bank = field(compare=False)

    # The noise in a likelihood makes even the shortest steps fail much of the time.
    target_acceptance: ClassVar[float] = 0.15

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        count = state.num_particles
        numbered = state.replace(particles=np.arange(count, dtype=float)[:, None])
        state, context, rng, _ = Resample()(numbered, context, key)
        filters = Filters(**context.metadata["filters"]).take(np.array(state.particles[:, 0], int))
        state, context = _holding(state, context, filters)
        halves = filters.take(slice(count // 2)), filters.take(slice(count // 2, None))
        state, context, rng, output = super().__call__(
            state, context.with_metadata(halves=halves), rng
        )
        filters = jax.tree.map(lambda *rows: np.concatenate(rows), *context.metadata["halves"])
        context = context.with_metadata(halves=None, moved_at=context.metadata["time"])
        return *_holding(state, context, filters), rng, output

    def move(
        self, chains: Chains, space: Space, reference: Reference, key: Key
    ) -> tuple[Chains, Metadata, Key]:
        # The halves take turns.
        moving, resting = space.context.metadata["halves"]
        space = _SpaceWithFilters(space.target, space.context, space.bijection, self.bank, [moving])
        chains, entries, key = super().move(chains, space, reference, key)
        return chains, entries | {"halves": (resting, *space.held)}, key


@dataclass(frozen=True)
class _SpaceWithFilters(Space):
    """Runs a new filter for each proposal, and keeps it if the proposal is accepted."""

    bank: Bank
    held: list[Filters]
    """One entry: the filters of the chains as they now stand."""

    def metropolis(
        self, chains: Chains, proposed: Array, log_hastings: Array | float, key: Key
    ) -> tuple[Chains, Decision, Key]:
        time, power = self.context.metadata["time"], self.context.metadata["power"]
        rng = cast(Generator, key)
        new = self.bank.run(rng, np.asarray(proposed), time)
        self.held[0], accepted = accept(rng, self.held[0], new, np.asarray(log_hastings), power)
        points = _points(self.held[0], self.context)
        evaluated: HostArray = new.log_prior > -np.inf
        chains = chains._replace(
            points=points, position=points.particles, log_density=self.held[0].log_density(power)
        )
        chains = chains.counted(evaluated.sum(), 1, accepted.mean())
        return chains, Decision(evaluated, accepted), key


@dataclass(frozen=True, eq=False)
class Supervise(SMCStep):
    """Starts the run, starts it again if the filters are too noisy, and ends it.

    Starting again is exact, where exchanging the filters of a running sampler adds noise.
    """

    bank: Bank = field(compare=False)
    prior: Callback = field(compare=False)
    moves: ResampleMove = field(compare=False)
    may_grow: bool = field(compare=False)

    def start(self, rng: Generator, num_particles: int) -> tuple[ParticleState, StepContext]:
        self.bank.resize(num_particles)
        draws = pytrees.flatten(draw(self.prior, rng), 1)
        # If the draws came sorted, the halves of the population would be two different regions.
        filters = self.bank.run(rng, rng.permutation(draws), 1)
        self._check_draws(filters)
        is_inside = filters.log_prior > -np.inf
        state = ParticleState(np.resize(filters.positions[is_inside], draws.shape))
        metadata = {"time": 1, "power": 0.0, "num_particles": num_particles, "shuffled": True}
        context = StepContext.start(draws, metadata).with_metadata(filters=filters._asdict())
        return self.moves.initialize_functional_state_and_context(state, context)

    def _check_draws(self, filters: Filters) -> None:
        if (is_outside := filters.log_prior == -np.inf).mean() > 0.01:
            raise ArgumentError(
                f"log_prior_fn is -inf at {is_outside.sum()} of prior_sampler's draws, such as "
                f"{brief(self.bank.params(filters.positions[is_outside.argmax()]))}. They must "
                "describe the same distribution."
            )
        # Proposals fill every dimension, so their Hastings terms would be wrong for a constant.
        if (is_fixed := np.ptp(filters.positions, axis=0) == 0).any():
            name = pytrees.names(self.bank.params(filters.positions[0]))[is_fixed.argmax()]
            raise ArgumentError(
                f"prior_sampler never varies {name}. Leave a fixed value out of the parameters, "
                "and close over it in model_fn."
            )

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        target = PosteriorSoFar(self.bank.log_prior, self.bank.run)  # type: ignore[arg-type]
        return state, context.replace(target=target)

    def __call__(self, state: ParticleState, context: StepContext, key: Key) -> StepResult:
        bank, time, rng = self.bank, context.metadata["time"], cast(Generator, key)
        may_grow, is_last = (
            self.may_grow and bank.num_particles < MOST_PARTICLES,
            time == bank.length,
        )
        # Noise in the filters unbalances the weights too, so it cannot grow unnoticed for long.
        is_due = is_last or (may_grow and context.metadata.get("moved_at") == time)
        if context.metadata["power"] < 1 or not is_due:
            return state, context, rng, None
        filters = Filters(**context.metadata["filters"])
        rows = np.asarray(resamplers.systematic(rng, state.weights, state.num_particles)[0])
        variance = bank.noise(rng, filters.positions[rows], time)
        if may_grow and variance > _RESTART_VARIANCE:
            # The variance grows with the data, but early parameters overstate how fast.
            size = bank.particles_for(variance * min(bank.length / time, 2) / 1.5)
            return *self._restart(rng, size, context), rng, None
        if is_last:
            states, typical = (
                pytrees.with_leaves(bank.state, bank.draw_states(rng, filters)),
                filters.take(rows),
            )
            overflow.require_harmless(rng, bank, typical, typical.positions.std(axis=0))
            context = context.request_stop().with_metadata(
                filters=None, loglik_variance=variance, final_states=pytrees.to_plain(states)
            )
        return state, context, rng, None

    def _restart(
        self, rng: Generator, num_particles: int, old: StepContext
    ) -> tuple[ParticleState, StepContext]:
        state, new = self.start(rng, num_particles)
        begun = {"first_iteration": int(old.step_index) + 1, "moved_at": None}
        metadata = old.metadata | new.metadata | begun
        return state, new.replace(step_index=old.step_index, target=old.target, metadata=metadata)
