"""The state of one ensemble: what it owns, when it may be used, and its form as plain data."""

import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ensemble.engine.kernels.sweep import BLOCKS_PER_SWEEP, FAULT, MOVE, NUM_PURPOSES, SWEEP
from ensemble.engine.workspace import History, Workspace, allocate_history, allocate_workspace
from ensemble.errors import InvalidStateError
from ensemble.evaluation.evaluators import LogDensity, store
from ensemble.evaluation.executors import Executor, KernelExecutor, as_executor, make_evaluator
from ensemble.generators import CounterGenerator, rebuild_generator
from ensemble.moves import (
    AdaptiveCrankNicolsonMove,
    HamiltonianMove,
    MoveMixture,
    default_move,
    describe,
)
from sequince.arrays.backend import to_numpy
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, DensityError
from sequince.kernels import backend_for, is_on_host, read_only
from sequince.kernels.random import COUNTER
from sequince.model.evaluation import Evaluated
from sequince.model.gradients import ValueAndGradient, differentiate
from sequince.model.vectorizing import for_batches_of
from sequince.storage.journal import CallJournal
from sequince.storage.rechecking import keep_outside

if TYPE_CHECKING:
    from ensemble.engine.compiled import CompiledDriver
    from ensemble.engine.launched import LaunchDriver

Gradient: TypeAlias = Callable[[Any], Any]
"""From shape (d,) to (d,), or from (n, d) to (n, d) beside a density that takes batches."""

_FEWEST_DIMENSIONS_FOR_JAX_GRADIENT = 10
_FAILED = (
    "A sweep of this ensemble failed, and left only some walkers updated. Correct the cause, and "
    "initialize a fresh state."
)
_BUSY = "This ensemble is in the middle of a sweep. Use it from one thread, between sweeps."

# Files hold these under the public names that they have in `CurrentState`.
_SAVED_ARRAYS = (
    "positions",
    "logdensities",
    "blobs",
    "accepted",
    "candidates",
    "candidate_logdensities",
    "acceptance_probabilities",
    "walker_ids",
    "attempts",
    "acceptances",
)


