"""Laying out arrays for the compiled code, and sharing a batch among the cores."""

import functools
import math
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sequince.arrays.arguments import require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.layout import Floats, Model, Results, Terms
from smcx.gaussian.engine.loading import entry

_UNWANTED = Results(*(np.empty((0,) * ndim) for ndim in (1, 3, 4, 3, 4, 2, 3, 3, 4)))
_NO_SLOPES = Terms(*[np.empty((0, 0, 0, 0))] * len(Terms._fields))
_NO_TAPE, _NO_COLUMNS = np.empty((1, 0)), np.empty(0, np.intp)
_IS_VECTOR = {name: not name.endswith(("matrix", "covariance")) for name in Terms._fields}
_MOST_SHARED = 128
"""Series that share a pass. More would not stay in the cache."""
_WORTH_A_THREAD = 1e6
"""In entries of a covariance, over all steps and models: about a millisecond's work."""
_REMEDY = "Feed a stream the series in pieces, or take fewer series at once."


def log_likelihood(model: Model, emissions: Floats) -> Floats:
    """The log likelihood alone."""
    return moments(model, emissions, ())["marginal_loglik"]


def gradient(
    model: Model, emissions: Floats, columns: Sequence[int] = (), **options: Any
) -> tuple[Floats, Model]:
    """The log likelihood, and its derivatives by each term that is given, in that term's shape.

    Those by the two matrices cost d² a step for each column, so they are zero but in `columns`.
    The `options` are `resolution` and `may_widen`, as for `moments`.
    """
    rank = emissions.ndim - 2
    batch = (max(len(x) for x in (emissions, *model) if x is not None),) * rank
    slopes = Model._make(
        [*(x if x is None else np.zeros(batch + x.shape[rank:]) for x in model[:-1]), None]
    )
    values = gradient_into(slopes, model, emissions, columns, **options)(math.prod(batch))
    return values if rank else values[0], slopes


def gradient_into(
    slopes: Model, model: Model, emissions: Floats, columns: Sequence[int], **options: Any
) -> Callable[[int], Floats]:
    """`gradient` at the least cost for each call, for terms that change in place between calls.

    Given a count, the function runs that many of the batch and returns their likelihoods. It writes
    their derivatives into `slopes`, but adds those by the biases.
    """
    terms = _laid_out(model, emissions.ndim == 3)
    count = len(slopes.initial_mean) if emissions.ndim == 3 else 1
    into = [
        np.zeros((count, *term.shape[1:])) if x is None else _lay_out(name, x, emissions.ndim == 3)
        for name, x, term in zip(Terms._fields, slopes, terms, strict=True)
    ]
    results, chosen = (np.empty(count), *_UNWANTED[1:]), np.array(sorted(set(columns)), np.intp)
    return _Batch(terms, into, results, emissions, chosen, **options).run


def moments(
    model: Model,
    emissions: Floats,
    names: Collection[str] = Results._fields[1:7],
    out: dict[str, Floats] | None = None,
    *,
    shared: bool = False,
    **options: Any,
) -> dict[str, Floats]:
    """The likelihood, and the fields of a filter's or smoother's result that have these `names`.

    Args:
        names: They may include "last_covariance", the last filtered one, of shape (1, d, d).
        out: For a batch, float64 arrays to write some of the fields into.
        shared: Whether a batch has one model and the same gaps. It then has one row of covariances.
        **options: `may_widen`; `is_forecast`, if the prior is a step before the first time; and
            `resolution`, which gives NaN if that times an emission exceeds its deviation.
    """
    terms = _laid_out(model, emissions.ndim == 3)
    series = max(len(emissions) if emissions.ndim == 3 else 1, *map(len, terms))
    (length, count), size = emissions.shape[-2:], terms.initial_mean.shape[3]
    models, out = 1 if shared else series, out or {}
    means, covariances = (series, length, size), (models, length, size, size)
    shapes = (series,), means, covariances, means, covariances, means[:2], (*means[:2], count)
    every = dict(zip(Results._fields, (*shapes, means, covariances), strict=True))
    every["last_covariance"] = models, 1, size, size
    needed = [name for name in ("marginal_loglik", *names) if name not in out]
    request = f"Filtering {series * length:,} steps of {size:,} states and {count:,} emissions"
    require_memory(8 * sum([math.prod(every[name]) for name in needed]), request, _REMEDY)
    fields = {name: np.empty(every[name]) for name in needed}
    fields.update({name: field[: every[name][0]] for name, field in out.items()})
    results = list(map(fields.get, Results._fields, _UNWANTED))
    results[4] = fields.get("last_covariance", results[4])
    columns = np.arange(size, dtype=np.intp) if len(results[7]) or len(results[8]) else None
    width = min(series, _MOST_SHARED) if shared else 1
    _Batch(terms, _NO_SLOPES, results, emissions, columns, width, **options).run(series)
    return fields if emissions.ndim == 3 else {name: field[0] for name, field in fields.items()}


