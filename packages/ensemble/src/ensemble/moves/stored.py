"""Moves as a checkpoint holds them."""

from dataclasses import asdict, is_dataclass
from typing import Any

from ensemble.moves import built_in
from ensemble.moves.mixture import MoveMixture
from sequince.errors import ArgumentError

# Files hold these public names, with the moves' public arguments.
_BUILT_IN: dict[str, Any] = {name: c for name, c in vars(built_in).items() if is_dataclass(c)}


def describe(mixture: MoveMixture) -> dict[str, Any]:
    """The mixture as plain data. Of a custom move, only the name is kept."""
    moves: list[Any] = list(mixture.moves)
    return {
        "moves": [
            [type(move).__name__, asdict(move) if type(move) in _BUILT_IN.values() else None]
            for move in moves
        ],
        "weights": list(mixture.weights),
        "schedule": mixture.schedule,
    }


def rebuild(description: dict[str, Any]) -> MoveMixture:
    """The inverse of `describe`."""
    for name, settings in description["moves"]:
        if settings is None:
            raise ArgumentError(f"This checkpoint uses the custom move {name}; pass move= again.")
    moves = [_BUILT_IN[name](**settings) for name, settings in description["moves"]]
    return MoveMixture(moves, description["weights"], schedule=description["schedule"])
