"""The steps that pipelines are assembled from."""

from sequince.steps.base import HostStep, SMCStep, Step, StepResult, UseTarget, record
from sequince.steps.control import Every, Group, Repeat, StopIf, When, apply_functional_if
from sequince.steps.dimensionality import AppendCoordinates
from sequince.steps.log import LogStep
from sequince.steps.mutation import (
    AdaptiveMutation,
    BlackJAXMutation,
    EmceeMutation,
    EnsembleMutation,
    ErynMutation,
    MetropolisHastings,
    MiniPCNMutation,
    RandomWalk,
)
from sequince.steps.proposal import AdaptGaussianProposal, Propagate
from sequince.steps.resampling import Resample
from sequince.steps.waste_free import WasteFree
from sequince.steps.weighting import (
    AdaptiveTempering,
    DataTempering,
    FixedTempering,
    IncrementalWeighting,
)

__all__ = [
    "AdaptGaussianProposal",
    "AdaptiveMutation",
    "AdaptiveTempering",
    "AppendCoordinates",
    "BlackJAXMutation",
    "DataTempering",
    "EmceeMutation",
    "EnsembleMutation",
    "ErynMutation",
    "Every",
    "FixedTempering",
    "Group",
    "HostStep",
    "IncrementalWeighting",
    "LogStep",
    "MetropolisHastings",
    "MiniPCNMutation",
    "Propagate",
    "RandomWalk",
    "Repeat",
    "Resample",
    "SMCStep",
    "Step",
    "StepResult",
    "StopIf",
    "UseTarget",
    "WasteFree",
    "When",
    "apply_functional_if",
    "record",
]
