"""How much memory a process may use."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

import psutil

from sequince.arrays import backend
from sequince.arrays.types import Array

Place: TypeAlias = Array | Literal["jax"] | None
"""The device of an array, JAX's default device, or the host."""


def memory_limit(like: Place = None) -> tuple[float, str]:
    """The most bytes that arrays can take in a place, and a phrase for what sets that limit."""
    if like is not None and (size := _device_memory(like)):
        return size, "the GPU has"
    return min([*_fixed_limits(), *_ulimits()])


def _device_memory(like: Any) -> int:
    if isinstance(like, str) or backend.is_traced(like):
        return _jax_memory(*sys.modules["jax"].local_devices()[:1])
    match backend.library(like):
        case "cupy":
            return like.device.mem_info[1]
        case "torch" if like.is_cuda:
            return sys.modules["torch"].cuda.mem_get_info(like.device)[1]
        case "jax":
            return _jax_memory(*like.devices())
    return 0


def _jax_memory(*devices: Any) -> int:
    # CPUs keep no statistics.
    return sum((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)


@cache
def _fixed_limits() -> list[tuple[float, str]]:
    return [
        (psutil.virtual_memory().total, "this machine has"),
        (cgroup_limit(Path("/proc/self")), "this job's or container's cgroup allows"),
    ]


def cgroup_limit(process: Path) -> float:
    """The least limit of a process's Linux control group and those above it, in version 1 or 2."""
    limit = math.inf
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (process / "cgroup").read_text().splitlines()]
        for mount in map(str.split, (process / "mountinfo").read_text().splitlines()):
            for _, controllers, group in groups:
                if mount[-3] == "cgroup2" and not controllers:
                    name = "memory.max"
                elif mount[-3] == "cgroup" and "memory" in controllers.split(","):
                    name = "memory.limit_in_bytes"
                else:
                    continue
                # A container sees only the groups below its own, which is the mount's root.
                below = Path(group.removeprefix(mount[3]).lstrip("/"))
                for folder in below, *below.parents:
                    with suppress(OSError, ValueError):
                        limit = min(limit, int(Path(mount[4], folder, name).read_text()))
    return limit


def _ulimits() -> Iterator[tuple[float, str]]:
    if sys.platform == "linux":
        import resource

        for kind, flag, used in (
            (resource.RLIMIT_AS, "v", "vms"),
            (resource.RLIMIT_DATA, "d", "data"),
        ):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                # Libraries and threads count against these too, often by a gigabyte or more.
                yield (
                    limit - getattr(psutil.Process().memory_info(), used),
                    f"ulimit -{flag} leaves",
                )
