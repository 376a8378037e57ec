import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numba
import numpy as np
import pytest

import ensemble as en
from ensemble.evaluation.threads import Calibration
from sequince import ArgumentError, DensityError
from sequince.kernels.cpu import CPUBackend

vectorized = en.BatchedLogDensity.from_vectorized


@numba.njit
def compiled_normal(x):
    return -0.5 * (x[0] * x[0] + x[1] * x[1] + x[2] * x[2])


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.mark.parametrize(
    ("dtype", "rng"),
    [(np.float64, en.Philox(1)), pytest.param(np.float32, en.Threefry(1), marks=pytest.mark.slow)],
)
def test_every_executor_gives_one_trajectory(
    start, normal, every_move, processes, threads, assert_same, dtype, rng
):
    def chain(density, executor):
        state = en.initialize(rng, density, start.astype(dtype), move=every_move, executor=executor)
        return *en.sample(state, 40, thin=2), *en.snapshot(state)

    expected = chain(normal, en.SerialExecutor())
    assert expected[0].dtype == dtype
    executors = [en.ThreadedExecutor(), en.ThreadedExecutor(5), en.SerialExecutor()]
    for executor in *executors, en.PoolExecutor(processes), en.PoolExecutor(threads):
        assert_same(chain(normal, executor), expected)
        assert_same(chain(vectorized(normal), executor), expected)
    for executor in executors:
        assert_same(chain(compiled_normal, executor), expected)
    assert_same(chain(vectorized(normal), en.KernelExecutor()), expected)


@pytest.mark.parametrize("nwalkers", [21, 700])
def test_storage_order_does_not_matter(normal, every_move, nwalkers):
    rng = np.random.default_rng(0)
    start, ids = rng.normal(size=(nwalkers, 3)), rng.choice(2**32 - 1, nwalkers, replace=False)
    shuffle, density = rng.permutation(nwalkers), vectorized(normal)
    plain = en.sample(en.initialize(0, density, start, move=every_move, walker_ids=ids), 40)
    options = {"move": every_move, "walker_ids": ids[shuffle], "executor": en.KernelExecutor()}
    shuffled = en.sample(en.initialize(0, density, start[shuffle], **options), 40)
    np.testing.assert_array_equal(shuffled.positions, plain.positions[:, shuffle])
    np.testing.assert_array_equal(shuffled.walker_ids, ids[shuffle])


@pytest.mark.parametrize(
    "executor", [en.SerialExecutor(), en.ThreadedExecutor(), en.KernelExecutor()]
)
def test_the_batch_contract(start, normal, executor):
    scalar_calls, sizes = [], []

    def batch(values, positions):
        assert not positions.flags.writeable
        assert values.shape == (len(positions),)
        sizes.append(len(positions))
        values[:] = normal(positions)

    density = en.BatchedLogDensity(lambda x: scalar_calls.append(1) or normal(x), batch)
    en.step(en.initialize(0, density, start, move=en.DESnookerMove(), executor=executor), 2)
    assert (len(scalar_calls), sizes) == (21, [5, 5, 5, 6] * 2)


def test_duplicated_walkers_are_compacted_or_masked(start, normal, assert_same, monkeypatch):
    captured, sizes = [], []
    monkeypatch.setattr(CPUBackend, "capture", lambda _, work: captured.append(work) or work)

    def batch(values, positions):
        sizes.append(len(positions))
        values[:] = normal(positions)

    def batch_where(values, positions, mask):
        values[mask] = normal(positions[mask])

    def chain(density, executor):
        state = en.initialize(0, density, start, move=en.DESnookerMove(), executor=executor)
        copies = start[np.arange(21) % 2]
        return en.sample(en.synchronize(state, copies, normal(copies)), 3)

    expected = chain(compiled_normal, en.SerialExecutor())
    assert np.isfinite(expected.positions).all()
    assert_same(chain(en.BatchedLogDensity(normal, batch), en.KernelExecutor()), expected)
    assert 0 < min(sizes) < 5
    assert not captured
    masked = en.BatchedLogDensity(normal, pytest.fail, batch_where=batch_where)
    assert_same(chain(masked, en.KernelExecutor()), expected)
    assert len(captured) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("executor", [en.SerialExecutor(), en.KernelExecutor()])
def test_a_bad_value_names_the_walker_sweep_and_point(start, normal, executor, bad):
    ids = np.arange(21) + 100
    reference = en.initialize(0, normal, start, walker_ids=ids)
    point = en.snapshot(en.step(reference, 4)).candidates[5]
    density = vectorized(lambda x: np.where((x == point).all(axis=1), bad, normal(x)))
    state = en.initialize(0, density, start, walker_ids=ids, executor=executor)
    with pytest.raises(DensityError, match=f"{bad} for walker 105 in sweep 3, at .{point[0]}"):
        en.step(state, 50)
    with pytest.raises(en.InvalidStateError):
        en.snapshot(state)


