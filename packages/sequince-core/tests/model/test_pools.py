import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from sequince import ArgumentError, BatchEvaluator, DensityError, WorkerError
from sequince.model.evaluation import join

POINTS = np.random.default_rng(0).normal(size=(41, 3))
SPAWN = multiprocessing.get_context("spawn")


class CountingPool:
    """Counts the copies of the function that go to a real pool, and answers as Dask does."""

    def __init__(self, pool):
        self.pool, self.copies = pool, 0

    def map(self, function, tasks):
        assert len({task.number for task in tasks}) == len(tasks)
        self.copies += sum(task.parcel is not None for task in tasks)
        futures = [Future() for _ in tasks]
        for future, reply in zip(futures, self.pool.map(function, tasks), strict=True):
            future.set_result(reply)
        return futures


@pytest.fixture(scope="module")
def processes():
    with SPAWN.Pool(2) as pool:
        yield pool


@pytest.mark.parametrize("vectorized", [False, True])
def test_values_and_blobs_do_not_depend_on_the_pool(processes, vectorized):
    def function(x):
        return -(x * x).sum(axis=-1), 2 * x

    with ThreadPoolExecutor(3) as threads:
        for pool in None, threads, processes, SimpleNamespace(map=processes.map):
            evaluator = BatchEvaluator(function, vectorized=vectorized, pool=pool, blobs=True)
            for start, stop in (0, 41), (0, 1), (0, 7), (12, 41):
                evaluated = join(list(evaluator.pieces(POINTS[:stop], start)))
                np.testing.assert_equal(tuple(evaluated), function(POINTS[start:stop]))


def test_a_piece_arrives_while_the_pool_works_on():
    may_finish, begun = threading.Event(), threading.Semaphore(0)

    def function(x):
        begun.release()
        return x[0] == 0 or may_finish.wait(60)

    with ThreadPoolExecutor(2) as pool:
        pieces = BatchEvaluator(lambda x: float(function(x)), pool=pool).pieces(np.c_[0.0:4])
        assert next(pieces).values.tolist() == [1]
        assert all(begun.acquire(timeout=60) for _ in range(3))
        may_finish.set()
        assert join(list(pieces)).values.tolist() == [1, 1, 1]


def test_a_map_that_blocks_gets_a_little_slow_work_at_a_time(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: 5.0 * len(calls))
    pool = SimpleNamespace(map=lambda function, tasks: [function(task) for task in tasks])
    evaluator = BatchEvaluator(lambda x: calls.append(x) or 0.0, pool=pool)
    done = [len(calls) for _ in evaluator.pieces(POINTS)]
    assert done[-1] == len(POINTS)
    assert 5 * np.diff([0, *done]).max() < 60


def test_quick_work_goes_as_one_task_but_not_after_one_quick_batch(monkeypatch):
    clock, counts = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))

    def send(function, tasks):
        counts.append(len(tasks))
        return map(function, tasks)

    evaluator = BatchEvaluator(lambda x: clock.append(x[0]) or 0.0, pool=SimpleNamespace(map=send))
    for seconds in 1e-6, 1e-6, 1e-2, 1e-6, 1e-2:
        evaluator(np.full((2, 1), seconds))
    assert counts == [2, 1, 1, 2, 2]


def test_the_function_is_not_sent_with_each_task(processes):
    pool = CountingPool(processes)
    evaluator = BatchEvaluator(lambda x: x[0], pool=pool)
    for _ in range(50):
        np.testing.assert_array_equal(evaluator(POINTS), POINTS[:, 0])
    # A worker that turns up late costs one more round of deliveries.
    assert 1 <= pool.copies <= 5


@pytest.mark.slow
def test_workers_that_are_replaced_after_each_task_still_finish():
    with SPAWN.Pool(1, maxtasksperchild=1) as pool:
        assert BatchEvaluator(lambda x: x[0], pool=pool)(POINTS[:1]) == POINTS[0, 0]


def test_what_cannot_be_pickled_works_on_threads_only(processes):
    lock = threading.Lock()
    with ThreadPoolExecutor(2) as threads:
        assert BatchEvaluator(lambda x: int(lock.locked()), pool=threads)(POINTS[:1]) == 0
    with pytest.raises(ArgumentError, match="cannot be sent"):
        BatchEvaluator(lambda x: int(lock.locked()), pool=processes)(POINTS)


def test_any_error_of_a_worker_reaches_the_caller_with_its_point(processes):
    class UnpicklableError(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def raising(make_error):
        def function(x):
            if x[0] == 2:
                raise make_error()
            return 0.0

        return BatchEvaluator(function, pool=processes)

    for make_error, expected in [
        (ZeroDivisionError, ZeroDivisionError),
        (StopIteration, DensityError),
        (lambda: UnpicklableError(1, 2), WorkerError),
    ]:
        with pytest.raises(expected, match=r"at \[2.0\]"):
            raising(make_error)(np.c_[0.0:4])


@pytest.mark.parametrize("code", [0, 3])
def test_a_dead_worker_is_an_error(processes, code):
    # Fortran's STOP ends the process with code 0.
    with pytest.raises(WorkerError, match=f"exit code {code}"):
        BatchEvaluator(lambda x: os._exit(code), pool=processes)(POINTS[:1])


SCRIPT = """
import multiprocessing, sys, threading
from concurrent.futures import ProcessPoolExecutor
import numpy as np
from sequince import BatchEvaluator

SHIFT = 0.0
LOCK = threading.Lock()

class Model:
    shift = 0.0

def set_up():
    global SHIFT, ONLY_IN_WORKERS
    SHIFT = ONLY_IN_WORKERS = Model.shift = 1.0

def named(x):
    with LOCK:
        return SHIFT * Model.shift

def shift(x):
    return SHIFT

if __name__ == "__main__":
    def guarded(x):
        return SHIFT * ONLY_IN_WORKERS

    context = multiprocessing.get_context(sys.argv[1])
    for make in context.Pool, lambda size, **rest: ProcessPoolExecutor(size, context, **rest):
        with make(1, initializer=set_up) as pool:
            print(*pool.map(named, [0]))
            for function in named, guarded, lambda x: shift(x):
                print(*BatchEvaluator(function, pool=pool)(np.ones((1, 1))))
    # With no initializer, workers see the globals as they are when the run starts.
    with context.Pool(1) as pool:
        SHIFT = 1.0
        print(*BatchEvaluator(shift, pool=pool)(np.ones((1, 1))))
"""


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_the_globals_that_an_initializer_sets_are_used(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, tmp_path / "script.py", method], timeout=300)
    assert printed.split() == [b"1.0"] * 9


def test_a_pool_needs_a_map():
    with pytest.raises(ArgumentError, match="map method"):
        BatchEvaluator(np.sum, pool=4)
