"""Telling the user how a run is going: by a bar, by lines in a log, or through a callback."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

from tqdm import tqdm

from sequince.errors import ArgumentError

_SECONDS_BETWEEN_CALLBACKS = 1.0
_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 60.0, 900.0


class Progress(NamedTuple):
    """How far a run has got. A sampler's `callback` receives it, and `str` gives one line.

    A figure that the sampler does not have, or does not have yet, is None.

    Examples:
        >>> from sequince import Progress
        >>> print(Progress("integrating", 5000, "calls", 90, 30, log_evidence=-4.2))
        integrating: 5,000 calls in 01:30, about 00:30 left, log Z = -4.200
    """

    stage: str
    done: int
    """The work so far, in `unit`, with that of earlier jobs if the run was resumed."""
    unit: str
    seconds: float
    """The time that this call has taken."""
    seconds_left: float | None = None
    num_calls: int | None = None
    """The points at which the likelihood has been evaluated."""
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    details: dict[str, float] | None = None
    """Figures that only some samplers have, such as the temperature."""

    def __str__(self) -> str:
        parts = [f"{self.stage}: {self.done:,} {self.unit} in {tqdm.format_interval(self.seconds)}"]
        if self.seconds_left is not None:
            parts.append(f"about {tqdm.format_interval(self.seconds_left)} left")
        if self.num_calls is not None and self.unit != "calls":
            parts.append(f"{self.num_calls:,} calls")
        if self.log_evidence is not None:
            error = "" if self.log_evidence_error is None else f" ± {self.log_evidence_error:.3f}"
            parts.append(f"log Z = {self.log_evidence:.3f}{error}")
        return ", ".join(
            [*parts, *(f"{name}={value:.4g}" for name, value in (self.details or {}).items())]
        )


ProgressCallback: TypeAlias = Callable[[Progress], object]


class Reporter:
    """What a sampler tells of its work. Use it in a `with` block.

    On a terminal, standard error shows a bar. Anywhere else it gets a line after a minute, and then
    less and less often. The callback is called at each new stage, at the end, and otherwise at most
    once a second.

    Args:
        enabled: Whether to write to standard error. It does not affect the callback.
        unit: What `update` counts.
        total: The work that the whole run is expected to take, if that is known.
        initial: The work of earlier jobs.
    """

    def __init__(
        self,
        enabled: bool,
        callback: ProgressCallback | None = None,
        *,
        unit: str,
        total: float | None = None,
        initial: int = 0,
    ) -> None:
        if callback is not None and not callable(callback):
            raise ArgumentError(f"callback must be a function of a Progress; got {callback!r}.")
        self.total, self._callback, self._done, self._initial = total, callback, initial, initial
        self._figures: dict[str, Any] = {"stage": "sampling", "unit": unit}
        self._bar = tqdm(bar_format="{desc}", disable=None if enabled else True)
        self._started = time.monotonic()
        self._first_seen: tuple[float, int] | None = None
        self._next_look = self._next_callback = 0.0
        self._next_line = _FIRST_LINE_SECONDS if enabled and self._bar.disable else math.inf
        self.is_heard = enabled or callback is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._bar:
            if kind is None:
                self.total, self._next_callback = None, 0.0
                self._report()

    def resume_at(self, done: int) -> None:
        """Count `done` as the work of earlier jobs, unless this one has done some."""
        if self._done == self._initial:
            self._done = self._initial = done

    def update(self, count: int = 1) -> None:
        """Add to the work that is done."""
        self._done += count
        if self.is_heard and time.monotonic() >= self._next_look:
            self._report()

    def describe(self, **figures: Any) -> None:
        """Set fields of the `Progress`: the stage, the calls, the evidence or the details."""
        is_new = figures.get("stage", self._figures["stage"]) != self._figures["stage"]
        self._figures |= figures
        if is_new:
            self._next_callback = 0.0
            self._report()

    def _seconds_left(self, now: float) -> float | None:
        """From the pace since the first work was seen, since that may have included compiling."""
        if self._first_seen is None:
            self._first_seen = (now, self._done) if self._done > self._initial else None
            return None
        then, done = self._first_seen
        if self.total is None or not done < self._done <= self.total < math.inf:
            return None
        return (self.total - self._done) * (now - then) / (self._done - done)

    def _report(self) -> None:
        now = time.monotonic()
        seconds, left = now - self._started, self._seconds_left(now)
        progress = Progress(done=self._done, seconds=seconds, seconds_left=left, **self._figures)
        self._next_look = now + 0.1
        if not self._bar.disable:
            self._bar.set_description_str(str(progress))
        if seconds >= self._next_line:
            print(progress, file=sys.stderr, flush=True)
            silence = min(max(seconds / 5, _FIRST_LINE_SECONDS), _LONGEST_SILENCE_SECONDS)
            self._next_line = seconds + silence
        if self._callback is not None and seconds >= self._next_callback:
            self._next_callback = seconds + _SECONDS_BETWEEN_CALLBACKS
            self._callback(progress)
