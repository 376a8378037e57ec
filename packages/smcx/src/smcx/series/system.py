"""Blocks side by side: from coordinates to parameters, to entries, to the engine's model."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.gaussian import engine
from smcx.parameters.maximizing import Function
from smcx.series.blocks import FAMILY, MEAN, MOVE, NOISE, SHOCK, START, TERMS, Block

_STEP = 1e-30


class System:
    """Every method takes a batch, with one model in each row."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.names = tuple(name for block in blocks for name in block.names)
        self.states = _spans([len(block.transition) for block in blocks])
        self.parts = list(zip(blocks, _spans([len(b.names) for b in blocks]), strict=True))
        self.is_variance = _joined([(b.is_variance, len(b.names)) for b in blocks])
        self.has_edge = _joined([(b.has_edge, len(b.names)) for b in blocks])
        # The engine needs a state. One that stays at zero serves a model that is only noise.
        self.size = size = max(self.states[-1].stop, 1)
        every = [*self.names, *(name for block in blocks for name in block.coefficients)]
        if len(set(every)) < len(every):
            raise ArgumentError(
                f"Two parameters share a name, among {every}. Rename that input, and use each "
                "input in one Regression only."
            )

        # All terms lie end to end in one vector, so that one assignment sets every entry.
        self._terms = dict(zip(TERMS, _spans([size, *[size**2] * 3, 1, 2]), strict=True))
        self._template = np.zeros(self._terms[FAMILY].stop)
        transition = self._template[self._terms[MOVE]].reshape(size, size)
        self.is_diffuse = np.zeros(size, bool)
        self.loading = np.zeros((*max(block.loading.shape[:-1] for block in blocks), size))
        slots, columns, shocked = [], set(), set()
        for block, states in zip(blocks, self.states, strict=True):
            transition[states, states] = block.transition
            self.loading[..., states], self.is_diffuse[states] = block.loading, block.is_diffuse
            corners = dict.fromkeys((START, MOVE, SHOCK), states.start * (size + 1))
            corners |= {MEAN: states.start, NOISE: 0, FAMILY: 0}
            firsts = {term: self._terms[term].start + corners[term] for term in TERMS}
            slots += [firsts[term] + row * size + column for term, row, column in block.slots]
            columns |= {states.start + column for term, _, column in block.slots if term == MOVE}
            shocked |= {states.start + row for term, row, _ in block.slots if term == SHOCK}
        self._slots = np.array(slots, int)
        self.columns, self.shocked = tuple(sorted(columns)), sorted(shocked)

    def parameters(self, coordinates: HostArray, unit: float) -> HostArray:
        """The parameters at these coordinates, for data whose scale is `unit`."""
        parts = [block.parameters(coordinates[:, part]) for block, part in self.parts]
        return np.concatenate(parts, axis=1) * np.where(self.is_variance, unit**2, 1)

    def entries(self, params: HostArray) -> HostArray:
        return np.concatenate([b.entries(params[:, part]) for b, part in self.parts], axis=1)

    def is_valid(self, params: HostArray) -> HostArray:
        each = [block.is_valid(params[:, part]) for block, part in self.parts]
        return np.all(each, axis=0) & np.isfinite(params).all(axis=1)

    def model(self, entries: HostArray) -> tuple[engine.Model, HostArray]:
        """The engine's model, and the parameters of the family of observations."""
        count, size, terms = len(entries), self.size, self._terms
        flat = self._template[None].repeat(count, axis=0)
        flat[:, self._slots] = entries
        squares = flat[:, size : terms[SHOCK].stop].reshape(count, 3, size, size)
        model = engine.Model(
            flat[:, :size],
            squares[:, 0],
            squares[:, 1],
            squares[:, 2],
            self.loading[None, ..., None, :],
            flat[:, terms[NOISE], None],
            diffuse=self.is_diffuse[None],
        )
        return model, flat[:, terms[FAMILY]]

    def slopes(self, by_model: engine.Model, by_family: HostArray | None = None) -> HostArray:
        """The derivatives by the entries, from those by everything that `model` returns."""
        count = len(by_model.initial_mean)
        parts = [term.reshape(count, -1) for term in by_model[:4]]
        last = by_model.observation_covariance.reshape(count, -1)[:, :1]
        extra = [] if by_family is None else [by_family]
        return np.concatenate([*parts, last, *extra], axis=1).take(self._slots, axis=1)

    def by_coordinates(self, by_entries: Function, unit: float, scale: float) -> Function:
        """A function of entries, with its gradient, as one of coordinates times `scale`."""

        def function(points: HostArray) -> tuple[HostArray, HostArray]:
            entries, jacobians = with_jacobians(
                lambda rows: self.entries(self.parameters(rows / scale, unit)), points
            )
            values, slopes = by_entries(entries)
            return values, (jacobians @ slopes[:, :, None])[:, :, 0]

        return function


def with_jacobians(
    function: Callable[[HostArray], HostArray], points: HostArray
) -> tuple[HostArray, HostArray]:
    """An analytic function's values (n, m) and derivatives (n, k, m) at points (n, k)."""
    count, size = points.shape
    steps = np.zeros((count, size * size), complex)
    steps[:, :: size + 1] = 1j * _STEP
    moved = function(points.repeat(size, axis=0) + steps.reshape(-1, size))
    moved = moved.reshape(count, size, -1)
    return moved[:, 0].real, moved.imag / _STEP


def _spans(sizes: Sequence[int]) -> list[slice]:
    ends = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _joined(flags: Sequence[tuple[Sequence[bool] | bool, int]]) -> HostArray:
    each = ([flag] * count if isinstance(flag, bool) else flag for flag, count in flags)
    return np.array(list(itertools.chain(*each)), bool)
