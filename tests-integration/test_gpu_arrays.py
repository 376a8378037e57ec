"""The packages' array code on a stand-in for CuPy, which refuses what CuPy refuses."""

from unittest import mock

import emulated_arrays
import emulated_device
import gpu_checks
import numpy as np
import pytest
from density_examples import gaussian
from scipy import stats

import ensemble
import sequince
from sequince import random
from sequince.statistics import resamplers
from sequince_gpu import batched

pytestmark = pytest.mark.nvrtc


@pytest.fixture
def cupy():
    with emulated_device.installed() as stand_in:
        yield stand_in


@pytest.fixture(params=[0, 1], ids=["current GPU", "other GPU"])
def upload(request, cupy):
    def on_device(values):
        with cupy.cuda.Device(request.param):
            return cupy.asarray(values)

    return on_device


def test_the_stand_in_refuses_what_cupy_refuses(cupy):
    ones = cupy.ones(3)
    with cupy.cuda.Device(1):
        elsewhere, generator = cupy.ones(3), cupy.random.default_rng(0)
    refused = {
        "Implicit conversion": [
            lambda: np.asarray(ones),
            lambda: np.zeros(3).__setitem__(..., ones),
        ],
        "Unsupported type": [lambda: ones + np.ones(3), lambda: ones * [1, 2, 3]],
        "cannot be used for fill": [lambda: ones.__setitem__(..., np.ones(3))],
        "different": [elsewhere.sum, lambda: generator.random(2)],
        "no attribute": [lambda: ones.flags.writeable, lambda: ones.ctypes, lambda: cupy.errstate],
        "keyword": [lambda: cupy.zeros(2, device=None)],
        "as an integer": [lambda: range(ones.argmax())],
    }
    for message, attempts in refused.items():
        for attempt in attempts:
            with pytest.raises(Exception, match=message):
                attempt()
    assert type(ones[0]) is type(np.sum(ones)) is cupy.ndarray


def test_cupy_is_seeded_with_more_than_32_bits(cupy):
    seeds = [random.key_for_iteration(0, index, cupy.ones(1)).seed for index in range(20)]
    assert len(set(seeds)) == 20
    assert 2**32 < min(seeds) < max(seeds) < 2**63


def test_the_real_cupy_keeps_the_whole_seed(cupy, monkeypatch):
    monkeypatch.setattr(cupy.random, "default_rng", lambda seed: seed)
    sequence, real = random.key_for_iteration(0, 0, cupy.ones(1)), emulated_arrays.real_cupy()
    generator = real.random.XORWOW.__new__(real.random.XORWOW)
    # With no GPU its constructor gets as far as allocating the state, just after it takes the seed.
    monkeypatch.setattr(real.cuda, "get_device_id", lambda: 0)
    monkeypatch.setattr(real, "zeros", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        generator.__init__(sequence, size=1)
    assert vars(generator)["_seed"] == sequence.generate_state(1)[0] > 2**32


@pytest.mark.parametrize("name", resamplers.RESAMPLERS)
def test_resampling_avoids_the_histogram_that_takes_gigabytes_in_cupy(cupy, monkeypatch, name):
    shares, scheme = np.random.default_rng(0).random(99).round(1), resamplers.RESAMPLERS[name]
    key, bincount = cupy.random.default_rng(1), cupy.bincount
    expected, _ = scheme(np.random.default_rng(key.seed), shares, 70)
    xp = sequince.arrays.backend.namespace(cupy.ones(1))
    monkeypatch.setattr(xp, "bincount", lambda x, weights, **rest: bincount(x, weights, **rest))
    assert scheme(key, cupy.asarray(shares), 70)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["mutation-invariance", "waste-free-evidence"])
def test_the_statistical_checks_pass(cupy, name):
    list(gpu_checks.CHECKS[name](cupy, True) or ())


def log_prior(x):
    return -0.5 * (x * x).sum(axis=1) - np.log(2 * np.pi)


def overwriting_likelihood(x):
    x -= 1
    return -2 * (x * x).sum(axis=1)


LOG_EVIDENCE = 2 * (-0.4 - 0.5 * np.log(5))
START = np.random.default_rng(0).normal(size=(2000, 2))


def assert_is_the_posterior(result, tmp_path):
    result.save(tmp_path / "result")
    for each in result, sequince.load(tmp_path / "result"):
        first = each.draws(2000, seed=0)[:, 0]
        assert abs(first.mean() - 0.8) < 0.1
        assert abs(first.std() - 0.2**0.5) < 0.1


