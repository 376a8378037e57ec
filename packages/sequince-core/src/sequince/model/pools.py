"""Sharing the calls of one function among the workers of a pool."""

import itertools
import math
import multiprocessing.pool
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from functools import cached_property
from typing import Any, Protocol

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, WorkerError
from sequince.model import forks, tasks
from sequince.model.tasks import Reply, Task

_SECONDS_PER_TASK = 0.02
_SECONDS_TO_SEND = 1e-4
"""About what a task costs the calling process, on the quickest pools."""
_SECONDS_PER_ROUND = 15.0
_SECONDS_BETWEEN_ROLL_CALLS = 0.5
_DELIVERIES = 2


class Pool(Protocol):
    """Anything with a `map` that returns results, or futures of them, in order."""

    def map(self, function: Callable[[Any], Any], tasks: Any, /) -> Iterable[Any]: ...


def require_pool(pool: Any) -> None:
    """Refuse what is not a `Pool`."""
    if not callable(getattr(pool, "map", None)):
        raise ArgumentError(
            f"pool must have a map method, as concurrent.futures executors and "
            f"multiprocessing pools do; got {pool!r}."
        )


class Workers:
    """A pool, and a function that is sent to each of its workers once.

    Tasks carry only a token. A worker that does not know the token says so; the function is then
    delivered, and the task sent again. Threads find the original, so nothing is pickled for them.

    Args:
        function: It takes a slice of the items that `share` is given.
        pool: It stays the caller's to close.
    """

    def __init__(self, function: Callable[[Any], Any], pool: Pool) -> None:
        require_pool(pool)
        self.function, self._pool = function, pool
        self._token, self._numbers = uuid.uuid4().hex, itertools.count()
        self._seen: set[tuple[str, int, int]] = set()
        self._seconds_each, self._counted = math.inf, -1
        self._blocks = not isinstance(pool, Executor | multiprocessing.pool.Pool)
        # The globals that an initializer sets exist only in the workers.
        options = getattr(pool, "_options", {})  # mpi4py's
        self._is_initialized = bool(getattr(pool, "_initializer", options.get("initializer")))
        tasks.made_here[self._token] = self

    def share(self, items: list[Any] | HostArray) -> Iterator[Any]:
        """The function's results for consecutive slices of `items`, each as soon as it is ready."""
        while size := len(items):
            workers = max(len(self._seen), 2)
            if self._blocks:
                # A map that returns nothing until all is done gets a short round of work at a time.
                # While new workers keep turning up, it gets enough to find more.
                each = int(min(_SECONDS_PER_ROUND / max(self._seconds_each, 1e-9), size))
                size = min(size, workers * max(each, 2 if len(self._seen) > self._counted else 1))
                self._counted = len(self._seen)
            # Cheap items travel together, or the cost of a task would swamp them. Tasks come in
            # whole rounds of the workers seen so far, so that none of them stands idle.
            rounds = min(size * self._seconds_each / (_SECONDS_PER_TASK * workers), size)
            count = min(size, max(math.ceil(rounds), 1) * workers)
            # With k tasks a batch takes k sendings and a kth of its work, so more would be slower.
            best = math.sqrt(size * self._seconds_each / _SECONDS_TO_SEND)
            count = max(round(min(count, best)), 1)
            chunks = [items[k * size // count : (k + 1) * size // count] for k in range(count)]
            seconds = 0.0
            for reply in self._replies(chunks):
                seconds += reply.seconds
                yield reply.result
            # One batch may be quick only because it was all outside the support.
            earlier = self._seconds_each / 4 if self._seconds_each < math.inf else 0.0
            self._seconds_each, items = max(seconds / size, earlier), items[size:]

    def _replies(self, chunks: list[Any], attempt: int = 0) -> Iterator[Reply]:
        # A pool cannot be told which worker gets a task. If deliveries keep missing one, as when
        # workers are replaced after each task, the function goes with the work itself.
        replies = self._send(chunks, self._parcel if attempt > _DELIVERIES else None)
        for index, reply in enumerate(replies):
            if reply.knows_function:
                yield reply
                continue
            rest = list(zip(chunks[index:], [reply, *replies], strict=True))
            refused = [chunk for chunk, reply in rest if not reply.knows_function]
            self._deliver(min(len({worker[:2] for worker in self._seen}), len(refused)))
            retried = self._replies(refused, attempt + 1)
            yield from (reply if reply.knows_function else next(retried) for _, reply in rest)

    def _deliver(self, count: int) -> None:
        replies = list(self._send([()] * count, self._parcel))
        if not all(reply.knows_function for reply in replies):
            # The workers have no function of that name, as when it comes from a notebook.
            self._parcel = tasks.pack(self.function, self._is_initialized, by_name=False)

    @cached_property
    def _parcel(self) -> tasks.Parcel:
        return tasks.pack(self.function, self._is_initialized, by_name=self._is_initialized)

    def _send(self, chunks: list[Any], parcel: tasks.Parcel | None) -> Iterator[Reply]:
        work = [Task(self._token, next(self._numbers), chunk, parcel) for chunk in chunks]
        pool = self._pool
        try:
            is_watched = isinstance(pool, multiprocessing.pool.Pool)
            for reply in _watch(pool, work) if is_watched else pool.map(tasks.run, work):
                if hasattr(reply, "done"):
                    reply, self._blocks = reply.result(), False
                self._seen.add(reply.worker)
                yield reply
        except (BrokenExecutor, WorkerError) as error:
            if forks.has_jax_started():
                error.add_note(f"One possible cause: {forks.EXPLANATION}")
            raise


def _watch(pool: Any, work: list[Task]) -> Iterator[Reply]:
    """`multiprocessing.Pool` replaces a worker that dies, and waits for its task for ever."""
    processes = {process for process in pool._pool if process.exitcode is None}
    # With maxtasksperchild, workers also end in good order.
    healthy = (None, 0) if pool._maxtasksperchild else (None,)
    replies = pool.imap(tasks.run, work)
    for _ in work:
        while True:
            processes.update(pool._pool)
            try:
                reply = replies.next(_SECONDS_BETWEEN_ROLL_CALLS)
                break
            except multiprocessing.TimeoutError:
                for code in {process.exitcode for process in processes}.difference(healthy):
                    raise WorkerError(
                        f"A worker of the pool died, with exit code {code}. The density may have "
                        "crashed, called exit or run out of memory. Try it with no pool."
                    ) from None
        yield reply
