import multiprocessing
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from sequince import ArgumentError, BatchEvaluator, DensityError
from sequince.model.pools import PoolFunction

POINTS = np.random.default_rng(0).normal(size=(41, 3))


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
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        yield pool


@pytest.mark.parametrize("vectorized", [False, True])
def test_values_do_not_depend_on_the_pool(processes, vectorized):
    def function(x):
        return -(x * x).sum(axis=-1)

    with ThreadPoolExecutor(3) as threads:
        for pool in None, threads, processes:
            evaluate = BatchEvaluator(function, vectorized=vectorized, pool=pool)
            for size in 41, 1, 7:
                np.testing.assert_array_equal(evaluate(POINTS[:size]), function(POINTS[:size]))


def test_the_function_is_not_sent_with_each_task(processes):
    pool = CountingPool(processes)
    pooled = PoolFunction(lambda item: item + 1, pool)
    for _ in range(50):
        assert pooled.map(range(100)) == list(range(1, 101))
    assert pooled.map([]) == []
    # A worker that turns up late costs one more round of deliveries.
    assert 1 <= pool.copies <= 5


def test_what_cannot_be_pickled_works_on_threads_only(processes):
    lock = threading.Lock()
    with ThreadPoolExecutor(2) as threads:
        assert PoolFunction(lambda _: lock.locked(), threads).map([0]) == [False]
    with pytest.raises(ArgumentError, match="cannot be sent"):
        PoolFunction(lambda _: lock.locked(), processes).map([0])


def test_a_workers_error_reaches_the_caller(processes):
    with pytest.raises(ZeroDivisionError):
        PoolFunction(lambda item: 1 / item, processes).map([1, 0])


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2.0), np.array([2]), [2.0]])
def test_one_number_in_any_form(value):
    assert BatchEvaluator(lambda x: value)(POINTS[:2]).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones(3), r"shape \(3,\)"), ((1.0, 2.0), "tuple"), (None, "real"), (np.nan, "nan at")],
)
def test_anything_else_is_an_error(value, message):
    with pytest.raises(DensityError, match=message):
        BatchEvaluator(lambda x: value)(POINTS)


def test_a_function_may_reuse_its_output(processes):
    out = np.empty(1)
    for pool in None, processes:
        evaluate = BatchEvaluator(lambda x: np.negative(x[:1], out=out), pool=pool)
        for _ in range(2):
            np.testing.assert_array_equal(evaluate(POINTS), -POINTS[:, 0])


def test_a_pool_needs_a_map():
    with pytest.raises(ArgumentError, match="map method"):
        BatchEvaluator(np.sum, pool=4)
