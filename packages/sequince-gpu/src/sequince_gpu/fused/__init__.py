"""CUDA kernels that each do the work of several array operations of the core.

Each stands in for the core's function of the same name, and returns `NotImplemented` for arguments
that it leaves to the plain array code. None waits for the device.
"""

from collections.abc import Callable
from functools import partial

from sequince_gpu.fused.rows import take_rows, where_rows
from sequince_gpu.fused.weights import ess, log_normalize, resample

KERNELS: dict[str, Callable[..., object]] = {
    "log_normalize": log_normalize,
    "ess": ess,
    "systematic": partial(resample, is_stratified=False),
    "stratified": partial(resample, is_stratified=True),
    "take_rows": take_rows,
    "where_rows": where_rows,
}

MEASURED_FASTER: tuple[str, ...] = ()
"""The kernels that `tools/gpu/check.py` has timed at twice the plain code's speed, or more."""

SWITCHED_ON = {name: KERNELS[name] for name in MEASURED_FASTER}
"""What the core picks up, through an entry point."""
