"""Saving a run as it goes, and reading it back."""

import time
from pathlib import Path
from typing import Any

from sequince import random
from sequince.arrays import backend
from sequince.errors import CheckpointError
from sequince.smc.results import SMCResult
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder

_FOLDER_KIND = "SMC checkpoint"
_WORK_PER_WRITE = 10
"""A write is put off until the run has worked this many times as long as the last write took."""


class CheckpointWriter:
    """Keeps a checkpoint folder up to date.

    It writes at the start, after iterations, and when the run ends for any reason short of a kill.
    Quick iterations are saved several at a time, so that writing takes under a tenth of the run;
    `every_iteration` turns that off. A folder that holds another run is never written to.
    """

    def __init__(self, path: PathLike, *, every_iteration: bool = False) -> None:
        self._folder = CheckpointFolder(path, _FOLDER_KIND)
        self._every_iteration = every_iteration
        self._saved: tuple[str, int] | None = None
        self._next_write = 0.0

    @property
    def path(self) -> Path:
        return self._folder.path

    def exists(self) -> bool:
        """Whether the path holds a checkpoint to resume from."""
        return self._folder.exists()

    def claim(self, run_id: str, num_iterations: int) -> int:
        """Check that the folder is free for this run, and return how many iterations it holds."""
        self._saved = None
        with self._folder:
            is_new = not self._folder.exists()
        if is_new:
            self._folder = CheckpointFolder(self.path, _FOLDER_KIND)
            return 0
        head = self._folder.read_head()
        if head["run_id"] != run_id or head["num_iterations"] > num_iterations:
            raise CheckpointError(
                f"{self.path} already holds {'a later' if head['run_id'] == run_id else 'another'} "
                "run. Continue it with smc.run(runtime=smc.resume_from(path)), or use a new path."
            )
        return head["num_iterations"]

    def update(self, result: SMCResult) -> None:
        if self._every_iteration or time.monotonic() >= self._next_write:
            self.write(result)

    def finish(self, result: SMCResult) -> None:
        """The last write of a run. It is completed even if Ctrl-C lands inside it."""
        try:
            self.write(result)
        except KeyboardInterrupt:
            self.write(result)
            raise

    def write(self, result: SMCResult) -> None:
        started = time.monotonic()
        # If Ctrl-C lands inside this write, the next one must ask the disk what was saved.
        saved, self._saved = self._saved, None
        if saved is not None and saved[0] == result.run_id and self._folder.exists():
            num_saved = saved[1]
        else:
            num_saved = self.claim(result.run_id, result.num_iterations)
        segment = result.output_log[num_saved : result.num_iterations]
        self._folder.write(result.to_tree(with_outputs=False), segment or None)
        self._saved = result.run_id, result.num_iterations
        finished = time.monotonic()
        self._next_write = finished + _WORK_PER_WRITE * (finished - started)


def read_checkpoint(path: PathLike) -> SMCResult:
    """The run in a checkpoint folder, as NumPy arrays. The run may still be going."""
    return SMCResult.from_tree(_read_folder(path))


def restore_checkpoint(path: PathLike) -> SMCResult:
    """The run in a checkpoint folder, back in its own array library."""
    tree = _read_folder(path)
    like = backend.example_array(**tree["placement"])
    saved_dtype = tree["state"]["particles"].dtype
    if tree["placement"]["library"] != "numpy":
        for part in ("state", "context", "outputs"):
            tree[part] = backend.map_arrays(lambda a: backend.from_numpy(a, like), tree[part])
    if backend.to_numpy(tree["state"]["particles"][:1, :1]).dtype != saved_dtype:
        raise CheckpointError(
            f"{path} holds {saved_dtype} particles, which JAX would narrow. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return SMCResult.from_tree(tree | {"random_state": random.import_stream(tree["random_state"])})


def _read_folder(path: PathLike) -> dict[str, Any]:
    folder = CheckpointFolder(path, _FOLDER_KIND)
    tree = folder.read_head()
    tree["outputs"] = [outputs for segment in folder.segments() for outputs in segment]
    return tree
