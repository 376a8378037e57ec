"""What a run of sequential Monte Carlo works on: its state, context, target and result."""

from sequince.smc.checkpoints import CheckpointWriter
from sequince.smc.config import Callback, SMCConfig, Step, StepResult
from sequince.smc.context import Metadata, StepContext
from sequince.smc.results import SMCResult
from sequince.smc.state import ParticleState, Points
from sequince.smc.targets import Target, current_target, power

__all__ = [
    "Callback",
    "CheckpointWriter",
    "Metadata",
    "ParticleState",
    "Points",
    "SMCConfig",
    "SMCResult",
    "Step",
    "StepContext",
    "StepResult",
    "Target",
    "current_target",
    "power",
]
