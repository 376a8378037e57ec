"""When a run should next be saved."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sequince.storage.signals import uninterrupted

_SHARE_AT_RISK = 0.02
_LONGEST_SECONDS = 30.0
_WORK_PER_WRITE = 10


class Pacer:
    """Spaces saves so that a kill loses a fiftieth of the run's time, and 30 seconds at most.

    But a run always works ten times as long as its last save took. The first save is due at once.
    """

    def __init__(self) -> None:
        self._started = self._next = time.monotonic()

    def due(self) -> bool:
        """Whether to save now."""
        return time.monotonic() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wrap each save and its bookkeeping in this. Ctrl-C and SIGTERM wait until it ends."""
        with uninterrupted():
            began = time.monotonic()
            yield
            now = time.monotonic()
            at_risk = min(_SHARE_AT_RISK * (now - self._started), _LONGEST_SECONDS)
            self._next = now + max(at_risk, _WORK_PER_WRITE * (now - began))
