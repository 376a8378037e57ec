"""Feeding a run one observation at each iteration."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import Array
from sequince.errors import ArgumentError, CheckpointError
from sequince.smc import SMCResult


def unseen_observations(observations: Any, result: SMCResult) -> Iterator[Any]:
    """The entries after those that `result` has used, which must be the same as they were."""
    entries: Iterator[Any] = itertools.repeat(None)
    if observations is not None:
        entries = (as_observation(entry, result.state.particles) for entry in _rows(observations))
    seen = 0
    for entry in itertools.islice(entries, result.num_iterations):
        seen = checksum(entry, seen)
    if seen != result.observations_checksum:
        raise CheckpointError(
            f"observations must begin with the {result.num_iterations} that the run has used. "
            "Pass the whole sequence again, with any new entries at its end."
        )
    return entries


def _rows(observations: Any) -> Any:
    if hasattr(observations, "isna"):
        # Iterating over a pandas table would give its column names.
        observations = as_float_array(observations, "observations")
    if backend.is_array(observations):
        return (observations[row, ...] for row in range(observations.shape[0]))
    return observations


def as_observation(entry: Any, like: Array) -> Any:
    """An observation whose numbers are arrays in the particles' dtype. Other objects are kept."""
    if isinstance(entry, dict):
        return {name: as_observation(part, like) for name, part in entry.items()}
    if isinstance(entry, tuple):
        return getattr(entry, "_make", tuple)([as_observation(part, like) for part in entry])
    if isinstance(entry, int | float | list) or backend.is_array(entry):
        try:
            return backend.asarray(as_float_array(entry, "observation"), like)
        except ArgumentError:
            return entry
    return entry


def checksum(observation: Any, so_far: int) -> int:
    """Extend a CRC-32 with the arrays in an observation."""
    arrays: list[Any] = []
    backend.map_arrays(arrays.append, observation)
    for array in map(backend.to_numpy, arrays):
        if array.dtype.kind == "f":
            # Missing values come with different bits.
            so_far = zlib.crc32(np.where(np.isnan(array), np.nan, array).tobytes(), so_far)
    return so_far
