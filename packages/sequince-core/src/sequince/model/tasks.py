"""What travels to a pool's workers, and what they do with it."""

import io
import linecache
import marshal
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
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from sequince.errors import ArgumentError, WorkerError
from sequince.model.forks import watch_for_hang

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
            return Parcel(pickle.dumps(function) + pickle.dumps(([], {})), True)
    pickler = _Pickler(stream := io.BytesIO())
    try:
        pickler.dump(function)
    except Exception as error:
        raise ArgumentError(
            f"The function cannot be sent to the pool's workers: {error}. "
            "Use a thread pool, or create what cannot be pickled inside the function."
        ) from error
    pickler.dump((pickler.of_script if with_workers_globals else [], pickler.sources))
    return Parcel(stream.getvalue(), False)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the script's functions, and keeps the source that compilers and tracebacks read."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.of_script: list[FunctionType] = []
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, CodeType):
            self.sources[part.co_filename] = linecache.getlines(part.co_filename)
            return marshal.loads, (marshal.dumps(part),)
        if isinstance(part, FunctionType) and part.__globals__.get("__name__") == "__main__":
            self.of_script.append(part)
        return super().reducer_override(part)


def _unpack(parcel: Parcel) -> Callable[[Any], Any]:
    unpickler = pickle.Unpickler(io.BytesIO(parcel.data))
    function, (of_script, sources) = unpickler.load(), unpickler.load()
    for part in of_script:
        part.__globals__.update(_script_globals())
    for name, lines in sources.items():
        linecache.cache[name] = 0, None, lines, name
    return function


def _script_globals() -> dict[str, Any]:
    # Under spawn, the script's functions share a namespace of which __main__ is only a copy.
    main = vars(sys.modules["__main__"])
    spaces = (part.__globals__ for part in main.values() if isinstance(part, FunctionType))
    return next((space for space in spaces if space.get("__name__") == "__mp_main__"), main)


def run(task: Task) -> Reply:
    """Do a task, in a worker."""
    worker = platform.node(), os.getpid(), threading.get_ident()
    watch_for_hang()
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
