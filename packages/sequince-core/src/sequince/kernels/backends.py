"""What a back end provides, and finding the one for an array."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from sequince.arrays.arguments import require_count
from sequince.arrays.extras import import_extra
from sequince.arrays.types import Array
from sequince.errors import ArgumentError, MissingDependencyError

Kernel: TypeAlias = Callable[..., None]
"""A function of a work item's index, then arrays and numbers. It writes to the arrays."""

KernelArray: TypeAlias = Any
"""An array of a back end's own: NumPy's, or one with its interface, such as CuPy's."""

ENTRY_POINTS = "sequince.kernel_backends"
"""Each entry is named for a kind of device, and maps a device's number to its `Backend`."""

# DLPack's device codes. Pinned memory (3) is on the host; managed memory (13) belongs to CUDA.
_DEVICE_KINDS = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda"}


class Backend(Protocol):
    """Runs kernels on one device, in the order of the calls. It need not wait for them.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import backend_for
        >>> def count(item, tally):
        ...     tally[item] += 1
        >>> tally = np.zeros(3)
        >>> again = backend_for(tally).prepare(count, 2, tally)
        >>> _ = again(), again()
        >>> tally
        array([2., 2., 0.])
    """

    def asarray(self, array: Array) -> KernelArray:
        """`array` as this back end's own type. It is copied only if it is on another device."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> KernelArray:
        """A new row-major array. If it cannot fit, raise `MemoryLimitError`."""

    def prepare(self, kernel: Kernel, size: int, *arguments: object) -> Callable[[], object]:
        """A function that calls `kernel(item, *arguments)` for each item in `range(size)`.

        Numbers are fixed here. What changes between launches belongs in an array.
        """

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function with the effect of `work`, which may replay its launches without Python.

        `work` makes the same launches at each call, and never reads from the device.
        """

    def active(self) -> AbstractContextManager[object]:
        """A context in which the arrays' own library computes on this device."""


def _device_of(array: Any) -> tuple[str, int]:
    code, number = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (1, 0)
    return _DEVICE_KINDS.get(int(code), f"DLPack device type {int(code)}"), int(number or 0)


def is_on_host(array: object) -> bool:
    """Whether `array` is in the CPU's memory, as lists and data frames are.

    Examples:
        >>> from sequince.kernels import is_on_host
        >>> is_on_host([1.0, 2.0])
        True
    """
    return _device_of(array)[0] == "cpu"


def backend_for(array: object) -> Backend:
    """The back end of the device that holds `array`.

    Raises:
        MissingDependencyError: None is installed for that kind of device.

    Examples:
        >>> from sequince.kernels import backend_for
        >>> backend_for([1.0]).empty((2, 3), float).shape
        (2, 3)
    """
    return _load(*_device_of(array))


@cache
def _load(kind: str, number: int) -> Backend:
    if kind == "cpu":
        return import_extra("sequince.kernels.cpu", "kernels").CPUBackend()
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS, name=kind):
        return entry.load()(number)
    raise MissingDependencyError(
        f"No kernel back end is installed for arrays on {kind}. For CUDA, in a clone of the "
        'Sequince repository, run: pip install ./packages/sequince-core "./packages/sequince-gpu'
        '[cuda12]". Otherwise move the arrays to the CPU.'
    )


def launch(kernel: Kernel, size: int, *arguments: object) -> None:
    """Call `kernel(item, *arguments)` for each item in `range(size)`, on the arrays' device.

    Args:
        kernel: A plain function. Its items may run in any order, or all at once.
        size: The number of work items.
        *arguments: Numbers, and at least one array. The arrays are all on one device, and the
            kernel writes its results to them.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import launch
        >>> def multiples(item, factor, out):
        ...     out[item] = factor * item
        >>> launch(multiples, 3, 0.5, out := np.empty(3))
        >>> out
        array([0. , 0.5, 1. ])
    """
    size = require_count("size", size, 0)
    devices = {_device_of(argument) for argument in arguments if _is_array(argument)}
    if len(devices) != 1:
        raise ArgumentError(
            f"A kernel needs at least one array, and all on one device; got {sorted(devices)}."
        )
    backend = _load(*devices.pop())
    native = [backend.asarray(value) if _is_array(value) else value for value in arguments]
    backend.prepare(kernel, size, *native)()


def read_only(array: KernelArray) -> KernelArray:
    """A view that cannot be written to, where the array's library has such a thing.

    CuPy has none, so a function that cannot be trusted needs a copy there.

    Examples:
        >>> import numpy as np
        >>> from sequince.kernels import read_only
        >>> read_only(np.zeros(2)).flags.writeable
        False
    """
    view = array.view()
    if isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def _is_array(value: object) -> TypeGuard[Array]:
    return hasattr(value, "__dlpack_device__")
