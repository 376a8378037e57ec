"""Running a function of one point on a whole batch, with no change in its meaning.

A batch must not be passed as a plain array: `theta.sum()`, `theta[0]` or `mu * np.ones(8)` would
then mix the points, often with no error. `Each` hides the axis of the points. It does what it can
do for each point separately, and raises `NotPointwise` at anything else. At an `if` on which the
points disagree, `in_groups` parts them and starts the function again for each side.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from sequince.arrays.types import HostArray

T = TypeVar("T")

_thread = threading.local()
_MOST_CALLS = 64
_PLAIN = frozenset({bool, int, float, np.ndarray})


class NotPointwise(BaseException):
    """The function must be called one point at a time."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # A bare `except`, or compiled code, may swallow it and go on down a wrong path.
        _thread.was_refused = True


class _Disagreement(NotPointwise):
    """Its argument says which points are to go one way."""


def in_groups(call: Callable[[HostArray], T], points: HostArray) -> list[tuple[Any, T]]:
    """Rows that take the same branches, with what `call` returns for their points."""
    waiting: list[Any] = [slice(None)]
    done = []
    for _ in range(_MOST_CALLS):
        try:
            _thread.was_refused = False
            done.append((rows := waiting.pop(), call(points[rows])))
            if _thread.was_refused:
                raise NotPointwise
        except _Disagreement as split:
            rows = np.arange(len(points))[rows]
            waiting += [rows[split.args[0]], rows[~split.args[0]]]
        if not waiting:
            return done
    raise NotPointwise


def _shared(values: HostArray) -> Any:
    if values.ndim > 1:
        raise NotPointwise
    if not (is_same := values == values[0]).all():
        raise _Disagreement(is_same) if is_same[0] else NotPointwise
    return values[0].item()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotPointwise


