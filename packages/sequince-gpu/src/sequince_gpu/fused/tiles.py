"""Launching the CUDA sources of this folder, in which each block of threads takes one tile."""

from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import DTypeLike

from sequince_gpu import runtime
from sequince_gpu.backend import compiled
from sequince_gpu.compiler.cuda import Source
from sequince_gpu.runtime import DeviceArray

_THREADS, _PER_THREAD = 256, 8

C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


@cache
def source(filename: str, name: str, **macros: object) -> Source:
    """The kernel `name` of a file, after the definitions of `macros`."""
    macros |= {"THREADS": _THREADS, "PER_THREAD": _PER_THREAD}
    head = "".join(f"#define {macro} {meaning}\n" for macro, meaning in macros.items())
    texts = ((files(__package__) / part).read_text() for part in ("tiles.cuh", filename))
    return Source(head + "".join(texts), name, ("--std=c++17",))


def launch(kernel: Source, blocks: int, *arguments: DeviceArray | int) -> None:
    values = tuple(np.int64(value) if isinstance(value, int) else value for value in arguments)
    compiled(kernel)((blocks,), (_THREADS,), values)


def count_tiles(size: int) -> int:
    return -(-size // (_THREADS * _PER_THREAD))


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> DeviceArray:
    return runtime.import_cupy().empty(shape, dtype)


def are_plain(*arrays: object) -> bool:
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
