"""Blocks side by side: from coordinates to parameters, to entries, to the engine's model."""

import copy
import functools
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
        self._powers = 2.0 * self.is_variance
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
        self._start: dict[str, HostArray] = {}

    def from_row(self, first: int, means: HostArray, covariances: HostArray) -> "System":
        """The system of the rows from `first` on, given the state there."""
        later = copy.copy(self)
        later.loading = self.loading[first:] if self.loading.ndim > 1 else self.loading
        later.is_diffuse = np.zeros(self.size, bool)
        later._start = {MEAN: means, START: covariances}
        return later

    def parameters(self, coordinates: HostArray, unit: float) -> HostArray:
        """The parameters at these coordinates, for data whose scale is `unit`."""
        parts = [block.parameters(coordinates[:, part]) for block, part in self.parts]
        return np.concatenate(parts, axis=1) * unit**self._powers

    def entries(self, params: HostArray) -> HostArray:
        return np.concatenate([b.entries(params[:, part]) for b, part in self.parts], axis=1)

    def is_valid(self, params: HostArray) -> HostArray:
        each = [block.is_valid(params[:, part]) for block, part in self.parts]
        return np.all(each, axis=0) & np.isfinite(params).all(axis=1)

    def model(self, entries: HostArray) -> tuple[engine.Model, HostArray]:
        """The engine's model, and the parameters of the family of observations."""
        flat = self._template[None].repeat(len(entries), axis=0)
        flat[:, self._slots] = entries
        return self._views(flat)._replace(**self._start), flat[:, self._terms[FAMILY]]

    def _views(self, flat: HostArray) -> engine.Model:
        size, terms = self.size, self._terms
        prior, move, shock = (
            flat[:, size : terms[SHOCK].stop].reshape(-1, 3, size, size).swapaxes(0, 1)
        )
        look, noise = self.loading[None, ..., None, :], flat[:, terms[NOISE], None]
        return engine.Model(
            flat[:, :size], prior, move, shock, look, noise, diffuse=self.is_diffuse[None]
        )

    def gradient(self, series: HostArray, most: int) -> Function:
        """The log likelihood of a Gaussian series, for up to `most` rows of entries at once."""
        flat, slopes = (
            self._template[None].repeat(most, axis=0),
            np.zeros((most, self._template.size)),
        )
        into = self._views(slopes)._replace(observation_matrix=None, diffuse=None)  # type: ignore[arg-type]
        run = engine.gradient_into(into, self._views(flat), series[None, :, None], self.columns)

        def function(entries: HostArray) -> tuple[HostArray, HostArray]:
            flat[: len(entries), self._slots] = entries
            return run(len(entries)), slopes[: len(entries)].take(self._slots, axis=1)

        return function

    def slopes(self, by_model: engine.Model, by_family: HostArray) -> HostArray:
        """The derivatives by the entries, from those by everything that `model` returns."""
        count = len(by_model.initial_mean)
        parts = [term.reshape(count, -1) for term in by_model[:4]]
        last = by_model.observation_covariance.reshape(count, -1)[:, :1]
        return np.concatenate([*parts, last, by_family], axis=1).take(self._slots, axis=1)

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
    moved = function((points[:, None] + _steps(size)).reshape(-1, size)).reshape(count, size, -1)
    return moved[:, 0].real, moved.imag / _STEP


@functools.cache
def _steps(size: int) -> HostArray:
    return 1j * _STEP * np.eye(size)


def _spans(sizes: Sequence[int]) -> list[slice]:
    ends = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _joined(flags: Sequence[tuple[Sequence[bool] | bool, int]]) -> HostArray:
    each = ([flag] * count if isinstance(flag, bool) else flag for flag, count in flags)
    return np.array(list(itertools.chain(*each)), bool)
