"""The arrays that a sweep works on, and the history that it can write."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ensemble.arrays import Array
from ensemble.engine.kernels.sweep import FITTED, KIND, NUM_STATUS
from sequince.arrays.arguments import require_memory
from sequince.kernels import Backend, backend_for


class Workspace(NamedTuple):
    """Every array of one ensemble, on its device. None is ever replaced."""

    # A row for each walker, in the order given.
    positions: Array
    logdensities: Array
    blobs: Array
    accepted: Array
    candidates: Array
    candidate_logdensities: Array
    acceptance_probabilities: Array
    walker_ids: Array
    out_of_support: Array
    """The walker's latest proposal of zero density, or NaN. It shows where the support ends."""
    unwrapped: Array
    """What the moves read: `positions` itself, unless some coordinates are periodic."""
    # Where walkers are stored: sorted by ID, and by slot in this sweep.
    by_id: Array
    order: Array
    # A row for each member of the group being updated.
    proposals: Array
    log_hastings: Array
    words: Array
    valid: Array
    values: Array
    proposal_blobs: Array
    noise: Array
    # A row for each move.
    moves: Array
    attempts: Array
    acceptances: Array
    # A row for each periodic coordinate.
    periods: Array
    cuts: Array
    # The rest.
    moments: Array
    fit: Array
    stream: Array
    keys: Array
    status: Array


class History(NamedTuple):
    """A row for each recorded sweep."""

    positions: Array
    logdensities: Array
    accepted: Array
    blobs: Array
    move_indices: Array


def allocate_workspace(
    device: Backend,
    positions: Array,
    walker_ids: Array,
    blob_size: int,
    moves: Array,
    stream: Array,
    periods: Array | None = None,
) -> Workspace:
    """Copies of the host arrays, with zeroed buffers. Only fitted moves need the d × d ones."""

    def zeros(*shape: int, dtype: DTypeLike = float) -> Array:
        array = device.empty(shape, dtype)
        with device.active():
            array[...] = 0
        return array

    nwalkers, ndim = positions.shape
    group = math.ceil(nwalkers / 2)
    fit_size = ndim if FITTED in moves[:, KIND] else 0
    # About √n chunks balance the two stages of the fit's sums, and n/d keep memory linear.
    chunks = max(1, min(4 * math.isqrt(group), group // max(64, ndim)))
    periods = np.empty((0, 3)) if periods is None else periods
    walkers = device.asarray(positions.copy())
    return Workspace(
        positions=walkers,
        logdensities=zeros(nwalkers),
        blobs=zeros(nwalkers, blob_size),
        accepted=zeros(nwalkers, dtype=bool),
        candidates=zeros(nwalkers, ndim, dtype=positions.dtype),
        candidate_logdensities=zeros(nwalkers),
        acceptance_probabilities=zeros(nwalkers),
        walker_ids=device.asarray(walker_ids.copy()),
        out_of_support=device.asarray(np.full_like(positions, np.nan)),
        unwrapped=device.asarray(positions.copy()) if len(periods) else walkers,
        by_id=device.asarray(np.argsort(walker_ids).astype(np.uint32)),
        order=zeros(nwalkers, dtype=np.uint32),
        proposals=zeros(group, ndim, dtype=positions.dtype),
        log_hastings=zeros(group),
        words=zeros((fit_size + 5) // 4, group, 4, dtype=np.uint64),
        valid=zeros(group, dtype=bool),
        values=zeros(group),
        proposal_blobs=zeros(group, blob_size),
        noise=zeros(group, 3, fit_size),
        moves=device.asarray(moves),
        attempts=zeros(len(moves), dtype=np.int64),
        acceptances=zeros(len(moves), dtype=np.int64),
        periods=device.asarray(periods.copy()),
        cuts=zeros(len(periods)),
        moments=zeros(chunks, fit_size + 5, fit_size),
        fit=zeros(fit_size + 2, fit_size),
        stream=device.asarray(stream.copy()),
        keys=zeros(4, dtype=np.uint64),
        status=zeros(NUM_STATUS, dtype=np.int64),
    )


def allocate_history(work: Workspace, rows: int, *, on_host_too: bool = False) -> History:
    """Room for `rows` sweeps on the walkers' device. With `on_host_too`, a copy must fit there."""
    recorded = work.positions, work.logdensities, work.accepted, work.blobs
    for like in (work.positions, None) if on_host_too else (work.positions,):
        require_memory(
            rows * sum(array.nbytes for array in recorded),
            f"A history of {rows:,} sweeps of {len(work.positions):,} walkers",
            "Keep fewer sweeps with thin=, or use step, which keeps none.",
            like=like,
        )
    empty = backend_for(work.positions).empty
    positions, logdensities, accepted, blobs = (empty((rows, *a.shape), a.dtype) for a in recorded)
    return History(positions, logdensities, accepted, blobs, empty((rows,), np.int64))
