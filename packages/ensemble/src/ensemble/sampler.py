"""Creating an ensemble, advancing it, and reading it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ensemble.arrays import (
    Array,
    Periodic,
    as_blobs,
    as_logdensities,
    as_periods,
    as_positions,
    as_walker_ids,
    into_range,
    require_full_rank,
)
from ensemble.engine.kernels.sweep import MOVE, NUM_PURPOSES, SWEEP
from ensemble.engine.workspace import allocate_history
from ensemble.evaluation.evaluators import LogDensity
from ensemble.evaluation.executors import Executor
from ensemble.generators import NUM_PARTS, CounterGenerator, as_generator, require_index
from ensemble.moves import Move, MoveMixture, StretchMove, as_mixture
from ensemble.results import Chain, as_chain, shaped_blobs
from ensemble.state import EnsembleState, Gradient, require_state
from sequince.arrays.arguments import require_count
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import Seed
from sequince.errors import ArgumentError
from sequince.model.evaluation import Evaluated
from sequince.model.runs import running
from sequince.statistics.names import as_names


class CurrentState(NamedTuple):
    """An ensemble of n walkers between sweeps, as `current_state` and `snapshot` return it.

    Attributes:
        positions: Shape (n, d).
        logdensities: Shape (n,).
        accepted: Shape (n,). Whether each walker moved in the latest sweep.
        walker_ids: Shape (n,).
        attempts: For each move, the number of proposals so far.
        acceptances: For each move, the number that were accepted.
        move_index: The move of the latest sweep; -1 before the first, and after `synchronize`.
        sweep_count: The number of sweeps so far.
        blobs: Shape (n, ...), or None.
        candidates: Shape (n, d). The latest proposals, accepted or not.
        candidate_logdensities: Shape (n,). The log density of each candidate.
        acceptance_probabilities: Shape (n,). The probability of accepting each candidate.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, logdensity, start)
        >>> ensemble.current_state(state)
        CurrentState(16 walkers, 2 coordinates, 0 sweeps)
    """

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


@running()
def initialize(
    rng: Seed | CounterGenerator,
    logdensity: LogDensity,
    initial: ArrayLike,
    *,
    move: Move | MoveMixture | None = None,
    executor: Executor | None = None,
    walker_ids: ArrayLike | None = None,
    logdensities: ArrayLike | None = None,
    blobs: bool | ArrayLike | None = False,
    periodic: Periodic | None = None,
    gradient: Gradient | None = None,
) -> EnsembleState:
    """Create an ensemble, to advance with `step` or `sample`.

    Args:
        rng: An integer, a NumPy `Generator`, `Philox(seed)` or `Threefry(seed)`.
        logdensity: A function from shape (d,) to a number, or a `BatchedLogDensity`.
        initial: Shape (walker, d). The walkers must span all d dimensions.
        move: A move or a mixture; by default, `StretchMove()`.
        executor: Where the density is evaluated; by default, `SerialExecutor()`.
        walker_ids: Distinct whole numbers, which select the walkers' random streams; by default,
            0, 1, 2 and so on.
        logdensities: Shape (walker,). The start's log densities, if you have them already.
        blobs: True if the density returns `(value, blob)`. Beside `logdensities`, pass the start's
            blobs instead, shape (walker, ...).
        periodic: The range of each coordinate whose ends meet, by index, as in `{0: (0, 360)}`.
        gradient: That of `logdensity`, for a `HamiltonianMove`. It takes what `logdensity` takes.

    Returns:
        A state that owns copies of these arrays, on the device of `initial`.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.initialize(0, lambda x: -0.5 * x @ x, start, move=ensemble.DEMove())
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """
    mixture = as_mixture(StretchMove() if move is None else move)
    positions = as_positions(initial, "initial")
    periods = as_periods(periodic, as_names(None, positions.shape[1]))
    positions = into_range(positions, periods)
    require_full_rank(positions, "initial")
    blobs = bool(blobs) if isinstance(blobs, np.bool_) else blobs
    has_blobs = blobs is not False and blobs is not None
    if has_blobs and (blobs is True) != (logdensities is None):
        raise ArgumentError("Pass blobs=True alone, or the start's blobs with its logdensities.")
    known = None
    if logdensities is not None:
        values = as_logdensities(logdensities, len(positions))
        known = Evaluated(values, as_blobs(blobs, len(positions)) if has_blobs else None)
    walkers = positions, as_walker_ids(walker_ids, len(positions)), known
    rng = as_generator(rng)
    start = initial, *walkers, None, periods, gradient
    return EnsembleState(rng, logdensity, has_blobs, mixture, executor, *start)


@running(continues=True)
def step(
    state: EnsembleState,
    nsweeps: int = 1,
    *,
    rng: Seed | CounterGenerator | None = None,
    proposal_index: int = 0,
) -> EnsembleState:
    """Advance an ensemble and keep no history.

    Args:
        state: The ensemble. An exception during a sweep makes it invalid.
        nsweeps: How many times to update every walker.
        rng: For a sampler that contains this one: make a single sweep with the draws at this
            address. A counter-based generator must be of the state's own type.
        proposal_index: Selects among disjoint streams of `rng`.

    Returns:
        The same state.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.step(ensemble.initialize(0, logdensity, start), 10)
        EnsembleState(16 walkers, 2 coordinates, 10 sweeps)
    """
    require_state(state)
    if type(nsweeps) is not int or nsweeps < 0:
        nsweeps = require_count("nsweeps", nsweeps, 0)
    if rng is None:
        if proposal_index != 0:
            raise ArgumentError("proposal_index selects streams of rng, so pass rng with it.")
        state.advance(nsweeps)
        return state
    if nsweeps != 1:
        raise ArgumentError(f"One address serves one sweep; got rng with nsweeps={nsweeps}.")
    index = require_index("proposal_index", proposal_index, NUM_PARTS // NUM_PURPOSES)
    if type(rng := as_generator(rng, type(state.rng))) is not type(state.rng):
        raise ArgumentError(
            f"rng must be a {type(state.rng).__name__}, as at initialization; got {rng!r}."
        )
    # No standalone sweep has the number -1, so the two kinds never share a draw.
    state.seek(rng, -1, index)
    state.advance(1)
    state.seek(state.rng, state.sweep_count)
    return state


@running(continues=True)
def sample(state: EnsembleState, nsweeps: int, *, thin: int = 1) -> Chain:
    """Advance an ensemble and record its sweeps.

    Args:
        state: The ensemble. An exception during a sweep makes it invalid.
        nsweeps: How many times to update every walker.
        thin: Keep every `thin`th sweep, counting from this call.

    Returns:
        A chain of `nsweeps // thin` sweeps, which owns its arrays.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, logdensity, start)
        >>> ensemble.sample(state, 100, thin=4).positions.shape
        (25, 16, 2)
    """
    work = require_state(state)
    nsweeps, thin = require_count("nsweeps", nsweeps, 0), require_count("thin", thin)
    history = allocate_history(work, nsweeps // thin)
    state.advance(nsweeps, history, thin)
    with state.device.active():
        return as_chain(history, work.walker_ids.copy(), state.blob_shape)


def current_state(state: EnsembleState) -> CurrentState:
    """Read an ensemble without copying it.

    Args:
        state: The ensemble.

    Returns:
        Read-only views, which the next `step`, `sample` or `synchronize` overwrites.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.step(ensemble.initialize(0, logdensity, start), 10)
        >>> ensemble.current_state(state).attempts
        array([160])
    """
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
        shaped_blobs(views.blobs, state.blob_shape),
        views.candidates,
        views.candidate_logdensities,
        views.acceptance_probabilities,
    )


def snapshot(state: EnsembleState) -> CurrentState:
    """Copy what `current_state` shows. To resume later, use `save` instead.

    Args:
        state: The ensemble.

    Returns:
        Arrays that you own.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, logdensity, start)
        >>> before = ensemble.snapshot(state)
        >>> _ = ensemble.step(state, 10)
        >>> np.array_equal(before.positions, start)
        True
    """
    views: tuple[Any, ...] = current_state(state)
    with state.device.active():
        return CurrentState._make(part.copy() if hasattr(part, "copy") else part for part in views)


def synchronize(
    state: EnsembleState,
    positions: ArrayLike,
    logdensities: ArrayLike,
    *,
    blobs: ArrayLike | None = None,
) -> EnsembleState:
    """Copy in walkers that were moved elsewhere.

    It neither calls the density nor checks the rank; see `validate_positions`. IDs, the generator,
    the counts and the mixture's phase are kept. After an error here the state is unchanged.

    Args:
        state: The ensemble.
        positions: Shape (walker, d), and not borrowed from `current_state`.
        logdensities: Shape (walker,), the log densities of `positions`.
        blobs: Shape (walker, ...), if the ensemble has blobs.

    Returns:
        The same state.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> state = ensemble.initialize(0, logdensity, start)
        >>> ensemble.synchronize(state, -start, [logdensity(x) for x in -start])
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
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
    given_blobs = None if blobs is None else as_blobs(blobs, len(given))
    narrowed = into_range(narrowed, to_numpy(work.periods))
    state.replace(narrowed, Evaluated(as_logdensities(logdensities, len(given)), given_blobs))
    return state


def _refuse_aliases(state: EnsembleState, *inputs: object) -> None:
    parts = [part for given in inputs for part in (given if isinstance(given, list) else [given])]
    owned = {id(array) for array in state.work}
    if any(id(getattr(part, "base", None)) in owned for part in parts):
        raise ArgumentError(
            "synchronize was given arrays borrowed from this state. Pass copies, such as those of "
            "snapshot(state)."
        )
