"""One call from a log density to a diagnosed chain."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ensemble.arrays import Periodic, as_periods, as_positions, into_range, require_full_rank
from ensemble.diagnostics import TIMES_NEEDED, TOO_SHORT, diagnose, round_up
from ensemble.engine.workspace import allocate_history
from ensemble.evaluation.evaluators import LogDensity
from ensemble.evaluation.executors import Executor, choose_executor
from ensemble.generators import CounterGenerator, as_generator
from ensemble.moves import Move, MoveMixture, as_mixture
from ensemble.results import NamedChain, Result, as_chain
from ensemble.state import EnsembleState, Gradient
from ensemble.stopping import Record, least_sample_size, next_check, rows_needed, shortfall
from ensemble.storage import checkpoints
from ensemble.storage.recording import Recorder
from ensemble.warm_up import OUTSIDE, WarmUp, switch_moves
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import Seed
from sequince.errors import ArgumentError, DensityError, ReliabilityWarning
from sequince.model.batched import BatchedLogDensity
from sequince.model.pools import Pool
from sequince.model.runs import running
from sequince.progress import ProgressCallback, Reporter
from sequince.statistics.names import as_names
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from sequince.storage.journal import CallJournal

_SECONDS_PER_BLOCK = 0.05


@running()
def run(
    logdensity: LogDensity,
    initial: ArrayLike,
    nsweeps: int,
    *,
    seed: Seed | CounterGenerator,
    effective_samples: int | None = None,
    vectorized: bool = False,
    gradient: Gradient | None = None,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    thin: int = 1,
    names: Iterable[object] | None = None,
    periodic: Periodic | None = None,
    blobs: bool = False,
    pool: Pool | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    callback: ProgressCallback | None = None,
) -> Result:
    """Sample a density, and say how far the samples can be trusted.

    Args:
        logdensity: A function from shape (d,) to a number. -inf is zero probability.
        initial: Shape (walker, d). The walkers must span all d dimensions, and at least one must
            be where the density is above zero. Use 2d of them at least, and 6d if you can.
        nsweeps: How many times to update every walker, counting any sweeps in `checkpoint`.
        seed: An integer, a NumPy `Generator`, `Philox(seed)` or `Threefry(seed)`.
        effective_samples: Stop once every coordinate's mean and tail quantiles have this many, and
            the diagnostics pass. `nsweeps` is then a cap, and `thin` doubles as the chain grows.
        vectorized: `logdensity` maps a batch of shape (n, d) to shape (n,).
        gradient: That of `logdensity`, from shape (d,) to (d,), or (n, d) to (n, d) if that takes
            batches. It adds a `HamiltonianMove`. A density from `vectorize_jax` brings its own.
        move: A move or a mixture, which is used as it is. By default, `default_move` with a
            warm-up that brings a poor start to the bulk of the density.
        executor: Where the density is evaluated; by default, on the device of `initial`.
        thin: Keep every `thin`th sweep.
        names: One for each coordinate; by default a data frame's columns, or x0, x1 and so on.
        periodic: The range of each coordinate whose ends meet, by name or index, as in
            `{"phase": (0, 2 * np.pi)}`. The density sees, and the chain holds, only that range.
        blobs: `logdensity` returns `(value, blob)`, and the blobs are kept.
        pool: Anything with a `map` method, whose workers share the calls.
        checkpoint: A folder. The run is saved there as it goes, and resumes from it if it exists.
        progress: Show a bar on a terminal, and elsewhere log a long run.
        callback: A function that is given a `sequince.Progress` now and then.

    Returns:
        The chain with its diagnostics. Each of its `warnings` is issued as a `ReliabilityWarning`.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> result = ensemble.run(logdensity, start, 2000, seed=0, names=["a", "b"])
        >>> print(f"{result['a'].std():.1f}")
        1.0
        >>> result = ensemble.run(logdensity, start, 10**6, seed=0, effective_samples=1000)
        >>> result.state.sweep_count < 2000
        True
    """
    thin = require_count("thin", thin)
    nsweeps = require_count("nsweeps", nsweeps, thin)
    if effective_samples is not None:
        effective_samples = require_count("effective_samples", effective_samples)
    positions, rng = as_positions(initial, "initial"), as_generator(seed, name="seed")
    names = getattr(initial, "columns", None) if names is None else names
    settings: dict[str, Any] = {"thin": thin, "names": as_names(names, positions.shape[1])}
    _require_the_same_order(settings["names"], tuple(getattr(logdensity, "names", None) or ()))
    periods = as_periods(periodic, settings["names"])
    positions = into_range(positions, periods)
    if vectorized and not isinstance(logdensity, BatchedLogDensity):
        logdensity = BatchedLogDensity.from_vectorized(logdensity)
    executor = choose_executor(executor, pool, initial)
    with ExitStack() as stack:
        folder = journal = None
        if checkpoint is not None:
            folder = stack.enter_context(CheckpointFolder(checkpoint, checkpoints.KIND))
            journal = stack.enter_context(CallJournal(folder, "logdensity"))
        if folder is not None and folder.exists():
            layout = {"walkers of shape": positions.shape, "blobs": bool(blobs)}
            layout["periodic"] = periods.tolist()
            head = checkpoints.read_run(
                folder, settings | layout | {"seed": rng.describe()}, nsweeps
            )
            state = checkpoints.resume(folder, head, logdensity, move, executor, initial, gradient)
            thin = head["thin"]
            warm_up = None if head["warm_up"] is None else WarmUp.restore(head["warm_up"])
        else:
            require_full_rank(positions, "initial")
            warm_up = WarmUp() if move is None else None
            mixture = None if move is None else as_mixture(move)
            start = initial, positions, np.arange(len(positions)), None, journal, periods, gradient
            state = EnsembleState(rng, logdensity, bool(blobs), mixture, executor, *start)
        record = _allocate(state, nsweeps, thin, effective_samples)
        if folder is not None and folder.exists():
            checkpoints.resume_history(folder, head, state, record.history)
        _require_a_way_in(state, journal)
        bar = Reporter(progress, callback, unit="sweeps", total=nsweeps, initial=state.sweep_count)
        listeners: list[Callable[[int], object]] = [stack.enter_context(bar).update]
        recorder = None
        if folder is not None and journal is not None:
            is_complete = folder.exists() and head["complete"]
            recorder = Recorder(folder, journal, state, record, settings, warm_up, is_complete)
            listeners.append(stack.enter_context(recorder).note)
        stops = _stages(state, warm_up, nsweeps)
        chain = partial(_chain, state, record, settings["names"], warm_up)
        if (goal := effective_samples) is not None:
            stops = _until_enough(
                stops, state, record, recorder, lambda: shortfall(chain(), goal), bar
            )
        if warm_up is not None and warm_up.travelling:
            switch_moves(state, travelling=True)
        _advance_in_blocks(state, record, stops, listeners)
        if warm_up is not None and warm_up.travelling:
            switch_moves(state, travelling=False)
    return _result(state, chain(), effective_samples)


def _require_the_same_order(names: tuple[str, ...], own: tuple[str, ...]) -> None:
    """The density takes coordinates by position, so its names in another order would mislead."""
    if names != own and set(names) == set(own):
        raise ArgumentError(
            f"logdensity's parameters are {', '.join(own)}, in that order; but the walkers' are "
            f"{', '.join(names)}. Reorder the names, and the columns of initial."
        )


def _allocate(state: EnsembleState, nsweeps: int, thin: int, goal: int | None) -> Record:
    rows = nsweeps // thin
    if goal is not None:
        # A run that is resumed with a lower goal may hold more rows already.
        held = 2 * -(-state.sweep_count // (2 * thin))
        rows = min(rows + 1, max(rows_needed(goal, len(state.work.positions)), held))
    # The diagnostics need the chain on the host, wherever it is made.
    return Record(allocate_history(state.work, rows, on_host_too=True), thin)


def _require_a_way_in(state: EnsembleState, journal: CallJournal | None) -> None:
    """Refuse an ensemble that is wholly outside the support."""
    values = to_numpy(state.work.logdensities)
    if values.min() == values.max() < OUTSIDE:
        if journal is not None:
            # The remedy may be to change the density, which these calls would then forbid.
            journal.clear()
        raise DensityError(
            f"logdensity is {values[0]} at all {len(values)} walkers, for example at "
            f"{to_numpy(state.work.positions)[0].tolist()}. Start at least one where the density "
            "is above zero."
        )


def _stages(state: EnsembleState, warm_up: WarmUp | None, nsweeps: int) -> Iterator[int]:
    """The sweep counts to advance to. Between them the warm-up checks on the ensemble."""
    while warm_up is not None and warm_up.next_check < nsweeps:
        yield warm_up.next_check
        warm_up.check(state)
    yield nsweeps


def _until_enough(
    stops: Iterable[int],
    state: EnsembleState,
    record: Record,
    recorder: Recorder | None,
    look: Callable[[], float],
    bar: Reporter,
) -> Iterator[int]:
    """`stops`, with more at which to thin the record or to look at it, until it is long enough."""
    done = state.sweep_count
    check, cap, bar.total = next_check(done - 1), bar.total or 0, None
    for stop in stops:
        while True:
            if done == check:
                if (factor := look()) <= 1:
                    return
                bar.total = min(done * factor, cap) if factor < np.inf else None
                check = next_check(done)
            if done == stop:
                break
            if done >= record.full_at:
                if recorder is not None:
                    recorder.save()
                with state.device.active():
                    record.halve()
            yield (done := min(stop, check, record.full_at))


def _advance_in_blocks(
    state: EnsembleState,
    record: Record,
    stops: Iterable[int],
    listeners: list[Callable[[int], object]],
) -> None:
    """Sweep in blocks that are short enough to report on. They have no effect on the chain."""
    size, done = 1, state.sweep_count
    for stop in stops:
        while done < stop:
            count, started = min(size, stop - done), time.perf_counter()
            state.advance(count, record.history, record.thin, done)
            done += count
            seconds_each = max(time.perf_counter() - started, 1e-9) / count
            size = max(1, min(8 * size, int(_SECONDS_PER_BLOCK / seconds_each)))
            for listener in listeners:
                listener(count)


def _chain(
    state: EnsembleState, record: Record, names: tuple[str, ...], warm_up: WarmUp | None
) -> NamedChain:
    with state.device.active():
        rows = record.until(state.sweep_count)
        chain = as_chain(rows, state.work.walker_ids.copy(), state.blob_shape)
    last_fetch = 0 if warm_up is None else warm_up.last_fetch
    return NamedChain(**vars(chain), names=names, thin=record.thin, last_fetch=last_fetch)


def _result(state: EnsembleState, chain: NamedChain, goal: int | None) -> Result:
    work, diagnostics = state.work, diagnose(chain)
    # A large goal asks for more sweeps than the diagnostics do, so its advice replaces theirs.
    is_large = goal is not None and goal >= TIMES_NEEDED * len(work.positions)
    is_sound = all(is_large and doubt.startswith(TOO_SHORT) for doubt in diagnostics.warnings)
    if goal and is_sound and (size := least_sample_size(chain, diagnostics)) < goal:
        doubt = (
            f"The run is too short: it has {size:.0f} of the {goal} effective samples asked for. "
            f"Pass nsweeps={round_up(2 * state.sweep_count * goal / max(size, 1))}."
        )
        diagnostics = replace(diagnostics, warnings=(doubt,))
    for doubt in diagnostics.warnings:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=4)
    with np.errstate(invalid="ignore"):
        rates = to_numpy(work.acceptances) / to_numpy(work.attempts)
    moves: dict[str, Any] = {
        "moves": tuple(map(str, state.mixture.moves)),
        "acceptance_rates": rates,
    }
    return Result(**vars(chain) | vars(diagnostics) | moves, state=state)
