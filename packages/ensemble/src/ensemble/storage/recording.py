"""Saving a run as it goes, in a second thread so that sampling does not wait for the disk."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from ensemble.state import EnsembleState
from ensemble.stopping import Record
from ensemble.storage.checkpoints import Head
from ensemble.warm_up import WarmUp
from sequince.arrays.backend import to_numpy
from sequince.kernels import is_on_host
from sequince.storage.folders import JOURNAL, CheckpointFolder
from sequince.storage.journal import CallJournal
from sequince.storage.pacing import Pacer

# Writing or reading a segment copies it, so sampling waits for the disk before one grows large.
# Each write also replaces the head, which is as large as three rows.
_SEGMENT_BYTES, _FEWEST_ROWS = 2**25, 8
# Quicker sweeps and calls are made again after a kill, since a journal would slow them down.
_SLOW_SWEEP_SECONDS, _SLOW_CALL_SECONDS = 0.01, 1e-4
_REPLAY_SECONDS = 5.0


class Recorder:
    """A context in which `note` is called between sweeps. Leaving it saves the last state noted.

    While sweeps are slow their calls go through `journal`, so that a resumed run can replay the
    sweep that was cut short.

    Args:
        folder: The checkpoint, which the caller holds.
        journal: That folder's journal.
        state: The ensemble, which is as `folder` has it unless the folder is new.
        record: Where the run records its sweeps.
        settings: The run's `thin` and `names`.
        warm_up: The run's warm-up, if it has one.
        is_complete: `folder` holds a run that ended.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        journal: CallJournal,
        state: EnsembleState,
        record: Record,
        settings: dict[str, Any],
        warm_up: WarmUp | None,
        is_complete: bool,
    ) -> None:
        self._saved_complete = is_complete
        self._folder, self._state, self._record = folder, state, record
        self._journal, self._settings, self._warm_up = journal, settings, warm_up
        self._head = self._export()
        self._first_sweep = self._sweeps_saved = self._sweeps_queued = state.sweep_count
        row_bytes = sum(array[0].nbytes for array in record.history)
        self._most_rows = max(_SEGMENT_BYTES // row_bytes, _FEWEST_ROWS)
        self._pacer, self._writer = Pacer(), ThreadPoolExecutor(1, "ensemble-checkpoint")
        self._writing: Future[None] | None = None
        self._started = self._noted = time.monotonic()
        # Replayed sweeps are quick, which says nothing of those that follow.
        self._replay_ends = self._started + _REPLAY_SECONDS * (folder.path / JOURNAL).exists()

    def __enter__(self) -> Self:
        if not self._folder.exists():
            with self._pacer.saving():
                self._folder.write(self._head)
        self._use_journal(True)
        return self

    def note(self, count: int) -> None:
        """Take in the `count` sweeps since the last note, and save if it is time."""
        self._head = self._export()
        done, now = self._head["sweep_count"], time.monotonic()
        latest, mean = (
            (now - self._noted) / count,
            (now - self._started) / (done - self._first_sweep),
        )
        slow = max(_SLOW_SWEEP_SECONDS, _SLOW_CALL_SECONDS * len(self._state.work.positions))
        self._use_journal(max(latest, mean) > slow or now < self._replay_ends)
        idle = self._writing is None or self._writing.done()
        is_large = done - self._sweeps_queued >= self._most_rows * self._record.thin
        if is_large or (idle and self._pacer.due()):
            self._flush()
            if self._state.evaluator.journal:
                self._wait()
                self._journal.clear()
        self._noted = time.monotonic()

    def save(self) -> None:
        """Write all that has been noted, after which the record's rows may be moved."""
        self._flush()
        self._wait()

    def __exit__(self, failure: object, *details: object) -> None:
        self._state.use_journal(None)
        if failure is None:
            self._head = self._head | {"complete": True}
        with self._writer:
            self.save()
        if failure is None:
            self._journal.clear()

    def _export(self) -> Head:
        warm_up = None if self._warm_up is None else self._warm_up.export()
        run = {"run": self._settings, "thin": self._record.thin, "warm_up": warm_up}
        return self._state.export() | run | {"complete": False}

    def _use_journal(self, wanted: bool) -> None:
        wanted &= is_on_host(self._record.history.positions)
        self._state.use_journal(self._journal if wanted else None)

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _flush(self) -> None:
        self._wait()
        self._sweeps_queued = self._head["sweep_count"]
        has_ended = self._head["complete"] and not self._saved_complete
        if self._sweeps_queued != self._sweeps_saved or has_ended:
            self._writing = self._writer.submit(self._write, self._head)

    def _write(self, head: Head) -> None:
        # Writes are queued on one thread, and only it moves the mark, so Ctrl-C cannot split them.
        thin, arrays = head["thin"], self._record.history._asdict()
        rows = slice(self._sweeps_saved // thin, head["sweep_count"] // thin)
        with self._pacer.saving(), self._state.device.active():
            segment = {name: to_numpy(a[rows]) for name, a in arrays.items()}
            segment["sweeps"] = thin * (1 + np.arange(rows.start, rows.stop))
            self._folder.write(head, segment if rows.stop > rows.start else None)
        self._sweeps_saved, self._saved_complete = head["sweep_count"], head["complete"]
