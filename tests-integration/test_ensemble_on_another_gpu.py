"""Each entry point of `ensemble`, with walkers on an emulated GPU that is not the current one."""

import copy

import emulated_device
import numpy as np
import pytest
from gpu_checks import host
from scipy import stats

import ensemble
from sequince import BatchedLogDensity, MemoryLimitError
from sequince.kernels import launch

pytestmark = [pytest.mark.nvrtc, pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")]

START = np.random.default_rng(0).normal(size=(20, 3))
KERNELS = ensemble.KernelExecutor()


def normal(x):
    return -0.5 * (x * x).sum(axis=-1)


@pytest.fixture
def upload():
    def on_device(values):
        with cupy.cuda.Device(1):
            return cupy.asarray(values)

    with emulated_device.installed() as cupy:
        yield on_device


def test_stepping_saving_and_resuming_match_the_cpu(upload, tmp_path):
    def outcome(place, folder):
        density, start = BatchedLogDensity.from_vectorized(normal), place(START)
        state = ensemble.step(ensemble.initialize(0, density, start, executor=KERNELS), rng=3)
        chain = ensemble.sample(ensemble.synchronize(state, start, place(normal(START))), 3)
        assert "too short" in chain.warnings[0]
        ensemble.save(state, folder / "state")
        state = copy.deepcopy(
            ensemble.load(folder / "state", density, executor=KERNELS, like=start)
        )
        options = {"seed": 0, "move": ensemble.StretchMove(), "checkpoint": folder / "run"}
        for nsweeps in 4, 6:
            result = ensemble.run(density, start, nsweeps, **options)
        last = ensemble.snapshot(ensemble.step(state)).positions
        return chain["x0"], host(last), host(result["x0"])

    expected = outcome(np.asarray, tmp_path / "cpu")
    for found, wanted in zip(outcome(upload, tmp_path / "gpu"), expected, strict=True):
        np.testing.assert_allclose(found, wanted)


def test_tempering_matches_the_cpu(upload):
    def log_likelihood(x):
        kinds.add(type(x))
        return 9 * normal(x), 2 * x

    prior, kinds = [stats.norm(1), stats.uniform(-1, 3)], set()
    options = {"seed": 0, "vectorized": True, "blobs": True, "nsweeps": 16, "search_draws": 99}
    found = ensemble.temper(log_likelihood, prior, like=upload(START), **options)
    assert kinds == {type(upload(START))}
    expected = ensemble.temper(log_likelihood, prior, **options)
    np.testing.assert_allclose(found.blobs, 2 * expected.positions, atol=1e-9)
    assert found.log_evidence == pytest.approx(expected.log_evidence)
    assert found.round_trips == expected.round_trips


def test_a_history_must_fit_the_gpu(upload):
    density = BatchedLogDensity.from_vectorized(normal)
    state = ensemble.initialize(0, density, upload(START), executor=KERNELS)
    with pytest.raises(MemoryLimitError, match="the GPU has"):
        ensemble.sample(state, 10**7)


def test_a_kernel_that_writes_to_its_points_changes_no_walker(upload):
    def shifting(row, values, x, mask):
        if mask[row]:
            x[row, 0] -= 1.0
            values[row] = -0.5 * (x[row, 0] ** 2 + x[row, 1] ** 2 + x[row, 2] ** 2)

    def batch_where(values, points, mask):
        launch(shifting, len(values), values, points, mask)

    density = BatchedLogDensity(
        lambda x: normal(x - [1, 0, 0]), pytest.fail, batch_where=batch_where
    )
    chain = ensemble.sample(ensemble.initialize(0, density, upload(START), executor=KERNELS), 4)
    np.testing.assert_allclose(host(chain.logdensities), density.scalar(host(chain.positions)))


def test_periodic_coordinates_match_the_cpu(upload):
    density = BatchedLogDensity.from_vectorized(normal)
    options = {"executor": KERNELS, "periodic": {1: (-1, 1)}}
    expected, found = (
        host(ensemble.sample(ensemble.initialize(0, density, start, **options), 5).positions)
        for start in (START, upload(START))
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)
