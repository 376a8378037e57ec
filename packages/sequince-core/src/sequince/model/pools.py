"""Evaluating a user's function on many points, here or on a pool of workers."""

import itertools
import math
import os
import platform
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import cloudpickle
import numpy as np

from sequince.arrays.arguments import require_callable
from sequince.arrays.backend import Array
from sequince.errors import ArgumentError, DensityError
from sequince.model.blobs import split_blob, stack_blobs
from sequince.model.densities import as_log_values, as_real_array

_SECONDS_PER_TASK = 0.02
_BATCHED_TASKS = 32
_FUNCTIONS_PER_WORKER = 8
_DELIVERIES = 2
_SECONDS_PER_DELIVERY = 0.05
_FLOATS = frozenset({float, np.float64, np.float32})

_made_here: "weakref.WeakValueDictionary[str, PoolFunction]" = weakref.WeakValueDictionary()
_received: dict[str, Callable[[Any], Any]] = {}


class Pool(Protocol):
    """Anything with a `map` that returns results, or futures of them, in order."""

    def map(self, function: Callable[[Any], Any], tasks: Any, /) -> Iterable[Any]: ...


def require_pool(pool: Any) -> None:
    if not callable(getattr(pool, "map", None)):
        raise ArgumentError(
            f"pool must have a map method, as concurrent.futures executors and "
            f"multiprocessing pools do; got {pool!r}."
        )


@dataclass(frozen=True)
class _Task:
    token: str
    number: int
    """Dask would merge tasks that look alike."""
    items: Sequence[Any]
    pickled_function: bytes | None = None


@dataclass(frozen=True)
class _Reply:
    worker: tuple[str, int, int]
    """Host, process and thread."""
    values: list[Any] | None
    """None if the worker lacks the function."""
    seconds: float = 0.0


