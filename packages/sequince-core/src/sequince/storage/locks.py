"""A lock on a folder, which the operating system releases when its process ends."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sequince.errors import CheckpointError

_held: dict[tuple[int, Path], object] = {}
"""The system's lock belongs to a whole process, so this tells the runs of one process apart."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` for one run, or raise `CheckpointError` at once if another has it."""
    key, claim = (os.getpid(), folder.resolve()), object()
    refusal = CheckpointError(
        f"Another job is running in {folder}. Wait for it to end, or give each job its own path."
    )
    if _held.setdefault(key, claim) is not claim:
        raise refusal
    try:
        # The file stays: were it removed, two jobs could each lock a different file of this name.
        with (folder / ".lock").open("ab") as file:
            if _is_taken(file.fileno()):
                raise refusal
            yield
    finally:
        del _held[key]


def _is_taken(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this is not inherited by forked workers, which may outlive a kill.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that the file system has no locks, as on some clusters.
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False
