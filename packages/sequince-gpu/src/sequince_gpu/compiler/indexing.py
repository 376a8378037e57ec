"""Indexing, joining and iterating over arrays. Each function takes the program first."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sequince_gpu.compiler.elementwise import (
    array_or_number,
    as_array,
    clip,
    floor_divide,
    formula,
    remainder,
    subtract,
    where,
)
from sequince_gpu.compiler.program import (
    BOOL,
    INT,
    Lazy,
    Program,
    is_array,
    is_known,
    labels_of,
)


def _checked_index(program: Program, index: Any, size: int) -> Any:
    if is_known(index):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for size {size}")
        return range(size)[index]
    if index.kind != INT:
        raise TypeError("an index must be an integer; in place of a mask, use np.where")
    program.give_up_if(f"({index.code} < {-size}) | ({index.code} >= {size})")
    return program.let(f"{index.code} + {size} if {index.code} < 0 else {index.code}", INT)


def subscript(program: Program, values: Any, key: Any) -> Any:
    """Integers, known slices, None and `...`; or one array of integers, alone."""
    if labels_of(values):
        raise TypeError("pandas looks up labels; convert the data with np.asarray")
    array = program.as_lazy(values)
    if is_array(key) and not isinstance(key, tuple):
        rows = program.as_lazy(key)
        rank, size = len(rows.shape), array.shape[0]
        return Lazy(
            rows.shape + array.shape[1:],
            lambda *at: array.at(_checked_index(program, rows.at(*at[:rank]), size), *at[rank:]),
        )
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(map(is_array, parts)):
        raise TypeError("an array of indices must be the only index")
    spare = len(array.shape) - sum(part is not None and part is not ... for part in parts)
    if spare < 0:
        raise IndexError(f"too many indices for shape {array.shape}")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare
    sizes = iter(array.shape)
    for position, part in enumerate(parts):
        if isinstance(part, slice):
            parts[position] = program.as_lazy(range(next(sizes))[part])
        elif part is not None:
            parts[position] = _checked_index(program, part, next(sizes))
    kept = [part for part in parts if part is None or isinstance(part, Lazy)]

    def at(*indices: Any) -> Any:
        given = (index for index, part in zip(indices, kept, strict=True) if part is not None)
        inner = (part for part in parts if part is not None)
        return array.at(*(p.at(next(given)) if isinstance(p, Lazy) else p for p in inner))

    return array_or_number(tuple(1 if part is None else part.shape[0] for part in kept), at, array)


def ravel(program: Program, values: Any) -> Lazy:
    array = program.as_lazy(values)

    def at(position: Any) -> Any:
        indices = []
        for size in array.shape[:0:-1]:
            indices.append(remainder(program, position, size))
            position = floor_divide(program, position, size)
        return array.at(*[position, *indices[::-1]][: len(array.shape)])

    return Lazy((math.prod(array.shape),), at, memory=array.memory)


def concatenate(program: Program, sequence: Any, axis: int = 0) -> Lazy:
    rows = rows_of(program, sequence)
    parts = [program.as_lazy(rows.at(row)) for row in range(rows.shape[0])]
    # Arrays with no memory let NumPy check the shapes and give the result's.
    shape = np.concatenate([np.empty(part.shape, []) for part in parts], axis).shape
    along = normalize_axis_index(axis, len(shape))

    def at(*indices: Any) -> Any:
        chosen, start = None, 0
        for part in (part for part in parts if part.shape[along]):
            offset = subtract(program, indices[along], start)
            within = clip(program, offset, 0, part.shape[along] - 1)
            element = part.at(*indices[:along], within, *indices[along + 1 :])
            is_earlier = formula("{0} < 0", INT, BOOL)(program, offset)
            chosen = element if chosen is None else where(program, is_earlier, chosen, element)
            start += part.shape[along]
        return chosen

    return Lazy(shape, at)


def rows_of(program: Program, values: Any) -> Lazy:
    """What iterating over `values` yields. For a dict or a data frame, that is its keys."""
    if isinstance(values, dict) or (is_known(values) and len(labels_of(values)) > 1):
        values = list(values)
    is_sequence = isinstance(values, Sequence | np.ndarray) and is_array(values)
    shape = (len(values),) if is_sequence else program.as_lazy(values).shape
    if not shape:
        raise TypeError("a number cannot be iterated over")

    def at(row: Any) -> Any:
        if is_sequence and is_known(row):
            return values[row]
        array = program.as_lazy(values)
        return array_or_number(array.shape[1:], partial(array.at, row), array)

    return Lazy(shape[:1], at)


def zip_rows(program: Program, *sequences: Any, strict: bool = False) -> Lazy:
    columns = [rows_of(program, sequence) for sequence in sequences]
    shapes = {column.shape for column in columns}
    if strict and len(shapes) > 1:
        raise ValueError("zip's arguments differ in length")
    return Lazy(min(shapes), lambda row: tuple(column.at(row) for column in columns))


def enumerate_rows(program: Program, values: Any, start: int = 0) -> Lazy:
    return zip_rows(program, range(start, start + rows_of(program, values).shape[0]), values)


def difference(program: Program, values: Any) -> Any:
    values = as_array(program, values)
    later = subscript(program, values, np.s_[..., 1:])
    return subtract(program, later, subscript(program, values, np.s_[..., :-1]))
