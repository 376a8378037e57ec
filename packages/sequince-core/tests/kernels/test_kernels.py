import importlib.metadata
import os
import subprocess
import sys
import types

import numba
import numpy as np
import pytest

from sequince import ArgumentError, MemoryLimitError, MissingDependencyError
from sequince.kernels import backend_for, fingerprint, helpers_of, launch


def row_norm(row):
    total = 0.0
    for axis in range(len(row)):
        total += row[axis] * row[axis]
    return np.sqrt(total)


def scaled_norms(item, factor, rows, out):
    out[item] = factor * row_norm(rows[item])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 7, 100_001])
def test_launch_matches_numpy(size, dtype):
    rows, out = np.random.default_rng(0).normal(size=(size, 3)).astype(dtype), np.empty(size)
    launch(scaled_norms, size, 2.0, rows, out)
    np.testing.assert_allclose(out, 2 * np.linalg.norm(rows, axis=1), rtol=1e-6)


def test_a_prepared_launch_sees_later_contents():
    rows, out = np.zeros((2, 1)), np.empty(2)
    backend = backend_for(rows)
    again = backend.capture(backend.prepare(scaled_norms, 2, 2.0, rows, out))
    rows[:] = 3
    again()
    assert out.tolist() == [6, 6]


def test_closures_are_compiled_with_their_own_values():
    def filling(value):
        def fill(item, out):
            out[item] = value

        return fill

    for value in 1.0, 2.0:
        launch(filling(value), 1, out := np.zeros(1))
        assert out[0] == value


def test_the_fingerprint_follows_helpers_and_constants():
    def kernel_from(source):
        exec(f"def kernel(item, out):\n out[item] = helper(item)\n{source}", scope := {})
        return scope["kernel"]

    sources = [f"C = {c}\ndef helper(x):\n return x {op} C" for c, op in ("1+", "1+", "2+", "1*")]
    keys = [fingerprint(kernel_from(source)) for source in sources]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
    assert helpers_of(scaled_norms) == [scaled_norms, row_norm]


def test_bad_launches():
    def untranslatable(item, out):
        out[item] = object()

    with pytest.raises(ArgumentError, match=r"(?s)untranslatable cannot be compiled.*object"):
        launch(untranslatable, 1, np.zeros(1))
    with pytest.raises(ArgumentError, match="plain Python function"):
        launch(numba.njit(scaled_norms), 1, np.zeros(1))
    with pytest.raises(ArgumentError, match="at least one array"):
        launch(scaled_norms, 1, 2.0)
    with pytest.raises(MemoryLimitError, match="GiB"):
        backend_for([]).empty((10**15,), float)


def test_a_device_chooses_its_back_end_by_entry_point(monkeypatch):
    class OnGPU:
        def __dlpack_device__(self):
            return 2, 77

    installed = []

    def entry_points(group, name):
        assert (group, name) == ("sequince.kernel_backends", "cuda")
        return installed

    monkeypatch.setattr(importlib.metadata, "entry_points", entry_points)
    with pytest.raises(MissingDependencyError, match="sequince-gpu"):
        backend_for(OnGPU())
    with pytest.raises(ArgumentError, match="one device"):
        launch(scaled_norms, 1, OnGPU(), np.zeros(1))
    installed.append(types.SimpleNamespace(load=lambda: "device {}".format))
    assert backend_for(OnGPU()) == "device 77"


def module(source, **names):
    made = types.ModuleType("settings")
    vars(made).update(names)
    exec(source, vars(made))
    return made


def test_a_launch_sees_every_change_to_a_constant_or_a_helper():
    config = module("SCALE = 2.0", inner=module("SHIFT = 0.0"))
    lib = module("POWER = 1\ndef helper(x):\n return x**POWER")
    body = "out[item] = config.SCALE * lib.helper(3.0) + config.inner.SHIFT + TABLE[0]"
    user = module(f"def kernel(item, out):\n {body}", config=config, lib=lib, TABLE=np.zeros(1))
    changes = {
        "pass": 6,
        "config.SCALE = 5.0": 15,
        "config.inner.SHIFT = 1.0": 16,
        "lib.POWER = 2": 46,
        "lib.helper = lambda x: -x": -14,
        "TABLE[0] = 14": 0,
    }
    for change, expected in changes.items():
        exec(change, vars(user))
        launch(user.kernel, 1, out := np.full(1, np.nan))
        assert out[0] == expected, change


def test_a_helper_that_numba_compiled_can_be_replaced():
    user = module("def kernel(item, out):\n out[item] = lib.helper()", lib=module(""))
    for value in 1, 2:
        user.lib.helper = numba.njit(eval(f"lambda: {value}"))
        launch(user.kernel, 1, out := np.zeros(1))
        assert out[0] == value


SCRIPT = """
import numpy, sequince.kernels
import helper
def kernel(item, out):
    out[item] = helper.value()
sequince.kernels.launch(kernel, 1, out := numpy.zeros(1))
print(out[0])
"""


def run_script(folder, value, before=""):
    (folder / "helper.py").write_text(f"def value():\n    return {value}")
    settings = {"NUMBA_CACHE_DIR": str(folder / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-B", "-c", before + SCRIPT]
    return subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)


@pytest.mark.slow
def test_the_disk_cache_is_used_and_never_stale(tmp_path):
    first, second, edited = (run_script(tmp_path, value) for value in (1, 1, 2))
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
    assert [output.split()[-1] for output in (first, second, edited)] == ["1.0", "1.0", "2.0"]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "contents"), [("nbi", b""), ("nbc", b""), ("nbi", b"garbled")])
def test_a_damaged_cache_file_is_replaced(tmp_path, suffix, contents):
    run_script(tmp_path, 4)
    (damaged,) = tmp_path.glob(f"cache/**/*.{suffix}")
    damaged.write_bytes(contents)
    assert run_script(tmp_path, 4).split()[-1] == "4.0"
    assert "data loaded" in run_script(tmp_path, 4)


@pytest.mark.slow
def test_kernels_work_with_nowhere_to_write(tmp_path):
    # Permissions do not bind root, so the test that Numba makes of each folder fails instead.
    refuse = (
        "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse"
    )
    assert run_script(tmp_path, 3, refuse).split() == ["3.0"]
