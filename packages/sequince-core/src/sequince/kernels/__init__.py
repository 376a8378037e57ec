"""Portable kernels: plain Python functions of one work item, which a back end launches.

    def add(item, left, right, out):
        out[item] = left[item] + right[item]

    launch(add, len(out), left, right, out)

The arrays' device chooses the back end. `docs/kernels.md` gives the subset of Python to write in.
"""

from sequince.kernels.backends import Backend, Kernel, backend_for, is_on_host, launch, read_only
from sequince.kernels.source import fingerprint, helpers_of, outside_names, substituted

__all__ = [
    "Backend",
    "Kernel",
    "backend_for",
    "fingerprint",
    "helpers_of",
    "is_on_host",
    "launch",
    "outside_names",
    "read_only",
    "substituted",
]
