"""Saving a run as it goes, and reading it back."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sequince import random
from sequince.arrays import backend
from sequince.errors import CheckpointError
from sequince.smc.calls import CallLog, logging_to
from sequince.smc.results import SMCResult
from sequince.storage.files import PathLike, read_header
from sequince.storage.folders import HEAD, CheckpointFolder
from sequince.storage.journal import CallJournal
from sequince.storage.pacing import Pacer

_FOLDER_KIND = "SMC checkpoint"


class CheckpointWriter:
    """Keeps a pipeline's checkpoint folder up to date.

    The run is saved at its start, as it goes, and when it ends for any reason short of a kill. A
    folder that holds another run, or that another job is using, is refused.

    Args:
        path: The folder. It is made if need be.
        every_iteration: Save after each iteration. By default quick ones are saved together.
        kind: For a sampler built on a pipeline, the name by which `sequince.load` knows its folder.

    Examples:
        >>> import numpy as np, sequince
        >>> def log_normal(x): return -0.5 * (x**2).sum(axis=1)
        >>> writer = sequince.CheckpointWriter("run")
        >>> smc, _, _ = sequince.make_standard_bayesian_smc(
        ...     log_normal, log_normal, checkpoint_writers=[writer]
        ... )
        >>> start = sequince.ParticleState(np.random.default_rng(0).normal(size=(200, 2)))
        >>> smc.run(start, rng=0, num_steps=0).complete, writer.exists()
        (False, True)
        >>> smc.run(runtime=smc.resume_from(writer)).complete
        True
    """

    def __init__(
        self, path: PathLike, *, every_iteration: bool = False, kind: str = _FOLDER_KIND
    ) -> None:
        self._folder = CheckpointFolder(path, kind)
        self.every_iteration = every_iteration

    @property
    def path(self) -> Path:
        """The folder, as an absolute path."""
        return self._folder.path

    @property
    def kind(self) -> str:
        """What the folder holds."""
        return self._folder.kind

    def exists(self) -> bool:
        """Whether the path holds a checkpoint to resume from."""
        return self._folder.exists()


class Checkpoints:
    """The folders of one run, and the log of its calls. They are held until `stack` closes.

    A folder is refused unless it is empty or holds an earlier state of `resumed`.
    """

    def __init__(
        self, writers: Sequence[CheckpointWriter], resumed: SMCResult | None, stack: ExitStack
    ) -> None:
        self._stack, self._pacer = stack, Pacer()
        self._is_paced = not any(writer.every_iteration for writer in writers)
        folders = [stack.enter_context(CheckpointFolder(w.path, w.kind)) for w in writers]
        self._num_saved = {folder: _claim(folder, resumed) for folder in folders}
        self._outside = {} if resumed is None else resumed.outside
        self._log = CallLog(self._outside)
        stack.enter_context(logging_to(self._log))

    def record_calls(self) -> None:
        """From now on, keep the likelihood's calls and the points outside the support."""
        if self._num_saved:
            self._log.journal = self._stack.enter_context(CallJournal(next(iter(self._num_saved))))

    def update(self, result: SMCResult) -> None:
        """Take note of the start or of a finished iteration, and save it if that is due."""
        self._outside = self._log.outside
        if self._num_saved and not result.complete and (self._pacer.due() or not self._is_paced):
            is_new = result.num_iterations > min(self._num_saved.values())
            self.save(result)
            if is_new and self._log.journal is not None:
                self._log.journal.clear()

    def save(self, result: SMCResult, *, is_changed: bool = True) -> None:
        """Write the head, and the iterations that each folder lacks."""
        for folder, num_saved in self._num_saved.items():
            if not folder.exists():
                # Someone may have cleared a scratch disk meanwhile.
                folder.restart()
                num_saved = 0
            elif not is_changed and num_saved == result.num_iterations:
                continue
            with self._pacer.saving():
                head = result.to_tree(with_outputs=False) | {"outside": self._outside}
                folder.write(head, result.output_log[num_saved : result.num_iterations] or None)
                self._num_saved[folder] = result.num_iterations
        if result.complete and self._log.journal is not None:
            self._log.journal.clear()


def _claim(folder: CheckpointFolder, resumed: SMCResult | None) -> int:
    """The number of iterations of this run that `folder` holds."""
    if not folder.exists():
        return 0
    head = folder.read_head()
    is_same = resumed is not None and head["run_id"] == resumed.run_id
    if resumed is None or not is_same or head["num_iterations"] > resumed.num_iterations:
        raise CheckpointError(
            f"{folder.path} already holds {'a later' if is_same else 'another'} run. "
            "Continue it with smc.run(runtime=smc.resume_from(path)), or use a new path."
        )
    return head["num_iterations"]


def read_checkpoint(path: PathLike) -> SMCResult:
    """Read a pipeline's checkpoint, without its model. The run may still be going.

    Args:
        path: The folder of a `CheckpointWriter`.

    Returns:
        The run as last saved, in NumPy arrays.

    Examples:
        >>> import numpy as np, sequince
        >>> def log_normal(x): return -0.5 * (x**2).sum(axis=1)
        >>> smc, _, _ = sequince.make_standard_bayesian_smc(
        ...     log_normal, log_normal, checkpoint_writers=[sequince.CheckpointWriter("run")]
        ... )
        >>> start = sequince.ParticleState(np.random.default_rng(0).normal(size=(200, 2)))
        >>> _ = smc.run(start, rng=0, num_steps=1)
        >>> sequince.read_checkpoint("run").num_iterations
        1
    """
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
    if (folder.path / HEAD).exists():
        # Samplers that are built on a pipeline give its folder a kind of their own.
        folder.kind = read_header(folder.path / HEAD)["kind"]
    tree = folder.read_head()
    if "pipeline" not in tree:
        raise CheckpointError(f"{path} holds {folder.kind!r} data. Open it with sequince.load.")
    segments = folder.segments(tree["num_iterations"])
    return tree | {"outputs": [outputs for segment in segments for outputs in segment]}
