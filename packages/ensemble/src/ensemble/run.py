"""One call from a log density to a diagnosed chain."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from ensemble.arguments import as_positions
from ensemble.diagnostics import diagnose
from ensemble.engine.workspace import History, allocate_history
from ensemble.evaluation.executors import Executor, KernelExecutor, PoolExecutor
from ensemble.generators import CounterGenerator, as_generator
from ensemble.moves import CrankNicolsonMove, DEMove, Move, MoveMixture, StretchMove
from ensemble.results import Result
from ensemble.sampler import as_chain, current_state, initialize
from ensemble.state import EnsembleState
from ensemble.storage.checkpoints import KIND, read_history, require_run, require_same, resume
from ensemble.storage.recording import Recorder
from ensemble.warm_up import WarmUp, switch_moves
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import to_numpy
from sequince.errors import ArgumentError, CheckpointError, ReliabilityWarning
from sequince.kernels import is_on_host
from sequince.model.batched import BatchedLogDensity
from sequince.model.pools import Pool
from sequince.progress import progress_bar
from sequince.statistics.samples import as_names
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder

_SECONDS_PER_BLOCK = 0.05


def default_move(nwalkers: int, ndim: int) -> MoveMixture:
    """The mixture that `run` uses. `docs/benchmarks/ensemble.md` has its measurements."""
    # Half of a small ensemble gives a poor fit, so three quarters are used.
    num_groups = 4 if nwalkers < max(ndim**2, 4 * (ndim + 1)) else 2
    # An independent draw needs about d²/10 spare walkers in the fit. With fewer, the fit's error
    # acts as a random walk's, and this step is accepted at the best rate, about a quarter.
    spare = max(nwalkers - math.ceil(nwalkers / num_groups) - ndim, 1)
    step = 1 if 10 * spare >= ndim**2 else 2.38 * math.sqrt(spare) / ndim
    fitted = CrankNicolsonMove(step=step, num_groups=num_groups)
    # DE follows curves that the fit cannot, and stretch is the quickest to spread a tight start.
    # A local step goes about 1 + spare/d times as far as DE's, at a cost that grows as d².
    weights = [7, 2, 1] if step == 1 or spare >= 0.75 * ndim else [1, 8, 1]
    return MoveMixture([fitted, DEMove(), StretchMove()], weights)


def run(
    logdensity: Any,
    initial: Any,
    nsweeps: int,
    *,
    seed: int | CounterGenerator,
    vectorized: bool = False,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    thin: int = 1,
    names: Any = None,
    blobs: bool = False,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
) -> Result:
    """Make `nsweeps` sweeps from `initial`, shape (walker, coordinate), and keep every `thin`th.

    `logdensity` takes one point, or with `vectorized` a batch. `checkpoint` is a folder: the chain
    is saved there as it grows, and if it exists the run goes on from it, to `nsweeps` in all.
    With no `move`, a poor start is first brought to the bulk of the density; a move that you pass
    is used as it is. A `ReliabilityWarning` reports each reason to doubt the chain.
    """
    thin = require_count("thin", thin)
    nsweeps = require_count("nsweeps", nsweeps, thin)
    shape = as_positions(initial, "initial").shape
    names = getattr(initial, "columns", None) if names is None else names
    settings = {"thin": thin, "names": as_names(names, shape[1])}
    if vectorized and not isinstance(logdensity, BatchedLogDensity):
        logdensity = BatchedLogDensity.from_vectorized(logdensity)
    executor = _choose_executor(executor, pool, initial)
    folder = None if checkpoint is None else CheckpointFolder(checkpoint, KIND)
    if folder is not None and folder.exists():
        head = folder.read_head()
        _require_same_run(folder, head, settings, as_generator(seed), shape, bool(blobs), nsweeps)
        state = resume(folder, head, logdensity, move, executor, initial)
        warm_up = None if head["warm_up"] is None else WarmUp(**head["warm_up"])
    else:
        warm_up = WarmUp() if move is None else None
        move = default_move(*shape) if move is None else move
        state = initialize(
            seed, logdensity, initial, move=move, executor=executor, blobs=bool(blobs)
        )
    history = allocate_history(state.device, state.work, nsweeps // thin)
    done = current_state(state).sweep_count
    with ExitStack() as stack:
        bar = stack.enter_context(
            progress_bar(progress, unit="sweeps", total=nsweeps, initial=done)
        )
        listeners: list[Callable[[int], object]] = [bar.update]
        if folder is not None:
            read_history(folder, history, state.device.asarray)
            recorder = stack.enter_context(Recorder(folder, state, history, settings, warm_up))
            listeners.append(lambda _: recorder.note())
        _advance_in_blocks(state, history, _stages(state, warm_up, nsweeps), thin, listeners)
    return _result(state, history, settings)


def _choose_executor(executor: Executor | None, pool: Pool | None, initial: Any) -> Executor | None:
    if pool is not None and executor is not None:
        raise ArgumentError("Pass pool or executor, not both: pool=p means PoolExecutor(p).")
    if pool is not None:
        return PoolExecutor(pool)
    return KernelExecutor() if executor is None and not is_on_host(initial) else executor


def _require_same_run(
    folder: CheckpointFolder,
    head: Any,
    settings: dict[str, Any],
    rng: CounterGenerator,
    shape: tuple[int, ...],
    blobs: bool,
    nsweeps: int,
) -> None:
    for name, value in settings.items():
        require_same(folder, name, require_run(folder, head)[name], value)
    require_same(folder, "seed", head["generator"], [type(rng).__name__, rng.seed, rng.address])
    require_same(folder, "walkers of shape", head["arrays"]["positions"].shape, shape)
    require_same(folder, "blobs", head["blob_shape"] is not None, blobs)
    if head["sweep_count"] > nsweeps:
        raise CheckpointError(
            f"{folder.path} already holds {head['sweep_count']} sweeps, more than nsweeps="
            f"{nsweeps}. nsweeps is the total; to read what is there, use read_chain."
        )


def _stages(state: EnsembleState, warm_up: WarmUp | None, nsweeps: int) -> Iterator[int]:
    """The sweep counts to advance to. Between them the warm-up checks on the ensemble."""
    if warm_up is None:
        yield nsweeps
        return
    if warm_up.travelling:
        switch_moves(state, travelling=True)
    while warm_up.next_check < nsweeps:
        yield warm_up.next_check
        warm_up.check(state)
    yield nsweeps
    if warm_up.travelling:
        switch_moves(state, travelling=False)


def _advance_in_blocks(
    state: EnsembleState,
    history: History,
    stops: Iterable[int],
    thin: int,
    listeners: list[Callable[[int], object]],
) -> None:
    """Sweep in blocks that are short enough to report on. They have no effect on the chain."""
    size, done = 1, current_state(state).sweep_count
    for stop in stops:
        while done < stop:
            count, started = min(size, stop - done), time.perf_counter()
            due = thin - done % thin
            if count < due:
                state.advance(count)
            else:
                # A block either ends at the next recorded sweep, or starts just after one.
                count = count if due == thin else due
                state.advance(count, History(*(rows[done // thin :] for rows in history)), due)
            done += count
            seconds_each = max(time.perf_counter() - started, 1e-9) / count
            size = max(1, min(8 * size, int(_SECONDS_PER_BLOCK / seconds_each)))
            for listener in listeners:
                listener(count)


def _result(state: EnsembleState, history: History, settings: dict[str, Any]) -> Result:
    work = state.work
    chain = as_chain(history, work.walker_ids.copy(), state.blob_shape)
    diagnostics = diagnose(chain)
    for problem in diagnostics.problems:
        warnings.warn(problem, ReliabilityWarning, stacklevel=3)
    with np.errstate(invalid="ignore"):
        rates = to_numpy(work.acceptances) / to_numpy(work.attempts)
    return Result(
        **vars(chain), **vars(diagnostics), **settings, acceptance_rates=rates, state=state
    )
