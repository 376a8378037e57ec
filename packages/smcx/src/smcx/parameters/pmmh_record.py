"""The draws of `pmmh`, and its checkpoint.

The folder's head holds the settings, the `Chains` and a record of the model. Each segment holds the
draws of some consecutive steps, with the step as their first axis.
"""

from typing import Any, TypeAlias

import jax
import numpy as np

from sequince.storage.folders import CheckpointFolder
from sequince.storage.pacing import Pacer
from smcx.parameters import checkpoints, pytrees
from smcx.parameters.bank import Bank, Filters
from smcx.parameters.moves import Proposal
from smcx.parameters.warm_up import Chains
from smcx.tracing.staging import PyTree

KIND = "PMMH checkpoint"

Draws: TypeAlias = dict[str, Any]


class Record:
    """Keeps the draws and the latest chains, and saves them if there is a `folder`."""

    def __init__(
        self, folder: CheckpointFolder | None, settings: dict[str, Any], example: PyTree, bank: Bank
    ) -> None:
        self._folder, self._bank, self._pacer = folder, bank, Pacer()
        self.head: dict[str, Any] = {
            "settings": settings,
            "example": pytrees.to_plain(example),
            "state_example": pytrees.to_plain(jax.tree.map(lambda _: 0, bank.state)),
            "num_draws": 0,
        }
        self._segments: list[Draws] = []
        self._recent: list[Draws] = []
        self._unsaved: tuple[Chains, int] | None = None
        """The chains after the last whole step, and how many of the recent draws led to them."""

    def resume(self) -> Chains | None:
        """The chains in the folder, or None if it holds none."""
        if self._folder is None or not self._folder.exists():
            return None
        head = self._folder.read_head()
        checkpoints.require_same_settings(head["settings"], self.head["settings"])
        checkpoints.restore_model(self._bank, head["model"])
        self.head, self._segments = head, read_draws(self._folder, head)
        saved = head["chains"]
        self._bank.resize(saved["num_particles"])
        parts = {"filters": Filters(**saved["filters"]), "proposal": Proposal(**saved["proposal"])}
        return Chains(**saved | parts)

    def add(self, chains: Chains, draw: Draws | None) -> None:
        """Note a step, which has a draw unless it was one of warm-up."""
        if draw is not None:
            self._recent.append(draw)
        self._unsaved = chains, len(self._recent)
        if self._folder is not None and self._pacer.due():
            self.save()

    def save(self, *, is_interrupted: bool = False) -> None:
        """Write what is new. An interrupted run has no time to evaluate its model again."""
        if self._unsaved is None:
            return
        with self._pacer.saving():
            chains, count = self._unsaved
            recent = self._recent[:count]
            new = [jax.tree.map(lambda *rows: np.stack(rows), *recent)] if recent else []
            parts = {"filters": chains.filters._asdict(), "proposal": chains.proposal._asdict()}
            head = self.head.copy()
            head.update(chains=chains._asdict() | parts, num_draws=head["num_draws"] + count)
            if self._folder is not None:
                if not (is_interrupted and "model" in head):
                    paths = [segment["positions"] for segment in self._segments + new]
                    visited = np.concatenate([*paths, chains.filters.positions[None]])
                    visited = visited.reshape(-1, visited.shape[2])
                    head["model"] = checkpoints.record_model(self._bank, visited)
                self._folder.write(head, *new)
            self._segments += new
            self.head, self._recent, self._unsaved = head, [], None

    def draws(self, length: int) -> Draws:
        """The first `length` draws, once they are saved."""
        return jax.tree.map(lambda steps: steps[:length], joined(self._segments))


def read_draws(folder: CheckpointFolder, head: dict[str, Any]) -> list[Draws]:
    return list(folder.segments(head["num_draws"], lambda segment: len(segment["moved"])))


def joined(segments: list[Draws]) -> Draws:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *segments)
