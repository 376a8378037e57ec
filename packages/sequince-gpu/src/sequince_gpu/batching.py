"""Launching a translated density on the device of its argument."""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.backend import Array
from sequince.arrays.conversion import as_float_array
from sequince.errors import ArgumentError
from sequince.kernels import Backend, Kernel, backend_for, is_on_host, read_only
from sequince.model.batched import BatchedLogDensity
from sequince.model.densities import check_log_values
from sequince_gpu.compiler.statements import as_kernel


def batched(function: Callable[[Any], Any]) -> BatchedLogDensity:
    """Compile `function(x)`, the log density of one point, for batches on the CPU or a GPU.

    The result serves `ensemble` and the SMC pipelines. It computes in float64. Data and constants
    outside the function are read at the first call, so call `batched` again after changing them.
    `docs/gpu.md` lists the Python that is understood; anything else is a `TranslationError`.
    """
    require_callable("function", function)
    translated = _Translated(function)
    return _CompiledDensity(translated.scalar, translated.fill, batch_where=translated.fill)


class _CompiledDensity(BatchedLogDensity):
    def __call__(self, points: Array) -> Array:
        if backend.is_traced(points):
            raise ArgumentError(
                "A density from sequince_gpu.batched cannot be traced by JAX. Use smc.run, or "
                "write it with jax.numpy and jax.vmap."
            )
        if is_on_host(points):
            points = as_float_array(points, "points")
        # This writes to a buffer of the back end's, since JAX's arrays are immutable.
        device = backend_for(points)
        native = device.asarray(points)
        values = device.empty(native.shape[:1], np.result_type(native.dtype, 0.0))
        self.batch(values, native)
        check_log_values(values, native, "The log density")
        if type(values) is type(points):
            return values
        if is_on_host(points):
            return backend.from_numpy(values, points)
        return backend.namespace(points).from_dlpack(values)


class _Translated:
    """One function's kernels, by the number of coordinates, and its data on each device."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._kernels: dict[int, tuple[Kernel, list[Array]]] = {}
        self._placed: dict[tuple[int, Backend], list[Any]] = {}
        self._thread = threading.local()

    def __reduce__(self) -> Any:
        return _Translated, (self._function,)

    def scalar(self, point: Any) -> float:
        # Walkers start through this, one at a time, so the launch is prepared once.
        point = backend.to_numpy(point) if backend.is_array(point) else np.asarray(point)
        launches = self._thread.__dict__
        if point.shape not in launches:
            points, values = np.empty((1, *point.shape)), np.empty(1)
            launches[point.shape] = points, values, self._prepare(values, points, None)
        points, values, launch = launches[point.shape]
        points[0] = point
        launch()
        return float(values[0])

    def fill(self, values: Array, positions: Array, mask: Array = None) -> None:
        self._prepare(values, positions, mask)()

    def _prepare(self, values: Array, points: Array, mask: Array) -> Callable[[], object]:
        if points.ndim != 2:
            raise ArgumentError(
                f"A batch must have shape (n, d); got {tuple(points.shape)}. For one point, of "
                "shape (d,), call the density's scalar method."
            )
        size, ndim = points.shape
        arrays = (values, points) if mask is None else (values, points, mask)
        if any(tuple(array.shape) != (size,) for array in arrays[::2]):
            raise ArgumentError(f"values and mask must have shape ({size},), as there are points.")
        device = backend_for(points)
        if any(backend_for(array) is not device for array in arrays):
            raise ArgumentError("values, positions and mask must be on one device.")
        if (ndim, device) not in self._placed:
            self._placed[ndim, device] = self._place(ndim, device, is_on_host(points))
        kernel, always, *data = self._placed[ndim, device]
        # With no mask, a step of zero reads one True for every point.
        mask, step = (always, 0) if mask is None else (device.asarray(mask), 1)
        # Numba would compile again for each mix of writable and read-only arrays.
        inputs = read_only(device.asarray(points)), read_only(mask), step
        return device.prepare(kernel, size, device.asarray(values), *inputs, *data)

    def _place(self, ndim: int, device: Backend, is_host: bool) -> list[Any]:
        if ndim not in self._kernels:
            self._kernels[ndim] = as_kernel(self._function, ndim)
        kernel, data = self._kernels[ndim]
        if is_host:
            from sequince_gpu.compiler import simd

            kernel = FunctionType(kernel.__code__, kernel.__globals__ | {"simd": simd})
        return [kernel, *map(device.asarray, (np.ones(1, bool), *data))]
