"""Operations on pandas data, which match elements by label and leave NaN out of reductions."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from sequince_gpu.compiler.functions import FUNCTIONS
from sequince_gpu.compiler.indexing import subscript
from sequince_gpu.compiler.program import Lazy, Program, is_array, labels_of

_IN_PLACE_OF_NAN: dict[object, float] = {
    np.sum: 0,
    np.mean: 0,
    np.prod: 1,
    np.max: -math.inf,
    np.min: math.inf,
    np.cumsum: 0,
}


def apply(program: Program, function: Any, *arguments: Any, **keywords: Any) -> Any:
    """`function(*arguments)`, for one of `FUNCTIONS`. Some of those ignore labels in Python too."""
    labels = [axes for axes in map(labels_of, arguments) if axes]
    is_elementwise = isinstance(function, np.ufunc) or function in (abs, pow, np.clip)
    if not labels or not (is_elementwise or function in _IN_PLACE_OF_NAN):
        return FUNCTIONS[function](program, *arguments, **keywords)
    if function is np.matmul:
        return _matmul(program, *arguments)
    if any(len(axes) > 1 for axes in labels):
        raise TypeError("a data frame can only be multiplied with @; convert it with np.asarray")
    if not is_elementwise:
        return _reduce(program, function, *arguments, **keywords)
    if function is np.clip and labels_of(arguments[0]) and any(map(is_array, arguments[1:])):
        # pandas has rules of its own for the gaps and missing labels of such bounds.
        raise TypeError("a series can only be clipped to numbers; use np.minimum and np.maximum")
    index = reduce(lambda a, b: a if a.equals(b) else a.union(b), (axes[0] for axes in labels))
    aligned = (_reindexed(program, argument, index) for argument in arguments)
    return _labelled(FUNCTIONS[function](program, *aligned, **keywords), (index,))


def _reduce(program: Program, function: Any, series: Any, axis: int | None = None) -> Any:
    present = FUNCTIONS[np.equal](program, series, series)
    filled = FUNCTIONS[np.where](program, present, series, _IN_PLACE_OF_NAN[function])
    result = FUNCTIONS[function](program, filled, axis)
    if function is np.cumsum:
        return _labelled(FUNCTIONS[np.where](program, present, result, math.nan), labels_of(series))
    if function is np.mean:
        return FUNCTIONS[np.divide](program, result, FUNCTIONS[np.mean](program, present))
    if function in (np.max, np.min):
        return FUNCTIONS[np.where](program, FUNCTIONS[np.any](program, present), result, math.nan)
    return result


def _matmul(program: Program, left: Any, right: Any) -> Any:
    first, second = labels_of(left), labels_of(right)
    if first and second:
        if set(first[-1]) != set(second[0]):
            raise ValueError("pandas matches these by label, and their labels differ")
        index = second[0] if len(second) > 1 else first[-1]
        left, right = (_reindexed(program, operand, index) for operand in (left, right))
    return _labelled(FUNCTIONS[np.matmul](program, left, right), first[:-1] + second[1:])


def _reindexed(program: Program, value: Any, index: Any) -> Any:
    """A series in the order of `index`, with NaN for the labels that it lacks."""
    axes = labels_of(value)
    if len(axes) != 1 or axes[0].equals(index):
        return value
    if not (axes[0].is_unique and index.is_unique):
        raise ValueError("pandas matches these by label, and some repeat; use np.asarray")
    rows = axes[0].get_indexer(index)
    found = subscript(program, replace(program.as_lazy(value), labels=()), rows)
    return found if rows.min() >= 0 else FUNCTIONS[np.where](program, rows >= 0, found, math.nan)


def _labelled(value: Any, labels: tuple[Any, ...]) -> Any:
    if not isinstance(value, Lazy):
        return value
    if len(value.shape) > 1:
        raise TypeError("pandas data must give one axis here; convert it with np.asarray")
    return replace(value, labels=labels)
