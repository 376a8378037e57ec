"""The engine's one entry point, compiled for all shapes and kept on disk."""

import functools
import hashlib
import math
import sys
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
from numpy.typing import NDArray

from sequince.kernels.cpu import compile_cached
from smcx.gaussian.engine import backward, forward, regression
from smcx.gaussian.engine import layout as at
from smcx.gaussian.engine.layout import Floats, Results, Terms
from smcx.gaussian.engine.matrices import OPTIONS


def _run(
    terms: Terms,
    emissions: Floats,
    results: Results,
    slopes: Terms,
    state: Floats,
    work: Floats,
    tape: Floats,
    columns: NDArray[np.intp],
    first: int,
    last: int,
    width: int,
    start: int,
    is_new: bool,
    resolution: float,
) -> bool:
    """Run models `first` to `last`, each on `width` series, unless the tape is too short."""
    for index in range(first, last):
        rows, own = slice(index * width, (index + 1) * width), slice(index, index + 1)
        series = emissions[rows if len(emissions) > 1 else slice(0, 1)]
        out = Results(
            results.marginal_loglik[rows],
            results.predicted_means[rows],
            results.predicted_covariances[own],
            results.filtered_means[rows],
            results.filtered_covariances[own],
            results.log_evidence_increments[rows],
            results.standardized_innovations[rows],
            results.smoothed_means[rows],
            results.smoothed_covariances[own],
        )
        for n in range(len(series)):
            out.marginal_loglik[n] = math.nan
        if is_new and not regression.begin(terms, index, len(series), state, work):
            continue
        effects = int(state[at.VECTORS, at.COUNTS, 0])
        top, regressed = forward.run(
            terms, index, series, out, start, resolution, columns, state, work, tape
        )
        if top == forward.TAPE_FULL:
            return False
        if top > 0:
            given = regressed, effects, columns, state, work, tape, top
            backward.run(terms, index, series.shape, out, slopes, *given)
    return True


@functools.cache
def entry() -> Callable[..., bool]:
    """`_run` as machine code, which does not check the types of its arguments."""
    floats = [numba.types.Array(numba.float64, ndim, "A") for ndim in range(5)]
    terms = numba.types.NamedUniTuple(floats[4], len(Terms._fields), Terms)
    results = numba.types.NamedTuple([floats[n] for n in (1, 3, 4, 3, 4, 2, 3, 3, 4)], Results)
    arrays = terms, floats[3], results, terms, floats[3], floats[3], floats[2], numba.intp[:]
    signature = *arrays, *[numba.intp] * 4, numba.boolean, numba.float64
    # Numba's cache misses edits to other files, so each version of them has a name of its own.
    folder = Path(__file__).parent
    names = "layout", "matrices", "covariances", "regression", "forward", "backward"
    sources = b"".join((folder / f"{name}.py").read_bytes() for name in names)
    _run.__qualname__ = f"engine_{hashlib.sha256(sources).hexdigest()[:16]}"
    options = OPTIONS | {"nogil": True, "no_cfunc_wrapper": True}
    with numba.core.event.install_listener("numba:compile", _Notice()):
        return compile_cached(_run, signature, options)


class _Notice(numba.core.event.Listener):  # type: ignore[misc]
    def on_start(self, event: numba.core.event.Event) -> None:
        if event.data["dispatcher"].py_func is _run:
            print("smcx is compiling its Kalman engine, which it does once.", file=sys.stderr)

    def on_end(self, event: numba.core.event.Event) -> None:
        pass
