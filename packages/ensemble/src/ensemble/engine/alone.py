"""The proposal stage alone, for a sampler that makes its own Metropolis-Hastings test."""

from typing import Any

import numpy as np

from ensemble.arrays import as_positions
from ensemble.engine.kernels.sweep import KIND, SNOOKER
from ensemble.engine.stages import propose_group
from ensemble.engine.workspace import allocate_workspace
from ensemble.generators import Philox
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.kernels import Kernel, backend_for, launch


def propose_alone(
    row: HostArray, rng: np.random.Generator, walkers: Any, others: Any
) -> tuple[HostArray, HostArray]:
    """Run the kernels of the move with this row of the table, with `walkers` as the first group."""
    walkers, others = as_positions(walkers, "walkers"), as_positions(others, "others")
    size, ndim = walkers.shape
    if others.shape[1] != ndim or len(others) < 2:
        raise ArgumentError(
            f"others must have at least 2 rows, of {ndim} coordinates; got shape {others.shape}."
        )
    # The workspace holds a group of half the walkers, and snooker takes the first quarter for it.
    least = size * (3 if row[KIND] == SNOOKER else 1)
    positions = np.concatenate([walkers, *[others] * -(-least // len(others))], dtype=float)
    ids, stream = np.arange(len(positions)), Philox(int(rng.integers(2**63))).stream()
    work = allocate_workspace(backend_for(positions), positions, ids, 0, row[None], stream)
    work.order[...] = ids
    propose_group(_launch, work, row, 0, size)
    return work.proposals[:size], np.where(work.valid[:size], work.log_hastings[:size], np.nan)


def _launch(kernel: Kernel, size: int, arguments: tuple[Any, ...]) -> None:
    launch(kernel, size, *arguments)
