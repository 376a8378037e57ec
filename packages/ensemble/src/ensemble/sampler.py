"""Creating an ensemble, advancing it, and reading it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import sequince
from ensemble.arguments import (
    as_blobs,
    as_logdensities,
    as_positions,
    as_walker_ids,
    require_full_rank,
)
from ensemble.engine.kernels.sweep import BLOCKS_PER_SWEEP, MOVE, NUM_PURPOSES, SWEEP
from ensemble.engine.workspace import History, allocate_history
from ensemble.evaluation.densities import Density
from ensemble.evaluation.executors import Executor, KernelExecutor, SerialExecutor
from ensemble.generators import NUM_PARTS, CounterGenerator, as_generator, require_index
from ensemble.moves import Move, MoveMixture, StretchMove, as_mixture
from ensemble.state import EnsembleState, require_state
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import Array, to_numpy
from sequince.errors import ArgumentError
from sequince.kernels import backend_for, is_on_host
from sequince.kernels.random import COUNTER
from sequince.plots import Curves
from sequince.statistics.samples import Samples


class CurrentState(NamedTuple):
    """An ensemble between sweeps. The last three arrays describe the latest transition."""

    positions: Array
    logdensities: Array
    accepted: Array
    walker_ids: Array
    attempts: Array
    acceptances: Array
    move_index: int
    sweep_count: int
    blobs: Array | None
    candidates: Array
    candidate_logdensities: Array
    acceptance_probabilities: Array

    def __repr__(self) -> str:
        sizes = "{} walkers, {} coordinates".format(*self.positions.shape)
        return f"CurrentState({sizes}, {self.sweep_count} sweeps)"


@dataclass(frozen=True, eq=False, repr=False)
class Chain(sequince.Result):
    """Recorded sweeps, with axes (sweep, walker, coordinate). The start is not among them."""

    positions: Array
    logdensities: Array
    accepted: Array
    move_indices: Array
    walker_ids: Array
    blobs: Array | None

    def __iter__(self) -> Any:
        """The five arrays that every chain has, for unpacking."""
        arrays = self.positions, self.logdensities, self.accepted, self.move_indices
        return iter((*arrays, self.walker_ids))

    def as_samples(self, *, partial: bool = False) -> Samples:
        """Each walker is a chain."""
        statistics = {"lp": self.logdensities, "accepted": self.accepted, "blobs": self.blobs}
        return Samples(self.positions, statistics=statistics)

    def run_curves(self) -> Curves:
        """The median and lowest log density and the acceptance rate, in at most 200 blocks."""
        length = max(1, -(-len(self.positions) // 200))
        starts = np.arange(0, len(self.positions), length)
        values, accepted = (
            [to_numpy(rows[start : start + length]) for start in starts]
            for rows in (self.logdensities, self.accepted)
        )
        best = max((block.max() for block in values), default=0.0)
        panels = {
            "median log density, from the highest found": [np.median(b) - best for b in values],
            "lowest log density, from the highest found": [b.min() - best for b in values],
            "acceptance rate of the walkers": [block.mean() for block in accepted],
        }
        return Curves("recorded sweep", starts, panels)

    def __repr__(self) -> str:
        sizes = "{} sweeps, {} walkers, {} coordinates".format(*self.positions.shape)
        return f"{type(self).__name__}({sizes})"


def initialize(
    rng: int | CounterGenerator,
    logdensity: Any,
    initial: Any,
    *,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    walker_ids: Any = None,
    logdensities: Any = None,
    blobs: Any = False,
) -> EnsembleState:
    """An ensemble at a copy of `initial`, shape (walker, coordinate), which must have full rank.

    The defaults are `StretchMove()`, `SerialExecutor()` and IDs from 0. `logdensities` saves
    evaluating the start. With `blobs=True` the density returns `(value, blob)`; beside
    `logdensities`, pass the start's blobs instead of True.
    """
    mixture = as_mixture(StretchMove() if move is None else move)
    positions = as_positions(initial, "initial")
    require_full_rank(positions, "initial")
    blobs = bool(blobs) if isinstance(blobs, np.bool_) else blobs
    has_blobs = blobs is not False and blobs is not None
    if has_blobs and (blobs is True) != (logdensities is None):
        raise ArgumentError("Pass blobs=True alone, or the start's blobs with its logdensities.")
    known = None
    if logdensities is not None:
        values = as_logdensities(logdensities, len(positions))
        known = values, as_blobs(blobs, len(positions)) if has_blobs else None
    density = Density(logdensity, has_blobs)
    return build_state(rng, density, mixture, executor, initial, positions, walker_ids, known)


def build_state(
    rng: Any,
    density: Density,
    mixture: MoveMixture,
    executor: Executor | None,
    like: Any,
    positions: Array,
    walker_ids: Any,
    known: tuple[Array, Array] | None,
) -> EnsembleState:
    """A state at host `positions`, on the device of `like`."""
    executor = SerialExecutor() if executor is None else executor
    if not isinstance(executor, Executor):
        raise ArgumentError(
            "executor must be SerialExecutor(), ThreadedExecutor(), PoolExecutor(pool) or "
            f"KernelExecutor(); got {executor!r}."
        )
    if not is_on_host(like) and not isinstance(executor, KernelExecutor):
        raise ArgumentError("Positions on a GPU need executor=KernelExecutor().")
    rng, walker_ids = as_generator(rng), as_walker_ids(walker_ids, len(positions))
    evaluator = executor.bind(density, len(mixture.moves), positions.dtype)
    device = backend_for(like)
    return EnsembleState(rng, evaluator, mixture, executor, device, positions, walker_ids, known)


def step(
    state: EnsembleState,
    nsweeps: int = 1,
    *,
    rng: int | CounterGenerator | None = None,
    proposal_index: int = 0,
) -> EnsembleState:
    """Advance `nsweeps` sweeps with no history, and return the same state.

    With `rng`, make one sweep whose draws come from that address and `proposal_index`.
    An exception during a sweep makes the state invalid.
    """
    work = require_state(state)
    if type(nsweeps) is not int or nsweeps < 0:
        nsweeps = require_count("nsweeps", nsweeps, 0)
    if rng is None:
        if proposal_index != 0:
            raise ArgumentError("proposal_index selects streams of rng, so pass rng with it.")
        state.advance(nsweeps)
        return state
    if nsweeps != 1:
        raise ArgumentError(f"One address serves one sweep; got rng with nsweeps={nsweeps}.")
    work.stream[...] = state.device.asarray(_external_stream(state, rng, proposal_index))
    state.advance(1)
    seek(state, int(work.status[SWEEP]))
    return state


def _external_stream(state: EnsembleState, rng: Any, proposal_index: int) -> Array:
    rng = as_generator(rng)
    if type(rng) is not type(state.rng):
        raise ArgumentError(
            f"rng must be a {type(state.rng).__name__}, as at initialization; got {rng!r}."
        )
    index = require_index("proposal_index", proposal_index, NUM_PARTS // NUM_PURPOSES)
    # The sweep adds its stride, which brings this counter to zero: no standalone sweep has that.
    return _stream(rng, 2**64 - BLOCKS_PER_SWEEP, index)


def seek(state: EnsembleState, sweep_count: int) -> None:
    """Put the state's own stream where it is after `sweep_count` sweeps."""
    stream = _stream(state.rng, sweep_count * BLOCKS_PER_SWEEP, 0)
    state.work.stream[...] = state.device.asarray(stream)
    state.work.status[SWEEP] = sweep_count


