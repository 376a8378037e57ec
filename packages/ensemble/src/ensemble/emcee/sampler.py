"""The class that scripts for emcee make."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ensemble.arrays import as_logdensities, as_positions, require_full_rank
from ensemble.emcee.backends import Backend, Getters
from ensemble.emcee.chain import Chain
from ensemble.emcee.density import LogProbability, as_indices, require_same_blobs, split_results
from ensemble.emcee.moves import StretchMove, as_mixture
from ensemble.emcee.state import RandomState, State, after_sweeps
from sequince.arrays.arguments import require_callable, require_count
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, DensityError, ReliabilityWarning, SequinceWarning
from sequince.model.batched import BatchedLogDensity
from sequince.model.pools import Pool, Workers
from sequince.model.runs import running

_SECONDS_PER_BLOCK = 0.05
_IGNORED = "a", "postargs", "threads", "live_dangerously", "runtime_sortingfn"


class OldInterfaceWarning(SequinceWarning, DeprecationWarning):
    """A script uses a name of emcee 2, which emcee 3 deprecates."""


def _warn_of_old(name: str, advice: str, stacklevel: int = 3) -> None:
    warnings.warn(f"{name} is from emcee 2: {advice}.", OldInterfaceWarning, stacklevel=stacklevel)


def _old_attribute(getter: str, *, by_walker: bool = False, **options: bool) -> property:
    def get(sampler: "EnsembleSampler") -> Any:
        _warn_of_old("This attribute", f"call {getter}")
        rows = getattr(sampler, getter)(**options)
        return rows.swapaxes(0, 1) if by_walker else rows

    return property(get, doc=f"emcee 2's form of `{getter}`.")


class EnsembleSampler(Getters):
    """A sampler with the interface of emcee 3's, on this library's engine and default moves.

    Its seed is NumPy's global state when it is made, so `np.random.seed` makes a script repeat.

    Args:
        nwalkers: The number of walkers, at least 2 `ndim`.
        ndim: The number of coordinates.
        log_prob_fn: Returns the log density of a point of shape (d,), and then any blobs. It gets
            a copy of the point, which it may edit.
        pool: Anything with a `map` method, whose workers share the calls. Unused with `vectorize`.
        moves: A move, a list of them, or a list of pairs of a move and its weight: from `ensemble`,
            `ensemble.emcee.moves` or emcee. By default, `default_move` with the warm-up of `run`.
        args: Further arguments for `log_prob_fn`.
        kwargs: Keyword arguments for it.
        backend: Where steps are kept: from `ensemble.backends`, or emcee's. By default, in memory.
        vectorize: `log_prob_fn` takes shape (n, d), and returns a result for each row.
        blobs_dtype: The blobs' type, which may be structured. By default it follows the blobs.
        parameter_names: A name for each coordinate, or a dict of indices or lists of them.
            `log_prob_fn` then takes a dict.
        **old: emcee 2's options, which are ignored as in emcee 3.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> np.random.seed(0)
        >>> def log_prob(x, mean):
        ...     return -np.sum((x - mean) ** 2)
        >>> sampler = ensemble.EnsembleSampler(16, 2, log_prob, args=[3])
        >>> sampler.run_mcmc(np.random.randn(16, 2), 1000)
        State(16 walkers, 2 coordinates)
        >>> sampler.get_chain(discard=200, flat=True).mean(axis=0).round(1)
        array([3., 3.])
    """

    def __init__(
        self,
        nwalkers: int,
        ndim: int,
        log_prob_fn: Callable[..., Any],
        pool: Pool | None = None,
        moves: Any = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        backend: Any = None,
        vectorize: bool = False,
        blobs_dtype: DTypeLike | None = None,
        parameter_names: Sequence[str] | Mapping[str, Any] | None = None,
        **old: object,
    ) -> None:
        for name in old:
            if name not in _IGNORED:
                raise TypeError(f"EnsembleSampler has no argument {name!r}.")
            _warn_of_old(name, "it has no effect")
        require_callable("log_prob_fn", log_prob_fn)
        self.nwalkers, self.ndim = require_count("nwalkers", nwalkers), require_count("ndim", ndim)
        self.params_are_named = parameter_names is not None
        self.parameter_names = as_indices(parameter_names, ndim) if self.params_are_named else None
        extras = () if args is None else args, kwargs or {}
        self.log_prob_fn = LogProbability(log_prob_fn, *extras, self.parameter_names)
        self.vectorize = vectorize or isinstance(log_prob_fn, BatchedLogDensity)
        self.pool, self.blobs_dtype = pool, blobs_dtype
        # DE, one of the default moves, needs four walkers.
        self._moves = StretchMove() if moves is None and nwalkers < 4 else moves
        self._chain: Chain | None = None
        self._workers: tuple[Pool, Workers] | None = None
        self._latest: State | None = None
        self._random_state = after_sweeps(tuple(np.random.get_state()), 0)  # noqa: NPY002
        self.backend: Any = Backend() if backend is None else backend
        if not self.backend.initialized:
            self.reset()
        elif tuple(self.backend.shape) != (nwalkers, ndim):
            raise ArgumentError(
                f"backend holds walkers of shape {self.backend.shape}, not {(nwalkers, ndim)}. "
                "Give it another file or name, or delete its steps with backend.reset."
            )
        elif self.backend.iteration:
            self._latest = State(self.backend.get_last_sample())
            self.random_state = self._latest.random_state

    @property
    def random_state(self) -> RandomState:
        """A state as NumPy's `get_state` gives. Setting it to anything else has no effect."""
        return self._random_state

    @random_state.setter
    def random_state(self, state: Any) -> None:
        with suppress(TypeError, ValueError, IndexError, KeyError):
            (checked := np.random.RandomState(0)).set_state(state)
            self._random_state = tuple(checked.get_state())

    @property
    def iteration(self) -> int:
        """The number of stored steps."""
        return int(self.backend.iteration)

    @property
    def acceptance_fraction(self) -> HostArray:
        """Shape (walker,). The share of stored steps in which each walker's proposal was taken."""
        return self.backend.accepted / self.iteration

    def reset(self) -> None:
        """Delete the stored steps. The walkers stay where they are."""
        self.backend.reset(self.nwalkers, self.ndim)

    def get_value(self, name: str, flat: bool = False, thin: int = 1, discard: int = 0) -> Any:
        """The stored "chain", "log_prob" or "blobs": every `thin`th step after the first `discard`,
        and with `flat` on one axis with the walkers."""
        return self.backend.get_value(name, flat=flat, thin=thin, discard=discard)

    def get_last_sample(self) -> State:
        """The latest stored step."""
        return State(self.backend.get_last_sample())

    chain = _old_attribute("get_chain", by_walker=True)
    flatchain = _old_attribute("get_chain", flat=True)
    lnprobability = _old_attribute("get_log_prob", by_walker=True)
    flatlnprobability = _old_attribute("get_log_prob", flat=True)
    blobs = _old_attribute("get_blobs")
    flatblobs = _old_attribute("get_blobs", flat=True)
    acor = _old_attribute("get_autocorr_time")

    def compute_log_prob(self, coords: ArrayLike) -> tuple[HostArray, HostArray | None]:
        """The log densities of `coords`, shape (n, d), and their blobs or None."""
        # Workers keep the function that they were sent, and its data may have changed since.
        self._workers, points = None, as_positions(coords, "coords")
        values, blobs = self._evaluate(points)
        if not (usable := values < np.inf).all():
            raise DensityError(
                f"log_prob_fn returned {values[~usable][0]} at {points[~usable][0].tolist()}. "
                "A log density must be finite, or -inf for zero probability."
            )
        return values, blobs

    def _evaluate(self, points: HostArray) -> tuple[HostArray, HostArray | None]:
        if self.vectorize:
            results = self.log_prob_fn.of_batch(points)
        elif self.pool is None:
            results = self.log_prob_fn.of_each(points)
        else:
            if self._workers is None or self._workers[0] is not self.pool:
                self._workers = self.pool, Workers(self.log_prob_fn.of_each, self.pool)
            results = [result for part in self._workers[1].share(points) for result in part]
        values, blobs = split_results(results, self.blobs_dtype)
        if len(values) != len(points):
            raise DensityError(f"log_prob_fn gave {len(values)} results for {len(points)} points.")
        return values, blobs

    @running()
    def run_mcmc(self, initial_state: Any, nsteps: int, **options: Any) -> State | None:
        """Make and store `nsteps` steps, and return the last.

        Args:
            initial_state: Positions of shape (walker, d), a `State`, or None to carry on.
            nsteps: The number of steps.
            **options: Those of `sample`.
        """
        if initial_state is None and (initial_state := self._latest) is None:
            raise ArgumentError("initial_state=None carries on, but there is no earlier step.")
        last = None
        for last in self._steps(True, initial_state, iterations=nsteps, **options):  # noqa: B007
            pass
        if last is not None and (lost := np.isinf(last.log_prob).sum()):
            doubt = f"{lost} of the walkers are still where log_prob_fn is -inf."
            warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
        return last

    def sample(self, initial_state: Any, *old: Any, **options: Any) -> Iterator[State]:
        """Make steps one at a time, and yield the `State` after each.

        Args:
            initial_state: Positions of shape (walker, d), or a `State`.
            *old: emcee 2's `log_prob0`, `rstate0` and `blobs0`, which a `State` replaces.
            **options: `iterations=1`, or None to go on for ever without storing; `thin_by=1`, the
                sweeps in a step; `store=True`; `progress=False`, with tqdm's `progress_kwargs`;
                `skip_initial_state_check=False`, to allow walkers that lie in a plane; and `tune`,
                which is ignored.
        """
        return self._steps(False, initial_state, *old, **options)

    def _steps(
        self,
        in_blocks: bool,
        initial_state: Any,
        log_prob0: Any = None,
        rstate0: Any = None,
        blobs0: Any = None,
        iterations: int | None = 1,
        tune: bool = False,
        skip_initial_state_check: bool = False,
        thin_by: int = 1,
        thin: int | None = None,
        store: bool = True,
        progress: bool | str = False,
        progress_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[State]:
        from tqdm import auto, tqdm

        if iterations is None and store:
            raise ArgumentError("iterations=None goes on for ever, so it needs store=False.")
        total = np.inf if iterations is None else require_count("iterations", int(iterations), 0)
        sweeps, every = require_count("thin_by", int(thin_by)), 1
        if thin is not None:
            _warn_of_old("thin", "pass thin_by, and fewer steps", 4)
            sweeps, every, in_blocks = 1, require_count("thin", int(thin)), False
        start = State(initial_state, copy=True)
        for name, value in ("log_prob", log_prob0), ("random_state", rstate0), ("blobs", blobs0):
            if value is not None:
                _warn_of_old(f"A separate {name}", "pass a State", 4)
                setattr(start, name, value)
        chain = self._chain_from(start, skip_initial_state_check, store)
        options = {"total": total * sweeps, "disable": not progress, **(progress_kwargs or {})}
        done, size = 0, 1
        with (auto.tqdm if progress == "notebook" else tqdm)(**options) as bar:
            try:
                while done < total:
                    count, started = int(min(size, total - done)), time.perf_counter()
                    done, self._chain = done + count, None
                    chain.advance(
                        count, sweeps, self._store if store and done % every == 0 else None
                    )
                    self._chain, self._latest = chain, chain.snapshot()
                    self._random_state = self._latest.random_state
                    bar.update(count * sweeps)
                    if in_blocks:
                        seconds_each = max(time.perf_counter() - started, 1e-9) / count
                        size = max(1, min(8 * size, int(_SECONDS_PER_BLOCK / seconds_each)))
                    yield self._latest
            finally:
                getattr(self.backend, "flush", lambda: None)()
                if self._chain is None and store and self.iteration:
                    self._latest = self.get_last_sample()

    def _chain_from(self, start: State, skip_check: bool, store: bool) -> Chain:
        start.coords = as_positions(start.coords, "initial_state").astype(float)
        if start.coords.shape != (shape := (self.nwalkers, self.ndim)):
            raise ArgumentError(f"initial_state must have shape {shape}; got {start.coords.shape}.")
        if start.log_prob is None:
            start.log_prob, start.blobs = self.compute_log_prob(start.coords)
        start.log_prob = as_logdensities(start.log_prob, self.nwalkers)
        start.blobs = None if start.blobs is None else np.asarray(start.blobs)
        self.random_state = start.random_state
        start.random_state = self.random_state
        if store and self.iteration:
            stored = self.get_blobs(discard=self.iteration - 1)
            require_same_blobs(start.blobs, None if stored is None else stored[0], "stored steps")
        if self._chain is not None and self._chain.is_at(start):
            return self._chain
        if not skip_check:
            require_full_rank(start.coords, "initial_state")
        mixture = None if self._moves is None else as_mixture(self._moves, self.ndim)
        return Chain(self._evaluate, start, mixture)

    def _store(self, steps: dict[str, Any], accepted: HostArray, random_state: RandomState) -> None:
        if hasattr(self.backend, "append"):
            self.backend.append(steps, accepted, random_state)
            return
        # emcee's own back ends take one step at a time.
        blobs = steps.get("blobs", [None] * len(accepted))
        self.backend.grow(len(accepted), blobs[0])
        for *step, moved in zip(steps["chain"], steps["log_prob"], blobs, accepted, strict=True):
            self.backend.save_step(State(step[0], step[1], step[2], random_state), moved)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pool": None, "_workers": None, "_chain": None}


def walkers_independent(coords: ArrayLike) -> bool:
    """Whether walkers of shape (walker, d) are finite and span all d dimensions."""
    try:
        require_full_rank(as_positions(coords, "coords"), "coords")
    except ArgumentError:
        return False
    return True
