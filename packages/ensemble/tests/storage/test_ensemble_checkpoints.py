import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numba
import numpy as np
import pytest

import ensemble as en
import sequince
from sequince import ArgumentError, CheckpointError, ReliabilityWarning
from sequince.storage.folders import CheckpointFolder

pytestmark = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")


@pytest.mark.parametrize("schedule", ["cycle", "random"])
@pytest.mark.parametrize(
    ("dtype", "rng"),
    [(float, en.Threefry(2**200, (4,))), pytest.param(np.float32, 3, marks=pytest.mark.slow)],
)
def test_save_and_load_give_the_same_bits(
    start, normal, tmp_path, assert_same, schedule, dtype, rng
):
    moves = [
        en.StretchMove(scale=3),
        en.CrankNicolsonMove(),
        en.GaussianReplacementMove(shrinkage=None),
    ]
    mixture = en.MoveMixture(moves, [3, 1, 3], schedule=schedule)
    lock = threading.Lock()

    def density(x):
        with lock:
            return normal(x), x[0]

    options = {"move": mixture, "walker_ids": range(63, 0, -3), "blobs": True}
    state = en.initialize(rng, density, start.astype(dtype), **options)
    for _ in range(2):
        en.save(en.step(state, 10), tmp_path)
    loaded = en.load(tmp_path, density)
    assert_same(en.snapshot(loaded), en.snapshot(state))
    assert_same(en.sample(loaded, 20), en.sample(state, 20))
    en.save(loaded, tmp_path)
    assert_same(en.snapshot(loaded), en.snapshot(state))


def test_a_custom_move_must_be_passed_again(start, normal, every_move, tmp_path, assert_same):
    state = en.step(en.initialize(0, normal, start, move=every_move), 9)
    en.save(state, tmp_path)
    with pytest.raises(ArgumentError, match="RandomWalk"):
        en.load(tmp_path, normal)
    assert_same(en.sample(en.load(tmp_path, normal, move=every_move), 20), en.sample(state, 20))


@pytest.mark.parametrize("offset", [0, -1e9])
def test_a_changed_density_is_reported(start, normal, tmp_path, offset):
    en.save(en.initialize(0, lambda x: offset + normal(x), start), tmp_path)
    en.load(tmp_path, lambda x: offset - 0.5 * np.linalg.norm(x) ** 2)
    for changed in lambda x: 1.01 * normal(x), lambda x: normal(x) if x @ x < 4 else -np.inf:
        with pytest.raises(CheckpointError, match="logdensity has changed"):
            en.load(tmp_path, lambda x, changed=changed: offset + changed(x))


def test_save_overwrites_nothing_else(start, normal, tmp_path):
    en.run(normal, start, 5, seed=0, checkpoint=tmp_path / "chain")
    en.save(en.step(en.initialize(0, normal, start), 5), tmp_path / "later")
    en.save(en.initialize(1, normal, start), tmp_path / "other")
    en.save(en.initialize(0, normal, start + 1), tmp_path / "other start")
    en.save(en.initialize(0, lambda x: normal(x - 1), start), tmp_path / "other density")
    (tmp_path / "notes").write_text("mine")
    for name in "chain", "later", "other", "other start", "other density", "notes":
        with pytest.raises(CheckpointError):
            en.save(en.initialize(0, normal, start), tmp_path / name)
    with pytest.raises(CheckpointError, match="no chain"):
        en.read_chain(tmp_path / "later")
    assert len(en.read_chain(tmp_path / "chain").positions) == 5


@pytest.mark.parametrize("thin", [1, 7])
def test_a_run_resumes_and_extends(start, normal, tmp_path, assert_same, thin):
    calls = []

    def density(x):
        calls.append(1)
        if len(calls) == 600:
            raise KeyboardInterrupt
        return normal(x), 2 * x

    def run(nsweeps, path):
        return en.run(density, start, nsweeps, seed=0, thin=thin, blobs=True, checkpoint=path)

    with pytest.raises(KeyboardInterrupt):
        run(40, tmp_path)
    assert en.current_state(en.load(tmp_path, density)).sweep_count > 0
    run(40, tmp_path)
    extended, whole = run(100, tmp_path), run(100, None)
    calls.clear()
    for chain in extended, run(100, tmp_path), en.read_chain(tmp_path):
        assert_same([*chain, chain.blobs], [*whole, whole.blobs])
    assert len(calls) <= 8 + 2 * 3
    np.testing.assert_array_equal(extended.acceptance_rates, whole.acceptance_rates)


