"""Real pools, a real cluster, real MPI ranks and two devices, all on this machine."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats

import ensemble
import sequince_ns
from sequince import read_checkpoint

pytestmark = pytest.mark.slow
SPAWN = multiprocessing.get_context("spawn")


def nested(log_likelihood, **options):
    prior = [scipy.stats.uniform(-5, 10)] * 2
    return sequince_ns.sample(
        log_likelihood, prior, seed=0, num_particles=60, precision=0.05, **options
    )


def both_samplers(pool):
    nested_result = nested(lambda x: -0.5 * x @ x, pool=pool)
    start = np.random.default_rng(0).standard_normal((8, 2))
    executor = ensemble.SerialExecutor() if pool is None else ensemble.PoolExecutor(pool)
    state = ensemble.initialize(0, lambda x: -0.5 * x @ x, start, executor=executor)
    return [nested_result.log_evidence, float(ensemble.sample(state, 20).positions.sum())]


def copies_sent(pool):
    """How many tasks of a run carry the likelihood."""
    tasks = []
    spy = SimpleNamespace(map=lambda work, more: tasks.extend(more) or pool.map(work, more))
    nested(lambda x: -0.5 * x @ x, pool=spy)
    return sum(task.parcel is not None for task in tasks)


@pytest.mark.parametrize(
    "make_pool",
    [lambda: ProcessPoolExecutor(2, SPAWN), lambda: SPAWN.Pool(3)],
    ids=["futures", "multiprocessing"],
)
def test_process_pools_change_nothing(make_pool):
    with make_pool() as pool:
        assert both_samplers(pool) == both_samplers(None)


def run_program(tmp_path, body, *launcher, **environment):
    script = tmp_path / "program.py"
    script.write_text(
        f"import runpy\ntests = runpy.run_path({__file__!r})\n"
        f"both_samplers, copies_sent = tests['both_samplers'], tests['copies_sent']\n{body}"
    )
    finished = subprocess.run(
        [*launcher, script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines()[-1]


def test_a_dask_cluster_changes_nothing(tmp_path):
    body = """
if __name__ == "__main__":
    from distributed import Client
    options = {"host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        print(both_samplers(client))
        # A worker that gets no task at first costs a second delivery to the other.
        assert 2 <= copies_sent(client) <= 4
"""
    assert run_program(tmp_path, body, sys.executable) == str(both_samplers(None))


def test_mpi_ranks_change_nothing(tmp_path):
    body = """
if __name__ == "__main__":
    from mpi4py.futures import MPIPoolExecutor
    with MPIPoolExecutor() as pool:
        print(both_samplers(pool))
        assert 2 <= copies_sent(pool) <= 4
"""
    mpiexec = "mpiexec", "-hosts", "127.0.0.1", "-launcher", "fork", "-n", "3"
    launcher = *mpiexec, sys.executable, "-m", "mpi4py.futures"
    assert run_program(tmp_path, body, *launcher) == str(both_samplers(None))


def test_a_dead_worker_stops_the_run_and_the_checkpoint_survives(tmp_path):
    def log_likelihood(x):
        if x @ x < 0.002 and (tmp_path / "fatal").exists():
            os._exit(1)
        return -0.5 * x @ x

    (tmp_path / "fatal").touch()
    with ProcessPoolExecutor(2, SPAWN) as pool, pytest.raises(BrokenExecutor, match="terminated"):
        nested(log_likelihood, pool=pool, checkpoint=tmp_path / "run")
    assert read_checkpoint(tmp_path / "run").num_iterations > 0
    (tmp_path / "fatal").unlink()
    assert (
        nested(log_likelihood, checkpoint=tmp_path / "run").summary()
        == nested(log_likelihood).summary()
    )


def test_a_compiled_density_from_a_script_works_on_a_pool(tmp_path):
    body = """
import multiprocessing, numpy as np, sequince, sequince_gpu

@sequince_gpu.batched
def density(x):
    return -x[0] * x[1]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sequince.BatchEvaluator(density, pool=pool)(np.array([[2.0, 3.0]])))
"""
    assert run_program(tmp_path, body, sys.executable) == "[-6.]"


def test_a_pool_forked_after_jax_has_run_says_why_it_is_stuck(tmp_path):
    body = """
import multiprocessing, jax.numpy as jnp, numpy as np, sequince
jnp.cos(jnp.ones(3)).block_until_ready()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert sequince.BatchEvaluator(np.sum, pool=pool)(np.ones((1, 2))) == 2
    try:
        sequince.BatchEvaluator(lambda x: jnp.sin(x).sum(), pool=pool)(np.ones((1, 2)))
    except sequince.WorkerError as error:
        print(*error.__notes__)
"""
    assert "forked after JAX" in run_program(tmp_path, body, sys.executable)


def test_a_compiled_run_shards_its_particles_over_two_devices(tmp_path):
    body = """
import jax, numpy as np, sequince
from sequince.jax import compile_functional_iteration
jax.config.update("jax_enable_x64", True)
smc, _, _ = sequince.make_nested_sampling_smc(
    lambda x: -0.5 * (x * x).sum(axis=1), lambda x: -20 * (x * x).sum(axis=1)
)
state = sequince.ParticleState(jax.numpy.asarray(np.random.default_rng(0).normal(size=(400, 2))))
evidences = []
for devices in (None, jax.devices()):
    iteration = compile_functional_iteration(smc, state, 0, devices=devices)
    result, _ = smc.run_functional(state, random_state=0, iteration=iteration)
    evidences.append(result.as_nested_sampling_result().log_evidence)
shapes = [shard.data.shape for shard in result.state.particles.addressable_shards]
print(shapes, abs(evidences[0] - evidences[1]) < 1e-8)
"""
    printed = run_program(tmp_path, body, sys.executable, JAX_NUM_CPU_DEVICES="2")
    assert printed == "[(200, 2), (200, 2)] True"
