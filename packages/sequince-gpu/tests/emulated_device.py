"""A stand-in for a GPU. Every kernel that is launched is compiled by NVRTC for sm_90, and its
source is also built by g++ and run on host memory.

CuPy's translator and headers are the real ones. Its arrays (see `emulated_arrays`), streams and
graphs are imitated, so this shows nothing of them, or of speed.
"""

import contextlib
import ctypes
import hashlib
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
from emulated_arrays import Device, Module, context, cupy, memory_of, ndarray, real_cupy

from sequince_gpu.compiler import cuda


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
        has_barriers = "__syncthreads" in self.code

        def run(_kept=packed):
            ctypes.c_int.in_dll(library, "chosen").value = names.index(self.name)
            library.launch(grid[0], block[0], has_barriers, addresses.ctypes)

        RawKernel.launched += 1
        run() if context.recording is None else context.recording.append(run)


def _pack(argument):
    """An argument's bytes. CuPy passes an array as its address, size, shape and strides."""
    if isinstance(argument, np.generic):
        return np.array(argument)
    assert isinstance(argument, ndarray), f"{type(argument)} was passed to a kernel"
    memory = memory_of(argument)
    return np.array([memory.ctypes.data, memory.size, *memory.shape, *memory.strides])


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking):
        super().__init__()

    def begin_capture(self):
        context.recording = []

    def end_capture(self):
        launches, context.recording = context.recording, None
        return SimpleNamespace(launch=lambda: [run() for run in launches])


cupy.RawKernel = RawKernel
cupy.cuda = SimpleNamespace(
    Device=Device,
    MemoryPool=lambda: SimpleNamespace(malloc=None),
    Stream=Stream,
    using_allocator=contextlib.nullcontext,
    get_device_id=lambda: Device().id,
    runtime=SimpleNamespace(getDeviceCount=lambda: 2, deviceSynchronize=lambda: None),
)


@contextlib.contextmanager
def installed():
    """Make this what `import cupy` finds."""
    real_cupy()
    real_special = import_module("cupyx.scipy.special")
    special = Module("cupyx.scipy.special", lambda: real_special, scipy.special)
    with pytest.MonkeyPatch.context() as patch:
        for module in cupy, cupy.fft, cupy.linalg, cupy.random, special:
            patch.setitem(sys.modules, module.__name__, module)
        patch.setattr(cuda, "import_cupy", real_cupy)
        yield cupy
