"""Laying out arrays for the compiled code, and sharing a batch among the cores."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np

from sequince.arrays.arguments import require_memory
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.layout import Floats, Model, Results, Terms

_UNWANTED = Results(*(np.empty((0,) * ndim) for ndim in (1, 3, 4, 3, 4, 2, 3, 3, 4)))
_NO_SLOPES = Terms(*[np.empty((0, 0, 0, 0))] * len(Terms._fields))
_NO_TAPE, _NO_COLUMNS = np.empty((1, 0)), np.empty(0, np.intp)
_MEANS = tuple(name for name in Results._fields[1:] if "covariances" not in name)
_WANTED = {
    False: Results._fields[1:7],
    True: Results._fields[1:],
    "means": _MEANS,
    "last": (*_MEANS[:-1], "filtered_covariances"),
}
_MOST_SHARED = 128
"""Series that share a pass. More would not stay in the cache."""
_WORTH_A_THREAD = 1e6
"""In entries of a covariance, over all steps and models: about a millisecond's work."""


@functools.cache
def _entry() -> Callable[..., bool]:
    # Importing Numba takes longer than all the rest of smcx.
    from smcx.gaussian.engine.compiled import entry

    return entry()


def log_likelihood(model: Model, emissions: Floats, *, resolution: float = 0.0) -> Floats:
    """The log likelihood. It is NaN if `resolution` times an emission exceeds its deviation."""
    found = _run(laid_out(model, emissions.ndim == 3), emissions, (), resolution=resolution)[
        0
    ].marginal_loglik
    return found if emissions.ndim == 3 else found[0]


def gradient(
    model: Model, emissions: Floats, columns: Sequence[int] = (), *, resolution: float = 0.0
) -> tuple[Floats, Model]:
    """The log likelihood, and its derivatives by each term in that term's shape.

    Those by the two matrices cost d² a step for each column, so they are zero but in `columns`.
    """
    chosen = np.array(sorted(set(columns)), np.intp) if len(columns) else _NO_COLUMNS
    terms = laid_out(model, emissions.ndim == 3)
    results, slopes = _run(terms, emissions, (), chosen, True, resolution=resolution)
    batch = results.marginal_loglik.shape if emissions.ndim == 3 else ()
    shaped = [
        slope.reshape(batch + (slope.shape[3:] if term is None else term.shape[len(batch) :]))
        for term, slope in zip(model[:-1], slopes, strict=False)
    ]
    return results.marginal_loglik.reshape(batch)[()], Model._make([*shaped, None])


def moments(
    model: Model,
    emissions: Floats,
    smooth: bool | Literal["means", "last"] = False,
    *,
    shared: bool = False,
    is_forecast: bool = False,
    resolution: float = 0.0,
) -> dict[str, Floats]:
    """The fields of a filter's or smoother's result, by name.

    Args:
        smooth: Whether to smooth too. With "means", no covariances are returned. With "last",
            nothing is smoothed, and the only covariance is the last filtered one, (1, d, d).
        shared: Whether emissions of shape (B, T, m) all have the same gaps and one model, which
            then has no first axis. Nor do the covariances.
        is_forecast: Whether the prior is a step before the first time, with a transition into it.
    """
    names = _WANTED[smooth]
    columns = np.arange(model.initial_mean.shape[-1]) if "smoothed_means" in names else None
    terms = laid_out(model, emissions.ndim == 3 and not shared)
    results = _run(terms, emissions, names, columns, False, shared, is_forecast, resolution)[0]
    fields = {name: getattr(results, name) for name in ("marginal_loglik", *names)}
    return {
        name: field[0] if emissions.ndim == 2 or (shared and "covariances" in name) else field
        for name, field in fields.items()
    }


def fill(
    out: dict[str, Floats], model: Model, emissions: Floats, *, shared: bool, resolution: float
) -> None:
    """Write a batch's likelihood, all of its filter's fields, or its smoother's, into `out`."""
    columns = np.arange(model.initial_mean.shape[-1]) if "smoothed_means" in out else None
    direct = {
        name: field[:1] if shared and "covariances" in name else field
        for name, field in out.items()
        if field.dtype == np.float64
    }
    settings = False, shared, False, resolution, direct
    results = _run(laid_out(model, True), emissions, tuple(out), columns, *settings)[0]
    with np.errstate(over="ignore"):
        for name, field in out.items():
            done = len(direct.get(name, ()))
            field[done:] = getattr(results, name)[: len(field) - done]


def laid_out(model: Model, is_batched: bool = False) -> Terms:
    """The model with axes of models, times, rows and columns."""
    count, size = model.observation_matrix.shape[-2:]
    lengths = zip(model, Terms._fields, (*[size] * 7, count, size), strict=True)
    return Terms(
        *[_zeros(n) if x is None else _lay_out(name, x, is_batched) for x, name, n in lengths]
    )


def _lay_out(name: str, term: HostArray, is_batched: bool = False) -> Floats:
    # Compiled code takes a row's entries to be adjacent.
    if term.dtype != np.float64 or term.strides[-1] != 8:
        term = np.array(term, np.float64, order="C")
    term = term if name.endswith(("matrix", "covariance")) else term[..., None, :]
    term = term if is_batched else term[None]
    return term if term.ndim == 4 else term[:, None]


@functools.lru_cache(16)
def _zeros(length: int) -> Floats:
    return np.zeros((1, 1, 1, length))


def _require_shapes(terms: Terms, count: int) -> None:
    """Compiled code checks no bounds."""
    size = terms.initial_mean.shape[3]
    vector, square = (1, size), (size, size)
    shapes = [vector, square, square, square, (count, size), (count, count), vector, (1, count)]
    if [term.shape[2:] for term in terms] != [*shapes, vector]:
        found = {name: term.shape[2:] for name, term in terms._asdict().items()}
        raise ArgumentError(f"These do not fit {size} states and {count} emissions: {found}.")


