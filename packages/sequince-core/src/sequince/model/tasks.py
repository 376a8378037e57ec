"""What travels to a pool's workers, and what they do with it."""

import io
import multiprocessing
import os
import pickle
import platform
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cloudpickle

from sequince.errors import ArgumentError, WorkerError

_FUNCTIONS_PER_WORKER = 8
_SECONDS_PER_DELIVERY = 0.05

made_here: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""By token, the holders of the original functions, which threads and forked workers find."""
_received: dict[str, Callable[[Any], Any]] = {}


@dataclass(frozen=True)
class Parcel:
    """A pickled function."""

    data: bytes
    by_name: bool
    """Whether the worker must have the script's functions already, as for the pool's own map."""


@dataclass(frozen=True)
class Task:
    """Some items for the function that `token` stands for. With none, it only delivers."""

    token: str
    number: int
    """Dask would merge tasks that look alike."""
    items: Sequence[Any]
    parcel: Parcel | None


@dataclass(frozen=True)
class Reply:
    """A worker's answer to a task."""

    worker: tuple[str, int, int]
    """Host, process and thread."""
    knows_function: bool
    result: Any = None
    seconds: float = 0.0


def pack(function: Callable[[Any], Any], with_workers_globals: bool, *, by_name: bool) -> Parcel:
    """Pickle `function`: by name if asked and possible, or else with its code and globals.

    Args:
        function: What the workers will call.
        with_workers_globals: Where the worker's script has a global too, the worker's value counts.
        by_name: Try plain pickle first.
    """
    if by_name:
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            return Parcel(pickle.dumps(function) + pickle.dumps([]), True)
    of_script = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, FunctionType) and part.__globals__.get("__name__") == "__main__":
                of_script.append(part)
            return super().reducer_override(part)

    stream = io.BytesIO()
    try:
        (pickler := Pickler(stream)).dump(function)
        pickler.dump(of_script.copy() if with_workers_globals else [])
    except Exception as error:
        raise ArgumentError(
            f"The function cannot be sent to the pool's workers: {error}. "
            "Use a thread pool, or create what cannot be pickled inside the function."
        ) from error
    return Parcel(stream.getvalue(), False)


def _unpack(parcel: Parcel) -> Callable[[Any], Any]:
    unpickler = pickle.Unpickler(io.BytesIO(parcel.data))
    function = unpickler.load()
    for part in unpickler.load():
        part.__globals__.update(vars(sys.modules["__main__"]))
    return function


def run(task: Task) -> Reply:
    """Do a task, in a worker."""
    worker = platform.node(), os.getpid(), threading.get_ident()
    if (function := _function_for(task)) is None:
        return Reply(worker, False)
    if not len(task.items):
        # Staying busy for a moment leaves the other deliveries to the other workers.
        time.sleep(_SECONDS_PER_DELIVERY)
        return Reply(worker, True)
    started = time.perf_counter()
    try:
        return Reply(worker, True, function(task.items), time.perf_counter() - started)
    except Exception as error:
        if not _can_travel(error) and multiprocessing.parent_process() is not None:
            notes = getattr(error, "__notes__", ())
            raise WorkerError("\n".join([f"A worker raised {error!r}", *notes])) from error
        raise


def _function_for(task: Task) -> Callable[[Any], Any] | None:
    if (holder := made_here.get(task.token)) is not None:
        return holder.function
    if task.token not in _received and task.parcel is not None:
        if len(_received) >= _FUNCTIONS_PER_WORKER:
            _received.pop(next(iter(_received)), None)
        try:
            _received[task.token] = _unpack(task.parcel)
        except AttributeError:
            if not task.parcel.by_name:
                raise
    return _received.get(task.token)


def _can_travel(error: Exception) -> bool:
    # An exception that cannot be rebuilt hangs multiprocessing.Pool, and breaks other pools.
    with suppress(Exception):
        return pickle.loads(pickle.dumps(error)) is not None
    return False
