"""Bayesian evidences and posteriors by nested-sampling sequential Monte Carlo."""

from sequince_ns.front_door import sample
from sequince_ns.nested.pipeline import make_nested_sampling_smc
from sequince_ns.nested.schedules import (
    FixedThresholdSchedule,
    QuantileThresholdSchedule,
    ThresholdSchedule,
    WorstParticleSchedule,
)
from sequince_ns.nested.shells import NestedSamplingLevel
from sequince_ns.nested.steps import (
    LikelihoodConstrainedPrior,
    ShellSelection,
    SurvivorWeighting,
    ThresholdError,
)
from sequince_ns.results.comparing import BayesFactor, CombinedResult, bayes_factor, combine
from sequince_ns.results.findings import Mode, SearchReport
from sequince_ns.results.run import NestedSamplingSMCResult

__all__ = [
    "BayesFactor",
    "CombinedResult",
    "FixedThresholdSchedule",
    "LikelihoodConstrainedPrior",
    "Mode",
    "NestedSamplingLevel",
    "NestedSamplingSMCResult",
    "QuantileThresholdSchedule",
    "SearchReport",
    "ShellSelection",
    "SurvivorWeighting",
    "ThresholdError",
    "ThresholdSchedule",
    "WorstParticleSchedule",
    "bayes_factor",
    "combine",
    "make_nested_sampling_smc",
    "sample",
]


def get_cobaya_class() -> type:
    """Cobaya calls this when its input names `sequince_ns` as the sampler."""
    from sequince_ns.frameworks.cobaya import Sequince

    return Sequince
