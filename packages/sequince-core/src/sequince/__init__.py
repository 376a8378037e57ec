"""Composable sequential Monte Carlo on NumPy, JAX, PyTorch and CuPy."""

from typing import TYPE_CHECKING, Any

from sequince import plots
from sequince.arrays.extras import member_export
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
    WorkerError,
)
from sequince.frameworks.converting import from_numpyro, from_pymc
from sequince.loading import load
from sequince.model.batched import BatchedLogDensity
from sequince.model.distributions.reading import ordered
from sequince.model.evaluation import BatchEvaluator
from sequince.model.priors import Prior
from sequince.model.transforms import (
    AffineTransform,
    BoundedTransform,
    ComposedTransform,
    PeriodicTransform,
)
from sequince.model.vectorizing import vectorize_jax
from sequince.pipelines.runner import SequentialMonteCarlo
from sequince.pipelines.tempering import make_standard_bayesian_smc
from sequince.progress import Progress
from sequince.proposals.moves import EnsembleMove
from sequince.results import Result
from sequince.smc import CheckpointWriter, ParticleState, SMCConfig, SMCResult, StepContext, Target
from sequince.smc.checkpoints import read_checkpoint
from sequince.smc.targets import Posterior, SequentialPosterior, TemperedPosterior
from sequince.statistics.samples import Samples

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
    "Progress",
    "ReliabilityWarning",
    "Result",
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
    "WorkerError",
    "from_numpyro",
    "from_pymc",
    "load",
    "make_standard_bayesian_smc",
    "ordered",
    "plots",
    "read_checkpoint",
    "vectorize_jax",
]
