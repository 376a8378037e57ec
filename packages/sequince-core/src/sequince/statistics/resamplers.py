"""The four resampling schemes that Douc, Cappé and Moulines (2005) compare.

Each takes `(key, weights, num_samples)` and returns `(indices, key)`. The weights need not sum to
one. Index i appears `num_samples * weights[i] / sum(weights)` times on average, and never if its
weight is zero. The indices are sorted, so the descendants of a particle stay next to each other.

A scheme places `num_samples` points along the running sum of the weights. Counting the points
before each particle's interval gives its first slot in the output, with no search per slot.
"""

from typing import Protocol, cast

from sequince import random
from sequince.arrays import backend
from sequince.arrays.arguments import choose
from sequince.arrays.fused import fusable
from sequince.arrays.types import AnyArray, AnyKey, Array


class Resampler(Protocol):
    def __call__(self, key: AnyKey, weights: AnyArray, size: int, /) -> tuple[AnyArray, AnyKey]: ...


@fusable
def systematic(key: AnyKey, weights: AnyArray, num_samples: int) -> tuple[AnyArray, AnyKey]:
    """Evenly spaced points with one random offset."""
    before = _mass_before(weights) * num_samples
    offset, key = random.uniform(key, (), before)
    return _indices(_points_before(before, offset), weights, num_samples), key


@fusable
def stratified(key: AnyKey, weights: AnyArray, num_samples: int) -> tuple[AnyArray, AnyKey]:
    """One independent point in each of `num_samples` equal strata."""
    xp = backend.namespace(weights)
    before = _mass_before(weights) * num_samples
    offsets, key = random.uniform(key, (num_samples,), before)
    strata = xp.clip(xp.astype(before, xp.int32), 0, num_samples - 1)
    return _indices(_points_before(before, xp.take(offsets, strata)), weights, num_samples), key


def multinomial(key: AnyKey, weights: AnyArray, num_samples: int) -> tuple[AnyArray, AnyKey]:
    """Independent points."""
    draws = backend.integer(num_samples, weights)
    slots, key = _independent_points_before(key, _mass_before(weights), draws, num_samples)
    return _indices(slots, weights, num_samples), key


def residual(key: AnyKey, weights: AnyArray, num_samples: int) -> tuple[AnyArray, AnyKey]:
    """The whole part of each expected count, and independent points for the remainder."""
    xp = backend.namespace(weights)
    wide = backend.widen(weights)
    expected = wide * (num_samples / xp.sum(wide))
    whole = xp.astype(expected, xp.int32)
    whole_before = xp.cumulative_sum(whole, dtype=xp.int32) - whole
    draws = xp.clip(num_samples - (whole_before[-1] + whole[-1]), 0, num_samples)
    before = _mass_before(expected - xp.floor(expected))
    slots, key = _independent_points_before(key, before, draws, num_samples)
    return _indices(whole_before + slots, weights, num_samples), key


RESAMPLERS: dict[str, Resampler] = {
    "systematic": systematic,
    "stratified": stratified,
    "multinomial": multinomial,
    "residual": residual,
}


def as_resampler(resampling: str | Resampler) -> Resampler:
    """Resolve a `resampling` argument."""
    return resampling if callable(resampling) else choose("resampling", resampling, RESAMPLERS)


def _mass_before(weights: Array) -> Array:
    xp = backend.namespace(weights)
    # A float32 running sum of a million weights is off by whole percents.
    running = xp.cumulative_sum(backend.widen(weights), include_initial=True)
    return running[:-1] / xp.where(running[-1] > 0, running[-1], 1.0)


def _points_before(positions: Array, offsets: Array) -> Array:
    """How many of the points j + offset lie below each position."""
    xp = backend.namespace(positions)
    whole = xp.floor(positions)
    return xp.astype(whole, xp.int32) + xp.astype(offsets < positions - whole, xp.int32)


def _independent_points_before(
    key: AnyKey, positions: Array, num_points: Array, capacity: int
) -> tuple[Array, AnyKey]:
    xp = backend.namespace(positions)
    # Scaled sums of exponential gaps are sorted uniform draws.
    log_uniforms, key = random.log_uniform(key, (capacity + 1,), positions)
    arrivals = xp.cumulative_sum(-log_uniforms)
    span = xp.take(arrivals, num_points[None])
    below = xp.astype(xp.searchsorted(arrivals, positions * span), xp.int32)
    return xp.minimum(below, num_points), key


def _indices(first_slots: Array, weights: AnyArray, num_samples: int) -> AnyArray:
    return cast(AnyArray, backend.offspring_indices(first_slots, weights > 0, num_samples))
