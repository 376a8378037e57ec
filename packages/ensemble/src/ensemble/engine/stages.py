"""Which kernels make up each stage of a sweep. `row` is the move's row of the host's table."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ensemble.arrays import Array
from ensemble.engine.kernels.fit import add_chunks, factorize, sum_chunk
from ensemble.engine.kernels.periodic import find_cut, unwrap, wrap
from ensemble.engine.kernels.sweep import (
    FITTED,
    FREEDOM,
    INFLATION,
    KIND,
    NUM_GROUPS,
    SETTINGS,
    SHRINKAGE,
    begin_sweep,
    commit,
    deal,
    decide,
    draw,
    draw_gamma,
    draw_normals,
    propose,
)
from ensemble.engine.workspace import Workspace
from sequince.kernels import Kernel

Launch: TypeAlias = Callable[[Kernel, int, tuple[Any, ...]], None]
"""`launch(kernel, size, arguments)`: a compiled loop in one driver, and in the other a function
that prepares a launch on the device."""


def group_bounds(row: Array, group: int, nwalkers: int) -> tuple[int, int]:
    num_groups = int(row[NUM_GROUPS])
    return group * nwalkers // num_groups, (group + 1) * nwalkers // num_groups


def deal_groups(launch: Launch, work: Workspace, move: int) -> None:
    nwalkers, column_bits = len(work.order), 1
    while 4**column_bits * 2 <= nwalkers:
        column_bits += 1
    launch(begin_sweep, 1, (move, work.status, work.stream, work.keys))
    launch(deal, nwalkers, (column_bits, work.keys, work.by_id, work.order))


def unwrap_walkers(launch: Launch, work: Workspace, start: int, stop: int) -> None:
    if len(work.periods):
        circles = work.positions, work.periods, work.cuts
        launch(find_cut, len(work.periods), (start, stop, work.order, *circles))
        launch(unwrap, len(work.order), (*circles, work.unwrapped))


def propose_group(launch: Launch, work: Workspace, row: Array, start: int, stop: int) -> None:
    size, walkers = stop - start, (start, work.stream, work.order, work.walker_ids)
    for block in range(len(work.words) if row[KIND] == FITTED else 1):
        launch(draw, size, (block, *walkers, work.words))
    if row[KIND] == FITTED:
        launch(draw_normals, size, (work.words, work.noise))
        shape = (row[FREEDOM] + work.positions.shape[1]) / 2
        if np.isfinite(shape):
            launch(draw_gamma, size, (len(work.words), shape, *walkers, work.log_hastings))
        order, positions, moments, fit = work.order, work.unwrapped, work.moments, work.fit
        ndim, shrinkage, inflation = positions.shape[1], row[SHRINKAGE], row[INFLATION]
        launch(sum_chunk, len(moments), (start, stop, order, positions, moments))
        if len(moments) > 1:
            launch(add_chunks, (ndim + 1) * ndim, (moments,))
        launch(factorize, 1, (start, stop, shrinkage, inflation, order, positions, moments, fit))
    arguments = (
        start,
        stop,
        int(row[KIND]),
        row[SETTINGS],
        row[SETTINGS + 1],
        work.words,
        work.order,
        work.unwrapped,
        work.fit,
        work.noise,
        work.proposals,
        work.log_hastings,
        work.valid,
        work.values,
        work.status,
    )
    launch(propose, size, arguments)
    if len(work.periods):
        circles = work.positions, work.periods, work.cuts
        proposed = work.proposals, work.log_hastings, work.valid, work.status
        launch(wrap, size, (start, int(row[KIND]), work.order, *circles, *proposed))


def accept_group(
    launch: Launch, work: Workspace, start: int, stop: int, keep_candidates: bool = True
) -> None:
    """Candidates can be left out of a sweep that nobody will see, unless an error quotes them."""
    proposed = work.log_hastings, work.words, work.valid, work.values
    outcome = work.accepted, work.candidate_logdensities, work.acceptance_probabilities
    launch(
        decide,
        stop - start,
        (start, work.order, *proposed, work.logdensities, *outcome, work.status),
    )
    new = work.proposals, work.values, work.proposal_blobs
    old = work.positions, work.logdensities, work.blobs
    walkers = start, int(keep_candidates), work.order, work.accepted
    kept = work.candidates, work.out_of_support
    launch(commit, stop - start, (*walkers, *new, *old, *kept, work.status))