class PoolFunction:
    """A function that a pool applies to many items, and that is sent to each worker once.

    Tasks carry only a token. A worker that does not know the token says so; the function is then
    delivered, and the task sent again. Threads find the original, so nothing is pickled for them.
    """

    def __init__(self, function: Callable[[Any], Any], pool: Pool) -> None:
        require_pool(pool)
        self.function = function
        self._pool = pool
        self._token = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._workers: set[tuple[str, int, int]] = set()
        self._seconds_each = math.inf
        _made_here[self._token] = self

    def map(self, items: Any) -> list[Any]:
        """`[function(item) for item in items]`, for a sequence or an array."""
        if not (size := len(items)):
            return []
        # Cheap items travel together, or the cost of a task would swamp them. Tasks come in whole
        # rounds of the workers seen so far, so that none of them stands idle.
        workers = max(len(self._workers), 2)
        rounds = min(size * self._seconds_each / (_SECONDS_PER_TASK * workers), size)
        count = min(size, max(math.ceil(rounds), 1) * workers)
        chunks = [items[k * size // count : (k + 1) * size // count] for k in range(count)]
        replies = self._send(chunks)
        for attempt in itertools.count():
            if not (refused := [k for k, reply in enumerate(replies) if reply.values is None]):
                break
            # A pool cannot be told which worker gets a task. If deliveries keep missing one, as
            # when workers are replaced after each task, the function goes with the work itself.
            attached = self._pickled if attempt >= _DELIVERIES else None
            if attached is None:
                processes = {worker[:2] for worker in self._workers}
                self._send([[]] * min(len(processes), len(refused)), self._pickled)
            retried = self._send([chunks[k] for k in refused], attached)
            for k, reply in zip(refused, retried, strict=True):
                replies[k] = reply
        self._seconds_each = sum(reply.seconds for reply in replies) / size
        return [value for reply in replies for value in reply.values or ()]

    def _send(self, chunks: list[Any], pickled: bytes | None = None) -> list[_Reply]:
        tasks = [_Task(self._token, next(self._numbers), chunk, pickled) for chunk in chunks]
        returned = self._pool.map(_work, tasks)
        replies = [reply.result() if hasattr(reply, "result") else reply for reply in returned]
        self._workers.update(reply.worker for reply in replies)
        return replies

    @cached_property
    def _pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self.function)
        except Exception as error:
            raise ArgumentError(
                f"The function cannot be sent to the pool's workers: {error}. "
                "Use a thread pool, or create what cannot be pickled inside the function."
            ) from error


def _work(task: _Task) -> _Reply:
    worker = platform.node(), os.getpid(), threading.get_ident()
    if (original := _made_here.get(task.token)) is not None:
        function = original.function
    elif task.token in _received:
        function = _received[task.token]
    elif task.pickled_function is None:
        return _Reply(worker, None)
    else:
        if len(_received) >= _FUNCTIONS_PER_WORKER:
            _received.pop(next(iter(_received)), None)
        function = _received[task.token] = cloudpickle.loads(task.pickled_function)
    if not len(task.items):
        # Staying busy for a moment leaves the other deliveries to the other workers.
        time.sleep(_SECONDS_PER_DELIVERY)
    started = time.perf_counter()
    # The function may hand back an array that it reuses.
    values = [v.copy() if type(v) is np.ndarray else v for v in map(function, task.items)]
    return _Reply(worker, values, time.perf_counter() - started)


def split_batch(points: Array) -> list[Array]:
    """Views of a batch, to share among workers.

    Rounding can depend on a batch's size, so the split ignores the number of workers.
    """
    return np.array_split(points, min(len(points), _BATCHED_TASKS))


def one_number_each(returned: Iterable[Any], points: Array, name: str) -> list[float]:
    """What a function of one point returns for each of `points`, as checked numbers.

    Each is read before the next is asked for, in case the function reuses an array.
    """
    numbers: list[float] = []
    for value in returned:
        if type(value) not in _FLOATS:
            value = _as_number(value, points[len(numbers)], name)
        numbers.append(value)
    return numbers


def _as_number(value: Any, point: Array, name: str) -> float:
    number = None if isinstance(value, tuple) else as_real_array(value, np.empty(0), name)
    if number is None or number.size != 1:
        got = "a tuple" if number is None else f"shape {number.shape}"
        remedy = "Sum its terms, or if it takes a batch, pass vectorized=True."
        if number is None:
            remedy = "Return the value alone, or pass blobs=True where that is an option."
        raise DensityError(
            f"{name} returned {got} at {point.tolist()}; expected one number. {remedy}"
        )
    return number.item()


class BatchEvaluator:
    """A batched log density on NumPy arrays, made from a function of one point.

    With `vectorized`, the function takes a batch already. With `pool`, its workers share the
    points. The values do not depend on the number of workers. With `blobs`, the function returns
    its value and then its blob.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        vectorized: bool = False,
        pool: Pool | None = None,
        blobs: bool = False,
        name: str = "log_likelihood",
    ) -> None:
        require_callable(name, function)
        if blobs:
            function = partial(_call_and_split, function, name, int(vectorized))
        self._function, self._vectorized, self._name = function, vectorized, name
        self._pooled = None if pool is None else PoolFunction(function, pool)
        self._has_blobs = blobs

    def __call__(self, points: Array) -> Array:
        # Blobs that are not kept are still checked, so that a fault shows at the first call.
        return (self.with_blobs if self._has_blobs else self._evaluate)(points)[0]

    def with_blobs(self, points: Array) -> tuple[Array, Array]:
        """The values, and the blobs of those that are above -inf."""
        values, blobs = self._evaluate(points)
        rows = self._rows(blobs, points) if self._vectorized else blobs
        kept = [rows[row] for row in np.flatnonzero(values > -math.inf)]
        return values, stack_blobs(kept, self._name)

    def _rows(self, blobs: list[Any], points: Array) -> list[Any]:
        rows: list[Any] = []
        for blob, batch in zip(blobs, self._batches(points), strict=True):
            if blob is not None and np.shape(blob)[:1] != (len(batch),):
                raise DensityError(
                    f"{self._name} returned a blob of shape {np.shape(blob)} for {len(batch)} "
                    "points; expected a row for each."
                )
            rows += [None] * len(batch) if blob is None else list(blob)
        return rows

    def _batches(self, points: Array) -> list[Array]:
        return [points] if self._pooled is None else split_batch(points)

    def _evaluate(self, points: Array) -> tuple[Array, list[Any]]:
        try:
            return self._values_and_blobs(points)
        except (IndexError, TypeError) as error:
            # These are what a function raises if it expects a dict, or an argument for each name.
            shape = f"(n, {points.shape[1]})" if self._vectorized else f"({points.shape[1]},)"
            error.add_note(f"{self._name} is called with one NumPy array, of shape {shape}.")
            raise

    def _values_and_blobs(self, points: Array) -> tuple[Array, list[Any]]:
        # The function gets a copy, so that an error shows the point as it was sent.
        sent = np.array(points, order="C")
        items = self._batches(sent) if self._vectorized else sent
        returned = map(self._function, items) if self._pooled is None else self._pooled.map(items)
        blobs: list[Any] = []
        if self._has_blobs:
            returned, blobs = map(list, zip(*returned, strict=True))
        if not self._vectorized:
            numbers = one_number_each(returned, points, self._name)
            return as_log_values(numbers, points, self._name), blobs
        pairs = zip(returned, self._batches(points), strict=True)
        return np.concatenate([as_log_values(v, batch, self._name) for v, batch in pairs]), blobs


def _call_and_split(function: Callable[[Any], Any], name: str, axis: int, argument: Any) -> Any:
    # The blob is copied where it is made, before the next call can reuse its array.
    return split_blob(function(argument), name, axis)
