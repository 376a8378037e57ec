"""The CUDA back end of `sequince.kernels`: memory, launches and graph replay."""

import contextlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError, MemoryLimitError
from sequince.kernels import Kernel, is_on_host
from sequince_gpu import runtime
from sequince_gpu.compiler.cuda import Source, translate, type_of

_THREADS = 128


@cache
def compiled(cupy: Any, source: Source) -> Any:
    """CuPy compiles this for each GPU that launches it, and keeps the result on disk."""
    return cupy.RawKernel(source.code, source.name, options=source.options)


class CUDABackend:
    """Runs a thread for each work item, on CuPy's current stream of one GPU."""

    def __init__(self, number: int) -> None:
        self._cupy, self._number = runtime.cupy_with_device(number), number

    def active(self) -> Any:
        # A Device remembers the one that it replaced, so threads cannot share it.
        return self._cupy.cuda.Device(self._number)

    def asarray(self, array: Array) -> Array:
        cupy = self._cupy
        if isinstance(array, cupy.ndarray) and array.device.id == self._number:
            return array
        with self.active():
            if is_on_host(array):
                return cupy.asarray(np.asarray(array))
            # PyTorch refuses to export a tensor that requires a gradient.
            shared = cupy.from_dlpack(array.detach() if hasattr(array, "detach") else array)
            return cupy.asarray(shared)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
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

    def prepare(self, kernel: Kernel, size: int, *arguments: Any) -> Callable[[], object]:
        native = tuple(map(self._as_argument, arguments))
        function = compiled(self._cupy, translate(kernel, tuple(map(type_of, native))))
        grid, values = (-(-size // _THREADS),), (np.int64(size), *native)

        def launch() -> None:
            # CUDA refuses an empty grid.
            if size:
                with self.active():
                    function(grid, (_THREADS,), values)

        return launch

    def _as_argument(self, value: Any) -> Any:
        if isinstance(value, self._cupy.ndarray) and value.device.id == self._number:
            return value
        if isinstance(value, int | float | np.number | np.bool_):
            return np.asarray(value)[()]
        what = "an array from elsewhere" if backend.is_array(value) else repr(value)
        raise ArgumentError(
            f"A kernel on GPU {self._number} takes numbers, and CuPy arrays on that GPU; "
            f"got {what}."
        )

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return _Replay(self._cupy, self.active, work)


class _Replay:
    """Runs `work` once as it is, so that it compiles and uploads. After that, replays a graph."""

    def __init__(self, cupy: Any, on_device: Callable[[], Any], work: Callable[[], None]) -> None:
        self._cupy, self._on_device, self._work = cupy, on_device, work
        self._is_warm = False
        self._graph: Any = None
        # The graph holds the addresses of any temporaries, so no other array may be given them.
        self._pool = cupy.cuda.MemoryPool()

    def __call__(self) -> None:
        with self._on_device():
            if not self._is_warm:
                self._work()
                self._is_warm = True
                return
            if self._graph is None:
                self._graph = self._record()
            self._graph.launch()

    def _record(self) -> Any:
        # Recording executes nothing, and the default stream cannot record.
        cuda = self._cupy.cuda
        self._stream = stream = cuda.Stream(non_blocking=True)
        with stream, cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                self._work()
            except BaseException:
                # Ending a broken capture fails too, and that error would hide the cause.
                with contextlib.suppress(RuntimeError):
                    stream.end_capture()
                raise
            return stream.end_capture()
