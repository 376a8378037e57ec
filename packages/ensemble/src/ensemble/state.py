"""The state of one ensemble: what it owns, and when it may be used."""

import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ensemble.engine.kernels.sweep import FAULT, FITTED, MOVE, SWEEP
from ensemble.engine.workspace import History, Workspace, allocate_history, allocate_workspace
from ensemble.errors import InvalidStateError
from ensemble.evaluation.densities import WROTE_TO_ARGUMENT, Evaluated, blob_shape_of, store
from ensemble.evaluation.executors import Evaluator, Executor, KernelExecutor
from ensemble.generators import CounterGenerator
from ensemble.moves import MoveMixture
from sequince.arrays import backend
from sequince.arrays.backend import Array, to_numpy
from sequince.errors import ArgumentError, DensityError
from sequince.kernels import Backend, read_only

if TYPE_CHECKING:
    from ensemble.engine.compiled import CompiledDriver
    from ensemble.engine.launched import LaunchDriver

_FAILED = (
    "A sweep of this ensemble failed, and left only some walkers updated. Correct the cause, and "
    "initialize a fresh state."
)
_BUSY = "This ensemble is in the middle of a sweep. Use it from one thread, between sweeps."


class EnsembleState:
    """One ensemble, as `initialize` returns it. Read it with `current_state` or `snapshot`."""

    def __init__(
        self,
        rng: CounterGenerator,
        evaluator: Evaluator,
        mixture: MoveMixture,
        executor: Executor,
        device: Backend,
        positions: Array,
        walker_ids: Array,
        known: tuple[Array, Array] | None,
    ) -> None:
        """The arrays are on the host. `known` holds the log densities and blobs, if given."""
        table = mixture.table(*positions.shape)
        self.rng, self.evaluator, self.mixture = rng, evaluator, mixture
        self.executor, self.device = executor, device
        values, blobs = self.evaluate(positions) if known is None else known
        self.blob_shape = blob_shape_of(blobs) if evaluator.density.has_blobs else None
        blob_size = 0 if self.blob_shape is None else math.prod(self.blob_shape)
        fitted = any(move.kind == FITTED for move in mixture.moves)
        work = allocate_workspace(
            device, positions, walker_ids, blob_size, table, rng.stream(), fitted
        )
        self._work, self._unusable = work, ""
        self.views = Workspace(*map(read_only, work))
        self._no_history = allocate_history(device, work, 0)
        self.replace(positions, values, blobs)
        self.origin = zlib.crc32(positions.tobytes() + to_numpy(work.logdensities).tobytes())
        """Tells this ensemble from another with the same settings."""
        self._driver: CompiledDriver | LaunchDriver | None = None

    def _make_driver(self) -> "CompiledDriver | LaunchDriver":
        # Importing Numba takes half a second, which a pool's workers need not pay.
        from ensemble.engine.compiled import CompiledDriver
        from ensemble.engine.launched import LaunchDriver

        if isinstance(self.executor, KernelExecutor):
            return LaunchDriver(self.device, self._work, self.mixture, self.evaluator)
        return CompiledDriver(self._work, self.mixture, self.evaluator, self._no_history)

    @property
    def work(self) -> Workspace:
        """The arrays, if no sweep has failed or is under way."""
        if self._unusable:
            raise InvalidStateError(self._unusable)
        return self._work

    def evaluate(self, positions: Array) -> Evaluated:
        """The log densities and blobs of host positions, on the host."""
        vectorized = self.evaluator.density.vectorized
        try:
            values, blobs = self.evaluator.start(
                self.device.asarray(positions) if vectorized else positions
            )
        except ValueError as error:
            self._explain_read_only(error)
            raise
        if not vectorized:
            return np.array(values, float), blobs
        return to_numpy(values), to_numpy(blobs) if backend.is_array(blobs) else blobs

    def flatten(self, evaluated: Evaluated) -> tuple[Array, Array]:
        """New host arrays of the values, and of the blobs with a row for each."""
        size = len(evaluated[0])
        values, blobs = np.empty(size), np.empty((size, self._work.blobs.shape[1]))
        store(evaluated, values, blobs)
        return values, blobs

    def replace(self, positions: Array, logdensities: Array, blobs: Any) -> None:
        """Take new walkers from host arrays, and forget the last transition."""
        work = self.work
        values, flat_blobs = self.flatten((logdensities, blobs))
        work.positions[...] = work.candidates[...] = self.device.asarray(positions)
        work.logdensities[...] = work.candidate_logdensities[...] = self.device.asarray(values)
        work.blobs[...] = self.device.asarray(flat_blobs)
        work.accepted[...] = work.acceptance_probabilities[...] = 0
        work.status[MOVE] = -1
        if not (values < np.inf).all():
            self._refuse_bad_values("at the start")

    def reweight(self, weights: Sequence[float]) -> None:
        """Choose among the same moves by other weights. `mixture` keeps the first ones."""
        mixture = MoveMixture(self.mixture.moves, weights, schedule=self.mixture.schedule)
        self.work.moves[...] = self.device.asarray(mixture.table(*self.work.positions.shape))
        # A driver may hold its own copy of the table.
        self._driver = None

    def advance(self, nsweeps: int, history: History | None = None, thin: int = 1) -> None:
        """Make whole sweeps, and write every `thin`th to `history`."""
        work = self.work
        # Compiling waits until now, so that a request that cannot work is refused before it.
        self._driver = self._driver or self._make_driver()
        self._unusable = _BUSY
        try:
            self._driver.advance(nsweeps, history or self._no_history, thin)
            if work.status[FAULT]:
                self._refuse_bad_values(f"in sweep {int(work.status[SWEEP]) - 1}")
        except BaseException as error:
            self._unusable = _FAILED
            self._explain_read_only(error)
            raise
        self._unusable = ""

    def _explain_read_only(self, error: BaseException) -> None:
        is_numpy_refusal = type(error) is ValueError and "read-only" in str(error)
        if is_numpy_refusal and self.evaluator.density.batched:
            raise DensityError(WROTE_TO_ARGUMENT) from error

    def _refuse_bad_values(self, when: str) -> None:
        work = self._work
        values = to_numpy(work.candidate_logdensities)
        if (usable := values < np.inf).all():
            return
        walker = int(np.argmin(usable))
        unfilled = " A batch function must fill every entry." * self.evaluator.density.batched
        raise DensityError(
            f"logdensity returned {values[walker]} for walker {int(work.walker_ids[walker])} "
            f"{when}, at {work.candidates[walker].tolist()}. A log density must be finite, or -inf "
            f"for zero probability.{unfilled}"
        )

    def __reduce__(self) -> Any:
        # The driver holds views of the arrays, which a copy made field by field would cut loose.
        from ensemble.storage.checkpoints import export_state, restore_state

        parts = self.evaluator.density.logdensity, self.mixture, self.executor
        like = self.work.positions[:0]
        return restore_state, (export_state(self), *parts, like)

    def __repr__(self) -> str:
        nwalkers, ndim = self._work.positions.shape
        condition = "invalid" if self._unusable else f"{int(self._work.status[SWEEP])} sweeps"
        return f"EnsembleState({nwalkers} walkers, {ndim} coordinates, {condition})"


def require_state(state: Any) -> Workspace:
    if not isinstance(state, EnsembleState):
        raise ArgumentError(
            f"state must come from ensemble.initialize; got {type(state).__name__}."
        )
    return state.work
