"""Stopping a run without losing work. Only the main thread hears signals."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGALRM")]
"""Windows has no alarm."""


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """On SIGTERM, leave the block by `SystemExit`, so that it saves; then let the signal kill.

    A handler that the program has set is left in charge.
    """
    owner = os.getpid()

    def leave(number: int, frame: object) -> None:
        if os.getpid() != owner:
            # A worker that was forked meanwhile must still die when its pool ends it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Schedulers may send it twice, and the second must not cut the saving short.
        signal.signal(number, signal.SIG_IGN)
        # Unwinding further could hang: a pool whose workers got the signal too cannot be closed.
        afterwards.callback(signal.raise_signal, number)
        afterwards.callback(sys.stdout.flush)
        raise SystemExit(128 + number)

    with ExitStack() as afterwards, ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _handle(stack, signal.SIGTERM, leave)
        yield


@contextmanager
def exiting_with(code: int, announce: Callable[[int], object]) -> Iterator[None]:
    """On Ctrl-C, SIGTERM or an alarm, leave the block by `SystemExit(code)`, so that it saves.

    Args:
        announce: It is given the signal's number first.
    """

    def leave(number: int, frame: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        announce(number)
        raise SystemExit(code)

    with ExitStack() as stack:
        for number in STOP_SIGNALS:
            _handle(stack, number, leave)
        yield


def leave_stopping_to_parent() -> None:
    """For a new worker, which hears what is sent to its whole job. Its pool can still end it."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put `STOP_SIGNALS` off until the end, so that a write and its bookkeeping stay whole."""
    with ExitStack() as afterwards, ExitStack() as stack:
        for number in STOP_SIGNALS:
            _handle(stack, number, lambda sent, _: afterwards.callback(signal.raise_signal, sent))
        yield


def _handle(stack: ExitStack, number: int, handler: Callable[[int, object], object]) -> None:
    # None is a handler from outside Python, which could not be put back.
    previous = signal.getsignal(number)
    if previous is not None and threading.current_thread() is threading.main_thread():
        stack.callback(signal.signal, number, previous)
        signal.signal(number, handler)
