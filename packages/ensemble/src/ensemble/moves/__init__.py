"""The moves, their mixtures and the default choice."""

from ensemble.moves.base import CustomMove, Move
from ensemble.moves.built_in import (
    AdaptiveCrankNicolsonMove,
    CrankNicolsonMove,
    DEMove,
    DESnookerMove,
    GaussianReplacementMove,
    HamiltonianMove,
    StretchMove,
)
from ensemble.moves.default import default_move
from ensemble.moves.mixture import MoveMixture, as_mixture
from ensemble.moves.stored import describe, rebuild

__all__ = [
    "AdaptiveCrankNicolsonMove",
    "CrankNicolsonMove",
    "CustomMove",
    "DEMove",
    "DESnookerMove",
    "GaussianReplacementMove",
    "HamiltonianMove",
    "Move",
    "MoveMixture",
    "StretchMove",
    "as_mixture",
    "default_move",
    "describe",
    "rebuild",
]
