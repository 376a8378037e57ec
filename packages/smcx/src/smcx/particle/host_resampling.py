"""The four resampling schemes as compiled loops, for a plain call.

XLA's running sums and scatters take several times as long. From a JAX key, these loops give the
indices of the core's array operations, up to rounding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numba
import numpy as np
from numpy.random import Generator

from sequince import random
from sequince.arrays.types import HostArray

Loop = TypeVar("Loop")
_compiled: Callable[[Loop], Loop] = numba.njit(cache=True)
_in_any_order: Callable[[Loop], Loop] = numba.njit(cache=True, fastmath={"reassoc"})
"""A sum can be vectorised only if its terms may be reordered."""

_AHEAD = 4
"""Counting this many points at once spares a branch that the processor cannot predict."""


class KeyDraws(NamedTuple):
    """What the core's resamplers draw from a key, under the names of a NumPy generator."""

    key: jax.Array

    def random(self, size: int) -> HostArray:
        return np.asarray(_uniform(self.key, size), float)

    def standard_exponential(self, size: int) -> HostArray:
        return -np.log(1 - self.random(size))


@partial(jax.jit, static_argnums=1)
def _uniform(key: jax.Array, size: int) -> jax.Array:
    return random.uniform(key, (size,), jax.numpy.zeros(()))[0]


def resample(scheme: str, rng: Generator | KeyDraws, weights: HostArray, count: int) -> HostArray:
    """Sorted indices, for float64 weights whose sum is neither tiny nor huge."""
    slots = np.zeros(count + 1, np.int32)
    if scheme in ("systematic", "stratified"):
        _by_strata(slots, weights, rng.random(count if scheme == "stratified" else 1))
    else:
        _by_arrivals(slots, weights, rng.standard_exponential(count + 1), scheme == "residual")
    return slots[:count]


@_in_any_order
def valid_sum(weights: HostArray) -> float:
    """Their sum, or NaN if any is negative."""
    total, is_valid = 0.0, True
    for weight in weights:
        total += weight
        is_valid &= weight >= 0
    return total if is_valid else np.nan


@_compiled
def _by_strata(slots: HostArray, weights: HostArray, offsets: HostArray) -> None:
    count, before = len(slots) - 1, 0.0
    scale = count / valid_sum(weights)
    for parent, weight in enumerate(weights):
        whole = int(before)
        first = whole + (offsets[min(whole, len(offsets) - 1)] < before - whole)
        slots[min(first, count) if weight > 0 else count] = parent
        before += weight * scale
    _fill(slots)


@_compiled
def _by_arrivals(slots: HostArray, weights: HostArray, gaps: HostArray, keeps_whole: bool) -> None:
    count = len(slots) - 1
    scale, points = count / valid_sum(weights), count
    if keeps_whole:
        for weight in weights:
            points -= math.floor(weight * scale)
    # Scaled sums of exponential gaps are sorted uniform draws.
    arrivals, total = np.full(points + _AHEAD, np.inf), 0.0
    for index in range(points):
        arrivals[index] = total = total + gaps[index]
    stretch, passed, kept, before = (total + gaps[points]) / max(points, 1), 0, 0, 0.0
    for parent, weight in enumerate(weights):
        found = _AHEAD
        while found == _AHEAD:
            found = 0
            for ahead in range(_AHEAD):
                found += arrivals[np.uint64(passed + ahead)] < before
            passed += found
        slots[min(kept + passed, count) if weight > 0 else count] = parent
        whole = math.floor(weight * scale) if keeps_whole else 0
        kept += whole
        before += (weight * scale - whole) * stretch
    _fill(slots)


@_compiled
def _fill(slots: HostArray) -> None:
    """Each parent has claimed its first slot, and gets the others up to the next claim."""
    parent = slots[0]
    for index in range(len(slots)):
        slots[index] = parent = max(parent, slots[index])
