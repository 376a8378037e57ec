"""Select, move and weigh: the one step of the built-in particle filters.

With carried weights W and a look-ahead m (or 1), ancestors are drawn in proportion to W m when the
criterion asks for it, and a particle then starts from Σ(W m) / (N m[ancestor]); otherwise it keeps
W. A move multiplies that by transition / proposal, and the emission by its likelihood. The sum of
the results is the step's factor in an unbiased estimate of the marginal likelihood.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sequince import weights
from sequince.arrays.arguments import require_between
from sequince.errors import ArgumentError
from smcx.particle.gradients import derivative_only
from smcx.particle.lineage import Lineage
from smcx.particle.loop import Observation, Progress
from smcx.particle.posterior import ParticleFilterRecord
from smcx.particle.resampling import ResamplingFn, Scheme, stage_resampler
from smcx.tracing import keys, precision
from smcx.tracing.returns import as_arrays
from smcx.tracing.staging import Callback, PyTree, describe, stage

Criterion: TypeAlias = Callable[[Array, Array, Array], Array | bool]
"""From normalised log weights, their ESS and the time index, to whether to resample."""

_CHECK_EVERY = 128
"""Rounding is checked at these steps and at powers of two, since a check costs a few steps."""
_MOST_CHECKED = 2048


class Model(Protocol):
    """A PyTree of callbacks, seen as operations on the whole cloud."""

    def initial(self, words: Array, now: Observation) -> PyTree: ...

    def look_ahead(self, now: Observation, previous: ParticleFilterRecord) -> Array | None:
        """log m for each previous particle, or None."""

    def move(
        self, words: Array, now: Observation, parents: PyTree, previous: ParticleFilterRecord
    ) -> tuple[PyTree, Array | None]:
        """The new particles, and log(transition / proposal) for each, or None."""

    def log_likelihood(self, now: Observation, particles: PyTree) -> Array: ...


class FeynmanKac(NamedTuple):
    model: Model
    resample: Scheme | Callback
    criterion: Callback | Array | np.floating
    """A function, or the fraction of the particles below which the ESS triggers resampling."""

    def start(self, words: Array, now: Observation) -> tuple[Lineage, ParticleFilterRecord]:
        particles = self.model.initial(words, now)
        scores = _unless_missing(now, self.model.log_likelihood(now, particles))
        count = len(scores)
        scores = self._checked(scores, now, particles, lambda model: model.initial(words, now))
        log_weights, total = weights.log_normalize(scores)
        increment = _unless_missing(now, total - math.log(count))
        if not isinstance(self.criterion, Callback):
            increment = jnp.where((self.criterion >= 0) & (self.criterion <= 1), increment, jnp.nan)
        ancestors = jnp.arange(count, dtype=jnp.int32)
        record = ParticleFilterRecord(particles, log_weights, ancestors, increment)
        return Lineage.founded(log_weights), record

    def advance(
        self, words: Array, now: Observation, before: Progress
    ) -> tuple[Lineage, ParticleFilterRecord]:
        ancestors, parents, scores, lineage = self._select(keys.branch(words, 0), now, before)

        def move(model: Model) -> tuple[PyTree, Array | None]:
            return model.move(keys.branch(words, 1), now, parents, before.record)

        particles, log_ratios = move(self.model)
        gains = _unless_missing(now, self.model.log_likelihood(now, particles))
        if log_ratios is not None:
            gains += log_ratios.astype(gains.dtype)
        scores = self._checked(reweighted(scores, gains), now, particles, lambda m: move(m)[0])
        log_weights, increment = weights.log_normalize(scores)
        if log_ratios is None:
            increment = jnp.where(now.is_missing, derivative_only(increment), increment)
        return lineage, ParticleFilterRecord(particles, log_weights, ancestors, increment)

    def noise(self, progress: Progress) -> tuple[Array, Array]:
        return progress.private.variances(lax.stop_gradient(jnp.exp(progress.record.log_weights)))

    def _checked(
        self, scores: Array, now: Observation, particles: PyTree, draw: Callable[[Model], PyTree]
    ) -> Array:
        """The log weights of the `particles` that `draw` made, or NaN if float32 blurs them."""
        parts = self.model, now.stand_in, particles
        if not (precision.is_checked.value and precision.has_float32(parts)):
            return scores
        (model, emission, particles), held = lax.stop_gradient((parts, scores))

        def sampled(cloud: PyTree) -> PyTree:
            # The check takes a weighted mean, which a sample gives well enough.
            return jax.tree.map(lambda rows: rows[:: math.ceil(len(rows) / _MOST_CHECKED)], cloud)

        def log_likelihood(turn: Array) -> Array:
            # One part at a time, since equal steps in an emission and a state would cancel. Each
            # goes one step and then two, since it may start exactly on a limit of the model.
            def nudged(tree: PyTree, part: int) -> PyTree:
                once = precision.nudged(tree, turn // 2 == part)
                return precision.nudged(once, turn == 2 * part + 1)

            other = nudged(model, 0)
            is_narrow = precision.has_float32(particles)
            cloud = nudged(sampled(particles), 1) if is_narrow else sampled(draw(other))
            return other.log_likelihood(now._replace(stand_in=nudged(emission, 2)), cloud)

        def is_blurred() -> Array:
            found = lax.stop_gradient(lax.map(log_likelihood, jnp.arange(6, dtype=jnp.int32)))
            shares = weights.normalize(sampled(held)).astype(found.dtype)
            is_changed = jax.vmap(precision.is_unresolved, (0, 0, None))(
                found[::2], found[1::2], shares
            )
            return (is_changed.any() & ~now.is_missing) | precision.skips_whole_numbers(particles)

        is_due = (now.time % _CHECK_EVERY == 0) | (now.time & (now.time - 1) == 0)
        # A sum spoils the derivatives too, where a choice would make them zero.
        return scores + jnp.where(lax.cond(is_due, is_blurred, lambda: False), jnp.nan, 0.0)

    def _select(self, words: Array, now: Observation, before: Progress) -> tuple[PyTree, ...]:
        """The ancestors, their states, the log weights that offspring start from, the lineage."""
        particles, carried = before.record[:2]
        count, first_stage, ess = len(carried), carried, before.ess
        look_ahead = self.model.look_ahead(now, before.record)
        if look_ahead is not None:
            look_ahead = _unless_missing(now, look_ahead.astype(carried.dtype))
            first_stage, total = weights.log_normalize(reweighted(carried, look_ahead))
            ess = weights.ess(first_stage)
        if isinstance(self.criterion, Callback):
            is_due = self.criterion(first_stage, ess, now.time)
        else:
            is_due = ess < self.criterion * count
        if look_ahead is not None:
            # A look-ahead that rules out every particle is ignored, and one that is NaN is shown.
            is_due &= total > -jnp.inf
            carried = jnp.where(total < jnp.inf, carried, jnp.nan)

        def resampled() -> tuple[Array, ...]:
            odds = lax.stop_gradient(jnp.exp(first_stage))
            ancestors = self.resample(words, odds)
            scores = derivative_only(take(carried, ancestors)) - math.log(count)
            if look_ahead is not None:
                scores += lax.stop_gradient(total - take(look_ahead, ancestors))
            lineage = before.private and before.private.resampled(odds, ancestors)
            return ancestors, take(particles, ancestors), scores, lineage

        def kept() -> tuple[Array, ...]:
            return jnp.arange(count, dtype=jnp.int32), particles, carried, before.private

        return lax.cond(is_due, resampled, kept)


def take(cloud: PyTree, indices: Array, mode: str = "clip") -> PyTree:
    """The particles at `indices`. With mode "fill", an index of -1 gives NaN."""
    return jax.tree.map(
        lambda rows: rows.at[indices].get(mode=mode, wrap_negative_indices=False), cloud
    )


def reweighted(log_weights: Array, log_factors: Array) -> Array:
    """Their sum. A particle with no weight may have left the model's domain, and give NaN."""
    return jnp.where(log_weights == -jnp.inf, log_weights, log_weights + log_factors)


