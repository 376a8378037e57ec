"""Composable sequential Monte Carlo on NumPy, JAX, PyTorch and CuPy."""

from typing import TYPE_CHECKING, Any

from sequince import plots
from sequince.batched import BatchedLogDensity
from sequince.checkpoints import CheckpointWriter, read_checkpoint
from sequince.config import SMCConfig
from sequince.context import StepContext
from sequince.errors import (
    ArgumentError,
    CheckpointError,
    CollapseError,
    ConfigurationError,
    DensityError,
    MemoryLimitError,
    MissingDependencyError,
    ReliabilityWarning,
    ResultError,
    SequinceError,
    SequinceWarning,
)
from sequince.extras import member_export
from sequince.moves import EnsembleMove
from sequince.pools import BatchEvaluator
from sequince.priors import Prior
from sequince.results import SMCResult
from sequince.runner import SequentialMonteCarlo
from sequince.samples import Samples
from sequince.state import ParticleState
from sequince.targets import Posterior, SequentialPosterior, Target, TemperedPosterior
from sequince.tempering import make_standard_bayesian_smc
from sequince.transforms import (
    AffineTransform,
    BoundedTransform,
    ComposedTransform,
    PeriodicTransform,
)
from sequince.vectorizing import vectorize_jax

if TYPE_CHECKING:
    from sequince_ns import FixedThresholdSchedule as FixedThresholdSchedule
    from sequince_ns import LikelihoodConstrainedPrior as LikelihoodConstrainedPrior
    from sequince_ns import NestedSamplingLevel as NestedSamplingLevel
    from sequince_ns import NestedSamplingSMCResult as NestedSamplingSMCResult
    from sequince_ns import QuantileThresholdSchedule as QuantileThresholdSchedule
    from sequince_ns import ShellSelection as ShellSelection
    from sequince_ns import SurvivorWeighting as SurvivorWeighting
    from sequince_ns import WorstParticleSchedule as WorstParticleSchedule
    from sequince_ns import make_nested_sampling_smc as make_nested_sampling_smc


def __getattr__(name: str) -> Any:
    return member_export(name)


__all__ = [
    "AffineTransform",
    "ArgumentError",
    "BatchEvaluator",
    "BatchedLogDensity",
    "BoundedTransform",
    "CheckpointError",
    "CheckpointWriter",
    "CollapseError",
    "ComposedTransform",
    "ConfigurationError",
    "DensityError",
    "EnsembleMove",
    "MemoryLimitError",
    "MissingDependencyError",
    "ParticleState",
    "PeriodicTransform",
    "Posterior",
    "Prior",
    "ReliabilityWarning",
    "ResultError",
    "SMCConfig",
    "SMCResult",
    "Samples",
    "SequentialMonteCarlo",
    "SequentialPosterior",
    "SequinceError",
    "SequinceWarning",
    "StepContext",
    "Target",
    "TemperedPosterior",
    "make_standard_bayesian_smc",
    "plots",
    "read_checkpoint",
    "vectorize_jax",
]
