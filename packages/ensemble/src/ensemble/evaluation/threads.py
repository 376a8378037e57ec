"""Sharing a group's evaluations among threads, when measurement shows that it pays."""

import contextvars
import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

_TRIALS = 4
_LEAST_SHARED_SECONDS = 1e-4
"""Waking a thread and waiting for it takes about half of this."""
_SECONDS_PER_TASK = 3e-4
_LEAST_GAIN = 1.1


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

    def __init__(self, num_threads: int | None) -> None:
        usable = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        self._num_threads = num_threads or usable or 1
        self._helpers = ThreadPoolExecutor(max(self._num_threads - 1, 1), "ensemble")
        self._calibrations: dict[int, Calibration] = {}

    def calibration(self, move: int) -> Calibration:
        return self._calibrations.setdefault(move, Calibration(self._num_threads == 1))

    def run(self, calibration: Calibration, evaluate: Callable[[slice], None], size: int) -> None:
        """Call `evaluate` on slices that cover `range(size)` once."""
        serial, started = calibration.wants_serial(), time.perf_counter()
        if serial:
            evaluate(slice(0, size))
        else:
            # Short tasks even out points of unequal cost; long ones hide the cost of a task.
            rounds = min(calibration.serial) * size / (_SECONDS_PER_TASK * self._num_threads)
            self._share(evaluate, size, min(size, self._num_threads * min(math.ceil(rounds), 16)))
        calibration.record(serial, time.perf_counter() - started, size)

    def _share(self, evaluate: Callable[[slice], None], size: int, num_tasks: int) -> None:
        num_tasks = max(num_tasks, 1)
        tasks = deque(
            slice(task * size // num_tasks, (task + 1) * size // num_tasks)
            for task in range(num_tasks)
        )

        def next_task() -> slice | None:
            with suppress(IndexError):
                return tasks.popleft()
            return None

        def work() -> None:
            try:
                for task in iter(next_task, None):
                    evaluate(task)
            finally:
                tasks.clear()

        # The context carries settings such as np.errstate to the helpers.
        helpers = [
            self._helpers.submit(contextvars.copy_context().run, work)
            for _ in range(min(self._num_threads, num_tasks) - 1)
        ]
        try:
            work()
        finally:
            # A helper that has not woken by now has nothing left to do.
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
