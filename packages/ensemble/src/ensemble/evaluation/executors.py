"""Where the density is evaluated. The choice never changes a trajectory."""

from dataclasses import dataclass

from numpy.typing import DTypeLike

from ensemble.evaluation.evaluators import Evaluator, LogDensity, ThreadedEvaluator
from ensemble.evaluation.threads import usable_cores
from sequince.arrays.arguments import require_count
from sequince.errors import ArgumentError
from sequince.kernels import is_on_host
from sequince.model.batched import BatchedLogDensity
from sequince.model.pools import Pool, require_pool


@dataclass(frozen=True)
class SerialExecutor:
    """Evaluate one proposal after another. A Numba density runs inside the compiled loop.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.initialize(0, logdensity, start, executor=ensemble.SerialExecutor())
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """


@dataclass(frozen=True)
class ThreadedExecutor:
    """Share a group among threads, if timing the first groups of each move shows a gain.

    The density must allow concurrent calls, and gains only if it is a Numba function or releases
    the GIL. A batched density gets whole groups.

    Args:
        num_threads: By default, one for each core that the process may use.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> ensemble.initialize(0, logdensity, start, executor=ensemble.ThreadedExecutor(2))
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """

    num_threads: int | None = None

    def __post_init__(self) -> None:
        if self.num_threads is not None:
            self.__dict__["num_threads"] = require_count("num_threads", self.num_threads)


@dataclass(frozen=True)
class PoolExecutor:
    """Share a group among the workers of a pool.

    Args:
        pool: Anything with a `map` method: threads, processes, MPI or Dask. You close it.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> def logdensity(x):
        ...     return -0.5 * x @ x
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> with ThreadPoolExecutor(2) as pool:
        ...     ensemble.initialize(0, logdensity, start, executor=ensemble.PoolExecutor(pool))
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """

    pool: Pool

    def __post_init__(self) -> None:
        require_pool(self.pool)


@dataclass(frozen=True)
class KernelExecutor:
    """Run every stage on the device of the initial positions. It needs a `BatchedLogDensity`.

    Examples:
        >>> import numpy as np
        >>> import ensemble
        >>> start = np.random.default_rng(0).normal(size=(16, 2))
        >>> density = ensemble.BatchedLogDensity.from_vectorized(lambda x: -(x * x).sum(axis=1))
        >>> ensemble.initialize(0, density, start, executor=ensemble.KernelExecutor())
        EnsembleState(16 walkers, 2 coordinates, 0 sweeps)
    """


Executor = SerialExecutor | ThreadedExecutor | PoolExecutor | KernelExecutor


def choose_executor(executor: Executor | None, pool: Pool | None, like: object) -> Executor | None:
    """What `pool=` and `executor=` come to, for walkers on the device of `like`."""
    if pool is not None and executor is not None:
        raise ArgumentError("Pass pool or executor, not both: pool=p means PoolExecutor(p).")
    if pool is not None:
        return PoolExecutor(pool)
    return KernelExecutor() if executor is None and not is_on_host(like) else executor


def as_executor(executor: Executor | None, like: object) -> Executor:
    """The executor for walkers on the device of `like`."""
    executor = SerialExecutor() if executor is None else executor
    if not isinstance(executor, Executor):
        raise ArgumentError(
            "executor must be SerialExecutor(), ThreadedExecutor(), PoolExecutor(pool) or "
            f"KernelExecutor(); got {executor!r}."
        )
    if not is_on_host(like) and not isinstance(executor, KernelExecutor):
        raise ArgumentError("Positions on a GPU need executor=KernelExecutor().")
    return executor


def make_evaluator(
    executor: Executor, logdensity: LogDensity, has_blobs: bool, num_moves: int, dtype: DTypeLike
) -> Evaluator:
    """The evaluator by which `executor` calls this density, at points of type `dtype`."""
    if isinstance(executor, PoolExecutor):
        return Evaluator(logdensity, has_blobs, num_moves, executor.pool)
    if isinstance(logdensity, BatchedLogDensity):
        return Evaluator(logdensity, has_blobs, num_moves)
    if isinstance(executor, KernelExecutor):
        raise ArgumentError(
            "KernelExecutor needs a BatchedLogDensity. For a function of a batch, use "
            "BatchedLogDensity.from_vectorized(function)."
        )
    # Importing Numba takes half a second, which a pool's workers need not pay.
    from ensemble.evaluation.native import compile_rows

    native = None if has_blobs else compile_rows(logdensity, dtype)
    if isinstance(executor, ThreadedExecutor):
        num_threads = executor.num_threads or usable_cores()
        return ThreadedEvaluator(logdensity, has_blobs, num_moves, native, num_threads)
    evaluator = Evaluator(logdensity, has_blobs, num_moves)
    evaluator.addresses[:] = native.address if native else 0
    return evaluator
