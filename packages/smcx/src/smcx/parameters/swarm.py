"""The passes of iterated filtering (IF2; Ionides, Nguyen, Atchadé, Stoev and King, 2015).

Each particle carries parameters of its own, which take a random walk as the filter runs. A pass
starts from the parameters that the last one ended with, so they gather at the maximum as the walk
is cooled.

The walk's size tunes itself. Each pass adds twice the variance that the swarm showed in the last,
when it was tightest. So the walk grows until the likelihood holds it, at a few standard errors.
That variance is taken about the swarm's first mean, or lost ancestors would look like information.
"""

import math
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from sequince.arrays.types import HostArray
from sequince.arrays.xla.normals import normal
from sequince.progress import Reporter
from sequince.statistics import resamplers
from sequince.statistics.covariance import cholesky
from smcx.parameters.bank import Bank
from smcx.particle import loop
from smcx.particle.feynman_kac import FeynmanKac
from smcx.particle.loop import Observation, Progress
from smcx.particle.models import StateAndParams
from smcx.particle.posterior import ParticleFilterRecord
from smcx.particle.resampling import Scheme
from smcx.tracing import keys
from smcx.tracing.staging import Callback, PyTree, compiled

_GROWTH = 2.0
_WINDOW, _MOST_SEARCH_PASSES = 10, 100
_COOLED = 0.1
"""The last pass's steps, as a fraction of the first's."""
_TIME_BLOCKS = 8


