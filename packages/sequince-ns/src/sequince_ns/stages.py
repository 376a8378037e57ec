"""Running the front door's pipelines in turn, each with its own stream and checkpoint folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from sequince.errors import CheckpointError
from sequince.pipelines.runner import SequentialMonteCarlo
from sequince.smc.checkpoints import CheckpointWriter, read_checkpoint
from sequince.smc.config import Callback
from sequince.smc.context import StepContext
from sequince.smc.results import SMCResult
from sequince.smc.state import ParticleState
from sequince.smc.targets import Posterior
from sequince.steps.base import HostStep, Step, UseTarget
from sequince.storage.files import PathLike

IN_NORMAL_COORDINATES = "in_normal_coordinates"
"""A metadata entry that marks the front door's runs."""

Start: TypeAlias = Callable[[np.random.Generator], tuple[ParticleState, dict[str, Any]]]


@dataclass(frozen=True, eq=False)
class RefinementTarget(Posterior):
    def evidence_refusal(self, context: StepContext) -> str:
        return "This run is a stage of sequince_ns.sample. Read the result that sample returns."


@dataclass(frozen=True, eq=False)
class PosteriorStep(HostStep, UseTarget):
    """The step of a stage after exploration, which has already counted its particles' calls."""

    def initialize_functional_state_and_context(
        self, state: ParticleState, context: StepContext
    ) -> tuple[ParticleState, StepContext]:
        state, prepared = super().initialize_functional_state_and_context(state, context)
        return state, prepared.replace(likelihood_calls=context.likelihood_calls)


@dataclass
class Stages:
    seed: int
    ndim: int
    checkpoint: PathLike | None
    progress: bool
    num_started: int = 0
    num_likelihood_calls: int = 0

    def run(self, name: str, steps: Sequence[Step], start: Start, *checks: Callback) -> SMCResult:
        """Start the stage, or resume it if its subfolder `name` holds a run."""
        result = self._run(name, steps, start, checks)
        self.num_likelihood_calls += result.num_likelihood_calls
        return result

    def _run(
        self, name: str, steps: Sequence[Step], start: Start, checks: Sequence[Callback]
    ) -> SMCResult:
        rng = np.random.default_rng([self.seed, self.num_started])
        self.num_started += 1
        writers = [] if self.checkpoint is None else [CheckpointWriter(Path(self.checkpoint, name))]
        smc = SequentialMonteCarlo(steps, callbacks=checks, checkpoint_writers=writers)
        identity = {
            "seed": self.seed,
            "number of parameters": self.ndim,
            IN_NORMAL_COORDINATES: True,
        }
        if not (writers and writers[0].exists()):
            state, metadata = start(rng)
            return smc.run(
                state, rng=rng, metadata=metadata | identity, progress=self.progress, warn=False
            )
        saved = read_checkpoint(writers[0].path).context.metadata
        for setting, value in identity.items():
            if saved.get(setting) != value:
                raise CheckpointError(
                    f"{self.checkpoint} holds a run whose {setting} is {saved.get(setting)}, not "
                    f"{value}. Give each run a checkpoint path of its own."
                )
        return smc.run(runtime=smc.resume_from(writers[0]), progress=self.progress, warn=False)