class EnsembleState:
    """One ensemble, as `initialize` and `load` return it.

    Advance it with `step` or `sample`, and read it with `current_state` or `snapshot`.
    `copy.deepcopy` gives an independent ensemble that makes the same sweeps.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.initialize(0, logdensity, start)
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """

    def __init__(
        self,
        rng: CounterGenerator,
        logdensity: LogDensity,
        has_blobs: bool,
        mixture: MoveMixture | None,
        executor: Executor | None,
        like: object,
        positions: HostArray,
        walker_ids: HostArray,
        known: Evaluated | None = None,
        journal: CallJournal | None = None,
        periods: HostArray | None = None,
        gradient: Gradient | None = None,
        *,
        is_resumed: bool = False,
    ) -> None:
        # The state lives on the device of `like`. `known` saves evaluating `positions`.
        self.rng, self.executor, self.gradient = rng, as_executor(executor, like), gradient
        both = None
        if _wants_gradient(mixture, gradient, positions.shape[1], like):
            pool, check_at = getattr(executor, "pool", None), None if is_resumed else positions
            sized = logdensity if pool else for_batches_of(-(-len(positions) // 2), logdensity)
            options: dict[str, Any] = {"pool": pool, "blobs": has_blobs, "name": "logdensity"}
            both = differentiate(sized, gradient, check_at=check_at, **options)
            logdensity = logdensity if both is None else sized
        self.mixture = _choose_mixture(mixture, positions.shape, periods, both)
        table = self.mixture.table(*positions.shape)
        self.proposers = self.mixture.proposers(len(positions), positions.shape[1], both)
        self.evaluator = make_evaluator(
            self.executor, logdensity, has_blobs, len(table), positions.dtype
        )
        self.evaluator.journal = journal
        self.device = device = backend_for(like)
        values, blobs = self.evaluate(positions) if known is None else known
        if has_blobs and blobs is None:
            raise DensityError("blobs=True, but every initial walker is at -inf or has no blob.")
        self.blob_shape = None if blobs is None else blobs.shape[1:]
        blob_size = 0 if blobs is None else blobs[0].size
        work = allocate_workspace(
            device, positions, walker_ids, blob_size, table, rng.stream(), periods
        )
        self._work, self._unusable = work, ""
        self.views = Workspace(*map(read_only, work))
        self._no_history = allocate_history(work, 0)
        self.replace(positions, Evaluated(values, blobs))
        self.origin = zlib.crc32(positions.tobytes() + to_numpy(work.logdensities).tobytes())
        """Tells this ensemble from another with the same settings."""
        self.outside: HostArray | None = None
        """Some points of zero density, by which a resumed run can tell a changed support."""
        self._driver: CompiledDriver | LaunchDriver | None = None

    def _make_driver(self) -> "CompiledDriver | LaunchDriver":
        # Importing Numba takes half a second, which a pool's workers need not pay.
        from ensemble.engine.compiled import CompiledDriver
        from ensemble.engine.launched import LaunchDriver

        kind = LaunchDriver if isinstance(self.executor, KernelExecutor) else CompiledDriver
        return kind(self._work, self.proposers, self.mixture.period, self.evaluator)

    @property
    def work(self) -> Workspace:
        """The arrays, if no sweep has failed or is under way."""
        if self._unusable:
            raise InvalidStateError(self._unusable)
        return self._work

    @property
    def sweep_count(self) -> int:
        return int(to_numpy(self.work.status)[SWEEP])

    def write(self, **arrays: HostArray) -> None:
        """Copy host arrays into those of the workspace that have these names."""
        with self.device.active():
            for name, array in arrays.items():
                getattr(self.work, name)[...] = self.device.asarray(array)

    def use_journal(self, journal: CallJournal | None) -> None:
        """From now on call the density through `journal`, or directly."""
        if journal is not self.evaluator.journal:
            self.evaluator.journal, self._driver = journal, None

    def evaluate(self, positions: HostArray) -> Evaluated:
        """The log densities and blobs of host positions, on the host."""
        with self.device.active():
            points = self.device.asarray(positions) if self.evaluator.is_vectorized else positions
            values, blobs = self.evaluator.start(points)
        return Evaluated(to_numpy(values), None if blobs is None else to_numpy(blobs))

    def flatten(self, evaluated: Evaluated) -> tuple[HostArray, HostArray]:
        """New host arrays of the values, and of the blobs with a flat row for each."""
        size = len(evaluated.values)
        values, blobs = np.empty(size), np.empty((size, self._work.blobs.shape[1]))
        store(evaluated, values, blobs)
        return values, blobs

    def replace(self, positions: HostArray, evaluated: Evaluated) -> None:
        """Take new walkers from host arrays, and forget the last transition."""
        values, flat_blobs = self.flatten(evaluated)
        self.write(positions=positions, logdensities=values, blobs=flat_blobs)
        self.write(candidates=positions, candidate_logdensities=values)
        with self.device.active():
            self.work.accepted[...] = self.work.acceptance_probabilities[...] = 0
            self.work.status[MOVE] = -1
        if not (values < np.inf).all():
            self._refuse_bad_values("at the start")

    def reweight(self, weights: Sequence[float]) -> None:
        """Choose among the same moves by other weights. `mixture` keeps the first ones."""
        mixture = MoveMixture(self.mixture.moves, weights, schedule=self.mixture.schedule)
        self.write(moves=mixture.table(*self.work.positions.shape))
        # A driver may hold its own copy of the table.
        self._driver = None

    def seek(self, rng: CounterGenerator, sweep: int, proposal_index: int = 0) -> None:
        """Take the next sweep's draws from where those of sweep number `sweep` are in `rng`."""
        stream = rng.stream()
        stream[COUNTER] = sweep * BLOCKS_PER_SWEEP % 2**64
        stream[COUNTER + 3] = proposal_index * NUM_PURPOSES << 32
        self.write(stream=stream)

    def advance(
        self, nsweeps: int, history: History | None = None, thin: int = 1, done: int = 0
    ) -> None:
        """Make whole sweeps after the `done` that `history` has seen, and write every `thin`th."""
        work = self.work
        with self.device.active():
            # Compiling waits until now, so that a request that cannot work is refused before it.
            self._driver = self._driver or self._make_driver()
            self._unusable = _BUSY
            try:
                self._driver.advance(done, done + nsweeps, history or self._no_history, thin)
                if work.status[FAULT]:
                    self._refuse_bad_values(f"in sweep {int(work.status[SWEEP]) - 1}")
            except BaseException:
                self._unusable = _FAILED
                raise
        self._unusable = ""

    def _refuse_bad_values(self, when: str) -> None:
        work = self._work
        values = to_numpy(work.candidate_logdensities)
        if (usable := values < np.inf).all():
            return
        walker = int(np.argmin(usable))
        unfilled = " A batch function must fill every entry." * self.evaluator.density.is_batched
        raise DensityError(
            f"logdensity returned {values[walker]} for walker {to_numpy(work.walker_ids)[walker]} "
            f"{when}, at {to_numpy(work.candidates)[walker].tolist()}. A log density must be "
            f"finite, or -inf for zero probability.{unfilled}"
        )

    def export(self) -> dict[str, Any]:
        """A copy of all that this state is, but for its density and executor, as host data."""
        work = self.work
        arrays = {name: np.array(to_numpy(getattr(work, name))) for name in _SAVED_ARRAYS}
        self._collect_outside(arrays["positions"], arrays["logdensities"])
        return {
            "arrays": arrays,
            "outside": self.outside,
            "periods": np.array(to_numpy(work.periods)),
            "blob_shape": self.blob_shape,
            "sweep_count": self.sweep_count,
            "move_index": int(to_numpy(work.status)[MOVE]),
            "generator": self.rng.describe(),
            "mixture": describe(self.mixture),
            "origin": self.origin,
            "learned": [proposer.learned for proposer in self.proposers],
        }

    def _collect_outside(self, positions: HostArray, values: HostArray) -> None:
        met = to_numpy(self.work.out_of_support)
        met = met[~np.isnan(met[:, 0])]
        values = np.concatenate([values, np.full(len(met), -np.inf)])
        self.outside = keep_outside(self.outside, np.concatenate([positions, met]), values)
        with self.device.active():
            self.work.out_of_support[...] = np.nan

    def __reduce__(self) -> tuple[Any, ...]:
        # The driver holds views of the arrays, which a copy made field by field would cut loose.
        parts = self.evaluator.density.function, self.mixture, self.executor
        return restore_state, (self.export(), *parts, self.work.positions[:0], self.gradient)

    def __repr__(self) -> str:
        nwalkers, ndim = self._work.positions.shape
        condition = "invalid" if self._unusable else f"{self.sweep_count} sweeps"
        return f"EnsembleState({nwalkers} walkers, {ndim} coordinates, {condition})"


def _wants_gradient(
    mixture: MoveMixture | None, gradient: Gradient | None, ndim: int, like: object
) -> bool:
    if mixture is None:
        wanted = gradient is not None or ndim >= _FEWEST_DIMENSIONS_FOR_JAX_GRADIENT
    else:
        wanted = any(isinstance(move, HamiltonianMove) for move in mixture.moves)
    if gradient is not None and not is_on_host(like):
        raise ArgumentError("gradient= needs walkers in NumPy arrays; these are on a GPU.")
    if gradient is not None and not wanted:
        raise ArgumentError(
            "Only HamiltonianMove uses gradient=, and it is not among the moves, whether given or "
            "saved. Add it, or leave gradient out."
        )
    return wanted


def _choose_mixture(
    given: MoveMixture | None,
    shape: tuple[int, ...],
    periods: HostArray | None,
    gradient: ValueAndGradient | None,
) -> MoveMixture:
    is_periodic = periods is not None and len(periods) > 0
    if given is None:
        return default_move(*shape, adaptive=not is_periodic, gradient=gradient is not None)
    if is_periodic and any(isinstance(move, AdaptiveCrankNicolsonMove) for move in given.moves):
        raise ArgumentError(
            "AdaptiveCrankNicolsonMove takes no periodic coordinates. Use CrankNicolsonMove, or "
            "default_move(nwalkers, ndim, adaptive=False)."
        )
    return given


def restore_state(
    saved: dict[str, Any],
    logdensity: LogDensity,
    mixture: MoveMixture,
    executor: Executor | None,
    like: object,
    gradient: Gradient | None = None,
) -> EnsembleState:
    """The inverse of `EnsembleState.export`, on the device of `like`."""
    arrays, shape = saved["arrays"], saved["blob_shape"]
    blobs = None if shape is None else arrays["blobs"].reshape(len(arrays["blobs"]), *shape)
    rng = rebuild_generator(saved["generator"])
    walkers = arrays["positions"], arrays["walker_ids"], Evaluated(arrays["logdensities"], blobs)
    state = EnsembleState(
        rng,
        logdensity,
        shape is not None,
        mixture,
        executor,
        like,
        *walkers,
        periods=saved["periods"],
        gradient=gradient,
        is_resumed=True,
    )
    for proposer, learned in zip(state.proposers, saved.get("learned", ()), strict=False):
        proposer.learned = learned
    status = np.array(to_numpy(state.work.status))
    status[SWEEP], status[MOVE] = saved["sweep_count"], saved["move_index"]
    state.write(**arrays, status=status)
    state.seek(rng, saved["sweep_count"])
    state.origin, state.outside = saved["origin"], saved["outside"]
    return state


def require_state(state: object) -> Workspace:
    if not isinstance(state, EnsembleState):
        raise ArgumentError(
            f"state must come from ensemble.initialize; got {type(state).__name__}."
        )
    return state.work
