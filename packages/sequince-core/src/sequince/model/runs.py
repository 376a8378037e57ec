"""Telling compiled densities when a sampler is running, so that they check their data only once.

Outside a run, a density from `sequince_gpu.batched` looks for changed data at every call. A sampler
may reach it through any number of wrappers, so the run is announced here and not passed down.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Run:
    """One call of a sampler, known by its identity."""

    __slots__ = ()

    def __enter__(self) -> None:
        _active.append(self)

    def __exit__(self, *_: object) -> None:
        _active.remove(self)

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        kind = type(self)

        @wraps(function)
        def in_run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            # A `with` would take twice as long, which shows in a loop of single sweeps.
            _active.append(run := kind())
            try:
                return function(*arguments, **keywords)
            finally:
                _active.remove(run)

        return in_run


class Continuation(Run):
    """A call that only advances a chain, and may come from a tight loop."""

    __slots__ = ()


_active: list[Run] = []


def running(*, continues: bool = False) -> Run:
    """Mark a `with` block, or each call of a decorated function, as a `Run` or a `Continuation`.

    At its first call in a run, a compiled density reads changed data again and is compared with
    its plain function. In a continuation it is compared only if its data changed.
    """
    return Continuation() if continues else Run()


def current_run() -> Run | None:
    """The newest run that has not ended, in any thread."""
    newest = _active[-1:]
    return newest[0] if newest else None