def _stream(rng: CounterGenerator, first_block: int, proposal_index: int) -> Array:
    stream = rng.stream()
    stream[COUNTER], stream[COUNTER + 3] = first_block, proposal_index * NUM_PURPOSES << 32
    return stream


def sample(state: EnsembleState, nsweeps: int, *, thin: int = 1) -> Chain:
    """Advance `nsweeps` sweeps, and return every `thin`th in arrays of their own."""
    work = require_state(state)
    nsweeps, thin = require_count("nsweeps", nsweeps, 0), require_count("thin", thin)
    history = allocate_history(state.device, work, nsweeps // thin)
    state.advance(nsweeps, history, thin)
    return as_chain(history, work.walker_ids.copy(), state.blob_shape)


def as_chain(history: History, walker_ids: Array, blob_shape: tuple[int, ...] | None) -> Chain:
    blobs = _unflatten(history.blobs, blob_shape)
    positions, logdensities, accepted, _, move_indices = history
    return Chain(positions, logdensities, accepted, move_indices, walker_ids, blobs)


def _unflatten(blobs: Array, shape: tuple[int, ...] | None) -> Array | None:
    return None if shape is None else blobs.reshape(*blobs.shape[:-1], *shape)


def current_state(state: EnsembleState) -> CurrentState:
    """Read-only views, which the next `step`, `sample` or `synchronize` overwrites."""
    status, views = require_state(state).status.tolist(), state.views
    return CurrentState(
        views.positions,
        views.logdensities,
        views.accepted,
        views.walker_ids,
        views.attempts,
        views.acceptances,
        status[MOVE],
        status[SWEEP],
        _unflatten(views.blobs, state.blob_shape),
        views.candidates,
        views.candidate_logdensities,
        views.acceptance_probabilities,
    )


def snapshot(state: EnsembleState) -> CurrentState:
    """A copy of `current_state` that you own. To resume later, use `save` instead."""
    fields: tuple[Any, ...] = current_state(state)
    return CurrentState._make(part.copy() if hasattr(part, "copy") else part for part in fields)


def synchronize(
    state: EnsembleState, positions: Any, logdensities: Any, *, blobs: Any = None
) -> EnsembleState:
    """Copy in new positions with their log densities (and blobs, if the ensemble has them).

    It neither calls the density nor checks the rank; see `validate_positions`. IDs, the generator,
    the counts and the mixture's phase are kept. After an error here the state is unchanged.
    """
    work = require_state(state)
    _refuse_aliases(state, positions, logdensities, blobs)
    given = as_positions(positions, "positions")
    if given.shape != work.positions.shape:
        raise ArgumentError(
            f"positions must have the ensemble's shape {work.positions.shape}; got {given.shape}."
        )
    with np.errstate(over="ignore"):
        narrowed = as_positions(given.astype(work.positions.dtype), "positions, once in float32,")
    if (blobs is None) != (state.blob_shape is None):
        raise ArgumentError("Pass blobs if, and only if, the ensemble has them.")
    blobs = None if blobs is None else as_blobs(blobs, len(given))
    state.replace(narrowed, as_logdensities(logdensities, len(given)), blobs)
    return state


def _refuse_aliases(state: EnsembleState, *inputs: Any) -> None:
    parts = [part for given in inputs for part in (given if isinstance(given, list) else [given])]
    owned = {id(array) for array in state.work}
    if any(id(getattr(part, "base", None)) in owned for part in parts):
        raise ArgumentError(
            "synchronize was given arrays borrowed from this state. Pass copies, such as those of "
            "snapshot(state)."
        )
