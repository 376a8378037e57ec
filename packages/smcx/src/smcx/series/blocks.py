"""Each component as a block of a state-space model (Harvey, 1989).

Three sets of numbers describe a block. The search moves *coordinates*, which are unbounded and of
order one. They give the *parameters* that users see, and those give the *entries* of the matrices.
Both maps take rows of complex numbers and are analytic, so a complex step differentiates them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from sequince.arrays.types import HostArray

Map: TypeAlias = Callable[[HostArray], HostArray]
Slot: TypeAlias = tuple[str, int, int]
"""A term of the model, and a row and column in the block's part of it."""

MEAN, START, MOVE, SHOCK, NOISE, FAMILY = TERMS = (
    "initial_mean",
    "initial_covariance",
    "transition_matrix",
    "transition_covariance",
    "observation_covariance",
    "family",
)
_MOST_DAMPING = 1 - 1e-6
"""A damped state starts from its stationary distribution, which needs a factor below one."""


@dataclass(kw_only=True)
class Block:
    """The defaults are those of diffuse states, with parameters that are all variances."""

    names: Sequence[str]
    slots: Sequence[Slot]
    """Where the entries go."""
    entries: Map = lambda params: params
    parameters: Map = np.square
    """A variance is in units of the data's scale squared."""
    starts: Callable[[HostArray], Sequence[Sequence[float]] | HostArray] | None = None
    """From the data, coordinates to start at, the likeliest first. By default, ones."""
    is_valid: Callable[[HostArray], HostArray | np.bool] = lambda params: (params >= 0).all(axis=1)
    is_variance: Sequence[bool] | bool = True
    has_edge: Sequence[bool] | bool = True
    """Whether a parameter reaches the end of its range where its coordinate is zero."""
    canonical: Map = lambda coordinates: coordinates
    """The customary point, among those with the same likelihood."""
    transition: HostArray = field(default_factory=lambda: np.empty((0, 0)))
    loading: HostArray = field(default_factory=lambda: np.empty(0))
    """The states' weights in the observation: shape (n,), or (T, n) if they vary."""
    is_diffuse: Sequence[bool] | bool = True
    is_differenced: bool = False
    """Whether its diffuse states only undo differences."""
    shown: Mapping[str, HostArray] = field(default_factory=dict)
    """By name, the states' weights in each column of `components`."""
    coefficients: Sequence[str] = ()
    """The names of the states, if they are constants to report beside the parameters."""


def level(label: str) -> Block:
    one = np.ones(1)
    return Block(
        names=[f"{label}_variance"],
        slots=[(SHOCK, 0, 0)],
        transition=np.eye(1),
        loading=one,
        shown={label: one},
    )


def noise(label: str, is_state: bool) -> Block:
    """White noise. Under a count it is a state, since the observation has a noise of its own."""
    if not is_state:
        return Block(names=[f"{label}_variance"], slots=[(NOISE, 0, 0)])
    return Block(
        names=[f"{label}_variance"],
        slots=[(SHOCK, 0, 0), (START, 0, 0)],
        entries=lambda params: params.repeat(2, axis=1),
        transition=np.zeros((1, 1)),
        loading=np.ones(1),
        is_diffuse=False,
        shown={label: np.ones(1)},
    )


def trend(is_damped: bool) -> Block:
    # A slope's shocks add up twice, so they are usually much smaller than the others.
    weights = np.array([1, 0.1])
    block = Block(
        names=["level_variance", "slope_variance"],
        slots=[(SHOCK, 0, 0), (SHOCK, 1, 1)],
        parameters=lambda coordinates: coordinates**2 * weights,
        transition=np.array([[1.0, 1], [0, 1]]),
        loading=np.array([1.0, 0]),
        shown={"level": np.array([1.0, 0]), "slope": np.array([0.0, 1])},
    )
    if not is_damped:
        return block

    def parameters(coordinates: HostArray) -> HostArray:
        level, slope, damping = coordinates.T
        return np.array([level**2, *_damped(slope, damping)]).T

    def entries(params: HostArray) -> HostArray:
        level, slope, damping = params.T
        return np.array([level, slope, damping, slope / (1 - damping**2)]).T

    block.names = [*block.names, "slope_damping"]
    block.slots = [*block.slots, (MOVE, 1, 1), (START, 1, 1)]
    block.parameters, block.entries = parameters, entries
    block.starts = lambda series: [[1, 1, 0.3], [1, 1, 1.0], [1, 0.5, 0.05]]
    block.is_valid = lambda params: (params >= 0).all(axis=1) & (params[:, 2] < 1)
    block.is_variance, block.is_diffuse = [True, True, False], [True, False]
    return block


