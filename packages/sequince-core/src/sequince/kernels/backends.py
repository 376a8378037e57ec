"""What a back end provides, and finding the one for an array."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np

from sequince.arrays.arguments import require_count
from sequince.arrays.backend import Array
from sequince.arrays.extras import import_extra
from sequince.errors import ArgumentError, MissingDependencyError

Kernel: TypeAlias = Callable[..., None]
"""A function of a work item's index, then arrays and numbers. It writes to the arrays."""

ENTRY_POINTS = "sequince.kernel_backends"
"""Each entry is named for a kind of device, and maps a device's number to its `Backend`."""

# DLPack's device codes. Pinned memory (3) is on the host; managed memory (13) belongs to CUDA.
_DEVICE_KINDS = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda"}


class Backend(Protocol):
    """Runs kernels on one device, in the order of the calls. It need not wait for them."""

    def asarray(self, array: Array) -> Array:
        """`array` as this back end's own type. It is copied only if it is on another device."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A new row-major array. If it cannot fit, raise `MemoryLimitError`."""

    def prepare(self, kernel: Kernel, size: int, *arguments: Any) -> Callable[[], object]:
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


def is_on_host(array: Any) -> bool:
    """Whether `array` is in the CPU's memory, as lists and data frames are."""
    return _device_of(array)[0] == "cpu"


def backend_for(array: Any) -> Backend:
    """The back end of the device that holds `array`."""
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


def launch(kernel: Kernel, size: int, *arguments: Any) -> None:
    """Call `kernel(item, *arguments)` for each item in `range(size)`, on the arrays' device."""
    size = require_count("size", size, 0)
    devices = {_device_of(argument) for argument in arguments if _is_array(argument)}
    if len(devices) != 1:
        raise ArgumentError(
            f"A kernel needs at least one array, and all on one device; got {sorted(devices)}."
        )
    backend = _load(*devices.pop())
    native = [backend.asarray(value) if _is_array(value) else value for value in arguments]
    backend.prepare(kernel, size, *native)()


def read_only(array: Array) -> Array:
    """A view that cannot be written to, where the array's library has such a thing."""
    view = array.view()
    if isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def _is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__")
