import inspect
import subprocess
import sys
import weakref
from types import ModuleType, SimpleNamespace

import emulated_arrays
import emulated_device
import numpy as np
import pytest

from sequince import ArgumentError, MemoryLimitError
from sequince.kernels import backend_for, launch
from sequince_gpu import NoDeviceError, TranslationError, runtime, to_cuda
from sequince_gpu.backend import CUDABackend
from sequince_gpu.compiler.cuda import translate, type_of

nvrtc = pytest.mark.nvrtc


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
            CUDABackend(5)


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
    source = translate(row_sums, (type_of(rows), type_of(out)))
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
    replay = backend_for(out).capture(out.get)
    replay()
    with pytest.raises(AssertionError, match="read during a capture"):
        replay()
    assert emulated_arrays.context.recording is None


@nvrtc
def test_a_graph_keeps_the_arrays_of_its_launches_alive(cupy):
    out, held = to_cuda(np.zeros(2)), [to_cuda(np.ones((2, 2)))]
    replay = backend_for(out).capture(lambda: launch(row_sums, 2, held[0], out))
    replay(), replay()
    rows = weakref.ref(held.pop())
    assert rows() is not None


@nvrtc
def test_a_launch_sees_a_changed_constant_or_helper(cupy, monkeypatch):
    out = to_cuda(np.zeros(1))
    for factor, helper, expected in (2.0, halve, 3), (4.0, halve, 6), (4.0, negate, -12):
        monkeypatch.setattr(settings, "SCALE", factor, raising=False)
        monkeypatch.setattr(settings, "helper", helper, raising=False)
        launch(reads_settings, 1, out)
        assert out.tolist() == [expected]


settings = ModuleType("settings")


def halve(x):
    return x / 2


def negate(x):
    return -x


def reads_settings(item, out):
    out[item] = settings.SCALE * settings.helper(3.0)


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
