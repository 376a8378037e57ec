"""Real jobs with a slow likelihood, stopped inside a batch by real signals."""

import os
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest

import sequince

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")]

PROGRAM = """
import multiprocessing, sys, time
import numpy as np
from scipy import stats
import ensemble, sequince, sequince_ns

PRIOR = sequince.Prior([stats.uniform(0, 10)] * 2)


def density(x, bound=10):
    return -0.5 * ((x - 5) ** 2).sum() if 0 < x[0] < bound else -np.inf


def run_ensemble(function, path, pool=None):
    start = PRIOR.sample(200, rng=0)
    return ensemble.run(function, start, 20, seed=0, checkpoint=path, pool=pool).positions


def run_nested(function, path, pool=None):
    options = {"num_particles": 200, "precision": 0.1, "checkpoint": path, "pool": pool}
    return sequince_ns.sample(function, PRIOR, seed=0, **options).log_evidence


def run_pipeline(function, path, pool=None):
    writer = sequince.CheckpointWriter(path)
    evaluator = sequince.BatchEvaluator(function, pool=pool)
    smc, _, _ = sequince.make_standard_bayesian_smc(PRIOR, evaluator, checkpoint_writers=[writer])
    if writer.exists():
        return smc.run(runtime=smc.resume_from(path)).log_evidence()
    return smc.run(sequince.ParticleState(PRIOR.sample(200, rng=0)), rng=0).log_evidence()


def slow(x):
    time.sleep(0.05)
    print(x.tobytes().hex(), flush=True)
    return density(x)


if __name__ == "__main__":
    name, path, method = sys.argv[1:]
    pool = multiprocessing.get_context(method).Pool(1) if method else None
    globals()[name](slow, path, pool)
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return runpy.run_path(str(tmp_path / "program.py"))


@pytest.mark.parametrize(
    ("name", "method", "sent"),
    [
        ("run_ensemble", "", signal.SIGKILL),
        ("run_ensemble", "spawn", signal.SIGTERM),
        ("run_nested", "fork", signal.SIGKILL),
        ("run_pipeline", "forkserver", signal.SIGTERM),
    ],
)
def test_a_job_stopped_in_its_first_batch_goes_on_from_there(program, tmp_path, name, method, sent):
    run, density, path = program[name], program["density"], tmp_path / "run"
    command = [sys.executable, tmp_path / "program.py", name, path, method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as job:
        try:
            made = {job.stdout.readline().strip() for _ in range(80)}
            with pytest.raises(sequince.CheckpointError, match="Another job"):
                run(density, path)
        finally:
            # A scheduler signals the workers too.
            os.killpg(job.pid, sent)
        assert job.wait(60) == -sent
    calls = set()
    resumed = run(lambda x: calls.add(x.tobytes().hex()) or density(x), path)
    # A dozen are made again to check the density. A kill also loses those since the last save.
    assert len(made & calls) <= (72 if sent == signal.SIGKILL else 20)
    np.testing.assert_array_equal(resumed, run(density, tmp_path / "unbroken"))
    assert sequince.load(path).names


@pytest.mark.parametrize("name", ["run_ensemble", "run_nested", "run_pipeline"])
def test_noise_resumes_and_a_wider_support_does_not(program, tmp_path, name):
    run, density, rng = program[name], program["density"], np.random.default_rng(0)

    def noisy(bound):
        return lambda x: density(x, bound) + 1e-6 * rng.normal()

    first = run(noisy(2), tmp_path / "run")
    np.testing.assert_array_equal(run(noisy(2), tmp_path / "run"), first)
    with pytest.raises(sequince.CheckpointError, match="has changed"):
        run(noisy(10), tmp_path / "run")
