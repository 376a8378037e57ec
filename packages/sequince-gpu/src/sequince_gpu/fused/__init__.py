"""Fused CUDA kernels for the core's hot primitives. The device code is in `fused.cu`.

Each function stands in for the core's of the same name, and returns `NotImplemented` for arguments
that it leaves to the plain array code. None waits for the device.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

import numpy as np

from sequince import random
from sequince.arrays.backend import Array, Key
from sequince_gpu import runtime
from sequince_gpu.backend import compiled
from sequince_gpu.compiler.cuda import Source

_THREADS, _PER_THREAD = 256, 8
_TILE = _THREADS * _PER_THREAD
# Enough blocks to fill a large GPU, and few enough for one block to total their results.
_MOST_SUMMING_BLOCKS = 1024
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_WORDS = {16: "int4", 8: "long long", 4: "int", 1: "char"}


@cache
def source(name: str, value: str, index: str = "long long", width: int = 0) -> Source:
    """A kernel on weights, or with a `width` one on rows of that many words."""
    macros = {"THREADS": _THREADS, "PER_THREAD": _PER_THREAD, "Value": value, "Index": index}
    macros |= {"WIDTH": width} if width else {"WEIGHTS": 1}
    head = "".join(f"#define {macro} {meaning}\n" for macro, meaning in macros.items())
    return Source(head + (files(__name__) / "kernels.cu").read_text(), name, ("--std=c++17",))


def _launch(kernel: Source, blocks: int, *arguments: Any) -> None:
    values = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
    compiled(runtime.cupy_with_device(), kernel)((blocks,), (_THREADS,), values)


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _are_plain(*arrays: Any) -> bool:
    """Whether these are nonempty row-major CuPy arrays on the current GPU."""
    cupy = runtime.import_cupy()
    return all(
        isinstance(array, cupy.ndarray)
        and array.ndim > 0
        and array.size > 0
        and array.flags.c_contiguous
        and array.device.id == cupy.cuda.get_device_id()
        for array in arrays
    )


def _are_weights(array: Any) -> bool:
    return _are_plain(array) and array.ndim == 1 and array.dtype in (np.float32, np.float64)


def _empty(shape: Any, dtype: Any = np.float64) -> Array:
    return runtime.cupy_with_device().empty(shape, dtype)


def _totals(log_weights: Array) -> Array:
    size, value = log_weights.size, _C_TYPES[log_weights.dtype.name]
    blocks = min(_tiles(size), _MOST_SUMMING_BLOCKS)
    parts, totals = _empty((blocks, 3)), _empty(4, log_weights.dtype)
    _launch(source("sum_weights", value), blocks, log_weights, size, parts)
    _launch(source("total_weights", value), 1, parts, blocks, size, totals)
    return totals


def log_normalize(log_weights: Array) -> Any:
    if not _are_weights(log_weights):
        return NotImplemented
    size, dtype = log_weights.size, log_weights.dtype
    totals, out = _totals(log_weights), _empty(size, dtype)
    kernel = source("subtract_total", _C_TYPES[dtype.name])
    _launch(kernel, _tiles(size), log_weights, size, totals, out)
    return out, totals[2, ...]


def ess(log_weights: Array) -> Any:
    return _totals(log_weights)[3, ...] if _are_weights(log_weights) else NotImplemented


def _resample(is_stratified: bool, key: Key, weights: Array, num_samples: int) -> Any:
    if not _are_weights(weights) or num_samples < 1:
        return NotImplemented
    size, value, count = weights.size, _C_TYPES[weights.dtype.name], int(num_samples)
    tiles = _tiles(size)
    masses, edges, indices = _empty(tiles), _empty(tiles + 1), _empty(count, np.int64)
    # The plain code draws the same numbers, so the two differ by rounding alone.
    offsets, key = random.uniform(key, (count,) if is_stratified else (), masses)
    points = offsets, int(is_stratified), count
    _launch(source("sum_tiles", value), tiles, weights, size, masses)
    _launch(source("place_tiles", value), 1, masses, tiles, count, edges)
    _launch(source("fill_slots", value), tiles, weights, size, masses, edges, *points, indices)
    return indices, key


def _words(*arrays: Array) -> tuple[str, int]:
    """The widest word that the arrays can be copied in, and the number of them in a row."""
    row_bytes = arrays[0].nbytes // len(arrays[0])
    runs = (row_bytes if array.flags.c_contiguous else array.itemsize for array in arrays)
    common = math.gcd(*runs, *(array.data.ptr for array in arrays))
    size = next(size for size in _WORDS if common % size == 0)
    return _WORDS[size], row_bytes // size


def take_rows(array: Array, indices: Array) -> Any:
    if not _are_plain(array, indices) or indices.ndim > 1 or indices.dtype not in ("i4", "i8"):
        return NotImplemented
    out = _empty((len(indices), *array.shape[1:]), array.dtype)
    word, width = _words(array, out)
    kernel, size = source("take_rows", word, _C_TYPES[indices.dtype.name], width), len(out) * width
    _launch(kernel, _tiles(size), array, len(array), indices, size, out)
    return out


def where_rows(mask: Array, new: Array, old: Array) -> Any:
    # The default mutation works on columns, so its proposals are column-major.
    heights = [len(array) if _is_column_major(array) else 0 for array in (new, old)]
    stored = (a.T if height else a for a, height in zip((new, old), heights, strict=True))
    if not _are_plain(mask, *stored) or mask.dtype != bool:
        return NotImplemented
    if (new.shape, new.dtype, new.shape[:1]) != (old.shape, old.dtype, mask.shape):
        return NotImplemented
    out = _empty(new.shape, new.dtype)
    word, width = _words(new, old, out)
    kernel, size = source("where_rows", word, width=width), len(out) * width
    _launch(kernel, _tiles(size), mask, new, heights[0], old, heights[1], size, out)
    return out


def _is_column_major(array: Any) -> bool:
    is_matrix = array.ndim == 2 and _are_plain(array.T) and array.itemsize in (4, 8)
    return is_matrix and not array.flags.c_contiguous


KERNELS: dict[str, Callable[..., Any]] = {
    "log_normalize": log_normalize,
    "ess": ess,
    "systematic": partial(_resample, False),
    "stratified": partial(_resample, True),
    "take_rows": take_rows,
    "where_rows": where_rows,
}

MEASURED_FASTER: tuple[str, ...] = ()
"""The kernels that `tools/gpu/check.py` has timed at twice the plain code's speed, or more."""

SWITCHED_ON = {name: KERNELS[name] for name in MEASURED_FASTER}
"""What the core picks up, through an entry point."""
