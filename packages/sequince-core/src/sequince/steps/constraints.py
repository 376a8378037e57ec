"""The steps of nested sampling. They live in `sequince-ns`, and are fetched from it on use."""

from typing import TYPE_CHECKING, Any

from sequince.arrays.extras import member_export

if TYPE_CHECKING:
    from sequince_ns import FixedThresholdSchedule as FixedThresholdSchedule
    from sequince_ns import LikelihoodConstrainedPrior as LikelihoodConstrainedPrior
    from sequince_ns import NestedSamplingLevel as NestedSamplingLevel
    from sequince_ns import QuantileThresholdSchedule as QuantileThresholdSchedule
    from sequince_ns import ShellSelection as ShellSelection
    from sequince_ns import SurvivorWeighting as SurvivorWeighting
    from sequince_ns import WorstParticleSchedule as WorstParticleSchedule


def __getattr__(name: str) -> Any:
    return member_export(name, __name__)
