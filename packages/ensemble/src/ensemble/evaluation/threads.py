"""Sharing a group's evaluations among threads, when measurement shows that it pays."""

import contextvars
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from ensemble.arrays import Array

T = TypeVar("T")

_TRIALS = 4
_LEAST_SHARED_SECONDS = 1e-4
"""Waking a thread and waiting for it takes about half of this."""
_SECONDS_PER_TASK = 3e-4
_LEAST_GAIN = 1.1


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Calibration:
    """One move's timings, in seconds for each point, from groups that were due anyway."""

    def __init__(self, serial_is_best: bool) -> None:
        self.serial_is_best = serial_is_best
        self.serial: list[float] = []
        self.threaded: list[float] = []

    def wants_serial(self) -> bool:
        return len(self.serial) < _TRIALS and len(self.serial) <= len(self.threaded)

    def record(self, serial: bool, seconds: float, size: int) -> None:
        if len(self.threaded) >= _TRIALS:
            return
        (self.serial if serial else self.threaded).append(seconds / size)
        if len(self.threaded) == _TRIALS:
            # Other work only ever adds time, so the shortest trial is the truest.
            best = min(self.serial)
            too_short = best * size < _LEAST_SHARED_SECONDS
            self.serial_is_best = too_short or best < _LEAST_GAIN * min(self.threaded)


class CalibratedThreads:
    """The calling thread and some helpers, which end when this object is dropped."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads
        self._helpers = ThreadPoolExecutor(max(self._num_threads - 1, 1), "ensemble")
        self._calibrations: dict[int, Calibration] = {}

    def calibration(self, move: int) -> Calibration:
        return self._calibrations.setdefault(move, Calibration(self._num_threads == 1))

    def map(
        self, calibration: Calibration, function: Callable[[Array], T], points: Array
    ) -> list[T]:
        """What `function` returns for consecutive parts of `points`."""
        serial, size, started = calibration.wants_serial(), len(points), time.perf_counter()
        if serial:
            results = [function(points)]
        else:
            # Short tasks even out points of unequal cost; long ones hide the cost of a task.
            rounds = min(calibration.serial) * size / (_SECONDS_PER_TASK * self._num_threads)
            count = min(size, self._num_threads * min(int(rounds) + 1, 16))
            parts = [points[k * size // count : (k + 1) * size // count] for k in range(count)]
            results = self._share(function, parts)
        calibration.record(serial, time.perf_counter() - started, size)
        return results

    def _share(self, function: Callable[[Array], T], parts: list[Array]) -> list[T]:
        # Each thread stops at a None of its own.
        tasks = deque([*range(len(parts)), *[None] * self._num_threads])
        results: dict[int, T] = {}

        def work() -> None:
            try:
                for index in iter(tasks.popleft, None):
                    results[index] = function(parts[index])
            except BaseException:
                tasks.extendleft([None] * self._num_threads)
                raise

        # The context carries settings such as np.errstate to the helpers.
        helpers = [
            self._helpers.submit(contextvars.copy_context().run, work)
            for _ in range(min(self._num_threads, len(parts)) - 1)
        ]
        try:
            work()
        finally:
            # A helper that has not woken by now has nothing left to do.
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
        return [results[index] for index in range(len(parts))]
