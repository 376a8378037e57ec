"""The host-side configuration of a pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sequince.smc.checkpoints import CheckpointWriter
    from sequince.smc.context import StepContext
    from sequince.smc.results import SMCResult
    from sequince.smc.state import ParticleState
    from sequince.steps.base import Step


class Callback(Protocol):
    """Called on the host after each iteration, under both drivers."""

    def __call__(
        self, state: ParticleState, context: StepContext, result: SMCResult, /
    ) -> None: ...


@dataclass(frozen=True)
class SMCConfig:
    """A read-only snapshot. The steps and callbacks in it are the caller's own objects."""

    steps: tuple[Step, ...]
    callbacks: tuple[Callback, ...]
    checkpoint_writers: tuple[CheckpointWriter, ...]
    auto_normalize: bool