@pytest.mark.parametrize("executor", [en.SerialExecutor(), en.KernelExecutor()])
@pytest.mark.parametrize("thin", [1, 7])
def test_a_run_resumes_at_any_stage_of_its_warm_up(
    start, normal, tmp_path, assert_same, thin, executor
):
    start = 1e4 + 1e-6 * start
    start[::4, 0] *= -1
    batches, interruptions = count(), {1, 3, 150, 151, 290, 500}

    def density(x):
        if next(batches) in interruptions:
            raise KeyboardInterrupt
        return np.where(x[:, 0] > -100, normal(x), -np.inf), x[:, 1]

    options = {"seed": 0, "vectorized": True, "thin": thin, "blobs": True, "names": list("abc")}
    for nsweeps in [25] * 3 + [26, 50, 60, 75, 101, *range(130, 601, 47)]:
        with suppress(KeyboardInterrupt):
            resumed = en.run(
                density, start, nsweeps, executor=executor, checkpoint=tmp_path, **options
            )
    whole, saved = en.run(density, start, 600, **options), en.read_chain(tmp_path)
    assert set(whole.move_indices[75 // thin : 100 // thin]) == {1}
    assert whole.logdensities[-1].min() > -15
    for chain in resumed, saved:
        assert_same([*chain, chain.blobs], [*whole, whole.blobs])
        assert (chain.names, chain.thin) == (("a", "b", "c"), thin)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"thin": 2},
        {"move": en.DEMove()},
        {"nsweeps": 4},
        {"blobs": True},
        {"names": list("abc")},
    ],
)
def test_resuming_with_other_settings_is_refused(start, normal, tmp_path, change):
    options = {"seed": 0, "nsweeps": 6, "checkpoint": tmp_path}
    en.run(normal, start, **options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(CheckpointError, match=next(iter(change))):
        en.run(normal, start, **options | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_quick_run_writes_segments_of_bounded_size(tmp_path):
    start, blobs = np.random.default_rng(0).normal(size=(16, 2)), np.zeros((16, 2**14))
    options = {"seed": 0, "vectorized": True, "blobs": True, "checkpoint": tmp_path}
    result = en.run(lambda x: (-(x * x).sum(axis=1), blobs[: len(x)]), start, 150, **options)
    assert max(path.stat().st_size for path in tmp_path.glob("segment-*")) < result.blobs.nbytes / 2
    np.testing.assert_array_equal(en.read_chain(tmp_path).positions, result.positions)


def bounded(high, centre=5.0):
    return lambda x: np.where(
        (x[..., 0] > 0) & (x[..., 0] < high), -0.5 * (x[..., 0] - centre) ** 2, -np.inf
    )


@pytest.mark.parametrize("executor", [en.SerialExecutor(), en.KernelExecutor()])
def test_a_wider_support_is_reported(tmp_path, executor):
    start = np.random.default_rng(0).uniform(0.5, 1.5, (16, 1))
    options = {"seed": 0, "vectorized": True, "executor": executor, "checkpoint": tmp_path / "run"}
    en.save(en.run(bounded(2), start, 200, **options).state, tmp_path / "state")
    en.save(en.load(tmp_path / "state", bounded(2)), tmp_path / "saved again")
    for nsweeps in 200, 400:
        with pytest.raises(CheckpointError, match="it was -inf"):
            en.run(bounded(10), start, nsweeps, **options)
    for name in "run", "state", "saved again":
        with pytest.raises(CheckpointError, match="it was -inf"):
            en.load(tmp_path / name, bounded(10))


def test_a_narrower_support_is_reported_though_no_walker_is_beyond_it(tmp_path):
    start = np.random.default_rng(0).uniform(4, 6, (16, 1))
    result = en.run(bounded(10), start, 500, seed=0, vectorized=True, checkpoint=tmp_path)
    assert result.positions[-1].max() < 8 < result.positions.max()
    with pytest.raises(CheckpointError, match="is now -inf"):
        en.run(bounded(8), start, 500, seed=0, vectorized=True, checkpoint=tmp_path)


@pytest.mark.parametrize("axis", [0, 4, 9])
def test_one_wider_bound_among_twenty_is_reported(tmp_path, axis):
    def run(high):
        def density(x):
            return np.where(((x > 0) & (x < high)).all(axis=1), 0.0, -np.inf)

        start = np.random.default_rng(0).uniform(size=(40, 10))
        en.run(density, start, 500, seed=0, vectorized=True, checkpoint=tmp_path)

    run(np.ones(10))
    with pytest.raises(CheckpointError, match="it was -inf"):
        run(1 + np.eye(10)[axis])


@pytest.mark.parametrize("noise", [1e-6, 1e-2])
def test_a_noisy_density_resumes(start, normal, tmp_path, noise):
    rng = np.random.default_rng(0)
    for nsweeps in 10, 20, 30:
        en.run(
            lambda x: normal(x) + rng.normal(0, noise), start, nsweeps, seed=0, checkpoint=tmp_path
        )
    assert len(en.read_chain(tmp_path).positions) == 30
    with pytest.raises(CheckpointError, match="has changed"):
        en.load(tmp_path, lambda x: 2 * normal(x) + rng.normal(0, noise))


def test_a_second_job_is_refused_before_it_calls_the_density(start, normal, tmp_path, assert_same):
    calls = count()

    def density(x):
        if next(calls) in (0, 100):
            with pytest.raises(CheckpointError, match=r"(?i)another"):
                en.run(pytest.fail, start, 10, seed=0, checkpoint=tmp_path)
        return normal(x)

    en.run(density, start, 10, seed=0, checkpoint=tmp_path)
    assert_same(en.read_chain(tmp_path), en.run(normal, start, 10, seed=0))


@pytest.mark.parametrize("claimed", [7, 12])
def test_segments_must_hold_the_sweeps_that_the_head_claims(start, normal, tmp_path, claimed):
    en.run(normal, start, 10, seed=0, checkpoint=tmp_path)
    folder = CheckpointFolder(tmp_path, "ensemble")
    folder.write(folder.read_head() | {"sweep_count": claimed})
    with pytest.raises(CheckpointError, match="segments"):
        en.read_chain(tmp_path)
    with pytest.raises(CheckpointError, match="segments"):
        en.run(normal, start, 20, seed=0, checkpoint=tmp_path)


def test_a_touched_head_and_a_stray_file_do_no_harm(start, normal, tmp_path):
    def density(x):
        for head in tmp_path.glob("head.h5"):
            head.touch()
        return normal(x)

    (tmp_path / ".DS_Store").touch()
    en.run(density, start, 20, seed=0, vectorized=True, checkpoint=tmp_path)
    assert len(en.read_chain(tmp_path).positions) == 20


def test_a_bad_path_is_refused_before_the_density_is_called(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError):
        en.run(pytest.fail, start, 10, seed=0, checkpoint=tmp_path / "file" / "run")


def test_jobs_shorter_than_a_sweep_advance(start, normal, tmp_path, assert_same):
    """Each job is stopped at its twelfth new point: in the start, the warm-up or a sweep."""
    # A shell's background jobs start with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start[0] = -5
    finished, budget = [], 0

    def plain(x):
        return (normal(x), 2 * x) if x[0] > -2 else (-np.inf, np.nan)

    def density(x):
        nonlocal budget
        if x.tobytes() not in finished and (budget := budget - 1) == 0:
            signal.raise_signal(signal.SIGINT)
        time.sleep(1e-3)
        finished.append(x.tobytes())
        return plain(x)

    for _ in range(9):
        budget = 12
        with suppress(KeyboardInterrupt):
            resumed = en.run(density, start, 2, seed=0, blobs=True, checkpoint=tmp_path)
            break
    whole = en.run(plain, start, 2, seed=0, blobs=True)
    assert_same([*resumed, resumed.blobs], [*whole, whole.blobs])
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize("form", ["threads", "pool", "vectorized", "two forms", "Numba"])
def test_a_journal_does_not_change_the_chain(start, normal, tmp_path, assert_same, form):
    def slow(x):
        time.sleep(1e-3 * (x.size // 3))
        return normal(x)

    def batch(values, points):
        values[:] = slow(points)

    with ThreadPoolExecutor(2) as pool:
        density, options = {
            "threads": (slow, {"executor": en.ThreadedExecutor(2)}),
            "pool": (slow, {"pool": pool}),
            "vectorized": (slow, {"vectorized": True}),
            "two forms": (en.BatchedLogDensity(slow, batch), {}),
            "Numba": (numba.njit(lambda x: -0.5 * (x[0] ** 2 + x[1] ** 2 + x[2] ** 2)), {}),
        }[form]
        result = en.run(density, start, 4, seed=0, checkpoint=tmp_path, **options)
        whole = en.run(normal, start, 6, seed=0)
        assert_same([result.positions], [whole.positions[:4]])
        assert_same([en.sample(result.state, 2).positions], [whole.positions[4:]])
    assert not (tmp_path / "calls").exists()


def test_sequince_load_opens_a_run_and_a_state(start, normal, tmp_path, assert_same):
    result = en.run(normal, start, 10, seed=0, names=list("abc"), checkpoint=tmp_path / "run")
    en.save(result.state, tmp_path / "state")
    chain, state = sequince.load(tmp_path / "run"), sequince.load(tmp_path / "state")
    assert_same(chain, result)
    assert (chain.names, chain.warnings) == (result.names, result.warnings)
    np.testing.assert_array_equal(state.positions, result.positions[-1:])
    with pytest.warns(ReliabilityWarning, match="too short"):
        assert chain.table() == result.table()


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "executor=ensemble.ThreadedExecutor(2)"])
def test_a_kill_inside_a_sweep_keeps_its_calls(tmp_path, assert_same, options):
    start = np.random.default_rng(0).normal(size=(100, 2))
    script = f"""
import ensemble, itertools, os, pathlib, time
calls, journal = itertools.count(), pathlib.Path({str(tmp_path / "run/calls/head.h5")!r})
def density(x):
    global halfway
    if (call := next(calls)) == 150:
        halfway = time.time()
    if call > 152 and journal.exists() and journal.stat().st_mtime > halfway:
        os.kill(os.getpid(), 9)
    time.sleep(1e-3 if call < 150 else 0.5)
    return -0.5 * x @ x
ensemble.run(density, {start.tolist()}, 1, seed=0, checkpoint={str(tmp_path / "run")!r}, {options})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    calls = []

    def density(x):
        calls.append(1)
        return -0.5 * x @ x

    resumed = en.run(density, start, 1, seed=0, checkpoint=tmp_path / "run")
    # Half of the sweep is left, and the density is checked at the head's points and the journal's.
    assert len(calls) <= 52 + 2 * 12
    assert_same(resumed, en.run(density, start, 1, seed=0))


def test_each_read_during_a_run_is_a_prefix(start, normal, tmp_path):
    reads = []

    def density(points):
        time.sleep(2e-3)
        return normal(points)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            en.run, density, start, 150, seed=0, vectorized=True, checkpoint=tmp_path
        )
        while not running.done():
            time.sleep(0.02)
            if (tmp_path / "head.h5").exists():
                reads.append(en.read_chain(tmp_path).positions)
    assert any(0 < len(read) < 150 for read in reads)
    for read in reads:
        np.testing.assert_array_equal(read, running.result().positions[: len(read)])


@pytest.mark.slow
def test_a_killed_run_resumes(start, normal, tmp_path, assert_same):
    script = f"""
import ensemble, time
density = lambda x: time.sleep(1e-3) or -0.5 * (x * x).sum(axis=-1)
ensemble.run(density, {start.tolist()}, 10**5, seed=0, checkpoint={str(tmp_path)!r})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        while child.poll() is None and not (tmp_path / "segment-000002.h5").exists():
            time.sleep(0.01)
        child.kill()
    nsweeps = len(en.read_chain(tmp_path).positions) + 10
    assert nsweeps > 10
    resumed = en.run(normal, start, nsweeps, seed=0, checkpoint=tmp_path)
    assert_same(resumed, en.run(normal, start, nsweeps, seed=0))
