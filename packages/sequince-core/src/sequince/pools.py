"""Evaluating a user's function on many points, here or on a pool of workers."""

import math
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from sequince.arguments import require_callable
from sequince.backend import Array
from sequince.densities import as_log_values, as_real_array
from sequince.errors import ArgumentError, DensityError

_SECONDS_PER_TASK = 0.02
_BATCHED_TASKS = 32
_FUNCTIONS_PER_WORKER = 8

_made_here: "weakref.WeakValueDictionary[str, PoolFunction]" = weakref.WeakValueDictionary()
_received: dict[str, Callable[[Any], Any]] = {}


class Pool(Protocol):
    """Anything with a `map` that returns results, or futures of them, in order."""

    def map(self, function: Callable[[Any], Any], tasks: Any, /) -> Iterable[Any]: ...


class _Task(NamedTuple):
    token: str
    pickled_function: bytes | None
    items: Sequence[Any]


class PoolFunction:
    """A function that a pool applies to many items, and that each worker unpickles once.

    Tasks carry only a token. A worker that does not know the token says so, and gets the task
    again with the function attached. Threads find the original, so nothing is pickled for them.
    """

    def __init__(self, function: Callable[[Any], Any], pool: Pool) -> None:
        if not callable(getattr(pool, "map", None)):
            raise ArgumentError(
                f"pool must have a map method, as concurrent.futures executors and "
                f"multiprocessing pools do; got {pool!r}."
            )
        self.function = function
        self._pool = pool
        self._token = uuid.uuid4().hex
        self._items_per_task = 1
        _made_here[self._token] = self

    def map(self, items: Any) -> list[Any]:
        """`[function(item) for item in items]`, for a sequence or an array."""
        size = self._items_per_task
        chunks = [items[start : start + size] for start in range(0, len(items), size)]
        replies = self._send(chunks, None)
        if unknown := [index for index, reply in enumerate(replies) if reply is None]:
            retried = self._send([chunks[index] for index in unknown], self._pickled)
            for index, reply in zip(unknown, retried, strict=True):
                replies[index] = reply
        # Cheap items travel together, or the cost of a task would swamp them.
        seconds_each = sum(seconds for _, seconds in replies) / max(len(items), 1)
        self._items_per_task = math.ceil(_SECONDS_PER_TASK / max(seconds_each, 1e-7))
        return [value for values, _ in replies for value in values]

    def _send(self, chunks: list[Any], pickled: bytes | None) -> list[Any]:
        replies = self._pool.map(_work, [_Task(self._token, pickled, chunk) for chunk in chunks])
        return [reply.result() if hasattr(reply, "result") else reply for reply in replies]

    @cached_property
    def _pickled(self) -> bytes:
        try:
            return cloudpickle.dumps(self.function)
        except Exception as error:
            raise ArgumentError(
                f"The function cannot be sent to the pool's workers: {error}. "
                "Use a thread pool, or create what cannot be pickled inside the function."
            ) from error


def _work(task: _Task) -> tuple[list[Any], float] | None:
    if (original := _made_here.get(task.token)) is not None:
        function = original.function
    elif task.token in _received:
        function = _received[task.token]
    elif task.pickled_function is None:
        return None
    else:
        if len(_received) >= _FUNCTIONS_PER_WORKER:
            del _received[next(iter(_received))]
        function = _received[task.token] = cloudpickle.loads(task.pickled_function)
    started = time.perf_counter()
    return [function(item) for item in task.items], time.perf_counter() - started


class BatchEvaluator:
    """A batched log density on NumPy arrays, made from a function of one point.

    With `vectorized`, the function takes a batch already. With `pool`, its workers share the
    points. The values do not depend on the number of workers.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        vectorized: bool = False,
        pool: Pool | None = None,
        name: str = "log_likelihood",
    ) -> None:
        require_callable(name, function)
        self._function, self._vectorized, self._name = function, vectorized, name
        self._pooled = None if pool is None else PoolFunction(function, pool)

    def __call__(self, points: Array) -> Array:
        # The function gets a copy, so that an error shows the point as it was sent.
        sent = np.array(points, order="C")
        if not self._vectorized:
            returned = self._one_number_each(self._map(sent), points)
            return as_log_values(returned, points, self._name)
        # Rounding can depend on a batch's size, so the split ignores the number of workers.
        parts = 1 if self._pooled is None else min(len(points), _BATCHED_TASKS)
        if parts == 1:
            return as_log_values(self._map([sent])[0], points, self._name)
        batches = np.array_split(sent, parts)
        pairs = zip(self._map(batches), np.array_split(points, parts), strict=True)
        return np.concatenate([as_log_values(values, batch, self._name) for values, batch in pairs])

    def _map(self, items: Any) -> list[Any]:
        return list(map(self._function, items)) if self._pooled is None else self._pooled.map(items)

    def _one_number_each(self, returned: list[Any], points: Array) -> Array:
        if all(isinstance(value, float) for value in returned):
            return returned
        values = [as_real_array(value, points, self._name) for value in returned]
        for value, point in zip(values, points, strict=True):
            if value.size != 1:
                raise DensityError(
                    f"{self._name} returned shape {value.shape} at {point.tolist()}; expected one "
                    "number. Sum its terms, or if it takes a batch, pass vectorized=True."
                )
        return [value.item() for value in values]
