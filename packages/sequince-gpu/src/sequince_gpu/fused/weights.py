"""Normalising log weights and resampling. The device code is in `weights.cu`."""

import numpy as np

from sequince import random
from sequince.arrays.types import Key
from sequince_gpu.compiler.cuda import Source
from sequince_gpu.fused.tiles import C_TYPES, are_plain, count_tiles, empty, launch, source
from sequince_gpu.runtime import DeviceArray

# Enough blocks to fill a large GPU, and few enough for one block to total their results.
MOST_SUMMING_BLOCKS = 1024


def log_normalize(log_weights: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Log weights of shape (n,) whose exponentials sum to 1, and the log of the old sum."""
    if not _are_weights(log_weights):
        return NotImplemented
    size, totals = log_weights.size, _totals(log_weights)
    out = empty(size, log_weights.dtype)
    launch(_kernel("subtract_total", out), count_tiles(size), log_weights, size, totals, out)
    return out, totals[2, ...]


def ess(log_weights: DeviceArray) -> DeviceArray:
    """The effective sample size of log weights of shape (n,), as an array of shape ()."""
    return _totals(log_weights)[3, ...] if _are_weights(log_weights) else NotImplemented


def resample(
    key: Key, weights: DeviceArray, num_samples: int, *, is_stratified: bool
) -> tuple[DeviceArray, Key]:
    """`num_samples` sorted ancestors, by systematic or stratified resampling, and the next key."""
    if not _are_weights(weights) or num_samples < 1:
        return NotImplemented
    size, count, tiles = weights.size, int(num_samples), count_tiles(weights.size)
    masses, edges, indices = empty(tiles), empty(tiles + 1), empty(count, np.int64)
    # The plain code draws the same numbers, so the two differ by rounding alone.
    offsets, key = random.uniform(key, (count,) if is_stratified else (), masses)
    points = offsets, int(is_stratified), count
    launch(_kernel("sum_tiles", weights), tiles, weights, size, masses)
    launch(_kernel("place_tiles", weights), 1, masses, tiles, count, edges)
    launch(_kernel("fill_slots", weights), tiles, weights, size, masses, edges, *points, indices)
    return indices, key


def _are_weights(array: DeviceArray) -> bool:
    return are_plain(array) and array.ndim == 1 and array.dtype in (np.float32, np.float64)


def _kernel(name: str, weights: DeviceArray) -> Source:
    return source("weights.cu", name, Value=C_TYPES[weights.dtype.name])


def _totals(log_weights: DeviceArray) -> DeviceArray:
    """The peak, the log of the sum after the peak is taken out, their total, and the ESS."""
    size = log_weights.size
    blocks = min(count_tiles(size), MOST_SUMMING_BLOCKS)
    parts, totals = empty((blocks, 3)), empty(4, log_weights.dtype)
    launch(_kernel("sum_weights", log_weights), blocks, log_weights, size, parts)
    launch(_kernel("total_weights", log_weights), 1, parts, blocks, size, totals)
    return totals