def _laid_out(model: Model, is_batched: bool = False) -> Terms:
    """The model with axes of models, times, rows and columns. Compiled code checks no bounds."""
    count, size = model.observation_matrix.shape[-2:]
    vector, square = (1, size), (size, size)
    shapes = vector, square, square, square, (count, size), (count, count), vector, (1, count)
    terms = []
    for name, term, shape in zip(Terms._fields, model, (*shapes, vector), strict=True):
        terms.append(_zeros(shape) if term is None else _lay_out(name, term, is_batched))
        if terms[-1].shape[2:] != shape:
            raise ArgumentError(f"{name} does not fit {size} states and {count} emissions.")
    return Terms._make(terms)


def _lay_out(name: str, term: HostArray, is_batched: bool = False) -> Floats:
    term = _unbroken(term)[..., None, :] if _IS_VECTOR[name] else _unbroken(term)
    term = term if is_batched else term[None]
    return term if term.ndim == 4 else term[:, None]


def _unbroken(array: HostArray) -> Floats:
    """Compiled code takes a row's entries to be adjacent."""
    is_ready = array.dtype == np.float64 and (array.strides[-1] == 8 or array.shape[-1] == 1)
    return array if is_ready else np.array(array, np.float64, order="C")


@functools.lru_cache(16)
def _zeros(shape: tuple[int, int]) -> Floats:
    return np.zeros((1, 1, *shape))


