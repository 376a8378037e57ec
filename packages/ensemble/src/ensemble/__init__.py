"""Ensemble MCMC that is fast, and reproducible to the bit. Start with `run`."""

from ensemble.arrays import validate_positions
from ensemble.diagnostics import Diagnostics, autocorrelation_time, diagnose
from ensemble.emcee import EnsembleSampler, State, autocorr, backends
from ensemble.errors import InvalidStateError
from ensemble.evaluation.executors import (
    KernelExecutor,
    PoolExecutor,
    SerialExecutor,
    ThreadedExecutor,
)
from ensemble.generators import Philox, Threefry
from ensemble.moves import (
    AdaptiveCrankNicolsonMove,
    CrankNicolsonMove,
    CustomMove,
    DEMove,
    DESnookerMove,
    GaussianReplacementMove,
    HamiltonianMove,
    MoveMixture,
    StretchMove,
    default_move,
)
from ensemble.results import Chain, NamedChain, Result
from ensemble.run import run
from ensemble.sampler import (
    CurrentState,
    current_state,
    initialize,
    sample,
    snapshot,
    step,
    synchronize,
)
from ensemble.state import EnsembleState
from ensemble.storage.checkpoints import load, read_chain, save
from ensemble.tempering.results import TemperedResult
from ensemble.tempering.run import temper
from sequince.model.batched import BatchedLogDensity

__all__ = [
    "AdaptiveCrankNicolsonMove",
    "BatchedLogDensity",
    "Chain",
    "CrankNicolsonMove",
    "CurrentState",
    "CustomMove",
    "DEMove",
    "DESnookerMove",
    "Diagnostics",
    "EnsembleSampler",
    "EnsembleState",
    "GaussianReplacementMove",
    "HamiltonianMove",
    "InvalidStateError",
    "KernelExecutor",
    "MoveMixture",
    "NamedChain",
    "Philox",
    "PoolExecutor",
    "Result",
    "SerialExecutor",
    "State",
    "StretchMove",
    "TemperedResult",
    "ThreadedExecutor",
    "Threefry",
    "autocorr",
    "autocorrelation_time",
    "backends",
    "current_state",
    "default_move",
    "diagnose",
    "initialize",
    "load",
    "read_chain",
    "run",
    "sample",
    "save",
    "snapshot",
    "step",
    "synchronize",
    "temper",
    "validate_positions",
]
