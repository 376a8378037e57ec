"""How much memory a process may use."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from sequince.arrays import backend
from sequince.arrays.types import Array


def memory_limit(like: Array | None = None) -> tuple[float, str]:
    """The most bytes that arrays can take beside `like`, or on the host; and what sets that."""
    if like is not None and (size := _device_memory(like)) is not None:
        return size, "the GPU has"
    return min([*_fixed_limits(), *_ulimits()])


def _device_memory(like: Array) -> int | None:
    match backend.library(like):
        case "cupy":
            return like.device.mem_info[1]
        case "torch" if like.is_cuda:
            return sys.modules["torch"].cuda.mem_get_info(like.device)[1]
        case "jax":
            # A traced array has no device yet, and JAX's CPUs keep no statistics.
            devices = sys.modules["jax"].local_devices()[:1] if backend.is_traced(like) else None
            sizes = [(d.memory_stats() or {}).get("bytes_limit") for d in devices or like.devices()]
            return sum(sizes) if all(sizes) else None
    return None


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
