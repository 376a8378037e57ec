"""The engine as an object file, which is compiled once and kept on disk.

Numba's own cache would do, but importing Numba and reading that cache take ten times as long as
loading the file. It is compiled in a process of its own, where Numba is told to leave all
optimising to the last step.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sequince.errors import ConfigurationError

SYMBOL = "smcx_kalman_engine"
_compiling = threading.Lock()


@functools.cache
def entry(is_wide: bool = False) -> Callable[..., int]:
    """The engine, on float64 or on the numbers of `wide`. It checks no types or bounds.

    It takes (arrays, first, last, width, start, is_new, resolution), and runs models `first` to
    `last`, each on `width` series, from step `start`. It returns zero if the tape is too short.
    The arrays are a tuple: (*terms, *slopes, *results, emissions, columns, state, work, tape).
    """
    import llvmlite.binding as llvm

    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    with _compiling:
        code = _cached(is_wide, f"{host} {llvm.get_process_triple()} {llvm.llvm_version_info}")
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    whole = ctypes.c_int64  # A C long has only 32 bits on Windows.
    kind = ctypes.CFUNCTYPE(whole, ctypes.py_object, *[whole] * 5, ctypes.c_double)
    run: Any = kind(linker.get_function_address(SYMBOL))
    run.linker = linker  # It owns the memory.
    return run


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*host, jit=True)


@functools.cache  # Threads that waited for the first must not compile again if it could not save.
def _cached(is_wide: bool, target: str) -> bytes:
    here, version = Path(__file__).parent, f"{is_wide} {target} {sys.version}".encode()
    sources = sorted(path for path in here.iterdir() if path.suffix in (".py", ".pyc"))
    version += b"".join(path.read_bytes() for path in sources)
    name = f"kalman-engine-{hashlib.sha256(version).hexdigest()[:20]}"
    folders = [here / "__pycache__"]
    with contextlib.suppress(RuntimeError):  # A user may have no home.
        base = os.getenv("NUMBA_CACHE_DIR") or os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
        folders.insert(0, Path(base, "smcx"))
    for folder in folders:
        with contextlib.suppress(OSError):
            # A file that a crash left short would crash every later process.
            saved = (folder / name).read_bytes()
            if saved[:32] == hashlib.sha256(saved[32:]).digest():
                return saved[32:]
    code = _compiled(is_wide)
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(hashlib.sha256(code).digest() + code)
            return code
    print(
        f"smcx could not save its Kalman engine in {folders[0]}, so each process will compile it. "
        "Set NUMBA_CACHE_DIR to a folder that you can write to.",
        file=sys.stderr,
    )
    return code


def _compiled(is_wide: bool) -> bytes:
    purpose = " for a model that needs more digits" * is_wide
    print(f"smcx is compiling its Kalman engine{purpose}, which it does once.", file=sys.stderr)
    # The result is shared, so it must not depend on this user's settings or working folder.
    settings = {name: text for name, text in os.environ.items() if not name.startswith("NUMBA_")}
    settings |= {"NUMBA_OPT": "0", "SMCX_WIDE_ENGINE": "1" * is_wide}
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-m", f"{__package__}.compiled", "engine.o"]
    with tempfile.TemporaryDirectory() as folder:
        ended = subprocess.run(command, cwd=folder, env=settings, capture_output=True)
        if ended.returncode:
            raise ConfigurationError(
                f"Compiling the Kalman engine failed, with status {ended.returncode}.\n"
                + ended.stderr.decode(errors="replace")
            )
        return Path(folder, "engine.o").read_bytes()
