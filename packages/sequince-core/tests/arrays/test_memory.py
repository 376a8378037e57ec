import math
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from sequince import MemoryLimitError
from sequince.arrays import backend
from sequince.arrays.arguments import require_memory
from sequince.arrays.memory import cgroup_limit, memory_limit

V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("system", "group", "root", "files", "expected"),
    [
        (V2, "0::/job/step", "/", {"job/memory.max": 500, "job/step/memory.max": "max"}, 500),
        (V2, "0::/", "/", {"memory.max": 700}, 700),
        (V2, "0::/job", "/", {"job/memory.max": "max", "other/memory.max": 1}, math.inf),
        (V1, "4:memory:/job/a", "/", {"job/memory.limit_in_bytes": 300}, 300),
        (V1, "4:cpu,memory:/docker/a", "/docker/a", {"memory.limit_in_bytes": 200}, 200),
        (V1, "4:cpu:/job", "/", {"job/memory.limit_in_bytes": 300}, math.inf),
    ],
)
def test_the_least_limit_of_a_cgroup_and_its_parents(
    tmp_path, system, group, root, files, expected
):
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"36 32 0:33 {root} {tmp_path}/sys rw - {system}\n")
    for name, limit in files.items():
        (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / name).write_text(f"{limit}\n")
    assert cgroup_limit(tmp_path) == expected
    assert cgroup_limit(tmp_path / "no such system") == math.inf


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these limits.")
@pytest.mark.parametrize(("name", "used", "flag"), [("AS", "vms", "v"), ("DATA", "data", "d")])
def test_ulimit_counts(name, used, flag):
    import resource

    kind = getattr(resource, f"RLIMIT_{name}")
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + 2**28, before[1]))
    try:
        require_memory(2**27, "This", "Ask for less.")
        with pytest.raises(MemoryLimitError, match=f"0.5 GiB .* ulimit -{flag} leaves 0.[23] GiB"):
            require_memory(2**29, "This", "Ask for less.")
    finally:
        resource.setrlimit(kind, before)


def test_a_gpu_has_its_own_limit(monkeypatch):
    monkeypatch.setattr(backend, "library", lambda array: "cupy")
    like = SimpleNamespace(device=SimpleNamespace(mem_info=(0, 2**50)))
    require_memory(2**49, "This", "Ask for less.", like)
    with pytest.raises(MemoryLimitError, match="the GPU has"):
        require_memory(2**51, "This", "Ask for less.", like)


def test_a_gpu_of_jax_has_its_own_limit(monkeypatch):
    gpu = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 2**20})
    monkeypatch.setattr("jax.local_devices", lambda: [gpu])
    assert memory_limit("jax") == (2**20, "the GPU has")


def test_arrays_on_the_host_have_its_limit(xp):
    assert memory_limit(xp.asarray(np.zeros(1))) == memory_limit()