def _workspace(slots: int, size: int, count: int, width: int) -> Floats:
    """Matrices whose rows start on cache lines, an odd number apart so as to use all the cache."""
    blocks = max(size, count - 1) // 8 + 1
    shape = slots, 8 * blocks + 1, 8 * ((blocks + (width + 7) // 8) | 1)
    length = shape[0] * shape[1] * shape[2]
    memory = np.zeros(length + 7)
    return memory[-memory.ctypes.data % 64 // 8 :][:length].reshape(shape)


def _allocate(names: Sequence[str], series: int, models: int, *sizes: int) -> Results:
    length, count, size = sizes
    times = 1 if tuple(names) == _WANTED["last"] else length
    means, covariances = (series, length, size), (models, times, size, size)
    shapes = means, covariances, means, covariances, (series, length), (series, length, count)
    fields = zip(Results._fields[1:], (*shapes, means, covariances), _UNWANTED[1:], strict=True)
    return Results(np.empty(series), *[np.empty(s) if n in names else no for n, s, no in fields])


def _run(
    terms: Terms,
    emissions: Floats,
    names: Sequence[str],
    columns: np.ndarray | None = None,
    is_sloped: bool = False,
    shared: bool = False,
    is_forecast: bool = False,
    resolution: float = 0.0,
    out: dict[str, Floats] | None = None,
) -> tuple[Results, Terms]:
    """There is a backward pass unless `columns` is None."""
    emissions = np.asarray(emissions if emissions.ndim == 3 else emissions[None], np.float64)
    (series, length, count), size = emissions.shape, terms.initial_mean.shape[3]
    _require_shapes(terms, count)
    series = max(series, *map(len, terms))
    width = min(series, _MOST_SHARED) if shared else 1
    models, run = -(-series // width), _entry()
    request = f"Filtering {series * length:,} steps of {size:,} states and {count:,} emissions"
    remedy = "Feed a stream the series in pieces, or take fewer series at once."
    stored = len(names) * size * (1 + size / width / 2 * ("predicted_covariances" in names))
    require_memory(8 * series * length * stored, request, remedy)
    names = [name for name in names if name not in (out or ())]
    results = _allocate(names, series, 1 if shared else series, length, count, size)
    results = results._replace(**out) if out else results
    slopes = Terms(*[np.zeros((series, *t.shape[1:])) for t in terms]) if is_sloped else _NO_SLOPES

    def run_models(first: int, last: int) -> None:
        work, tape = _workspace(at.NUM_SLOTS + at.NUM_STATES, size, count, width), _NO_TAPE
        # A regression seldom lasts, so its room on the tape is at first left for a few steps.
        for regressed in (min(length, 2**21 // (size + count) ** 2), length):
            if columns is not None:
                usual = (size + count) * (count + width) + size * len(columns) + 1
                room = length * usual + regressed * size * (size + count + 1)
                room += 4 * (size + count) * (size + count + width + 9)
                require_memory(8 * room, request, remedy)
                tape = np.empty((1, room))
            given = work[at.NUM_SLOTS :], work, tape, _NO_COLUMNS if columns is None else columns
            settings = first, last, width, int(is_forecast), True, resolution
            if run(terms, emissions, results, slopes, *given, *settings):
                return

    effort = models * length * (size * size + count * count + 100)
    if (threads := min(models, int(effort / _WORTH_A_THREAD))) < 2:
        run_models(0, models)
    else:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = min(threads, cores or 1)
        ends = [models * part // threads for part in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_models, ends, ends[1:]))
    if (is_bad := np.isnan(results.marginal_loglik)).any():
        for field in (*results, *slopes):
            if len(field):
                field[is_bad if len(field) == series else is_bad.all(keepdims=True)] = np.nan
    return results, slopes


class Filter:
    """A model's filter that goes on from a state, at the least cost for each call."""

    def __init__(self, model: Model) -> None:
        self._terms, self._run = laid_out(model), _entry()
        self._count, self._size = model.observation_matrix.shape[-2:]
        _require_shapes(self._terms, self._count)
        self._work = _workspace(at.NUM_SLOTS, self._size, self._count, 1)

    def begin(self) -> Floats:
        """The state before any data, which is NaN if the prior is no covariance."""
        state = _workspace(at.NUM_STATES, self._size, self._count, 1)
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
        """The next state, and the filter's fields. `rows` has the emissions from step `start`, and
        any terms that differ from the model's, with the model's shapes."""
        terms, emissions, empty = self._terms, np.asarray(rows["emissions"], np.float64), np.empty
        if len(rows) > 1:
            named = zip(Terms._fields, terms, strict=True)
            terms = Terms(*[_lay_out(n, rows[n]) if n in rows else term for n, term in named])
        size, length, state = self._size, len(emissions), state.copy()
        means, covariances = (1, length, size), (1, length, size, size)
        a, b, c, d = empty(means), empty(covariances), empty(means), empty(covariances)
        total, e, f = empty(1), empty((1, length)), empty((1, length, self._count))
        results = total, a, b, c, d, e, f, _UNWANTED[7], _UNWANTED[8]
        given = state, self._work, _NO_TAPE, _NO_COLUMNS, 0, 1, 1, start, is_new, resolution
        self._run(terms, emissions[None], results, _NO_SLOPES, *given)
        if math.isnan(total[0]):
            e[...] = f[...] = np.nan
        return state, {
            "marginal_loglik": total[0],
            "predicted_means": a[0],
            "predicted_covariances": b[0],
            "filtered_means": c[0],
            "filtered_covariances": d[0],
            "log_evidence_increments": e[0],
            "standardized_innovations": f[0],
        }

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