def _unless_missing(now: Observation, log_values: Array) -> Array:
    return jnp.where(now.is_missing, 0, log_values)


def build(
    model: Model,
    cloud: PyTree,
    dtype: np.dtype[np.floating],
    resampling_fn: ResamplingFn | str,
    threshold: float | Criterion,
) -> tuple[FeynmanKac, ParticleFilterRecord]:
    """The algorithm for these shapes of `cloud` and weights of `dtype`, and its record."""
    count = jax.tree.leaves(cloud)[0].shape[0]
    log_weights, scalar = jax.ShapeDtypeStruct((count,), dtype), jax.ShapeDtypeStruct((), dtype)
    criterion: Callback | Array | np.floating
    if callable(threshold):
        time = jax.ShapeDtypeStruct((), jnp.int32)
        criterion = stage("resampling_threshold", threshold, log_weights, scalar, time, check=_flag)
    elif isinstance(threshold, jax.core.Tracer):
        criterion = threshold.astype(dtype)
    else:
        name = "resampling_threshold, a fraction of num_particles,"
        criterion = dtype.type(require_between(name, threshold, 0, 1, closed=True))
    algorithm = FeynmanKac(model, stage_resampler(resampling_fn, count, dtype), criterion)
    ancestors = jax.ShapeDtypeStruct((count,), jnp.int32)
    return algorithm, ParticleFilterRecord(cloud, log_weights, ancestors, scalar)


def _flag(name: str, returned: object) -> Array:
    flag = as_arrays(name, returned)
    if not isinstance(flag, Array) or flag.shape != () or flag.dtype != bool:
        raise ArgumentError(f"{name} must return a Boolean of shape (); got {describe(flag)}.")
    return flag
