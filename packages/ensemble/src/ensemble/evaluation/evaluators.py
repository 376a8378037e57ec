"""The core's density evaluator, made to fill the buffers of a sweep."""

import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ensemble.arrays import Array
from ensemble.evaluation.threads import CalibratedThreads
from sequince.errors import DensityError
from sequince.kernels import is_on_host
from sequince.model.batched import BatchedLogDensity, Vectorized, one_value_each
from sequince.model.evaluation import WROTE_TO_ARGUMENT, BatchEvaluator, Evaluated, join
from sequince.model.pools import Pool, Workers
from sequince.storage.journal import CallJournal

LogDensity: TypeAlias = Callable[[Any], Any] | BatchedLogDensity
"""A function of one point, or one that also has a form for many."""


class Evaluator(BatchEvaluator):
    """One ensemble's density, evaluated in this thread or on a pool.

    Args:
        logdensity: The user's function.
        has_blobs: It returns its value and then its blob.
        num_moves: The length of the mixture.
        pool: Its workers share each group.
    """

    def __init__(
        self, logdensity: LogDensity, has_blobs: bool, num_moves: int, pool: Pool | None = None
    ) -> None:
        # The sampler reports NaN and +inf itself, since it knows the walker and the sweep.
        options: dict[str, Any] = {"name": "logdensity", "read_only": True, "checked": False}
        options |= {"pool": pool, "blobs": has_blobs}
        super().__init__(logdensity, **options)
        self._is_pooled = pool is not None
        self.addresses = np.zeros(num_moves, np.int64)
        """For each move, the C function that the compiled loop should call by itself, or 0."""
        self.journal: CallJournal | None = None
        """If set before `prepare`, every call is recorded there, or answered from there."""
        self._starter: BatchEvaluator = self
        self.is_vectorized, self.batch_where = False, None
        if isinstance(logdensity, BatchedLogDensity):
            self.is_vectorized = isinstance(logdensity.batch, Vectorized)
            self.batch_where = None if has_blobs else logdensity.batch_where
            if not self.is_vectorized:
                self._starter = BatchEvaluator(logdensity.scalar, **options)

    def start(self, points: Array) -> Evaluated:
        """Evaluate points outside a sweep. A density with two forms is called point by point."""
        return self._call(self._starter, points)

    def _call(self, evaluator: BatchEvaluator, points: Array) -> Evaluated:
        if not is_on_host(points):
            # A device has no read-only views, so a write shows only against the original.
            evaluated = evaluator.density(lent := points.copy())
            if (lent != points).any():
                raise DensityError(WROTE_TO_ARGUMENT)
            return evaluated
        if self.journal is not None:
            return self.journal.evaluate(evaluator, points)
        return evaluator.evaluate(points) if self._is_pooled else evaluator.density(points)

    def prepare(self, move: int, points: Array, values: Array, blobs: Array) -> Callable[[], None]:
        """A function that fills `values` and `blobs` for whatever read-only `points` then holds."""
        density, size = self.density, len(points)
        if density.has_blobs or self._is_pooled or self.journal or not is_on_host(points):
            return lambda: store(self._call(self, points), values, blobs)
        # With few walkers each layer of calls shows, so the usual cases write straight to `values`.
        if not density.is_batched:
            pack = struct.Struct(f"{size}d").pack_into
            return lambda: pack(values.data, 0, *density.of_each(points)[0])
        batch, is_vectorized = density.function.batch, self.is_vectorized

        def fill() -> None:
            try:
                if is_vectorized:
                    values[...] = one_value_each(batch.function(points), size, values)
                else:
                    batch(values, points)
            except Exception as error:
                density.fail(error, points)

        return fill


class ThreadedEvaluator(Evaluator):
    """A density of one point, shared among threads for the moves where that pays."""

    def __init__(
        self, logdensity: LogDensity, has_blobs: bool, num_moves: int, native: Any, num_threads: int
    ) -> None:
        super().__init__(logdensity, has_blobs, num_moves)
        self._native, self._threads = native, CalibratedThreads(num_threads)
        pool = ThreadPoolExecutor(num_threads, "ensemble", partial(np.seterr, **np.geterr()))
        self._journal_threads = Workers(self._of_part, pool)

    def prepare(self, move: int, points: Array, values: Array, blobs: Array) -> Callable[[], None]:
        serial = super().prepare(move, points, values, blobs)
        calibration = self._threads.calibration(move)

        def fill() -> None:
            if calibration.serial_is_best:
                serial()
                return
            store(join(self._threads.map(calibration, self._of_part, points)), values, blobs)
            if calibration.serial_is_best and self._native:
                self.addresses[move] = self._native.address

        return serial if self.journal else fill

    def pieces(self, points: Array, start: int = 0) -> Iterator[Evaluated]:
        """Only slow calls go through a journal, so they are shared without calibration."""
        rows: Any = np.ascontiguousarray(points[start:])
        return self._journal_threads.share(rows)

    def _of_part(self, points: Array) -> Evaluated:
        values, native = np.empty(len(points)), self._native
        if native and native.ctypes(points.ctypes.data, values.ctypes.data, *points.shape):
            return Evaluated(values, None)
        return self.density(points)


def store(evaluated: Evaluated, values: Array, blobs: Array) -> None:
    """Write to buffers in which each blob is a flat row."""
    values[...], given = evaluated
    if given is None:
        blobs[...] = np.nan
    elif given.size == blobs.size:
        blobs[...] = given.reshape(blobs.shape)
    else:
        raise DensityError(
            f"Every point's blob must hold {blobs.shape[1]} numbers, as at the start; got shape "
            f"{given.shape} for {len(blobs)} points."
        )
