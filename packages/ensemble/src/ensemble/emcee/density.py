"""Calling a density as emcee does: with extra arguments, named parameters and blobs of any type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, DensityError
from sequince.model.densities import explain_failure

_NAME = "log_prob_fn"
_FLOATS = frozenset({float, np.float64})


@dataclass
class LogProbability:
    """The user's function `f`, with its `args` and `kwargs`. ArviZ reads `args` from here."""

    f: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    indices: Mapping[str, Any] | None

    def __call__(self, x: Any) -> Any:
        return self.f(x, *self.args, **self.kwargs)

    def of_batch(self, points: HostArray) -> Any:
        """What one call returns for a copy of all the points."""
        return self(self._named(points.copy()) if self.indices else points.copy())

    def of_each(self, points: HostArray) -> list[Any]:
        """What it returns for a copy of each point."""
        function, args, kwargs, results = self.f, tuple(self.args), self.kwargs, []
        rows = islice(points.copy(), len(points))
        try:
            for row in map(self._named, rows) if self.indices else rows:
                result = function(row, *args, **kwargs)
                results.append(result if type(result) in _FLOATS else _detached(result))
        except Exception as error:
            explain_failure(error, _NAME, points[len(results)])
        return results

    def _named(self, x: HostArray) -> dict[str, Any]:
        return {name: x.T[index].T for name, index in (self.indices or {}).items()}


def _detached(result: Any) -> Any:
    """The function may hand back arrays that it reuses."""
    if isinstance(result, tuple | list):
        return [part.copy() if isinstance(part, np.ndarray) else part for part in result]
    return result.copy() if isinstance(result, np.ndarray) else result


def as_indices(names: Any, ndim: int) -> dict[str, Any]:
    """For each name its coordinate, or a list of them."""
    indices = dict(names) if isinstance(names, Mapping) else {n: i for i, n in enumerate(names)}
    covered = {index for part in indices.values() for index in np.ravel(part).tolist()}
    if covered != set(range(ndim)) or len(indices) != len(names):
        raise ArgumentError(
            f"parameter_names must be {ndim} distinct names, or a dict of indices or lists of them "
            f"that covers 0 to {ndim - 1}; got {names!r}."
        )
    return indices


def split_results(results: Any, dtype: DTypeLike | None) -> tuple[HostArray, HostArray | None]:
    """The values and blobs in a result for each point. A result is a number, or starts with one."""
    try:
        if isinstance(results, np.ndarray):
            if results.ndim == 1 and results.dtype != object:
                return results.astype(float), None
        elif _FLOATS.issuperset(map(type, results)):
            return np.array(results), None
        rows = [row if isinstance(row, tuple | list) else np.atleast_1d(row) for row in results]
        values = np.array([float(np.asarray(row[0]).item()) for row in rows])
    except (IndexError, TypeError, ValueError) as error:
        raise DensityError(
            f"{_NAME} must return one number for a point, and then any blobs; for a group of "
            f"points it gave {results!r:.200}."
        ) from error
    # Where the density is zero, functions return any placeholder for a blob, or none.
    inside = values > -np.inf
    blobs = [tuple(row[1:]) for row in compress(rows, inside)]
    if not any(blobs):
        return values, None
    if not all(blobs):
        raise DensityError(f"{_NAME} returned blobs for some points and none for others.")
    found = _as_array(blobs, dtype)
    every = np.zeros((len(rows), *found.shape[1:]), found.dtype)
    if found.dtype.kind in "fcO":
        every[...] = None if found.dtype == object else np.nan
    every[inside] = found
    return values, every


def require_same_blobs(new: HostArray | None, old: HostArray | None, holders: str) -> None:
    shapes = [None if blobs is None else blobs.shape[1:] for blobs in (new, old)]
    if shapes[0] != shapes[1]:
        now, before = ("no blobs" if s is None else f"blobs of shape {s}" for s in shapes)
        raise DensityError(f"{_NAME} gives {now}, but the {holders} have {before}.")


def _as_array(blobs: list[tuple[Any, ...]], dtype: DTypeLike | None) -> HostArray:
    try:
        array = np.array(blobs, dtype)
    except ValueError:
        if dtype is not None:
            raise
        array = np.array(blobs, object)
    if dtype is None and array.dtype.kind in "US":
        # A string type would turn numbers to text, and cut short a longer string later on.
        array = np.array(blobs, object)
    return array.reshape(len(array), *(size for size in array.shape[1:] if size != 1))
