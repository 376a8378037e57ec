"""Checkpoint folders: a history that only grows, and a head that is replaced."""

import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from sequince.errors import CheckpointError
from sequince.storage.files import (
    PARTIAL,
    Migration,
    PathLike,
    read_header,
    read_with_checksum,
    write_tree,
)
from sequince.storage.locks import locked
from sequince.storage.signals import exiting_on_sigterm, uninterrupted

HEAD = "head.h5"
JOURNAL = "calls"
"""The subfolder for the calls made since the head was written; see `journal`."""
_FILE_MANAGERS_FILES = ("Thumbs.db", "desktop.ini")


class CheckpointFolder:
    """Immutable segments of history, and a head that says how many of them are complete.

    A segment is written before the head that counts it. So a kill at any moment leaves the last
    head valid, a write costs only what is new, and a reader always sees a prefix of the history.

    A run holds the folder in a `with` block, from before it reads the head until its last write.
    That refuses a second job or an unwritable path at once, and lets `finally` clauses within the
    block run before SIGTERM ends the process. Readers need no block.

    Args:
        path: The folder, which need not exist yet.
        kind: What it holds, such as "ensemble". A folder of another kind is refused.
    """

    def __init__(self, path: PathLike, kind: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.kind = kind
        self._holds: list[ExitStack] = []
        self.restart()

    def restart(self) -> None:
        """Begin a new history. The folder must hold no head by the next write."""
        self._run, self._num_segments = uuid.uuid4().hex, 0
        self._segments_checksum: int | None = 0
        self._head_checksum: int | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not self._holds:
                self._take(stack)
            self._holds.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._holds.pop().close()

    def _take(self, stack: ExitStack) -> None:
        try:
            self.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(prefix=".", dir=self.path).close()
            stack.enter_context(locked(self.path))
            for leftover in self.path.glob(f"*.h5*{PARTIAL}"):
                leftover.unlink()
        except OSError as error:
            # A finished run can be resumed from a read-only folder, since it writes nothing.
            if not any(self.path.glob(HEAD)):
                raise self._unwritable(error) from error
        stack.enter_context(exiting_on_sigterm())

    def exists(self) -> bool:
        """Whether there is a checkpoint here. Anything else at the path is an error."""
        # The list comes first, since another job may be writing its first head.
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        if (self.path / HEAD).exists():
            return True
        if self.path.is_file() or any(map(self._is_foreign, names)):
            raise CheckpointError(
                f"{self.path} exists but is not a Sequince checkpoint folder, as it has no "
                f"{HEAD}. Give a path that is new, or an empty folder."
            )
        return False

    def _is_foreign(self, name: str) -> bool:
        # A kill before the first head leaves the first segment, the journal or a partial file.
        harmless = self._segment_path(0).name, JOURNAL, *_FILE_MANAGERS_FILES
        return not (name in harmless or name.startswith(".") or name.endswith(PARTIAL))

    def read_head(self, from_format_1: Migration | None = None) -> Any:
        """The latest head. Later calls of `segments` and `write` carry on from it.

        Args:
            from_format_1: Applied to the head if it has format version 1.
        """
        if not (self.path / HEAD).exists():
            cause = f": it has no {HEAD}" * self.path.is_dir()
            advice = " It is a file; open it with sequince.load." * self.path.is_file()
            raise CheckpointError(f"There is no checkpoint at {self.path}{cause}.{advice}")

        def migrate(head: dict[str, Any]) -> dict[str, Any]:
            data = from_format_1(head["data"]) if from_format_1 else head["data"]
            return head | {"segments_checksum": None, "data": data}

        head, self._head_checksum = read_with_checksum(self.path / HEAD, self.kind, migrate)
        self._run, self._num_segments = head["run"], head["num_segments"]
        self._segments_checksum = head["segments_checksum"]
        return head["data"]

    def segments(
        self, num_rows: int | None = None, count_rows: Callable[[Any], int] = len
    ) -> Iterator[Any]:
        """The segments that the head counts, oldest first. Read to the end, to have them checked.

        Args:
            num_rows: How many rows the head says that they hold. No row beyond that is yielded.
            count_rows: The number of rows in a segment.
        """
        checksum = rows = 0
        for index in range(self._num_segments):
            path = self._segment_path(index)
            segment, own_checksum = read_with_checksum(path, f"{self.kind} segment")
            if (segment["run"], segment["index"]) != (self._run, index):
                raise CheckpointError(f"{path} belongs to another run.")
            checksum = _chain(checksum, own_checksum)
            if num_rows is not None and (rows := rows + count_rows(segment["data"])) > num_rows:
                break
            yield segment["data"]
        if num_rows not in (rows, None) or self._segments_checksum not in (checksum, None):
            raise CheckpointError(
                f"The segments in {self.path} are not those that its head describes, as when two "
                "jobs have written there at once. Start again with a new path."
            )

    def write(self, head: Any, segment: Any = None) -> None:
        """Replace the head, after appending `segment` if there is one. Both are plain trees."""
        with self, uninterrupted():
            # This is the only guard between saves that hold no lock, or where there are no locks.
            is_blank = not self._num_segments and not (self.path / HEAD).exists()
            if not is_blank and self._head_checksum != read_header(self.path / HEAD)["checksum"]:
                raise CheckpointError(
                    f"Another run has written to {self.path}. Give each run a path of its own."
                )
            try:
                self._write(head, segment)
            except OSError as error:
                raise self._unwritable(error) from error

    def _write(self, head: Any, segment: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        count, checksum = self._num_segments, self._segments_checksum
        if segment is not None:
            record = {"run": self._run, "index": count, "data": segment}
            added = write_tree(self._segment_path(count), f"{self.kind} segment", record)
            count, checksum = count + 1, None if checksum is None else _chain(checksum, added)
        record = {"run": self._run, "num_segments": count, "segments_checksum": checksum}
        self._head_checksum = write_tree(self.path / HEAD, self.kind, record | {"data": head})
        self._num_segments, self._segments_checksum = count, checksum

    def _unwritable(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"Cannot write to the checkpoint folder {self.path}: {error}")

    def _segment_path(self, index: int) -> Path:
        return self.path / f"segment-{index:06d}.h5"


def _chain(earlier: int, checksum: int) -> int:
    return zlib.crc32(str(checksum).encode(), earlier)
