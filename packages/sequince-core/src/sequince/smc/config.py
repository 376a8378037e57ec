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
    """A pure function from `(state, context, key)` to `(state, context, key, output)`.

    The output is the step's diagnostics: None, or arrays in dicts and tuples.

    Examples:
        >>> import sequince as sq
        >>> def shift(state, context, key):
        ...     return state.replace(particles=state.particles + 1), context, key, None
        >>> smc = sq.SequentialMonteCarlo([shift])
        >>> smc.run(sq.ParticleState([0.0]), rng=0, num_steps=3).state.particles
        array([[3.]])
    """

    def __call__(self, state: ParticleState, context: StepContext, key: Key, /) -> StepResult: ...


class Callback(Protocol):
    """Called on the host after each iteration, under both drivers."""

    def __call__(
        self, state: ParticleState, context: StepContext, result: SMCResult, /
    ) -> None: ...


@dataclass(frozen=True)
class SMCConfig:
    """A read-only snapshot of a pipeline. Its steps and callbacks are the caller's own objects.

    Examples:
        >>> import sequince as sq
        >>> sq.SequentialMonteCarlo([sq.steps.Resample()]).config.auto_normalize
        True
    """

    steps: tuple[Step, ...]
    callbacks: tuple[Callback, ...]
    checkpoint_writers: tuple[CheckpointWriter, ...]
    auto_normalize: bool
