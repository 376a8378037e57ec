"""A run is killed again and again, at random moments and inside writes, until it finishes."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from sequince import read_checkpoint

PROGRAM = """
import os, random, signal, stat, sys, threading
import numpy as np
from sequince import CheckpointWriter, ParticleState, Prior, make_nested_sampling_smc

driver, path, attempt = sys.argv[1], sys.argv[2], int(sys.argv[3])
xp = np
if driver == "compiled":
    import jax, jax.numpy as xp
    from sequince.jax import compile_functional_iteration
    jax.config.update("jax_compilation_cache_dir", os.path.dirname(path) + "/compiled")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

def kill():
    os.kill(os.getpid(), signal.SIGKILL)

chance, sync = random.Random(attempt), os.fsync
syncs_left = chance.randint(1, 9)

def tear_and_kill(descriptor):
    global syncs_left
    syncs_left -= stat.S_ISREG(os.fstat(descriptor).st_mode)  # The folder is synced too.
    if syncs_left == 0:
        os.ftruncate(descriptor, 500)
        kill()
    sync(descriptor)

def start_timer(state, context, result):
    timer = threading.Timer(chance.uniform(0, 0.02), kill)
    timer.daemon = True
    timer.start()

if attempt % 2:
    os.fsync = tear_and_kill
writer = CheckpointWriter(path, every_iteration=True)
smc, _, _ = make_nested_sampling_smc(
    lambda x: -0.5 * (x * x).sum(axis=1),
    lambda x: -200 * (x * x).sum(axis=1),
    checkpoint_writers=[writer],
    callbacks=[start_timer] if attempt and attempt % 2 == 0 else [],
)
state = ParticleState(xp.asarray(np.random.default_rng(0).standard_normal((300, 2))))
start = {"runtime": smc.resume_from(path)} if writer.exists() else {"state": state}
if driver == "compiled":
    iteration = compile_functional_iteration(smc, state, 0)
    smc.run_functional(random_state=0, iteration=iteration, **start)
else:
    smc.run(rng=0, **start)
"""


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["eager", "compiled"])
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, driver):
    def attempt(folder, number):
        command = [sys.executable, "-c", PROGRAM, driver, tmp_path / folder, str(number)]
        return subprocess.run(command, check=False).returncode

    assert attempt("whole", 0) == 0
    codes = [attempt("killed", number) for number in range(1, 6)]
    assert codes[:3] == [-signal.SIGKILL] * 3
    assert set(codes) <= {0, -signal.SIGKILL}
    assert read_checkpoint(tmp_path / "killed").num_iterations > 0
    assert attempt("killed", 0) == 0
    whole, killed = (
        read_checkpoint(tmp_path / name).to_tree(with_outputs=True) for name in ("whole", "killed")
    )
    np.testing.assert_equal(killed | {"run_id": ""}, whole | {"run_id": ""})
