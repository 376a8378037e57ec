"""A user's log density in any of its forms, behind one interface."""

import struct
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.backend import Array
from sequince.errors import DensityError
from sequince.kernels import read_only
from sequince.model.batched import BatchedLogDensity, Vectorized, one_value_each
from sequince.model.blobs import split_blob
from sequince.model.densities import as_real_array
from sequince.model.pools import one_number_each

WROTE_TO_ARGUMENT = (
    "The log density wrote to its argument, which would make its value belong to another point. "
    "Work on a copy: x = x.copy()."
)

_PLAIN_NUMBERS = frozenset({float, np.float64, int, bool, np.bool_})

Evaluated = tuple[Array, Any]
"""n values, and blobs: an array of n rows, a list with None for gaps, or None."""


class Density:
    """With `has_blobs`, the function returns its value and then its blob."""

    def __init__(self, logdensity: Any, has_blobs: bool) -> None:
        require_callable("logdensity", logdensity)
        self.logdensity, self.has_blobs = logdensity, has_blobs
        self.batched = isinstance(logdensity, BatchedLogDensity)
        self.vectorized = self.batched and isinstance(logdensity.batch, Vectorized)
        self.scalar = logdensity.scalar if self.batched else logdensity
        self.batch_where = logdensity.batch_where if self.batched and not has_blobs else None

    def prepare(self, points: Array, values: Array, blobs: Array) -> Callable[[], object]:
        """A function that fills `values` and `blobs` for whatever `points` then holds."""
        if self.has_blobs:
            return partial(self.fill, points, values, blobs)
        if self.batched and not self.vectorized:
            return partial(self.logdensity.batch, values, points)
        size, function = (
            len(values),
            self.logdensity.batch.function if self.batched else self.scalar,
        )
        pack = struct.Struct(f"{size}d").pack_into

        # With few walkers each layer of calls shows, so the usual cases have direct routes.
        def fill_from_batch() -> None:
            values[...] = one_value_each(function(points), size, values)

        def fill_from_each() -> None:
            pack(values.data, 0, *self.of_each(points)[0])

        return fill_from_batch if self.batched else fill_from_each

    def fill(self, points: Array, values: Array, blobs: Array) -> None:
        store(self.of_batch(points) if self.batched else self.of_each(points), values, blobs)

    def of_each(self, points: Array) -> Evaluated:
        # Each point is a fresh and writable array: Cython and typed Numba functions refuse
        # read-only ones, and a function that remembers its last argument must not see it change.
        sent, blobs = points.copy(), None
        # Iterating an array to its end raises and formats an IndexError, which islice avoids.
        returned: Iterable[Any] = map(self.scalar, islice(sent, len(sent)))
        if self.has_blobs:
            returned, blobs = map(list, zip(*map(_split, returned), strict=True))
        values = one_number_each(returned, points, "logdensity")
        if sent.tobytes() != points.tobytes():
            raise DensityError(WROTE_TO_ARGUMENT)
        return values, blobs

    def of_batch(self, points: Array) -> Evaluated:
        values = backend.namespace(points).full_like(points[:, 0], np.nan, dtype=float)
        if self.vectorized and self.has_blobs:
            returned, blobs = split_blob(
                self.logdensity.batch.function(read_only(points)), "logdensity", 1
            )
            values[...] = one_value_each(returned, len(points), values)
        else:
            blobs = self.logdensity.batch(values, read_only(points))
        return values, blobs if self.has_blobs else None


def _split(returned: Any) -> tuple[Any, Any]:
    """`split_blob`, whose checks cost several times a cheap density, skipped where they can be."""
    if type(returned) is tuple and len(returned) > 1 and type(returned[0]) in _PLAIN_NUMBERS:
        value, blob, *more = returned
        if _PLAIN_NUMBERS.issuperset(map(type, returned)):
            return value, (float(blob), *more) if more else float(blob)
        if not more and type(blob) is np.ndarray and blob.dtype == float:
            return value, blob.copy()
    return split_blob(returned, "logdensity")


def blob_shape_of(blobs: Any) -> tuple[int, ...]:
    for blob in () if blobs is None else blobs:
        if blob is not None:
            return tuple(np.shape(blob))
    raise DensityError("blobs=True, but logdensity returned no blob for any initial walker.")


def store(evaluated: Evaluated, values: Array, blobs: Array) -> None:
    """Write to the sampler's buffers. A point with no blob gets NaN."""
    values[...], given = evaluated
    if not blobs.shape[1]:
        return
    rows: Any = slice(None)
    if given is None or isinstance(given, list):
        blobs[...] = np.nan
        present = {row: blob for row, blob in enumerate(given or ()) if blob is not None}
        if not present:
            return
        try:
            rows, given = list(present), np.array(list(present.values()))
        except ValueError:
            raise DensityError("Every point's blob must have the same shape.") from None
    count, size = blobs[rows].shape
    given = as_real_array(given, blobs, "logdensity, as its blob,")
    if given.size != count * size or given.shape[:1] != (count,):
        raise DensityError(
            f"Every point's blob must hold {size} numbers; got shape {given.shape} for {count}."
        )
    blobs[rows] = given.reshape(count, size)