def _workspace(slots: int, size: int, count: int, width: int, is_wide: bool = False) -> Floats:
    """Matrices whose rows start on cache lines, an odd number apart so as to use all the cache."""
    blocks = max(size, count - 1) // 8 + 1
    shape = slots, 8 * blocks + 1, 8 * ((blocks + (width + 7) // 8) | 1)
    memory = np.zeros(math.prod(shape) + 8, complex if is_wide else float)
    return np.ndarray(shape, memory.dtype, memory, -memory.ctypes.data % 64)


class _Batch:
    """The arrays of a call. Each model runs on `width` series, and back if it has `columns`."""

    def __init__(
        self,
        terms: Sequence[Floats],
        slopes: Sequence[Floats],
        results: Sequence[Floats],
        emissions: Floats,
        columns: HostArray | None,
        width: int = 1,
        is_forecast: bool = False,
        resolution: float = 0.0,
        may_widen: bool = False,
    ) -> None:
        emissions = _unbroken(emissions if emissions.ndim == 3 else emissions[None])
        self._arrays, self._columns = (*terms, *slopes, *results, emissions), columns
        self._outputs, self._values = [x for x in (*slopes, *results) if len(x)], results[0]
        self._settings, self._may_widen = (width, is_forecast, True, resolution), may_widen
        self._sizes = *emissions.shape[1:], terms[0].shape[3], width
        self._rooms: dict[int, tuple[HostArray, ...]] = {}
        if emissions.shape[2] != terms[4].shape[2]:
            raise ArgumentError(f"Emissions of shape {emissions.shape} do not fit the model.")

    def run(self, series: int) -> Floats:
        """The likelihoods of this many, having filled their other results."""
        length, count, size, width = self._sizes
        models = -(-series // width)
        effort = models * length * (size * size + count * count + 100)
        if (threads := min(models, int(effort / _WORTH_A_THREAD))) < 2:
            self._run_models(0, 0, models)
        else:
            own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
            threads = min(threads, len(own) or os.cpu_count() or 1)
            ends = [models * part // threads for part in range(threads + 1)]
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(self._run_models, range(threads), ends, ends[1:]))
        values = self._values[:series].copy()
        if not values.max() < math.inf:
            for index in np.flatnonzero(values[::width] == math.inf) if self._may_widen else ():
                self._run_wide(int(index))
            bad = np.flatnonzero(~(self._values[:series] < math.inf))
            for field in self._outputs:
                if len(field) == len(self._values) or len(bad) == series:
                    field[bad % len(field)] = np.nan
            values = self._values[:series].copy()
        return values

    def _run_models(self, thread: int, first: int, last: int, wide: Sequence[Floats] = ()) -> None:
        length, count, size, width = self._sizes
        # A regression seldom lasts, so its room on the tape is at first left for a few steps.
        for regressed in (min(length, 2**21 // (size + count) ** 2), length):
            if wide or not (room := self._rooms.pop(thread, None)):
                work = _workspace(at.NUM_SLOTS + at.NUM_STATES, size, count, width, bool(wide))
                columns, tape = _NO_COLUMNS, _NO_TAPE
                if self._columns is not None:
                    usual = (size + count) * (count + width) + size * len(self._columns) + 1
                    held = length * usual + regressed * size * (size + count + 1)
                    held += 4 * (size + count) * (size + count + width + 9)
                    require_memory(work.itemsize * held, "The backward pass", _REMEDY)
                    columns, tape = self._columns, np.empty((1, held), work.dtype)
                room = *(wide or self._arrays), columns, work[at.NUM_SLOTS :], work, tape
            if entry(bool(wide))(room, first, last, *self._settings):
                self._rooms.update({} if wide else {thread: room})
                return

    def _run_wide(self, index: int) -> None:
        """Run one model again, on copies of its arrays."""
        width = self._sizes[3]
        own = [x[index * width :][:width] if len(x) > 1 else x for x in self._arrays]
        wide = [x.astype(complex, order="C") for x in own[:9]]
        wide += [np.zeros(x.shape, complex) for x in own[9:-1]]
        self._run_models(0, 0, 1, [*wide, own[-1].astype(complex, order="C")])
        for narrow, found in zip(own[9:-1], wide[9:], strict=True):
            narrow[...] = found.real


class Filter:
    """A model's filter that goes on from a state, at the least cost for each call."""

    def __init__(self, model: Model, is_wide: bool = False) -> None:
        self._count, self._size = model.observation_matrix.shape[-2:]
        self._terms, self._run, self._is_wide = _laid_out(model), entry(is_wide), is_wide
        self._work = _workspace(at.NUM_SLOTS, self._size, self._count, 1, is_wide)

    def begin(self) -> Floats:
        """The state before any data, which is NaN if the prior is no covariance."""
        state = _workspace(at.NUM_STATES, self._size, self._count, 1, self._is_wide)
        state, fields = self.advance(state, 0, {"emissions": np.empty((0, self._count))}, 0.0, True)
        state[at.MEANS] += 0 * fields["marginal_loglik"]
        return state

    def advance(
        self,
        state: Floats,
        start: int,
        rows: dict[str, Floats],
        resolution: float = 0.0,
        is_new: bool = False,
    ) -> tuple[Floats, dict[str, Floats]]:
        """The next state, and the filter's fields, whose likelihood is +inf if it is unresolved.

        `rows` has the emissions from step `start`, and any terms that differ from the model's, with
        the model's shapes.
        """
        terms: Sequence[Floats] = self._terms
        emissions, empty, kind = _unbroken(rows["emissions"])[None], np.empty, state.dtype
        if len(rows) > 1:
            named = zip(Terms._fields, terms, strict=True)
            terms = [_lay_out(name, rows[name]) if name in rows else term for name, term in named]
        if self._is_wide:
            *terms, emissions = (x.astype(complex, order="C") for x in (*terms, emissions))
        size, length, state = self._size, emissions.shape[1], state.copy()
        means, covariances = (1, length, size), (1, length, size, size)
        shapes = 1, means, covariances, means, covariances, means[:2], emissions.shape
        results = [empty(shape, kind) for shape in shapes]
        arrays = *terms, *_NO_SLOPES, *results, *_UNWANTED[7:], emissions, _NO_COLUMNS
        self._run((*arrays, state, self._work, _NO_TAPE), 0, 1, 1, start, is_new, resolution)
        results = [field.real for field in results] if self._is_wide else results
        if not results[0][0] < math.inf:
            results[5][...] = results[6][...] = np.nan
        return state, dict(zip(Results._fields, [field[0] for field in results], strict=False))

    def parts(self, state: Floats) -> dict[str, Floats]:
        """Views of a state, under the names that files use, which must not change."""
        size, vectors = self._size, state[at.VECTORS]
        return {
            "mean": state[at.MEANS, :size, 0],
            "covariance": state[at.COVARIANCE, :size, :size],
            "covariance_loadings": state[at.FACTOR, :size, :size],
            "covariance_variances": state[at.FACTOR, size, :size],
            "scales": vectors[at.SCALES, :size],
            "diffuse_effects": state[at.MEANS, :size, 1 : size + 1].T,
            "diffuse_slopes": state[at.SLOPES, :size, 1 : size + 1],
            "diffuse_values": state[at.SLOPES, :size, 0],
            "diffuse_weights": vectors[at.WEIGHTS, :size],
            "diffuse_norms": vectors[at.NORMS, :size],
            "diffuse_units": vectors[at.UNITS, :size],
            "diffuse_count": vectors[at.COUNTS, 0, ...],
            "diffuse_log_volume": vectors[at.COUNTS, 1, ...],
        }
