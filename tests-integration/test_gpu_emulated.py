"""The GPU script's own checks and timings, on an emulated device. Each kernel that they launch is
also compiled for sm_90."""

from functools import partial

import emulated_device
import gpu_checks
import gpu_timings
import numpy as np
import problems
import pytest
from density_examples import gaussian

import ensemble
from ensemble.engine.kernels.sweep import choose_moves
from sequince import ParticleState, make_standard_bayesian_smc
from sequince.kernels import helpers_of, launch
from sequince_gpu import backend as cuda
from sequince_gpu import batched, fused

pytestmark = pytest.mark.nvrtc


@pytest.fixture
def cupy():
    with emulated_device.installed() as stand_in:
        yield stand_in


@pytest.mark.parametrize(
    "name", ["streams", "seeds", "division", "densities", "fused", "ensemble-invariance"]
)
def test_checks_pass(cupy, name):
    gpu_checks.CHECKS[name](cupy, True)


def test_every_kernel_of_ensemble_follows_the_cpu_in_both_precisions(cupy, monkeypatch):
    from ensemble.engine import stages

    seen, translate = set(), cuda.translate
    monkeypatch.setattr(cuda, "translate", lambda k, types: seen.add(k) or translate(k, types))
    gpu_checks.trajectories(cupy, True)
    used = {f for f in vars(stages).values() if getattr(f, "__module__", "").count(".kernels.")}
    used = {function for function in used if function.__module__.startswith("ensemble")}
    assert len(used) > 8
    assert used <= {helper for kernel in seen for helper in helpers_of(kernel)}


def test_the_kernel_that_the_host_keeps_for_choosing_moves_translates_too(cupy):
    table, chosen = gpu_checks.MOVES["mixture"].table(99, 3), []
    for xp in np, cupy:
        status, stream, out = map(xp.asarray, ([0], ensemble.Philox(1).stream(), [-1] * 99))
        launch(choose_moves, 99, status, 0, xp.asarray(table), stream, out)
        chosen.append(out.tolist())
    assert chosen[0] == chosen[1]
    assert set(chosen[0]) == set(range(5))


def test_a_sweep_is_recorded_once_in_a_run_and_then_replayed(cupy):
    initial = cupy.asarray(np.random.default_rng(0).normal(size=(515, 3)))
    state = ensemble.step(gpu_checks.start(batched(gaussian), initial), 2)
    launches = []
    for nsweeps in 2, 298:
        before = emulated_device.RawKernel.launched
        ensemble.step(state, nsweeps)
        launches.append(emulated_device.RawKernel.launched - before)
    assert launches[0] == launches[1]
    assert ensemble.current_state(state).sweep_count == 302
    assert ensemble.current_state(state).attempts.tolist() == [302 * 515]


def test_a_pipeline_gives_the_same_evidence_with_fused_kernels(cupy, monkeypatch):
    used = set()

    def noted(name, *arguments):
        result = fused.KERNELS[name](*arguments)
        used.update([name] * (result is not NotImplemented))
        return result

    problem = problems.gaussian(2, cupy)
    smc, _, metadata = make_standard_bayesian_smc(
        problem.log_prior, problem.log_likelihood, mutation="random-walk"
    )
    run = partial(smc.run, ParticleState(problem.draw(0, 300)), rng=0, metadata=metadata)
    expected = run().log_evidence()
    for name in fused.KERNELS:
        monkeypatch.setitem(fused.SWITCHED_ON, name, partial(noted, name))
    assert run().log_evidence() == pytest.approx(expected, abs=1e-9)
    assert used >= {"log_normalize", "systematic", "take_rows", "where_rows"}


def test_a_wrong_fused_kernel_fails_its_check(cupy, monkeypatch):
    monkeypatch.setitem(fused.KERNELS, "stratified", fused.KERNELS["systematic"])
    with pytest.raises(AssertionError, match="stratified"):
        gpu_checks.fused_kernels(cupy, True)


@pytest.mark.parametrize(("name", "count"), [("stretch", 4), ("primitives", 29), ("nested", 4)])
def test_timings_reach_their_verdicts(cupy, name, count):
    lines = list(gpu_timings.TIMINGS[name](cupy, True))
    assert len(lines) == count
    assert "meets" in lines[-1] or "MISSES" in lines[-1]
