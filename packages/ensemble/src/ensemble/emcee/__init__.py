"""emcee 3's interface on this library's engine: `from ensemble import emcee` runs its scripts."""

from ensemble.emcee import autocorr, backends, moves
from ensemble.emcee.sampler import EnsembleSampler, walkers_independent
from ensemble.emcee.state import State

__version__ = "3.1"
"""The version of emcee's interface, which some libraries check."""

__all__ = ["EnsembleSampler", "State", "autocorr", "backends", "moves", "walkers_independent"]
