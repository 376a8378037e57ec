import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import ensemble as en
from ensemble.storage import recording
from sequince import ArgumentError, CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")


@pytest.mark.parametrize("schedule", ["cycle", "random"])
@pytest.mark.parametrize(("dtype", "rng"), [(float, 3), (np.float32, en.Threefry(2**200, (4,)))])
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
        with pytest.raises(CheckpointError, match="density has changed"):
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
    assert len(calls) <= 8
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


def test_a_quick_run_writes_segments_of_bounded_size(start, normal, tmp_path, monkeypatch):
    monkeypatch.setattr("ensemble.storage.recording._SEGMENT_BYTES", 0)
    monkeypatch.setattr("ensemble.storage.recording._SHORTEST_INTERVAL", 1e9)
    result = en.run(normal, start, 100, seed=0, checkpoint=tmp_path)
    assert len(list(tmp_path.glob("segment-*"))) >= 4
    np.testing.assert_array_equal(en.read_chain(tmp_path).positions, result.positions)


def test_each_read_during_a_run_is_a_prefix(start, normal, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_SHORTEST_INTERVAL", 0)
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
