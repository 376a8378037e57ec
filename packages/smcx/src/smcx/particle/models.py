"""The models of the built-in filters: per-particle callbacks, mapped over the cloud."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from sequince.statistics.covariance import cholesky, weighted_moments
from smcx.particle import gradients
from smcx.particle.loop import Observation
from smcx.particle.posterior import ParticleFilterRecord
from smcx.tracing import keys
from smcx.tracing.staging import Callback, PyTree

_USE_DENSITY = (
    "Use guided_filter, which differentiates log_transition_fn instead: the transition can serve "
    "as its proposal."
)


def sample_each(
    sampler: Callback, words: Array, clouds: tuple[PyTree, ...], *shared: Array | None
) -> PyTree:
    """Call a sampler on each particle of the clouds, with a key of its own."""
    each = keys.for_particles(words, len(jax.tree.leaves(clouds)[0]))
    sample = partial(gradients.sample, "transition_sampler", _USE_DENSITY, sampler)
    return jax.vmap(lambda words, *states: sample(words, *states, *shared))(each, *clouds)


def score_each(
    density: Callback, emission: Array | None, clouds: tuple[PyTree, ...], input_t: Array | None
) -> Array:
    return jax.vmap(lambda *states: density(emission, *states, input_t))(*clouds)


def _draw_cloud(sampler: Callback, words: Array, *given: Array | None) -> PyTree:
    remedy = "Start one step earlier, from a fixed distribution and a missing emission."
    return gradients.sample("initial_sampler", remedy, sampler, words, *given)


class Transition(NamedTuple):
    """The move of the bootstrap and auxiliary filters."""

    sampler: Callback

    def __call__(
        self, words: Array, now: Observation, parents: PyTree
    ) -> tuple[PyTree, Array | None]:
        return sample_each(self.sampler, words, (parents,), now.input), None


class Proposal(NamedTuple):
    """The move of the guided filter, which sees the emission."""

    sampler: Callback
    log_proposal: Callback
    log_transition: Callback

    def __call__(
        self, words: Array, now: Observation, parents: PyTree
    ) -> tuple[PyTree, Array | None]:
        def takes_gaps() -> Array:
            parent = jax.tree.map(lambda leaf: leaf[0], parents)
            trial = self.sampler(keys.branch(words, 2), parent, now.emission, now.input)
            return jnp.isfinite(self.log_proposal(now.emission, trial, parent, now.input))

        # There is no transition to sample at a gap. A proposal that cannot take NaN is aimed at a
        # nearby emission instead, which the weights correct for like any other proposal.
        is_usable = lax.cond(now.is_missing, takes_gaps, lambda: True)
        aim = jnp.where(is_usable, now.emission, now.stand_in)
        # With a discrete choice, the draws are held fixed and the model's densities differentiated.
        is_held = gradients.makes_choices(self.sampler)
        hold: Callable[[PyTree], PyTree] = lax.stop_gradient if is_held else lambda x: x
        particles = sample_each(*hold((self.sampler, words, (parents,), aim, now.input)))
        forward = score_each(self.log_transition, None, (particles, parents), now.input)
        proposed = score_each(self.log_proposal, aim, (particles, parents), now.input)
        return particles, forward - hold(proposed).astype(forward.dtype)


class Markov(NamedTuple):
    """A model with known parameters. With `log_auxiliary`, it is the auxiliary filter."""

    initial_sampler: Callback
    log_observation: Callback
    mover: Transition | Proposal
    log_auxiliary: Callback | None = None
    first_move: Transition | None = None
    """For a model that starts a step before its first emission."""

    def initial(self, words: Array, now: Observation) -> PyTree:
        cloud = _draw_cloud(self.initial_sampler, words, now.input)
        if self.first_move is None:
            return cloud
        return self.first_move(keys.branch(words, 1), now, cloud)[0]

    def look_ahead(self, now: Observation, previous: ParticleFilterRecord) -> Array | None:
        if self.log_auxiliary is None:
            return None
        return score_each(self.log_auxiliary, now.stand_in, (previous.particles,), now.input)

    def move(
        self, words: Array, now: Observation, parents: PyTree, previous: ParticleFilterRecord
    ) -> tuple[PyTree, Array | None]:
        return self.mover(words, now, parents)

    def log_likelihood(self, now: Observation, particles: PyTree) -> Array:
        return score_each(self.log_observation, now.stand_in, (particles,), now.input)


class StateAndParams(NamedTuple):
    """A particle of the Liu-West filter."""

    state: PyTree
    params: Array


class LiuWest(NamedTuple):
    """Shrinks each particle's parameters towards their mean, and adds back the variance lost."""

    param_sampler: Callback
    initial_sampler: Callback
    log_observation: Callback
    transition_sampler: Callback
    log_auxiliary: Callback
    shrinkage: Array

    def initial(self, words: Array, now: Observation) -> PyTree:
        params = self.param_sampler(keys.branch(words, 2))
        state = _draw_cloud(self.initial_sampler, keys.branch(words, 3), params, now.input)
        return StateAndParams(state, params)

    def _kernel(self, params: Array, previous: ParticleFilterRecord) -> tuple[Array, Array]:
        """The centres of the kernels at `params`, and the covariance of the previous cloud."""
        weights = jnp.exp(previous.log_weights).astype(params.dtype)
        with jax.numpy_rank_promotion("allow"):
            # Weights sum to one only to rounding, which a large mean would turn into a drift.
            origin = previous.particles.params[0]
            mean, covariance = weighted_moments(previous.particles.params - origin, weights)
            return params + (1 - self.shrinkage) * (mean - (params - origin)), covariance

    def look_ahead(self, now: Observation, previous: ParticleFilterRecord) -> Array:
        state, params = previous.particles
        centres, _ = self._kernel(params, previous)
        return score_each(self.log_auxiliary, now.stand_in, (state, centres), now.input)

    def move(
        self, words: Array, now: Observation, parents: PyTree, previous: ParticleFilterRecord
    ) -> tuple[PyTree, Array | None]:
        centres, covariance = self._kernel(parents.params, previous)
        noise = jax.random.normal(keys.wrap(keys.branch(words, 2)), centres.shape, centres.dtype)
        params = centres + jnp.sqrt(1 - self.shrinkage**2) * (noise @ cholesky(covariance).T)
        clouds = parents.state, params
        state = sample_each(self.transition_sampler, keys.branch(words, 3), clouds, now.input)
        return StateAndParams(state, params), None

    def log_likelihood(self, now: Observation, particles: PyTree) -> Array:
        return score_each(self.log_observation, now.stand_in, particles, now.input)
