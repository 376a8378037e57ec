"""A stand-in for a GPU. Every kernel that is launched is compiled by NVRTC for sm_90, and its
source is also built by g++ and run on host memory.

CuPy's translator and headers are the real ones. Its arrays, streams and graphs are
imitated, so this shows nothing of them, or of speed.
"""

import contextlib
import ctypes
import hashlib
import re
import subprocess
import tempfile
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sequince.kernels import backends
from sequince_gpu import runtime


def real_cupy():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that it finds no CUDA toolkit.
        import cupy
        import cupyx.jit  # noqa: F401
    return cupy


@cache
def compile_for_sm_90(code, options):
    cupy = real_cupy()
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    bundled = Path(cupy.__file__).parent / "_core/include"
    folders = [bundled, bundled / "cupy/_cccl/libcudacxx", find_nvidia_header_directory("cudart")]
    # CuPy's own driver of the compiler asks for a device, so these are the options that it adds.
    added = ["-arch=sm_90", "-ftz=true", "--device-as-default-execution-space"]
    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, *added, *(f"-I{path}" for path in folders)])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    binary = nvrtc.getCUBIN(program)
    assert binary.startswith(b"\x7fELF")
    return binary


@cache
def _build(code, options):
    """One library for all the kernels of a source."""
    names = re.findall(r"^(?:KERNEL|extern \"C\" __global__ void) (\w+)", code, re.MULTILINE)
    if "#ifdef WEIGHTS" in code:
        rows = [name for name in names if name.endswith("_rows")]
        names = rows if "#define WIDTH" in code else sorted(set(names) - set(rows))
    cases = "".join(f"case {index}: return call({name});" for index, name in enumerate(names))
    tail = f"int chosen; static void call_kernel() {{ switch (chosen) {{ {cases} }} }}"
    command = ["g++", "-O1", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-ffp-contract=off"]
    command += ["-std=c++17", "-include", Path(__file__).with_suffix(".h")]
    command += [f"-I{Path(real_cupy().__file__).parent}/_core/include"]
    command += [option for option in options if option.startswith("-D")]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{hashlib.sha256(code.encode()).hexdigest()}.so")
        command += ["-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=f"{code}\n{tail}", text=True, check=True)
        return ctypes.CDLL(library), names


class DeviceArray(np.ndarray):
    """Host memory that says it is on GPU 0, and that cannot be used during a capture."""

    device = SimpleNamespace(id=0)

    def __dlpack_device__(self):
        return 2, 0

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)

    def __getitem__(self, key):
        assert Stream.recording is None, "an array was read during a capture"
        return super().__getitem__(key)

    def __setitem__(self, key, value):
        assert Stream.recording is None, "an array was written during a capture"
        super().__setitem__(key, value)


class RawKernel:
    launched = 0

    def __init__(self, code, name, options):
        self.code, self.name, self.options = code, name, options

    def __call__(self, grid, block, arguments):
        assert grid[0] > 0
        compile_for_sm_90(self.code, self.options)
        library, names = _build(self.code, self.options)
        packed = [_pack(argument) for argument in arguments]
        addresses = np.array([part.ctypes.data for part in packed], np.uint64)
        has_barriers = "__syncthreads" in self.code and not self.name.endswith("_rows")

        def run(_kept=packed):
            ctypes.c_int.in_dll(library, "chosen").value = names.index(self.name)
            library.launch(grid[0], block[0], has_barriers, addresses.ctypes)

        RawKernel.launched += 1
        run() if Stream.recording is None else Stream.recording.append(run)


def _pack(argument):
    """An argument's bytes. CuPy passes an array as its address, size, shape and strides."""
    if isinstance(argument, np.generic):
        return np.array(argument)
    assert isinstance(argument, DeviceArray), f"{type(argument)} was passed to a kernel"
    return np.array([argument.ctypes.data, argument.size, *argument.shape, *argument.strides])


class Stream(contextlib.nullcontext):
    recording = None

    def __init__(self, non_blocking):
        super().__init__()

    def begin_capture(self):
        Stream.recording = []

    def end_capture(self):
        launches, Stream.recording = Stream.recording, None
        return SimpleNamespace(launch=lambda: [run() for run in launches])


def _empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = 0xA5  # So that an entry left unwritten shows.
    return array.view(DeviceArray)


class _Cupy:
    ndarray, RawKernel, empty = DeviceArray, RawKernel, staticmethod(_empty)
    cuda = SimpleNamespace(
        Device=lambda number: contextlib.nullcontext(SimpleNamespace(mem_info=(2**30, 2**31))),
        MemoryPool=lambda: SimpleNamespace(malloc=None),
        Stream=Stream,
        using_allocator=contextlib.nullcontext,
        get_device_id=lambda: 0,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, deviceSynchronize=lambda: None),
    )

    def asarray(self, array, dtype=None):
        if isinstance(array, DeviceArray) and dtype in (None, array.dtype):
            return array
        return np.array(array, dtype).view(DeviceArray)

    def from_dlpack(self, array):
        return np.from_dlpack(array).view(DeviceArray)

    def __getattr__(self, name):
        return getattr(np, name)


cupy = _Cupy()


@contextlib.contextmanager
def installed():
    """Make this the GPU that `sequince_gpu` finds."""
    from sequince import random

    real_cupy()
    draw = random.uniform

    def uniform(key, shape, like):
        values, key = draw(key, shape, like)
        return cupy.asarray(values) if isinstance(like, DeviceArray) else values, key

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "import_cupy", lambda: cupy)
        patch.setattr(random, "uniform", uniform)
        try:
            yield cupy
        finally:
            runtime.cupy_with_device.cache_clear()
            backends._load.cache_clear()
