"""The parts of the GPU script that need no CUDA."""

import json
import sys
from unittest import mock

import check
import gpu_checks
import gpu_timings
import numpy as np
import pytest
from density_examples import gaussian

import ensemble
from sequince.testing import KnownTarget, assert_invariant
from sequince_gpu import batched


@pytest.mark.slow
def test_a_translated_density_gives_one_trajectory_under_every_executor():
    initial, density = np.random.default_rng(0).normal(size=(33, 3)), batched(gaussian)
    states = [
        ensemble.initialize(
            1, density, initial, move=gpu_checks.MOVES["mixture"], executor=executor
        )
        for executor in (ensemble.SerialExecutor(), ensemble.KernelExecutor())
    ]
    serial, launched = (ensemble.snapshot(ensemble.step(state, 300)) for state in states)
    for field in "positions", "attempts", "acceptances":
        np.testing.assert_array_equal(getattr(launched, field), getattr(serial, field))


def test_the_baseline_stretch_move_is_a_correct_one():
    def move(points, seed):
        halves = gpu_timings.halves_of(np, points)
        for draws in np.random.default_rng(seed).random((5, 2, 3, len(points) // 2)):
            halves = gpu_timings.plain_sweep(np, halves, draws)
        return np.concatenate([positions for positions, _ in halves])

    assert_invariant(move, KnownTarget(4, correlation=0.0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in gpu_checks.CHECKS if name.endswith(("evidence", "invariance"))]
)
def test_the_statistical_checks_pass_on_numpy(name):
    assert check.run_here([name], np, small=True) == 0


@pytest.mark.slow
def test_the_kalman_timing_compares_equal_results():
    cupy = mock.Mock()
    (line,) = gpu_timings.kalman(cupy, small=True)
    assert "times the sequential filter's speed (extrapolated from 3 times)" in line


def test_division_follows_numpy_on_the_cpu():
    gpu_checks.division(np, small=True)


def test_every_section_is_reported_whatever_happens_to_the_others(monkeypatch, tmp_path, capsys):
    commands = {
        "streams": [sys.executable, "-c", "raise SystemExit('wrong bits')"],
        "memcheck": [str(tmp_path / "absent")],
        "fused": [sys.executable, "-c", "import time; print('RESULT so far'); time.sleep(60)"],
        "stretch": [sys.executable, "-c", "print('RESULT 3 (meets 2)')"],
        "nested": [sys.executable, "-c", "print('RESULT 3 (MISSES 20)')"],
    }
    monkeypatch.setattr(check, "command_for", lambda section, small: commands[section])
    assert check.run_all(list(commands), False, 2, tmp_path / "report.json") == 1
    reports = json.loads((tmp_path / "report.json").read_text())
    statuses = {report["section"]: report["status"] for report in reports}
    assert [statuses[name] for name in commands] == ["FAILED", "NOT RUN", "TIMED OUT", "ok", "ok"]
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("wrong bits", "so far", "3 (meets 2)"))
    assert check.run_all(["stretch"], False, 60, None) == 0
    assert check.run_all(["nested"], False, 60, None) == 1


@pytest.mark.parametrize("section", check.SECTIONS)
def test_the_script_understands_the_commands_that_it_gives_itself(section, monkeypatch):
    command = check.command_for(section, True)
    monkeypatch.setattr(check, "cupy_with_device", mock.Mock())
    monkeypatch.setattr(check, "run_here", lambda names, cupy, small: (names, small))
    names, small = check.main(command[command.index(check.__file__) + 1 :])
    assert small
    assert names == [section] or (section in check.SANITIZERS and "fused" in names)
