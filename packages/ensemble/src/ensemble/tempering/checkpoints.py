"""Saving `temper`. A folder's head holds the latest round; earlier ones are of no further use."""

from dataclasses import replace
from typing import Any

import numpy as np

from ensemble.results import UNFINISHED
from ensemble.storage.checkpoints import require_same
from ensemble.tempering.likelihood import Likelihood, Model
from ensemble.tempering.results import Goals, TemperedResult, assess
from ensemble.tempering.rounds import Round
from sequince.arrays.types import HostArray
from sequince.errors import CheckpointError
from sequince.model.constraints import ALLOWED_SHARE
from sequince.storage.files import PathLike
from sequince.storage.folders import CheckpointFolder
from sequince.storage.pacing import Pacer
from sequince.storage.rechecking import keep_outside, require_unchanged

KIND = "ensemble tempering"


class Saver:
    def __init__(
        self, folder: CheckpointFolder, evaluate: Likelihood, settings: dict[str, Any], goals: Goals
    ) -> None:
        self._folder, self._evaluate, self._pacer = folder, evaluate, Pacer()
        self._head: dict[str, Any] = {"settings": settings, "goals": goals._asdict()}
        self._unsaved: Round | None = None
        self._outside: HostArray | None = None

    def resume(self) -> Round:
        head, evaluate = _read_head(self._folder), self._evaluate
        for name, value in self._head["settings"].items():
            require_same(self._folder, name, head["settings"][name], value)
        current, self._outside = Round.restore(head["round"]), head["outside"]
        evaluate.blob_shape = head["model"]["blob_shape"]
        points, blobs = map(np.concatenate, current.walkers[:2])
        parameters = blobs[:, evaluate.columns]
        slack = 1e-9 * np.median(abs(parameters), axis=0)
        if not np.allclose(evaluate.prior.from_normal(points), parameters, 1e-9, slack):
            raise CheckpointError(
                f"The prior has changed since {self._folder.path} was written. Restore it, or give "
                "a new path."
            )
        require_unchanged(
            "log_likelihood", lambda x: evaluate(x)[:, 0], points, blobs[:, 0], self._outside
        )
        evaluate.num_calls = current.num_calls
        self._unsaved = None if head["complete"] else current
        return current

    def note(self, current: Round) -> None:
        # A round that has just begun has no chain for `sequince.load` to show, so the last stays.
        if current.walkers.done >= 2 * current.thin:
            self._unsaved = current
            if self._pacer.due():
                self._commit(complete=False)

    def finish(self) -> None:
        self._commit(complete=True)

    def _commit(self, complete: bool) -> None:
        """Save between sweeps, when no call in the journal is still needed."""
        self.save(complete)
        if (journal := self._evaluate.evaluator.journal) is not None:
            journal.clear()

    def save(self, complete: bool = False) -> None:
        if (current := self._unsaved) is None:
            return
        with self._pacer.saving():
            points, blobs = map(np.concatenate, current.walkers[:2])
            self._outside = keep_outside(self._outside, points, blobs[:, 0])
            state = {"round": current.export(), "outside": self._outside, "complete": complete}
            self._folder.write(self._head | state | {"model": self._evaluate.model._asdict()})
        self._unsaved = None if complete else current


def _read_head(folder: CheckpointFolder) -> dict[str, Any]:
    head = folder.read_head()
    # Earlier files have no blobs, and do not say whether the run ended.
    is_whole = head["round"]["walkers"]["done"] == head["round"]["length"]
    head["settings"].setdefault("blobs", False)
    head["settings"].setdefault(ALLOWED_SHARE, 1.0)
    model = {"names": head["settings"]["names"], "blob_shape": head.get("blob_shape")}
    return {"model": model, "complete": is_whole} | head


def open_folder(path: PathLike) -> TemperedResult:
    """What `sequince.load` returns: the latest round, as far as it has been saved."""
    head = _read_head(CheckpointFolder(path, KIND))
    result, _ = assess(Round.restore(head["round"]), Model(**head["model"]), Goals(**head["goals"]))
    if head["complete"]:
        return result
    return replace(result, complete=False, warnings=(UNFINISHED, *result.warnings))
