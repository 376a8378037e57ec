"""Where the density is evaluated. The choice never changes a trajectory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ensemble.evaluation.densities import Density, Evaluated, store
from ensemble.evaluation.threads import CalibratedThreads
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError
from sequince.model.pools import Pool, PoolFunction, require_pool, split_batch


class Evaluator:
    """One ensemble's density, evaluated in the calling thread."""

    def __init__(self, density: Density, num_moves: int, rows: Any = None) -> None:
        self.density = density
        self._rows = rows
        self.addresses = np.full(num_moves, 0 if rows is None else rows.address, np.int64)
        """For each move, the C function that the compiled loop should call by itself, or 0."""

    def prepare(self, move: int, points: Array, values: Array, blobs: Array) -> Callable[[], Any]:
        """A function that fills `values` and `blobs` for whatever `points` then holds."""
        return self.density.prepare(points, values, blobs)

    def start(self, points: Array) -> Evaluated:
        """Evaluate walkers that have no value yet."""
        density = self.density
        return density.of_batch(points) if density.vectorized else density.of_each(points)


class ThreadedEvaluator(Evaluator):
    def __init__(self, density: Density, num_moves: int, rows: Any, threads: int | None) -> None:
        super().__init__(density, num_moves, rows)
        self.addresses[:] = 0
        self.threads = CalibratedThreads(threads)

    def prepare(self, move: int, points: Array, values: Array, blobs: Array) -> Callable[[], Any]:
        serial = self.density.prepare(points, values, blobs)
        calibration, rows, addresses = self.threads.calibration(move), self._rows, self.addresses
        threads, fill = self.threads, self.density.fill

        def evaluate_part(part: slice) -> None:
            some, out = points[part], values[part]
            if rows is None or not rows.ctypes(some.ctypes.data, out.ctypes.data, *some.shape):
                fill(some, out, blobs[part])

        def evaluate() -> None:
            if calibration.serial_is_best:
                serial()
                return
            threads.run(calibration, evaluate_part, len(points))
            if calibration.serial_is_best and rows is not None:
                addresses[move] = rows.address

        return evaluate


class PoolEvaluator(Evaluator):
    def __init__(self, density: Density, num_moves: int, pool: Pool) -> None:
        super().__init__(density, num_moves)
        self._pooled = PoolFunction(partial(_on_worker, density), pool)

    def prepare(self, move: int, points: Array, values: Array, blobs: Array) -> Callable[[], Any]:
        def evaluate_batches() -> None:
            parts = zip(split_batch(values), split_batch(blobs), strict=True)
            for evaluated, part in zip(self._pooled.map(split_batch(points)), parts, strict=True):
                store(evaluated, *part)

        if self.density.batched:
            return evaluate_batches
        return lambda: store(self.start(points), values, blobs)

    def start(self, points: Array) -> Evaluated:
        if self.density.vectorized:
            return self._pooled.map([points])[0]
        values, blobs = zip(*self._pooled.map(points), strict=True)
        return values, list(blobs) if self.density.has_blobs else None


def _on_worker(density: Density, points: Array) -> Any:
    if points.ndim == 2:
        return density.of_batch(points)
    (value,), blobs = density.of_each(points[None])
    # NumPy's scalars take many times as long to pickle.
    return float(value), blobs and blobs[0]


def _compiled_rows(density: Density, dtype: Any) -> Any:
    from ensemble.evaluation.native import compile_rows

    return None if density.has_blobs else compile_rows(density.logdensity, dtype)


@dataclass(frozen=True)
class SerialExecutor:
    """Evaluate one proposal after another. A Numba density runs inside the compiled loop."""

    def bind(self, density: Density, num_moves: int, dtype: Any) -> Evaluator:
        return Evaluator(density, num_moves, _compiled_rows(density, dtype))


@dataclass(frozen=True)
class ThreadedExecutor:
    """Share a group among threads, if timing the first groups of each move shows a gain.

    The density must allow concurrent calls, and gains only if it is a Numba function or releases
    the GIL. A batched density gets whole groups. By default there is a thread for each usable core.
    """

    num_threads: int | None = None

    def __post_init__(self) -> None:
        if self.num_threads is not None:
            self.__dict__["num_threads"] = require_count("num_threads", self.num_threads)

    def bind(self, density: Density, num_moves: int, dtype: Any) -> Evaluator:
        if density.batched:
            return Evaluator(density, num_moves)
        rows = _compiled_rows(density, dtype)
        return ThreadedEvaluator(density, num_moves, rows, self.num_threads)


@dataclass(frozen=True)
class PoolExecutor:
    """Evaluate on anything with a `map` method: processes, MPI or Dask. The pool stays yours."""

    pool: Pool

    def __post_init__(self) -> None:
        require_pool(self.pool)

    def bind(self, density: Density, num_moves: int, dtype: Any) -> Evaluator:
        return PoolEvaluator(density, num_moves, self.pool)


@dataclass(frozen=True)
class KernelExecutor:
    """Run every stage on the device of the initial positions. It needs a `BatchedLogDensity`."""

    def bind(self, density: Density, num_moves: int, dtype: Any) -> Evaluator:
        if not density.batched:
            raise ArgumentError(
                "KernelExecutor needs a BatchedLogDensity. For a function of a batch, use "
                "BatchedLogDensity.from_vectorized(function)."
            )
        return Evaluator(density, num_moves)


Executor = SerialExecutor | ThreadedExecutor | PoolExecutor | KernelExecutor
