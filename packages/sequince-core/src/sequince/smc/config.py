"""What a pipeline is made of: steps, callbacks and checkpoint writers."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from sequince.arrays.types import Key
from sequince.smc.checkpoints import CheckpointWriter
from sequince.smc.context import StepContext
from sequince.smc.results import SMCResult
from sequince.smc.state import ParticleState

StepResult: TypeAlias = tuple[ParticleState, StepContext, Key, Any]


class Step(Protocol):
    def __call__(self, state: ParticleState, context: StepContext, key: Key, /) -> StepResult: ...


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
