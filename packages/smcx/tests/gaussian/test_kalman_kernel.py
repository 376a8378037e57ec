"""XLA can abort the process on a fused loop that it dislikes, so these run in one of their own.

`python -m packages.smcx.tests.gaussian.test_kalman_kernel FIRST LAST` sweeps more seeds, as a new
release of JAX must pass before `smcx.gaussian.kernel` admits it.
"""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import smcx
from smcx.gaussian import dispatch

from .kalman_models import random_model

SIZES = [(1, 1), (40, 40), (2, 1), (17, 3), (1, 40), (16, 16), (40, 1), (3, 2), (33, 20)]


def check(seed):
    """One field of one model, from a call in which XLA sees constants, against an unfused call."""
    rng = np.random.default_rng(seed)
    (size, count), length = SIZES[seed % len(SIZES)], rng.choice([1, 2, 9, 70])
    model = random_model(seed, size, count, length, varying=length > 1 and rng.random() < 0.3)
    if rng.random() < 0.5:
        model = {name: model[name] for name in list(model)[:7]}
    if size == 1:
        # The algebra cancels these, which leaves arguments unused.
        model["transition_matrix"] = model["transition_matrix"] * rng.integers(2)
    dtype, diffuse = rng.choice([np.float32, np.float64]), bool(rng.random() < 0.4)
    model = {name: term.astype(dtype) for name, term in model.items()}
    field = rng.choice(smcx.GaussianSmootherPosterior._fields[:-1])

    def run(emissions):
        return getattr(
            smcx.kalman_smoother(**model | {"emissions": emissions}, diffuse=diffuse), field
        )

    series = model["emissions"]
    calls = {
        "constants": lambda: jax.jit(lambda: run(series))(),
        "loop": lambda: jax.lax.map(run, series[None])[0],
        "batch": lambda: jax.jit(jax.vmap(run))(np.stack([series, np.nan * series]))[0],
    }
    call = rng.choice(list(calls))
    print(seed, size, count, length, dtype.__name__, diffuse, field, call, flush=True)
    with jax.enable_x64(True):
        found = calls[call]()
        jax.clear_caches()
        with mock.patch.object(dispatch, "can_fuse", return_value=False):
            expected = jax.jit(run)(series)
        jax.clear_caches()
    # What the data do not determine is arbitrary, and in float32 can be far from sharp.
    if not diffuse or (dtype == np.float64 and length == 70 and size < 17):
        assert_allclose(
            found, expected, rtol=np.finfo(dtype).eps ** 0.4, atol=np.finfo(dtype).eps ** 0.4
        )


@pytest.mark.slow
def test_fused_loops_of_any_shape_neither_abort_nor_differ():
    command = [sys.executable, "-m", "packages.smcx.tests.gaussian.test_kalman_kernel", "0", "4"]
    subprocess.run(command, cwd=Path(__file__).parents[4], check=True)


def test_a_likelihood_alone_is_one_kernel_and_stores_no_covariances():
    eye = np.eye(3, dtype=np.float32)
    loglik = jax.jit(lambda y: smcx.kalman_filter(eye[0], eye, eye, eye, eye[0], 1, y)[0])
    program = loglik.lower(np.zeros(1234, np.float32)).as_text()
    assert "1234x3" not in program
    # A release of JAX that is not yet admitted fails here, since it runs several times slower.
    assert "xla_cpu_small_call" in program
    # XLA must also have kept the call, which it would inline if it ignored the attribute.
    assert "xla_cpu_small_call" in loglik.lower(np.zeros(1234, np.float32)).compile().as_text()


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)
