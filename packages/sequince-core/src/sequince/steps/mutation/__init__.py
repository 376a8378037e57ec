"""Markov kernels that move the particles and leave the target invariant."""

from sequince.steps.mutation.adapters import (
    BlackJAXMutation,
    EmceeMutation,
    ErynMutation,
    MiniPCNMutation,
)
from sequince.steps.mutation.adaptive import AdaptiveMutation
from sequince.steps.mutation.base import REMAINING_IMPORTANCE, Mutation, Reference
from sequince.steps.mutation.chains import Chains, Decision, Space
from sequince.steps.mutation.ensemble import EnsembleMutation
from sequince.steps.mutation.factory import make_mutation
from sequince.steps.mutation.metropolis import MetropolisHastings, RandomWalk
from sequince.steps.mutation.per_chain import MarkovKernel, PerChainMutation, Transition
from sequince.steps.mutation.sweeps import SweepingMutation

__all__ = [
    "REMAINING_IMPORTANCE",
    "AdaptiveMutation",
    "BlackJAXMutation",
    "Chains",
    "Decision",
    "EmceeMutation",
    "EnsembleMutation",
    "ErynMutation",
    "MarkovKernel",
    "MetropolisHastings",
    "MiniPCNMutation",
    "Mutation",
    "PerChainMutation",
    "RandomWalk",
    "Reference",
    "Space",
    "SweepingMutation",
    "Transition",
    "make_mutation",
]
