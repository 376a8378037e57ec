"""The same evidences on every array library and driver, in both precisions."""

import importlib.util
import math
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.stats

import sequince
from sequince.arrays import backend

NDIM = 2
EXACT = NDIM * scipy.stats.norm.logpdf(1, scale=math.hypot(1, 0.3))
slow = pytest.mark.slow
LIBRARIES = [
    "numpy",
    "array_api_strict",
    pytest.param("jax eager", marks=slow),
    pytest.param("jax functional", marks=slow),
    pytest.param("jax compiled", marks=slow),
    pytest.param("torch", marks=pytest.mark.torch),
]
if importlib.util.find_spec("cupy") and importlib.import_module("cupy").cuda.is_available():
    LIBRARIES.append("cupy")


def log_prior(x):
    return backend.namespace(x).sum(-0.5 * x * x - 0.5 * math.log(2 * math.pi), axis=1)


def log_likelihood(x):
    return log_prior((x - 1) / 0.3) - NDIM * math.log(0.3)


@pytest.mark.parametrize("method", ["tempering", "nested sampling"])
@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_evidence_is_exact_and_particles_stay_put(library, precision, method):
    name, _, driver = library.partition(" ")
    is_nested = method == "nested sampling"
    make = sequince.make_nested_sampling_smc if is_nested else sequince.make_standard_bayesian_smc
    smc, _, _ = make(log_prior, log_likelihood)
    errors, bars = [], []
    with ExitStack() as stack:
        iteration = None
        if name == "jax":
            import jax

            stack.enter_context(jax.enable_x64(precision == "float64"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
            iteration = jax.jit(smc.functional_iteration) if driver == "compiled" else None
        xp = backend.namespace(backend.example_array(name, ""))
        # This library has make-believe devices, and refuses to mix them.
        device = xp.Device("device1") if name == "array_api_strict" else None
        for seed in range(3):
            draws = np.random.default_rng(seed).standard_normal((1500, NDIM)).astype(precision)
            start = xp.asarray(draws, device=device)
            state = sequince.ParticleState(start)
            if driver in ("functional", "compiled"):
                result, _ = smc.run_functional(state, random_state=seed, iteration=iteration)
            else:
                result = smc.run(state, rng=seed)
            nested = result.as_nested_sampling_result() if is_nested else None
            errors.append((nested.log_evidence if nested else result.log_evidence()) - EXACT)
            bars.append(nested.log_evidence_error if nested else result.log_evidence_error())
            kept = result.state.particles, result.state.log_weights
            for array in (*kept, *(nested or result).posterior_samples()):
                assert (type(array), array.dtype, array.device) == (
                    type(start),
                    start.dtype,
                    start.device,
                )
    assert abs(np.mean(errors)) < 4 * np.mean(bars) / math.sqrt(len(bars)) < 0.15
