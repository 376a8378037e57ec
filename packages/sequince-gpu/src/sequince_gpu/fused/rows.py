"""Gathering and choosing the rows of particles. The device code is in `rows.cu`."""

import math

from sequince_gpu.fused.tiles import C_TYPES, are_plain, count_tiles, empty, launch, source
from sequince_gpu.runtime import DeviceArray

_WORDS = {16: "int4", 8: "long long", 4: "int", 1: "char"}


def take_rows(array: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """`array[indices]`, for 32-bit or 64-bit indices of shape (m,)."""
    if not are_plain(array, indices) or indices.ndim > 1 or indices.dtype not in ("i4", "i8"):
        return NotImplemented
    out = empty((len(indices), *array.shape[1:]), array.dtype)
    word, width = _words(array, out)
    index, size = C_TYPES[indices.dtype.name], len(out) * width
    kernel = source("rows.cu", "take_rows", Value=word, Index=index, WIDTH=width)
    launch(kernel, count_tiles(size), array, len(array), indices, size, out)
    return out


def where_rows(mask: DeviceArray, new: DeviceArray, old: DeviceArray) -> DeviceArray:
    """The rows of `new` where `mask`, of shape (n,), holds, and those of `old` elsewhere."""
    # The default mutation works on columns, so its proposals are column-major.
    heights = [len(array) if _is_column_major(array) else 0 for array in (new, old)]
    stored = (a.T if height else a for a, height in zip((new, old), heights, strict=True))
    if not are_plain(mask, *stored) or mask.dtype != bool:
        return NotImplemented
    if (new.shape, new.dtype, new.shape[:1]) != (old.shape, old.dtype, mask.shape):
        return NotImplemented
    out = empty(new.shape, new.dtype)
    word, width = _words(new, old, out)
    kernel = source("rows.cu", "where_rows", Value=word, Index="long long", WIDTH=width)
    size = len(out) * width
    launch(kernel, count_tiles(size), mask, new, heights[0], old, heights[1], size, out)
    return out


def _words(*arrays: DeviceArray) -> tuple[str, int]:
    """The widest word that the arrays can be copied in, and the number of them in a row."""
    row_bytes = arrays[0].nbytes // len(arrays[0])
    runs = (row_bytes if array.flags.c_contiguous else array.itemsize for array in arrays)
    common = math.gcd(*runs, *(array.data.ptr for array in arrays))
    size = next(size for size in _WORDS if common % size == 0)
    return _WORDS[size], row_bytes // size


def _is_column_major(array: DeviceArray) -> bool:
    is_matrix = array.ndim == 2 and are_plain(array.T) and array.itemsize in (4, 8)
    return is_matrix and not array.flags.c_contiguous
