import inspect
import subprocess
import sys
from types import SimpleNamespace

import emulated_device
import numpy as np
import pytest

from sequince import ArgumentError, MemoryLimitError, ParticleState, weights
from sequince.arrays import backend
from sequince.kernels import backend_for, launch
from sequince.random import _create_source
from sequince.statistics import resamplers
from sequince_gpu import NoDeviceError, TranslationError, fused, runtime, to_cuda
from sequince_gpu import backend as cuda

nvrtc = pytest.mark.nvrtc


@pytest.fixture
def cupy():
    with emulated_device.installed() as stand_in:
        yield stand_in


def test_without_cupy_it_imports_and_then_says_what_is_missing():
    script = """
import sys
sys.modules["cupy"] = None
import sequince_gpu
from sequince import MissingDependencyError, kernels
class OnGPU:
    def __dlpack_device__(self): return 2, 0
for ask in lambda: sequince_gpu.to_cuda([1.0]), lambda: kernels.backend_for(OnGPU()):
    try: ask()
    except MissingDependencyError as error: print(error)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stdout.count("sequince-gpu[cuda12]") == 2, finished.stderr


def test_a_missing_driver_or_device_is_named(monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    for count, message in (no_driver, "InsufficientDriver"), (lambda: 1, "no GPU number 5"):
        found = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count)))
        monkeypatch.setattr(runtime, "import_cupy", lambda found=found: found)
        with pytest.raises(NoDeviceError, match=message):
            cuda.CUDABackend(5)


def test_only_measured_kernels_are_switched_on():
    from sequince.arrays.fused import _replacements

    assert _replacements() is fused.SWITCHED_ON
    assert tuple(fused.SWITCHED_ON) == fused.MEASURED_FASTER


def test_the_core_offers_each_primitive_and_falls_back_when_it_is_declined(monkeypatch):
    offered = []
    for name in fused.KERNELS:
        decline = lambda *_, name=name: offered.append(name) or NotImplemented  # noqa: E731
        monkeypatch.setitem(fused.SWITCHED_ON, name, decline)
    state, rng = ParticleState([1.0, 2.0]), np.random.default_rng(0)
    monkeypatch.setattr("sequince.arrays.fused.sys", SimpleNamespace(modules={"cupy"}))
    assert weights.ess(weights.log_normalize(np.zeros(2))[0]) == 2
    for scheme in resamplers.systematic, resamplers.stratified:
        assert scheme(rng, np.array([0.0, 1.0]), 2)[0].tolist() == [1, 1]
    assert state.take(np.array([1])).particles.tolist() == [[2]]
    assert backend.where_rows(np.array([True]), np.ones(1), np.zeros(1)) == 1
    assert set(offered) == set(fused.KERNELS)
    monkeypatch.setitem(fused.SWITCHED_ON, "ess", lambda log_weights: "fused")
    assert weights.ess(np.zeros(2)) == "fused"


def test_plain_resampling_avoids_the_histogram_that_takes_gigabytes_in_cupy(monkeypatch):
    shares, bincount = np.random.default_rng(0).random(99).round(1), np.bincount
    schemes = resamplers.RESAMPLERS.values()
    expected = [scheme(np.random.default_rng(1), shares, 70)[0] for scheme in schemes]
    monkeypatch.setattr(backend, "library", lambda array: "cupy")
    monkeypatch.setattr(backend, "device", lambda array: None)
    monkeypatch.setattr("sequince.random.source", lambda like: _create_source("numpy", None))
    monkeypatch.setattr(np, "bincount", lambda x, weights, **rest: bincount(x, weights, **rest))
    found = [scheme(np.random.default_rng(1), shares, 70)[0] for scheme in schemes]
    np.testing.assert_array_equal(found, expected)


@nvrtc
def test_fused_kernels_decline_what_they_cannot_do(cupy):
    matrix, flags = cupy.asarray(np.ones((4, 3))), cupy.asarray(np.ones(4, bool))
    declined = [
        fused.log_normalize(np.zeros(3)),
        fused.log_normalize(matrix),
        fused.ess(matrix[:, 0]),
        fused.ess(matrix[0, :0]),
        fused.take_rows(matrix, flags),
        fused.where_rows(flags, matrix, matrix.astype(np.float32)),
        fused.where_rows(flags[:3], matrix, matrix),
    ]
    assert all(result is NotImplemented for result in declined)


@nvrtc
def test_fused_kernels_handle_more_tiles_than_threads_and_blocks(cupy, monkeypatch):
    monkeypatch.setattr(fused, "_MOST_SUMMING_BLOCKS", 3)
    shares = np.random.default_rng(0).random(530_001)
    found, _ = fused.KERNELS["systematic"](np.random.default_rng(1), cupy.asarray(shares), 999)
    expected, _ = resamplers.systematic(np.random.default_rng(1), shares, 999)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(fused.ess(cupy.asarray(shares)), weights.ess(shares), rtol=1e-13)
    nowhere, _ = fused.KERNELS["systematic"](np.random.default_rng(1), cupy.asarray([0.0] * 3), 5)
    assert nowhere.tolist() == [0] * 5


def scale(item, new, double, bin1, out):
    σ = new[item] * double
    out[item] = σ + bin1


@nvrtc
@pytest.mark.parametrize("size", [0, 1, 129, 70_001])
def test_a_launch_covers_its_items_and_no_others(cupy, size):
    values, out = to_cuda(np.arange(2.0 * size)), to_cuda(np.full(size + 1, -1.0))
    launch(scale, size, values[::2], 0.5, 3, out)
    assert out.tolist() == [*range(3, size + 3), -1]


def row_sums(item, rows, out):
    out[item] = rows[item][0] + rows[item, 1]


@nvrtc
def test_taking_a_row_compiles_to_no_assertion(cupy):
    rows, out = to_cuda(np.ones((2, 2))), to_cuda(np.zeros(2))
    source = cuda.translate(row_sums, (cuda.type_of(rows), cuda.type_of(out)))
    assert b"assertfail" not in emulated_device.compile_for_sm_90(source.code, source.options)


@nvrtc
def test_bad_arguments_and_sizes_are_refused(cupy, monkeypatch):
    out = to_cuda(np.zeros(2))
    device = backend_for(out)
    for bad, message in (np.ones(2), "from elsewhere"), ("2", "'2'"), (out + 1j, "complex"):
        with pytest.raises(ArgumentError, match=message):
            device.prepare(row_sums, 2, bad, out)
    with pytest.raises(MemoryLimitError, match=r"8,388,608.0 GiB.* 1.0 of 2.0 GiB free"):
        device.empty((2**50,), float)


@nvrtc
def test_a_failed_capture_ends_and_raises_its_cause(cupy):
    out = to_cuda(np.zeros(2))
    replay = backend_for(out).capture(lambda: out[0])
    replay()
    with pytest.raises(AssertionError, match="read during a capture"):
        replay()
    assert emulated_device.Stream.recording is None


def slices(item, out):
    total = 0.0
    out[item] = total + out[1:][0]  # here


def calls_it(item, out):
    if item > 0:
        slices(item, out)


def counts_back(item, out):
    out[item] = out[-1]  # here


def allocates(item, out):
    for _ in range(2):
        out[item] = np.zeros(item)[0]  # here


@nvrtc
@pytest.mark.parametrize(
    ("kernel", "culprit"),
    [(slices, slices), (calls_it, slices), (counts_back, counts_back), (allocates, allocates)],
)
def test_a_kernel_that_cannot_be_translated_is_refused_with_its_line(cupy, kernel, culprit):
    lines, first = inspect.getsourcelines(culprit)
    with pytest.raises(TranslationError, match=rf"line {first + len(lines) - 1}: .*\n.*# here"):
        launch(kernel, 2, to_cuda(np.zeros(2)))
