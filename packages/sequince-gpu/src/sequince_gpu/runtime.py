"""Reaching CuPy and a GPU, or saying which is missing."""

from functools import cache
from typing import Any

from sequince.arrays.backend import Array
from sequince.errors import MissingDependencyError
from sequince.kernels import backend_for, is_on_host
from sequince_gpu.errors import NoDeviceError


def import_cupy() -> Any:
    """CuPy, which can translate and compile without a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise MissingDependencyError(
            f"CUDA needs CuPy, which could not be imported ({error}). In a clone of the Sequince "
            'repository, run: pip install ./packages/sequince-core "./packages/sequince-gpu'
            '[cuda12]", or [cuda13] for CUDA 13.'
        ) from error
    return cupy


@cache
def cupy_with_device(number: int = 0) -> Any:
    """CuPy, once it has found GPU `number`."""
    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise NoDeviceError(
            f"CuPy is installed but finds no usable GPU ({error}). Check that nvidia-smi shows "
            "one, with a driver as new as CuPy's CUDA version."
        ) from error
    if not 0 <= number < count:
        raise NoDeviceError(f"There is no GPU number {number}: CuPy finds {count}.")
    return cupy


def to_cuda(array: Any) -> Array:
    """`array` as a CuPy array. Host data is copied to the current GPU; a CUDA array of PyTorch or
    JAX is shared, not copied."""
    if is_on_host(array):
        return cupy_with_device().asarray(array)
    return backend_for(array).asarray(array)
