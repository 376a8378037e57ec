"""One unbroken run of the engine, for `EnsembleSampler`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ensemble.emcee.density import require_same_blobs
from ensemble.emcee.state import RandomState, State, after_sweeps, stream_of
from ensemble.engine.kernels.sweep import SWEEP
from ensemble.engine.workspace import History, allocate_history
from ensemble.moves import MoveMixture
from ensemble.state import EnsembleState
from ensemble.warm_up import WarmUp
from sequince.arrays.types import HostArray
from sequince.model.batched import BatchedLogDensity
from sequince.model.evaluation import Evaluated

Evaluate: TypeAlias = Callable[[HostArray], tuple[HostArray, HostArray | None]]
Store: TypeAlias = Callable[[dict[str, HostArray], HostArray, RandomState], object]
"""Takes some steps by name, which walkers moved in each, and the random state after them."""


class Chain:
    """An ensemble with its warm-up.

    The engine keeps only numbers. So blobs wait here, and a walker carries the number of its own.
    """

    def __init__(self, evaluate: Evaluate, start: State, mixture: MoveMixture | None) -> None:
        self._evaluate, self._random_state = evaluate, start.random_state
        rng, self._first_sweep = stream_of(start.random_state)
        self._blobs = [] if start.blobs is None else [start.blobs]
        self._num_blobs = size = len(start.coords)
        known = Evaluated(start.log_prob, np.arange(size, dtype=float) if self._blobs else None)
        density = BatchedLogDensity.from_vectorized(self._density)
        walkers = start.coords, start.coords, np.arange(size), known
        self._state = EnsembleState(rng, density, bool(self._blobs), mixture, None, *walkers)
        self._state.seek(rng, self._first_sweep)
        self._warm_up = WarmUp() if mixture is None else None
        self.sweeps = 0

    def _density(self, points: HostArray) -> Any:
        values, blobs = self._evaluate(points)
        if not values.max() > -np.inf:
            return values
        require_same_blobs(blobs, self._blobs[0] if self._blobs else None, "walkers")
        if blobs is None:
            return values
        self._blobs.append(blobs)
        self._num_blobs += len(blobs)
        return values, np.arange(self._num_blobs - len(blobs), self._num_blobs, dtype=float)

    def advance(self, nsteps: int, thin: int, store: Store | None) -> None:
        """Make `nsteps` times `thin` sweeps. If that fails, the finished steps are stored first."""
        state, first = self._state, self.sweeps
        history, stop = allocate_history(state.work, nsteps if store else 0), first + nsteps * thin
        try:
            while self.sweeps < stop:
                count = stop - self.sweeps
                if self._warm_up is not None:
                    if self.sweeps == self._warm_up.next_check:
                        self._warm_up.check(state)
                    count = min(count, self._warm_up.next_check - self.sweeps)
                state.advance(count, history, thin, self.sweeps - first)
                self.sweeps += count
        except BaseException:
            self.sweeps = max(self.sweeps, int(state.views.status[SWEEP]) - 1)
            raise
        finally:
            done = min((self.sweeps - first) // thin, len(history.positions))
            if store and done:
                rows = History(*(array[:done] for array in history))
                steps = {"chain": rows.positions, "log_prob": rows.logdensities}
                if self._blobs:
                    steps["blobs"] = self._blobs_of(rows.blobs)
                store(steps, rows.accepted, self._random_at(first + done * thin))
        if self._blobs:
            self._blobs, self._num_blobs = [self._blobs_of(state.work.blobs)], len(state.work.blobs)
            state.work.blobs[:, 0] = np.arange(self._num_blobs)

    def _blobs_of(self, numbers: HostArray) -> HostArray:
        if self._blobs[1:]:
            self._blobs = [np.concatenate(self._blobs)]
        return self._blobs[0][numbers[..., 0].astype(int)]

    def _random_at(self, sweeps: int) -> RandomState:
        return after_sweeps(self._random_state, self._first_sweep + sweeps)

    def snapshot(self) -> State:
        work = self._state.work
        blobs = self._blobs[0].copy() if self._blobs else None
        return State(
            work.positions.copy(), work.logdensities.copy(), blobs, self._random_at(self.sweeps)
        )

    def is_at(self, start: State) -> bool:
        """Whether `start` is where this chain stands, so that it may go on with what it learnt."""
        now = self.snapshot()
        return (
            np.array_equal(now.coords, start.coords)
            and np.array_equal(now.log_prob, start.log_prob)
            and stream_of(now.random_state) == stream_of(start.random_state)
        )