class Swarm(NamedTuple):
    """Equally weighted parameter vectors, the covariance that sets their walk, and their past."""

    points: HostArray
    covariance: HostArray
    history: tuple[HostArray, ...] = ()
    """For each pass, its log likelihood and then the mean of each parameter."""

    @classmethod
    def at(cls, point: HostArray, covariance: HostArray) -> Self:
        return cls(point[None], covariance)

    @property
    def estimate(self) -> HostArray:
        recent = np.array(self.history[-min(_WINDOW, len(self.history) // 3) :])[:, 1:]
        # This form keeps a fixed parameter exactly at its value, which may be a bound.
        return recent[0] + (recent - recent[0]).mean(axis=0)


class Climber(NamedTuple):
    """Runs passes. The bank holds the model for one particle; `bounds` has shape (2, p)."""

    bank: Bank
    bounds: HostArray
    num_particles: int
    rng: Generator
    bar: Reporter

    def search(self, start: Swarm) -> tuple[list[Swarm], HostArray]:
        """The swarms that a start leads to, and which parameters never settled.

        A plateau, such as that of a rate too quick to matter, lets the walk grow without end, and
        draws it off any low peak. So a loose search is repeated with those steps held small.
        """
        swarm, is_loose = self._settle(start, np.inf)
        if not is_loose.any():
            return [swarm], is_loose
        widest = np.where(is_loose, _split(start.covariance)[0], np.inf)
        return [swarm, self._settle(start, widest)[0]], is_loose

    def _settle(self, swarm: Swarm, widest: HostArray | float) -> tuple[Swarm, HostArray]:
        """The swarm once its place and size are steady, and which parameters never were."""
        scales = []
        for done in range(_MOST_SEARCH_PASSES):
            swarm, seen = self._pass(swarm, 1.0)
            (old, old_shape), (new, shape) = _split(swarm.covariance), _split(seen)
            scales.append(scale := np.minimum(np.sqrt(old * np.maximum(new, 1e-3 * old)), widest))
            shape = 0.7 * old_shape + 0.28 * shape + 0.02 * np.eye(len(scale))
            swarm = swarm._replace(covariance=shape * np.outer(scale, scale))
            if done >= 2 * _WINDOW:
                moved = abs(swarm.history[-1][1:] - swarm.history[-_WINDOW][1:]) / scale
                is_loose = (moved > 4) | (abs(np.log(scale / scales[-_WINDOW])) > 1)
                if not is_loose.any():
                    break
        return swarm, is_loose

    def cool(self, swarm: Swarm, num_passes: int) -> Swarm:
        for heat in np.geomspace(1, _COOLED, num_passes):
            swarm = self._pass(swarm, heat)[0]
        return swarm

    def _pass(self, swarm: Swarm, heat: float) -> tuple[Swarm, HostArray]:
        """The swarm after a pass, and its spread about where it began."""
        origin = swarm.points[0]
        centre, dtype = origin + (swarm.points - origin).mean(axis=0), jnp.result_type(float)
        scale, shape = _split(swarm.covariance)
        factor = heat * math.sqrt(_GROWTH) * scale[:, None] * cholesky(shape)
        points = np.resize(swarm.points, (self.num_particles, len(centre)))
        arrays = points, factor, factor / math.sqrt(self.bank.length), self.bounds
        model = _Perturbed(
            self.bank.kernel_at, *(jnp.asarray(array.astype(dtype)) for array in arrays)
        )
        words = self.rng.integers(2**32, size=2, dtype=np.uint32)
        found = _filter(
            jnp.asarray(words), model, self.bank.observations, jnp.asarray(centre.astype(dtype))
        )
        points, shares, figures = (np.asarray(part, float) for part in found)
        points = points[resamplers.systematic(self.rng, shares, len(points))[0]]
        blocks = np.array_split(figures[:, 1:], min(len(figures), _TIME_BLOCKS))
        tightest = np.sqrt(np.min([block.mean(axis=0) for block in blocks], axis=0))
        offsets = points - centre
        row = np.append(figures[:, 0].sum(), centre + offsets.mean(axis=0))
        self.bar.update()
        seen = _split(offsets.T @ offsets)[1] * np.outer(tightest, tightest)
        return Swarm(points, swarm.covariance, (*swarm.history, row)), seen


def _split(covariance: HostArray) -> tuple[HostArray, HostArray]:
    """The deviations and the correlations."""
    scale = np.sqrt(np.diag(covariance))
    safe = np.where(scale > 0, scale, 1)
    return scale, covariance / np.outer(safe, safe) + np.diag(scale == 0)


class _Perturbed(NamedTuple):
    """The caller's model, in which each particle is a cloud of one, with parameters of its own."""

    kernel_at: Callback
    points: Array
    first_factor: Array
    """The step before the first emission is as large as all the others together, since it is the
    only one that a parameter of the initial state feels."""
    factor: Array
    bounds: Array

    def _walk(self, words: Array, points: Array, factor: Array) -> Array:
        noise = normal(keys.wrap(keys.branch(words, 4)), points.shape, points.dtype)
        points, lower, upper = points + noise @ factor.T, self.bounds[:1], self.bounds[1:]
        points = jnp.where(points < lower, 2 * lower - points, points)
        return jnp.where(points > upper, 2 * upper - points, points).clip(lower, upper)

    def initial(self, words: Array, now: Observation) -> StateAndParams:
        def one(words: Array, point: Array) -> PyTree:
            return self.kernel_at(point).model.initial(words, now)

        points = self._walk(words, self.points, self.first_factor)
        return StateAndParams(jax.vmap(one)(keys.for_particles(words, len(points)), points), points)

    def look_ahead(self, now: Observation, previous: ParticleFilterRecord) -> None:
        return None

    def move(
        self, words: Array, now: Observation, parents: PyTree, previous: ParticleFilterRecord
    ) -> tuple[StateAndParams, Array | None]:
        def one(words: Array, point: Array, parent: PyTree) -> tuple[PyTree, Array | None]:
            return self.kernel_at(point).model.move(words, now, parent, previous)

        points = self._walk(words, parents.params, self.factor)
        each = keys.for_particles(words, len(points))
        states, log_ratios = jax.vmap(one)(each, points, parents.state)
        return StateAndParams(states, points), None if log_ratios is None else _defined(log_ratios)

    def log_likelihood(self, now: Observation, particles: PyTree) -> Array:
        def one(state: PyTree, point: Array) -> Array:
            return self.kernel_at(point).model.log_likelihood(now, state)

        return _defined(jax.vmap(one)(*particles))


def _defined(scores: Array) -> Array:
    """A particle that has walked out of the model's domain loses its weight."""
    return jnp.where(scores < jnp.inf, scores, -jnp.inf)[:, 0]


@compiled()
def _filter(
    words: Array, model: _Perturbed, observations: Observation, centre: Array
) -> tuple[Array, Array, Array]:
    """The last parameters and weights, and for each time its increment and mean square offsets."""
    half = jnp.asarray(0.5, model.kernel_at.output.model.log_observation.output.dtype)
    algorithm, length = FeynmanKac(model, Scheme("systematic"), half), len(observations.time)

    def keep(figures: Array, row: Array | int, progress: Progress) -> Array:
        cloud, log_weights, _, increment = progress.record
        squares = jnp.exp(log_weights).astype(centre.dtype) @ (cloud.params - centre[None]) ** 2
        return figures.at[row].set(jnp.append(increment.astype(centre.dtype), squares))

    first = loop.begin(algorithm, words, observations)._replace(private=None)
    start = first, keep(jnp.zeros((length, 1 + len(centre)), centre.dtype), 0, first)
    last, figures = loop.fold(
        algorithm, partial(keys.derive, words), observations, (1, length), keep, start
    )
    return last.record.particles.params, jnp.exp(last.record.log_weights), figures
