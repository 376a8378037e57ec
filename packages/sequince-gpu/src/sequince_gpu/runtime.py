"""Reaching CuPy and a GPU, or saying which is missing."""

from types import ModuleType
from typing import TYPE_CHECKING, cast

from numpy.typing import ArrayLike

from sequince.arrays.types import Array
from sequince.errors import MissingDependencyError
from sequince.kernels import backend_for, is_on_host
from sequince_gpu.errors import NoDeviceError

__all__ = ["DeviceArray", "cupy_with_device", "import_cupy", "to_cuda"]

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
else:
    DeviceArray = Array


def import_cupy() -> ModuleType:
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


def cupy_with_device(number: int = 0) -> ModuleType:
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


def to_cuda(array: ArrayLike | Array) -> DeviceArray:
    """Put an array on a GPU. A sampler that starts from the result runs there.

    Args:
        array: Host data of any shape, which is copied to the current GPU; or a CUDA array of CuPy,
            PyTorch or JAX, which is shared and stays on its own GPU.

    Returns:
        A CuPy array of the same shape and dtype.

    Raises:
        MissingDependencyError: CuPy is not installed.
        NoDeviceError: CuPy finds no GPU.

    Examples:
        >>> import sequince, sequince_gpu
        >>> start = [[0.0, 1.0], [2.0, 3.0]]
        >>> try:
        ...     start = sequince_gpu.to_cuda(start)
        ... except (sequince.MissingDependencyError, sequince_gpu.NoDeviceError):
        ...     pass  # Stay on the CPU.
        >>> len(start)
        2
    """
    if is_on_host(array):
        return cupy_with_device().asarray(array)
    return backend_for(array).asarray(cast(Array, array))
