"""`batched`: keeping a density's kernel up to date, and launching it on its argument's device."""

import math
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sequince.arrays import backend
from sequince.arrays.arguments import require_callable
from sequince.arrays.conversion import as_float_array
from sequince.arrays.types import Array, HostArray
from sequince.errors import ArgumentError
from sequince.kernels import Backend, backend_for, is_on_host, read_only
from sequince.model.batched import BatchedLogDensity
from sequince.model.densities import check_log_values
from sequince.model.runs import Run, current_run
from sequince_gpu.comparison import compare
from sequince_gpu.compiler import definitions
from sequince_gpu.compiler.statements import translate_density

# A point of zero density may leave most of the function untried, so only finite values count.
_FINITE_COMPARISONS, _MOST_COMPARISONS = 4, 32


def batched(function: Callable[[HostArray], Any]) -> BatchedLogDensity:
    """Compile the log density of one point for batches, on the CPU or a GPU.

    The result serves `ensemble` and the SMC pipelines, and computes in float64. It reads data that
    has changed again, and is compared with `function` at its first points and those of each run.

    Args:
        function: From a point of shape (d,) to a number. Its source must be in a file or a
            notebook. The manual's page on GPUs lists the Python that is understood.

    Returns:
        A density that maps points of shape (n, d) to values of shape (n,), in the same array
        library and on the same device. Its `scalar` method takes one point.

    Raises:
        TranslationError: At a call, if `function` cannot be compiled, or gives other values.

    Examples:
        >>> import numpy as np, sequince_gpu
        >>> centre = np.array([1.0, 2.0])
        >>> @sequince_gpu.batched
        ... def log_density(x):
        ...     return -0.5 * np.sum((x - centre) ** 2)
        >>> log_density([[1, 0], [4, 2]])
        array([-2. , -4.5])
    """
    require_callable("function", function)
    compiled = _Compiled(function)
    return _CompiledDensity(compiled.scalar, compiled.fill, batch_where=compiled.fill)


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
        with device.active():
            check_log_values(values, native, "The log density")
        if type(values) is type(points):
            return values
        if is_on_host(points):
            return backend.from_numpy(values, points)
        return backend.namespace(points).from_dlpack(values)


class _Version:
    """A function as translated for one number of coordinates and one state of its data."""

    def __init__(self, function: Callable[[HostArray], Any], ndim: int) -> None:
        self._function, self.translation = function, translate_density(function, ndim)
        self._placed: dict[Backend, list[Any]] = {}
        self.run: Run | None = None
        """The run in which the data was last checked."""
        self._of_thread = threading.local()
        self.start_comparing()

    def start_comparing(self) -> None:
        self.comparisons, self._finite = _MOST_COMPARISONS, 0

    def compare(self, point: HostArray, value: float) -> None:
        if self.comparisons > 0:
            compare(self._function, point, value)
            self._finite += math.isfinite(value)
            self.comparisons = self.comparisons - 1 if self._finite < _FINITE_COMPARISONS else 0

    def launch(self, values: Array, points: Array, mask: Array | None) -> None:
        # Preparing takes longer than a small batch, and samplers use the same buffers again.
        key = id(values), id(points), id(mask), points.shape
        if getattr(last := self._of_thread, "key", None) != key:
            last.launch = self._prepare(values, points, mask)
            last.key, last.arrays = key, (values, points, mask)
            device = backend_for(points)
            if any(a is not None and device.asarray(a) is not a for a in last.arrays):
                last.key = None  # The launch may hold a copy.
        last.launch()

    def _prepare(self, values: Array, points: Array, mask: Array | None) -> Callable[[], object]:
        _check_arrays(values, points, mask)
        device = backend_for(points)
        if device not in self._placed:
            from sequince_gpu.compiler import simd  # It imports Numba, which takes a while.

            kernel = self.translation.kernel(simd if is_on_host(points) else np)
            arrays = np.ones(1, bool), *self.translation.data
            self._placed[device] = [kernel, *map(device.asarray, arrays)]
        kernel, always, *data = self._placed[device]
        # With no mask, a step of zero reads one True for every point.
        chosen, step = (always, 0) if mask is None else (device.asarray(mask), 1)
        # Numba would compile again for each mix of writable and read-only arrays.
        inputs = read_only(device.asarray(points)), read_only(chosen), step
        return device.prepare(kernel, points.shape[0], device.asarray(values), *inputs, *data)


class _Compiled:
    """The two forms of a `BatchedLogDensity`, over the current version of one function."""

    def __init__(
        self,
        function: Callable[[HostArray], Any],
        sent: dict[str, definitions.Definition] | None = None,
    ) -> None:
        definitions.found.update(sent or {})
        self._function = function
        self._versions: dict[int, _Version] = {}
        self._of_thread: Any = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        # Under a decorator in a module it goes by name, like a function, and sees that module.
        with suppress(AttributeError, ImportError, ValueError):
            name = f"{self._function.__module__}:{self._function.__qualname__}.batch.__self__"
            if not name.startswith("__main__") and pkgutil.resolve_name(name) is self:
                return pkgutil.resolve_name, (name,)
        sent = definitions.definitions_to_send(self._function, _Compiled)
        return _Compiled, (self._function, sent)

    def _current(self, ndim: int) -> _Version:
        version, run = self._versions.get(ndim), current_run()
        if version is not None and run is not None and version.run is run:
            return version
        if version is None or version.translation.inputs.have_changed():
            version = self._versions[ndim] = _Version(self._function, ndim)
        elif type(run) is Run:
            version.start_comparing()
        version.run = run
        return version

    def scalar(self, point: ArrayLike | Array) -> float:
        point = backend.to_numpy(point) if backend.is_array(point) else np.asarray(point)
        if point.ndim != 1:
            raise ArgumentError(f"A point must have shape (d,); got {point.shape}.")
        version, buffers = self._current(len(point)), self._of_thread.__dict__
        if point.shape not in buffers:
            buffers[point.shape] = np.empty(1), np.empty((1, len(point)))
        values, points = buffers[point.shape]
        points[0] = point
        version.launch(values, points, None)
        version.compare(point, value := float(values[0]))
        return value

    def fill(self, values: Array, positions: Array, mask: Array | None = None) -> None:
        if positions.ndim != 2:
            raise ArgumentError(
                f"A batch must have shape (n, d); got {tuple(positions.shape)}. For one point, of "
                "shape (d,), call the density's scalar method."
            )
        version = self._current(positions.shape[1])
        version.launch(values, positions, mask)
        if version.comparisons > 0:
            found, points = backend.to_numpy(values), backend_for(values).asarray(positions)
            rows = np.arange(len(found)) if mask is None else np.flatnonzero(backend.to_numpy(mask))
            # Neighbours are often copies of one particle, so the rows are tried out of order.
            for row in np.random.default_rng(0).permutation(rows)[:_MOST_COMPARISONS].tolist():
                version.compare(backend.to_numpy(points[row]), float(found[row]))
            if mask is not None:
                # The next call may be recorded in a graph, where nothing can be read.
                version.comparisons = 0


def _check_arrays(values: Array, points: Array, mask: Array | None) -> None:
    size, device = points.shape[0], backend_for(points)
    for array in (values,) if mask is None else (values, mask):
        if tuple(array.shape) != (size,):
            raise ArgumentError(f"values and mask must have shape ({size},), as there are points.")
        if backend_for(array) is not device:
            raise ArgumentError("values, positions and mask must be on one device.")