def test_batches_that_break_the_contract(start, normal):
    def scribble(points):
        points[0] = 0

    for density, message in [
        (en.BatchedLogDensity(normal, lambda values, points: normal(points)), "fill every entry"),
        (vectorized(lambda points: normal(points).sum()), r"returned shape \(\) for 10 points"),
        (vectorized(scribble), "wrote to its argument"),
    ]:
        with pytest.raises(DensityError, match=message):
            en.step(en.initialize(0, density, start, logdensities=normal(start)))
    with pytest.raises(ArgumentError, match="needs a BatchedLogDensity"):
        en.initialize(0, normal, start, executor=en.KernelExecutor())


def test_a_density_that_writes_to_its_argument(start, normal, processes):
    def scribble(x):
        x[0] = 0.0
        return 0.0

    before = start.copy()
    with pytest.raises(DensityError, match="wrote to its argument"):
        en.initialize(0, scribble, start)
    for density, executor in [
        (scribble, en.SerialExecutor()),
        (numba.njit(scribble), en.SerialExecutor()),
        (scribble, en.PoolExecutor(processes)),
    ]:
        state = en.initialize(0, density, start, logdensities=normal(start), executor=executor)
        borrowed = en.current_state(state).positions
        with pytest.raises(DensityError, match="wrote to its argument"):
            en.step(state)
        np.testing.assert_array_equal(borrowed, before)
    np.testing.assert_array_equal(start, before)


def test_a_numba_density_with_a_signature_raises_its_own_error(start):
    @numba.njit("float64(float64[:])")
    def density(x):
        if x[0] > 5:
            raise OverflowError("too far")
        return 0.0

    for executor in en.SerialExecutor(), en.ThreadedExecutor(2):
        with pytest.raises(OverflowError, match="too far"):
            en.step(en.initialize(0, density, start, executor=executor), 1000)


@pytest.mark.parametrize("error", [ZeroDivisionError, StopIteration])
@pytest.mark.parametrize("form", ["serial", "threads", "pool", "vectorized", "kernels", "blobs"])
def test_an_exception_shows_the_point(start, normal, threads, form, error):
    point = en.snapshot(en.step(en.initialize(0, normal, start))).candidates[5]

    def density(x):
        if (x == point).all(axis=-1).any():
            raise error
        return (normal(x), 0.0) if form == "blobs" else normal(x)

    function, executor = {
        "threads": (density, en.ThreadedExecutor(2)),
        "pool": (density, en.PoolExecutor(threads)),
        "vectorized": (vectorized(density), None),
        "kernels": (vectorized(density), en.KernelExecutor()),
    }.get(form, (density, None))
    state = en.initialize(0, function, start, executor=executor, blobs=form == "blobs")
    with pytest.raises(DensityError if error is StopIteration else error, match=str(point[0])[:6]):
        en.step(state)


def test_threads_share_a_slow_density_and_add_no_calls(start, normal):
    callers = []

    def density(x):
        callers.append((threading.get_ident(), np.geterr()["over"]))
        time.sleep(1e-3)
        return normal(x)

    with np.errstate(over="ignore"):
        en.step(en.initialize(0, density, start, executor=en.ThreadedExecutor(3)), 4)
    assert len(callers) == 5 * 21
    assert len(set(callers)) > 1
    assert {setting for _, setting in callers} == {"ignore"}


def test_an_error_in_a_helper_thread_reaches_the_caller(start):
    def density(x):
        time.sleep(1e-3)
        return 1 / (threading.current_thread() is threading.main_thread())

    with pytest.raises(ZeroDivisionError):
        en.step(en.initialize(0, density, start, executor=en.ThreadedExecutor(2)), 20)


@pytest.mark.parametrize(
    ("serial", "threaded", "serial_is_best"), [(1, 0.6, False), (1, 0.98, True), (1e-5, 1e-6, True)]
)
def test_calibration(serial, threaded, serial_is_best):
    calibration = Calibration(False)
    for noise in [9, 1, 1, 9, 1, 1, 1, 1]:
        alone = calibration.wants_serial()
        calibration.record(alone, noise * (serial if alone else threaded), 16)
    assert calibration.serial_is_best is serial_is_best
    assert not calibration.wants_serial()


def test_a_pool_gets_the_density_once_for_each_worker(start, normal, processes, tmp_path):
    def arrive():
        with (tmp_path / str(os.getpid())).open("a") as log:
            log.write("x")
        return normal

    class Density:
        __call__ = staticmethod(normal)

        def __reduce__(self):
            return arrive, ()

    en.step(en.initialize(0, Density(), start, executor=en.PoolExecutor(processes)), 50)
    assert [log.read_text() for log in tmp_path.iterdir()] in (["x"], ["x", "x"])


def test_blobs_under_every_executor(start, normal, processes):
    def density(x):
        return normal(x), x[..., 0], x[..., 2]

    for function, executor in [
        (density, en.ThreadedExecutor(2)),
        (density, en.PoolExecutor(processes)),
        (vectorized(density), en.PoolExecutor(processes)),
        (vectorized(density), en.SerialExecutor()),
        (vectorized(density), en.KernelExecutor()),
    ]:
        chain = en.sample(en.initialize(0, function, start, executor=executor, blobs=True), 5)
        np.testing.assert_array_equal(chain.blobs, chain.positions[..., ::2])