@pytest.mark.parametrize(
    ("mutation", "resampling"), [("adaptive", "residual"), ("random-walk", "multinomial")]
)
def test_tempering_runs_on_the_particles_gpu(upload, mutation, resampling, tmp_path):
    smc, _, metadata = sequince.make_standard_bayesian_smc(
        log_prior, overwriting_likelihood, mutation=mutation, resampling=resampling
    )
    start = upload(START)
    result = smc.run(sequince.ParticleState(start), rng=0, metadata=metadata)
    assert result.state.particles.device == start.device
    assert abs(result.log_evidence() - LOG_EVIDENCE) < 4 * result.log_evidence_error() < 0.4
    assert_is_the_posterior(result, tmp_path)


def test_nested_sampling_runs_on_the_particles_gpu(upload, tmp_path):
    smc, _, metadata = sequince.make_nested_sampling_smc(log_prior, overwriting_likelihood)
    run = smc.run(sequince.ParticleState(upload(START)), rng=0, metadata=metadata)
    result = run.as_nested_sampling_result()
    assert abs(result.log_evidence - LOG_EVIDENCE) < 4 * result.log_evidence_error < 0.4
    assert_is_the_posterior(result, tmp_path)


def test_a_pipeline_resumes_to_the_same_particles(upload, tmp_path):
    def build(**options):
        return sequince.make_standard_bayesian_smc(log_prior, overwriting_likelihood, **options)

    state = sequince.ParticleState(upload(START[:200]))
    smc, _, metadata = build(checkpoint_writers=[sequince.CheckpointWriter(tmp_path / "run")])
    smc.run(state, rng=0, metadata=metadata, num_steps=1)
    smc = build()[0]
    with state.particles.device:
        runtime = smc.resume_from(tmp_path / "run")
    resumed = smc.run(runtime=runtime).state.particles
    expected = build()[0].run(state, rng=0, metadata=metadata).state.particles
    assert resumed.device == expected.device
    assert resumed.tolist() == expected.tolist()


def test_a_scipy_prior_serves_particles_on_a_gpu(cupy):
    prior = sequince.Prior({"a": stats.norm(1, 2), "b": stats.gamma(2), "c": stats.beta(2, 3)})
    points = np.random.default_rng(0).random((5, 3))
    np.testing.assert_allclose(prior(cupy.asarray(points)).get(), prior(points))


def vectorized(x):
    return -0.5 * (x * x).sum(axis=1)


class Jitter(ensemble.CustomMove):
    def propose(self, rng, walkers, others):
        return walkers + rng.normal(size=walkers.shape), np.zeros(len(walkers))


@pytest.mark.filterwarnings("ignore:The run is too short")
@pytest.mark.parametrize(
    ("density", "options"),
    [
        (batched(gaussian), {}),
        (vectorized, {"vectorized": True}),
        (lambda x: (vectorized(x), x[:, 0]), {"vectorized": True, "blobs": True}),
        (batched(gaussian), {"move": Jitter()}),
    ],
    ids=["compiled", "vectorized", "blobs", "custom move"],
)
def test_an_ensemble_runs_and_resumes_on_the_walkers_gpu(upload, density, options, tmp_path):
    options = {"move": ensemble.StretchMove(), "executor": ensemble.KernelExecutor()} | options
    start = np.random.default_rng(0).normal(size=(515, 3))
    expected = ensemble.run(density, start, 8, seed=0, **options)
    for nsweeps in 8, 8:
        result = ensemble.run(
            density, upload(start), nsweeps, seed=0, checkpoint=tmp_path / "run", **options
        )
    np.testing.assert_allclose(gpu_checks.host(result.positions), expected.positions, atol=1e-9)
    assert str(result.table()) == str(expected.table())


def test_a_density_that_writes_to_its_argument_cannot_corrupt_the_chain(upload):
    density = sequince.BatchedLogDensity(
        gaussian, lambda values, x: values.__setitem__(..., overwriting_likelihood(x))
    )
    with pytest.raises(sequince.DensityError, match="wrote to its argument"):
        ensemble.step(gpu_checks.start(density, upload(START)))


def test_a_replayed_sweep_sees_data_that_changed_between_runs(upload):
    centre = np.zeros(3)
    density = batched(lambda x: gaussian(x - centre))
    state = ensemble.step(gpu_checks.start(density, upload(np.c_[START, START[::-1, 0]])), 5)
    centre += 0.25
    positions = gpu_checks.host(ensemble.current_state(state).positions)
    ensemble.synchronize(state, upload(positions), upload(density(positions)))
    current = ensemble.current_state(ensemble.step(state, 5))
    expected = vectorized(gpu_checks.host(current.positions) - centre)
    np.testing.assert_allclose(gpu_checks.host(current.logdensities), expected)