def season(label: str, period: float, harmonics: int | None) -> Block:
    if harmonics is None:
        size = int(period) - 1
        transition, loading, shocked = np.eye(size, k=-1), np.eye(1, size)[0], 1
        transition[0] = -1
    else:
        # At half the period a harmonic only changes its sign, and needs no second state.
        size = shocked = 2 * harmonics - (2 * harmonics == period)
        transition, loading = np.zeros((2 * harmonics,) * 2), 1.0 - np.arange(size) % 2
        for first in range(0, size, 2):
            angle = math.pi * (first + 2) / period
            cos, sin = math.cos(angle), math.sin(angle)
            transition[first : first + 2, first : first + 2] = [[cos, sin], [-sin, cos]]
    # Each harmonic's shocks add up over a period.
    weight = 0.3 if harmonics is None else 0.3 / (period * harmonics)
    return Block(
        names=[f"{label}_variance"],
        slots=[(SHOCK, state, state) for state in range(shocked)],
        entries=lambda params: params.repeat(shocked, axis=1),
        parameters=lambda coordinates: weight * coordinates**2,
        transition=transition[:size, :size],
        loading=loading,
        shown={label: loading},
    )


def cycle(label: str) -> Block:
    def parameters(coordinates: HostArray) -> HostArray:
        size, damping, period = coordinates.T
        return np.array([*_damped(2 * size, damping), 2 + np.exp(period)]).T

    def entries(params: HostArray) -> HostArray:
        variance, damping, period = params.T
        cos, sin = damping * np.cos(2 * np.pi / period), damping * np.sin(2 * np.pi / period)
        total = variance / (1 - damping**2)
        return np.array([variance, variance, total, total, cos, cos, sin, -sin]).T

    def starts(series: HostArray) -> list[list[float]]:
        """The highest peaks in the spectrum of the changes, and a spread of longer periods."""
        changes = np.diff(series)
        power = np.abs(np.fft.rfft(changes - changes.mean(), 4 * len(series))) ** 2
        peaks = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] > power[2:]))
        sharp = 4 * len(series) / peaks[np.argsort(-power[peaks])[:3]]
        broad = np.geomspace(5, max(len(series) / 3, 6), 4)
        return [[1, 0.35, math.log(period - 2)] for period in broad] + [
            [0.5, 0.1, math.log(period - 2)] for period in sharp
        ]

    diagonals = [(term, state, state) for term in (SHOCK, START, MOVE) for state in (0, 1)]
    return Block(
        names=[f"{label}_variance", f"{label}_damping", f"{label}_period"],
        slots=[*diagonals, (MOVE, 0, 1), (MOVE, 1, 0)],
        entries=entries,
        parameters=parameters,
        starts=starts,
        is_valid=lambda params: (params >= (0, 0, 2)).all(axis=1) & (params[:, 1] < 1),
        is_variance=[True, False, False],
        has_edge=[True, True, False],
        transition=np.zeros((2, 2)),
        loading=np.array([1.0, 0]),
        is_diffuse=False,
        shown={label: np.array([1.0, 0])},
    )


def regression(label: str, names: Sequence[str], inputs: HostArray, is_drifting: bool) -> Block:
    drifting, unit = names if is_drifting else [], np.eye(len(names))
    squares = (np.nan_to_num(inputs[:, : len(drifting)]) ** 2).mean(axis=0)
    weights = 0.3 / np.where(squares > 0, squares, 1)
    return Block(
        names=[f"{name}_variance" for name in drifting],
        slots=[(SHOCK, state, state) for state in range(len(drifting))],
        parameters=lambda coordinates: weights * coordinates**2,
        transition=unit,
        loading=np.nan_to_num(inputs),
        shown={label: inputs} | {f"{n}_coefficient": unit[k] for k, n in enumerate(drifting)},
        coefficients=() if is_drifting else names,
    )


def _damped(size: HostArray, decay: HostArray) -> tuple[HostArray, HostArray]:
    """The shocks' variance and the damping of a state whose own standard deviation is `size`.

    In these coordinates a state that never changes is an edge, and not the far end of a ridge.
    """
    damping = _MOST_DAMPING / (1 + decay**2)
    return size**2 * (1 - damping**2), damping
