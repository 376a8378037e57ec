"""A record of a density's calls, from which a resumed run takes its values without waiting."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, Self

import numpy as np

from sequince.model.evaluation import BatchEvaluator, Evaluated, join
from sequince.storage.folders import HEAD, JOURNAL, CheckpointFolder
from sequince.storage.pacing import Pacer
from sequince.storage.rechecking import Floats, require_unchanged

_SEGMENT_BYTES = 2**20
"""Calls wait in the head until they fill a segment, so that a slow run makes few files."""
_SLOW_SECONDS = 1e-4
"""A quicker call is as soon made again as stored."""
_FIRST_SAVE_SECONDS = 1.0


class CallJournal:
    """The calls made since a checkpoint's head was written, kept in its subfolder `calls`.

    A resumed run asks for the same points again, so a kill loses only the calls since the last
    save, however long a sweep or a batch takes. Calls are looked up by their point, so a journal
    that is out of date or incomplete does no harm. Use it in a `with` block inside the folder's:
    leaving the block saves.

    Args:
        folder: The run's checkpoint folder.
        name: The user's name for the density.
    """

    def __init__(self, folder: CheckpointFolder, name: str = "log_likelihood") -> None:
        self._folder, self._name = CheckpointFolder(folder.path / JOURNAL, "call journal"), name
        self._known: dict[bytes, list[Evaluated]] = defaultdict(list)
        self._recent: list[tuple[Any, ...]] = []
        self._seconds_unsaved, self._is_checked, self._pacer = 0.0, False, Pacer()
        if not (self._folder.path / HEAD).exists():
            self.clear()
            return
        self._recent = self._folder.read_head()
        for keys, values, blobs in chain(*self._folder.segments(), self._recent):
            for row, key in enumerate(keys):
                blob = None if blobs is None else blobs[row : row + 1]
                self._known[key.tobytes()].append(Evaluated(values[row : row + 1], blob))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()

    def evaluate(
        self, density: Callable[[Floats], Floats], points: Floats, label: Sequence[float] = ()
    ) -> Evaluated:
        """The values and blobs of `points`, from the journal as far as it has them.

        The first time that it has any, a few are evaluated again to check the density.

        Args:
            density: A `BatchEvaluator`, whose batch is saved piece by piece, or any function from
                shape (n, d) to shape (n,).
            points: A NumPy array of shape (n, d), with n at least 1.
            label: Any other numbers that the values depend on.
        """
        return join([piece for piece, _ in self.pieces(density, points, label)])

    def pieces(
        self, density: Callable[[Floats], Floats], points: Floats, label: Sequence[float] = ()
    ) -> Iterator[tuple[Evaluated, bool]]:
        """The same in consecutive pieces, each with whether it has just been recorded."""
        pieces = list(self._replay(_keys(points, label))) if self._known else []
        if pieces and not self._is_checked:
            saved = join(pieces).values
            require_unchanged(self._name, density, points[: len(saved)], saved)
            self._is_checked = True
        first = recorded = done = start = len(pieces)
        if pieces:
            yield join(pieces), False
        began = since = time.monotonic()
        for piece in _pieces(density, points, done):
            pieces.append(piece)
            done, now = done + len(piece.values), time.monotonic()
            # A pool's pieces come in bursts, so the speed is that of the batch so far. Any pieces
            # passed over are recorded too, since a replay stops at its first gap.
            if now - began >= _SLOW_SECONDS * (done - start):
                self._record(_keys(points[recorded:done], label), join(pieces[first:]), now - since)
                first, recorded, since = len(pieces), done, time.monotonic()
            yield piece, recorded == done

    def _record(self, keys: Floats, piece: Evaluated, seconds: float) -> None:
        # A NaN is a fault that the user will mend.
        if (piece.values < np.inf).all():
            self._recent.append((keys, *piece))
            self._seconds_unsaved += max(seconds, _SLOW_SECONDS)
        if self._seconds_unsaved >= _FIRST_SAVE_SECONDS and self._pacer.due():
            self._save()

    def _replay(self, keys: Floats) -> Iterator[Evaluated]:
        for key in keys:
            if not (calls := self._known.get(key.tobytes())):
                return
            yield calls.pop(0)

    def _save(self) -> None:
        if not self._seconds_unsaved:
            return
        with self._pacer.saving():
            recent = _merge(self._recent)
            size = sum(array.nbytes for part in recent for array in part if array is not None)
            head, segment = (recent, None) if size < _SEGMENT_BYTES else ([], recent)
            self._folder.write(head, segment)
            self._recent, self._seconds_unsaved = head, 0.0

    def clear(self) -> None:
        """Forget the calls so far. Call it just after writing a head that includes their work."""
        if self._folder.path.exists():
            # With the head gone, a kill here leaves no journal, and not half of one.
            (self._folder.path / HEAD).unlink(missing_ok=True)
            shutil.rmtree(self._folder.path, ignore_errors=True)
        self._folder.restart()
        self._recent, self._seconds_unsaved = [], 0.0


def _keys(points: Floats, label: Sequence[float]) -> Floats:
    return np.hstack([points, np.tile(label, (len(points), 1))], dtype=float)


def _pieces(density: Callable[[Floats], Floats], points: Floats, start: int) -> Iterator[Evaluated]:
    if isinstance(density, BatchEvaluator):
        yield from density.pieces(points, start)
    elif start < len(points):
        yield Evaluated(density(points[start:]), None)


def _merge(records: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """One record for each width of key, since every array costs a file some time."""
    groups = defaultdict(list)
    for keys, *piece in records:
        groups[keys.shape[1]].append((keys, Evaluated(*piece)))
    return [
        (np.concatenate([keys for keys, _ in group]), *join([piece for _, piece in group]))
        for group in groups.values()
    ]
