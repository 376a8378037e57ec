import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from sequince import BatchEvaluator, CheckpointError, DensityError
from sequince.storage.folders import CheckpointFolder
from sequince.storage.journal import CallJournal

POINTS = np.random.default_rng(0).normal(size=(120, 2))


class Slow:
    """A likelihood with a blob, each call of which moves the clock on by `seconds`."""

    def __init__(self, monkeypatch, seconds=10):
        self.calls, self.shift, self.hook = 0, 0.0, lambda: None
        monkeypatch.setattr(time, "monotonic", lambda: 1 + seconds * self.calls)
        self.evaluator = BatchEvaluator(self, blobs=True)

    def __call__(self, x):
        self.hook()
        self.calls += 1
        return (-np.inf, np.nan) if x[0] > 1 else (self.shift - x @ x, 2 * x)


def evaluate(path, density, points=POINTS, label=()):
    with CheckpointFolder(path, "test") as folder, CallJournal(folder) as journal:
        return journal.evaluate(density, points, label)


@pytest.mark.parametrize("killed_at", [1, 50, 119])
def test_a_kill_inside_a_batch_loses_under_a_minute(tmp_path, monkeypatch, killed_at):
    slow = Slow(monkeypatch)
    slow.hook = lambda: slow.calls == killed_at and shutil.copytree(tmp_path / "a", tmp_path / "b")
    expected = evaluate(tmp_path / "a", slow.evaluator)
    slow.calls, slow.hook = 0, lambda: None
    np.testing.assert_equal(evaluate(tmp_path / "b", slow.evaluator), expected)
    checks = 3 + 2
    assert slow.calls - (len(POINTS) - killed_at) - checks < 6


def test_a_changed_density_is_refused_and_other_labels_are_not_replayed(tmp_path, monkeypatch):
    slow = Slow(monkeypatch)
    before = evaluate(tmp_path, slow.evaluator, POINTS[:5], [1]).values
    slow.shift = 1.0
    with pytest.raises(CheckpointError, match="has changed"):
        evaluate(tmp_path, slow.evaluator, POINTS[:5], [1])
    after = evaluate(tmp_path, slow.evaluator, POINTS[:5], [2]).values
    np.testing.assert_allclose(after, before + 1)


def test_a_nan_is_not_replayed_once_it_is_mended(tmp_path, monkeypatch):
    slow = Slow(monkeypatch)
    slow.shift = np.nan
    with pytest.raises(DensityError, match="nan"):
        evaluate(tmp_path, slow.evaluator, POINTS[:5])
    slow.shift = 0.0
    assert evaluate(tmp_path, slow.evaluator, POINTS[:5]).values[0] == -POINTS[0] @ POINTS[0]


def test_many_calls_fill_segments_and_quick_ones_are_not_kept(tmp_path, monkeypatch):
    points, calls = np.random.default_rng(0).normal(size=(9, 1000, 50)), []

    def run(path, seconds):
        monkeypatch.setattr(time, "monotonic", lambda: seconds * len(calls))
        with CheckpointFolder(path, "test") as folder, CallJournal(folder) as journal:
            for batch in points:
                values, _ = journal.evaluate(lambda x: calls.extend(x) or x[:, 0], batch)
                np.testing.assert_array_equal(values, batch[:, 0])

    run(tmp_path / "quick", 1e-6)
    assert not (tmp_path / "quick/calls").exists()
    run(tmp_path / "slow", 0.01)
    assert len(list(tmp_path.glob("slow/calls/segment*"))) == 3
    calls.clear()
    run(tmp_path / "slow", 0.01)
    assert len(calls) <= 8 + 2 * 50


def test_pieces_that_a_pool_returns_in_bursts_are_all_kept(tmp_path, monkeypatch):
    slow = Slow(monkeypatch)
    pool = SimpleNamespace(map=lambda function, tasks: [function(task) for task in tasks])
    evaluator = BatchEvaluator(slow, blobs=True, pool=pool)
    expected = evaluate(tmp_path, evaluator)
    slow.calls = 0
    np.testing.assert_equal(evaluate(tmp_path, evaluator), expected)
    assert slow.calls == 3
