"""Bayesian evidences and posteriors by nested-sampling sequential Monte Carlo."""

from sequince_ns.front_door import sample
from sequince_ns.pipeline import make_nested_sampling_smc
from sequince_ns.results import NestedSamplingLevel, NestedSamplingSMCResult
from sequince_ns.schedules import (
    FixedThresholdSchedule,
    QuantileThresholdSchedule,
    ThresholdSchedule,
    WorstParticleSchedule,
)
from sequince_ns.steps import (
    LikelihoodConstrainedPrior,
    ShellSelection,
    SurvivorWeighting,
    ThresholdError,
)

__all__ = [
    "FixedThresholdSchedule",
    "LikelihoodConstrainedPrior",
    "NestedSamplingLevel",
    "NestedSamplingSMCResult",
    "QuantileThresholdSchedule",
    "ShellSelection",
    "SurvivorWeighting",
    "ThresholdError",
    "ThresholdSchedule",
    "WorstParticleSchedule",
    "make_nested_sampling_smc",
    "sample",
]
