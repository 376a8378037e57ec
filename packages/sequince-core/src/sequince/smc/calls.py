"""What a run with a checkpoint remembers of its calls to the user's densities.

Any step may call the target, so the runner announces the log here and does not pass it down.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from sequince.arrays import backend
from sequince.arrays.types import Array, HostArray
from sequince.kernels import is_on_host
from sequince.model.densities import LogDensity, call_density
from sequince.model.evaluation import BatchEvaluator
from sequince.storage.journal import CallJournal
from sequince.storage.rechecking import keep_outside, require_unchanged

_ROWS_SEARCHED = 512


@dataclass
class CallLog:
    """Points outside the support, by density's name, and the journal of likelihood calls."""

    outside: dict[str, HostArray] = field(default_factory=dict)
    journal: CallJournal | None = None
    """None while nothing is being recorded."""


_current: ContextVar[CallLog] = ContextVar("call log")
_NO_LOG = CallLog()


@contextmanager
def logging_to(log: CallLog) -> Iterator[None]:
    """Make `log` the current one."""
    token = _current.set(log)
    try:
        yield
    finally:
        _current.reset(token)


def _log() -> CallLog:
    return _current.get(_NO_LOG)


def is_recording() -> bool:
    """Whether a run with a checkpoint is under way."""
    return _log().journal is not None


def call_likelihood(likelihood: LogDensity, points: Array, label: Sequence[Array] = ()) -> Array:
    """The checked values of `points`, through the journal if there is one.

    `label` holds any other numbers that the values depend on.
    """
    journal = _log().journal
    if journal is None or backend.is_traced(points) or not is_on_host(points):
        return call_density(likelihood, points, "log_likelihood")

    def checked(batch: Array) -> Array:
        return call_density(likelihood, backend.private_copy(batch), "log_likelihood")

    density: Callable[[HostArray], HostArray]
    density = likelihood if isinstance(likelihood, BatchEvaluator) else _on_host(checked, points)
    values, _ = journal.evaluate(density, backend.to_numpy(points), [float(n) for n in label])
    return backend.asarray(values, points)


def note_outside(name: str, points: Array, values: Array, mask: Array | None = None) -> Array:
    """Remember some of the `points` in `mask` whose value is -inf, and return `values`."""
    log = _log()
    if log.journal is not None and not backend.is_traced(values):
        count = min(values.shape[0], _ROWS_SEARCHED)
        seen = backend.to_numpy(values[:count])
        rows = slice(None) if mask is None else backend.to_numpy(mask[:count])
        if (seen[rows] == -math.inf).any():
            found = backend.to_numpy(points[:count, :])[rows], seen[rows]
            log.outside = log.outside | {name: keep_outside(_outside(name, points), *found)}
    return values


def recheck(name: str, density: Callable[[Array], Array], points: Array, values: Array) -> None:
    """Raise `CheckpointError` unless `density` still has these values, and the same support."""
    saved = backend.to_numpy(points), backend.to_numpy(values)
    require_unchanged(name, _on_host(density, points), *saved, _outside(name, points))


def _outside(name: str, like: Array) -> HostArray | None:
    # A step may have changed the number of coordinates since.
    kept = _log().outside.get(name)
    return kept if kept is not None and kept.shape[1] == like.shape[1] else None


def _on_host(density: Callable[[Array], Array], like: Array) -> Callable[[HostArray], HostArray]:
    return lambda points: backend.to_numpy(density(backend.asarray(points, like)))