class Each(NDArrayOperatorsMixin):
    """A number or an array that has a value at each point: `rows[i]` at the i-th."""

    def __init__(self, rows: HostArray) -> None:
        self.rows, self.shape, self.ndim = rows, rows.shape[1:], rows.ndim - 1

    __float__ = __hash__ = __repr__ = _refuse

    def __bool__(self) -> bool:
        return bool(_shared(self.rows.astype(bool)))

    def __int__(self) -> int:
        return int(_shared(np.trunc(self.rows)))

    def __index__(self) -> int:
        is_whole = self.rows.dtype != bool and not (self.rows % 1).any()
        return int(self) if is_whole else _refuse()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        # NumPy drops an error from `__index__`, and asks for this next.
        self.__index__()
        raise NotPointwise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _REDUCTIONS:
            return functools.partial(_REDUCTIONS[name], self)
        raise NotPointwise

    def __len__(self) -> int:
        return self.shape[0] if self.shape else _refuse()

    def __iter__(self) -> Iterator["Each"]:
        return iter([self[index] for index in range(len(self))])

    def __getitem__(self, key: Any) -> "Each":
        # Indexing the positions gives every kind of index the meaning that it has for one point.
        positions = np.arange(math.prod(self.shape)).reshape(self.shape)[key]
        return Each(self.rows.reshape(len(self.rows), -1)[:, positions])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout > 1:
            raise NotPointwise
        if ufunc in (np.add, np.invert) and all(map(_is_boolean, inputs)):
            # Python's truth values are numbers here, and NumPy's are not.
            raise NotPointwise
        if not self.ndim and any(isinstance(each, list | tuple) for each in inputs):
            # An integer repeats a list, and never equals one.
            raise NotPointwise
        if ufunc is np.matmul:
            return _product(*inputs)
        return _refuse() if ufunc.signature else _elementwise(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return _FUNCTIONS.get(function, _refuse)(*inputs, **options)


def gathered(value: Any) -> "Each | HostArray":
    """Numbers, or nested lists of them, as an array; or as an `Each` if they hold any."""
    if isinstance(value, Each):
        return value
    if isinstance(value, list | tuple):
        parts = [gathered(part) for part in value]
        if any(isinstance(part, Each) for part in parts):
            if len({part.shape for part in parts}) > 1:
                raise NotPointwise
            return Each(np.stack(np.broadcast_arrays(*aligned(*parts)), axis=1))
    return np.asarray(value)


def aligned(*values: Any, rank: int = 0) -> list[HostArray]:
    """Arrays that broadcast together as the values do at each point."""
    rank = max(rank, *(value.ndim for value in values))
    return [
        value.rows[(slice(None), *[None] * (rank - value.ndim))] if type(value) is Each else value
        for value in values
    ]


def _is_boolean(value: Any) -> bool:
    value = value.rows if type(value) is Each else value
    return getattr(value, "dtype", type(value)) == np.dtype(bool)


def _operand(value: Any) -> "Each | HostArray":
    # A pandas object or a masked array has arithmetic of its own.
    is_plain = type(value) in _PLAIN or isinstance(value, Each | np.generic | list | tuple)
    return gathered(value) if is_plain else _refuse()


def _elementwise(function: Callable[..., Any], *inputs: Any) -> Each:
    return Each(function(*aligned(*map(_operand, inputs))))


def _product(left: Any, right: Any) -> Each:
    left, right = _operand(left), _operand(right)
    if left.ndim == right.ndim == 1:
        return _elementwise(functools.partial(np.einsum, "...i,...i"), left, right)
    if (left.ndim, right.ndim) == (2, 1) and type(left) is np.ndarray:
        return Each(right.rows @ left.T)
    if (left.ndim, right.ndim) == (1, 2) and type(right) is np.ndarray:
        return Each(left.rows @ right)
    raise NotPointwise


def _outer(left: Any, right: Any) -> Any:
    left, right = _operand(left), _operand(right)
    return left[:, None] * right if left.ndim == right.ndim == 1 else _refuse()


def _over_all_elements(function: Callable[..., Any]) -> Callable[[Each], Each]:
    return lambda value: Each(function(value.rows.reshape(len(value.rows), -1), axis=1))


def _along_a_vector(function: Callable[..., Any]) -> Callable[[Each], Each]:
    return lambda value: Each(function(value.rows, axis=1)) if value.ndim == 1 else _refuse()


def _full(shape: Any, fill_value: Any, *more: Any, **options: Any) -> Any:
    if not isinstance(fill_value, Each) or more or options:
        return np.full(shape, fill_value, *more, **options)
    ones = np.ones(shape)
    return Each(np.broadcast_to(aligned(fill_value, ones)[0], (len(fill_value.rows), *ones.shape)))


def _array(value: Any, *more: Any, **options: Any) -> Any:
    if not (more or options) and isinstance(found := gathered(value), Each):
        return found
    return np.array(value, *more, **options)


def _like(scalar: Callable[..., Any], ufunc: np.ufunc) -> Callable[..., Any]:
    def function(x: Any, *more: Any) -> Any:
        if type(x) is not Each or more:
            return scalar(x, *more)
        # Where NumPy gives no finite number, `math` raises an error.
        return found if np.isfinite((found := ufunc(x)).rows).all() else _refuse()

    return function


_REDUCTIONS = {
    name: _over_all_elements(getattr(np, name))
    for name in (
        *("sum", "prod", "cumsum", "cumprod"),
        *("mean", "std", "var", "min", "max", "all", "any"),
    )
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): function for name, function in _REDUCTIONS.items()},
    np.diff: _along_a_vector(np.diff),
    np.sort: _along_a_vector(np.sort),
    np.linalg.norm: _over_all_elements(np.linalg.norm),
    np.where: lambda test, a, b: _elementwise(np.where, test, a, b),
    np.clip: lambda x, low, high: _elementwise(np.clip, x, low, high),
    np.interp: lambda x, known, values: Each(np.interp(x.rows, known, values)),
    np.dot: _product,
    np.outer: _outer,
    np.diag: lambda x: np.where(np.eye(len(x), dtype=bool), x, 0) if x.ndim == 1 else _refuse(),
}
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    np.full: _full,
    np.array: _array,
    **{getattr(math, f): _like(getattr(math, f), getattr(np, f)) for f in ("exp", "log", "sqrt")},
}
"""For common functions that offer an array type no way in."""
