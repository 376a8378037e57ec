"""The names of columns. An array has a column for each element: theta[0], theta[1], L[1,2]."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from sequince.arrays.arguments import choose
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError

_ELEMENT = re.compile(r"(.+)\[([0-9]+(?:, ?[0-9]+)*)\]", re.DOTALL)


def as_names(names: Any, ndim: int) -> tuple[str, ...]:
    """`names` as text, or x0, x1 and so on."""
    if names is None:
        return tuple(f"x{index}" for index in range(ndim))
    texts = tuple(map(str, names if np.iterable(names) and not isinstance(names, str) else [names]))
    if len(texts) != ndim or len(set(texts)) < ndim:
        raise ArgumentError(f"names must be {ndim} distinct names; got {names!r}.")
    return texts


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The columns of an array, in C order. A scalar has its own name."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)]


def variables(names: Sequence[str]) -> dict[str, HostArray]:
    """For each scalar or array among `names`, the indices of its columns, in its own shape.

    So `values[..., columns]` has that shape in its last axes. Elements that do not fill an array,
    such as `beta[2019]` and `beta[2020]`, stay scalars under their full names.
    """
    matches = [_ELEMENT.fullmatch(name) for name in names]
    elements: dict[str, list[tuple[tuple[int, ...], int]]] = {}
    for column, match in enumerate(matches):
        if match:
            elements.setdefault(match[1], []).append((tuple(map(int, match[2].split(","))), column))
    arrays = {}
    for stem in elements.keys() - set(names):
        indices, columns = zip(*sorted(elements[stem]), strict=True)
        shape = tuple(last + 1 for last in indices[-1])
        if math.prod(shape) == len(indices) and indices == tuple(np.ndindex(shape)):
            arrays[stem] = np.reshape(columns, shape)
    found = {}
    for column, (name, match) in enumerate(zip(names, matches, strict=True)):
        if match and match[1] in arrays:
            found[match[1]] = arrays[match[1]]
        else:
            found[name] = np.array(column)
    return found


def columns_by_name(names: Sequence[str]) -> dict[str, HostArray]:
    """`variables`, and also each element of an array under its own name."""
    return variables(names) | {name: np.array(column) for column, name in enumerate(names)}


def columns_of(name: Any, names: Sequence[str], argument: str = "name") -> Any:
    """An index for the last axis that picks a column or an array. `argument` is for the error."""
    if isinstance(name, str) and name in names:
        return names.index(name)
    return choose(argument, name, variables(names))
