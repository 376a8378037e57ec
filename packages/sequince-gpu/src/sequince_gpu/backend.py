"""The CUDA back end of `sequince.kernels`: memory, launches and graph replay."""

import contextlib
import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sequince.arrays.backend import is_array
from sequince.arrays.types import Array
from sequince.errors import ArgumentError, MemoryLimitError
from sequince.kernels import Kernel, is_on_host
from sequince.model.runs import current_run
from sequince_gpu import runtime
from sequince_gpu.compiler.cuda import Source, translate, type_of
from sequince_gpu.runtime import DeviceArray

_THREADS = 128

_recorded: ContextVar[list[object]] = ContextVar("recorded")
"""During a capture, the arguments of its launches. A graph holds only their addresses."""


@cache
def compiled(source: Source) -> Callable[..., None]:
    """CuPy compiles this for each GPU that launches it, and keeps the result on disk."""
    return runtime.import_cupy().RawKernel(source.code, source.name, options=source.options)


class CUDABackend:
    """Runs a thread for each work item, on CuPy's current stream of one GPU."""

    def __init__(self, number: int) -> None:
        self._cupy, self._number = runtime.cupy_with_device(number), number

    def active(self) -> contextlib.AbstractContextManager[Any]:
        # A Device remembers the one that it replaced, so threads cannot share it.
        return self._cupy.cuda.Device(self._number)

    def asarray(self, array: Array) -> DeviceArray:
        if self._holds(array):
            return array
        with self.active():
            if is_on_host(array):
                return self._cupy.asarray(np.asarray(array))
            # PyTorch refuses to export a tensor that requires a gradient.
            shared = self._cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)
            return self._cupy.asarray(shared)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        with self.active() as device:
            try:
                return self._cupy.empty(shape, dtype)
            except MemoryError as error:
                size = math.prod(shape) * np.dtype(dtype).itemsize
                free, total = (count / 2**30 for count in device.mem_info)
                raise MemoryLimitError(
                    f"An array of shape {shape} needs {size / 2**30:,.1f} GiB, and GPU "
                    f"{self._number} has {free:,.1f} of {total:,.1f} GiB free. Ask for less."
                ) from error

    def prepare(self, kernel: Kernel, size: int, *arguments: object) -> Callable[[], object]:
        native = tuple(map(self._as_argument, arguments))
        function = compiled(translate(kernel, tuple(map(type_of, native))))
        grid, values = (-(-size // _THREADS),), (np.int64(size), *native)

        def launch() -> None:
            _recorded.get([]).append(values)
            # CUDA refuses an empty grid.
            if size:
                with self.active():
                    function(grid, (_THREADS,), values)

        return launch

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return _Replay(self, work)

    def _holds(self, value: object) -> bool:
        return isinstance(value, self._cupy.ndarray) and value.device.id == self._number

    def _as_argument(self, value: object) -> DeviceArray:
        if self._holds(value):
            return value
        if isinstance(value, int | float | np.number | np.bool_):
            return np.asarray(value)[()]
        what = "an array from elsewhere" if is_array(value) else repr(value)
        raise ArgumentError(
            f"A kernel on GPU {self._number} takes numbers, and CuPy arrays on that GPU; "
            f"got {what}."
        )


class _Replay:
    """Replays `work` as a graph.

    The first call in each run is a plain one, in which densities read their data, and kernels
    compile. The second records the graph.
    """

    def __init__(self, device: CUDABackend, work: Callable[[], None]) -> None:
        self._cuda, self._device, self._work = runtime.import_cupy().cuda, device, work
        self._run: object = "none yet"
        self._graph: Any = None
        self._arguments: list[object] = []
        # The graph holds the addresses of any temporaries, so no other array may be given them.
        self._pool = self._cuda.MemoryPool()

    def __call__(self) -> None:
        with self._device.active():
            if (run := current_run()) is not self._run:
                self._work()
                self._run, self._graph = run, None
                return
            if self._graph is None:
                self._graph = self._record()
            self._graph.launch()

    def _record(self) -> Any:
        # Recording executes nothing, and the default stream cannot record.
        self._stream = stream = self._cuda.Stream(non_blocking=True)
        self._arguments = []
        with stream, self._cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            token = _recorded.set(self._arguments)
            try:
                self._work()
            except BaseException:
                # Ending a broken capture fails too, and that error would hide the cause.
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            finally:
                _recorded.reset(token)
            return stream.end_capture()
