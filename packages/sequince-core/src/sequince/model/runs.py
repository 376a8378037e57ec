"""Telling compiled densities when a sampler is running, so that they check their data only once.

Outside a run, a density from `sequince_gpu.batched` looks for changed data at every call. A sampler
may reach it through any number of wrappers, so the run is announced here and not passed down.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Run:
    """One call of a sampler. It equals only itself."""

    continues: bool


_active: list[Run] = []


@contextmanager
def running(*, continues: bool = False) -> Iterator[None]:
    """Mark a block, or a function that this decorates, as one run of a sampler.

    At its first call in a run, a compiled density reads changed data again and is compared with
    its plain function. With `continues`, for a call that only advances a chain and may come from a
    tight loop, it is compared only if its data changed.
    """
    _active.append(run := Run(continues))
    try:
        yield
    finally:
        _active.remove(run)


def current_run() -> Run | None:
    """The newest run that has not ended, in any thread."""
    return next(iter(_active[-1:]), None)
