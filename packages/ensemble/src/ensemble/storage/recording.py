"""Saving a run as it goes, in a second thread so that sampling does not wait for the disk."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ensemble.engine.workspace import History
from ensemble.state import EnsembleState
from ensemble.storage.checkpoints import export_state
from ensemble.warm_up import WarmUp
from sequince.arrays.backend import to_numpy
from sequince.storage.folders import CheckpointFolder

# A kill loses a fiftieth of the run's time, within these limits. A long run makes few files.
_SHORTEST_INTERVAL, _SHARE_AT_RISK, _LONGEST_INTERVAL = 0.25, 0.02, 300.0
# Writing or reading a segment copies it, so sampling waits for the disk before one grows large.
# Each write also replaces the head, which is as large as three rows.
_SEGMENT_BYTES, _FEWEST_ROWS = 2**25, 8


class Recorder:
    """A context in which `note` is called between sweeps. Leaving it, even by an exception, saves
    the last state noted."""

    def __init__(
        self,
        folder: CheckpointFolder,
        state: EnsembleState,
        history: History,
        settings: dict[str, Any],
        warm_up: WarmUp | None,
    ) -> None:
        self._warm_up = warm_up
        self._folder, self._state, self._history, self._settings = folder, state, history, settings
        self._head = self._export()
        self._sweeps_saved = self._sweeps_queued = self._head["sweep_count"]
        row_bytes = sum(array[0].nbytes for array in history)
        self._most_sweeps = settings["thin"] * max(_SEGMENT_BYTES // row_bytes, _FEWEST_ROWS)
        self._writer = ThreadPoolExecutor(1, "ensemble-checkpoint")
        self._writing: Future[None] | None = None
        self._started = self._last_write = time.monotonic()

    def __enter__(self) -> "Recorder":
        if not self._folder.exists():
            # A path that cannot be written to fails now, before any work is at stake.
            self._folder.write(self._head)
        return self

    def note(self) -> None:
        self._head, now = self._export(), time.monotonic()
        interval = max(_SHORTEST_INTERVAL, _SHARE_AT_RISK * (now - self._started))
        idle = self._writing is None or self._writing.done()
        is_large = self._head["sweep_count"] - self._sweeps_queued >= self._most_sweeps
        if is_large or (idle and now - self._last_write >= min(interval, _LONGEST_INTERVAL)):
            self._last_write = now
            self._flush()

    def __exit__(self, *exception: object) -> None:
        with self._writer:
            self._flush()
            self._wait()

    def _export(self) -> dict[str, Any]:
        warm_up = None if self._warm_up is None else dict(vars(self._warm_up))
        return export_state(self._state) | {"run": self._settings, "warm_up": warm_up}

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _flush(self) -> None:
        self._wait()
        self._sweeps_queued = self._head["sweep_count"]
        if self._sweeps_queued != self._sweeps_saved:
            self._writing = self._writer.submit(self._write, self._head)

    def _write(self, head: dict[str, Any]) -> None:
        # Writes are queued on one thread, and only it moves the mark, so Ctrl-C cannot split them.
        thin = self._settings["thin"]
        rows = slice(self._sweeps_saved // thin, head["sweep_count"] // thin)
        segment = {name: to_numpy(array[rows]) for name, array in self._history._asdict().items()}
        self._folder.write(head, segment if rows.stop > rows.start else None)
        self._sweeps_saved = head["sweep_count"]
