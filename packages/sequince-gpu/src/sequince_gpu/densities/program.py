"""The kernel being written, and the values that stand for its numbers and arrays.

A value is a `Number` or a `Lazy` array, which depend on the point, or else any Python object,
which is *known* and is computed with at once. Shapes are always known.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, INT, FLOAT = range(3)
_CASTS = "np.bool_", "np.int64", "np.float64"
_DTYPES = np.bool_, np.int64, np.float64
_KINDS = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}


@dataclass(frozen=True)
class Number:
    """An expression of the kernel whose value never changes."""

    code: str
    kind: int

    def cast(self, kind: int) -> str:
        if kind == self.kind:
            return self.code
        return f"({self.code} != 0)" if kind == BOOL else f"{_CASTS[kind]}({self.code})"


@dataclass(frozen=True)
class Lazy:
    """An array that takes no memory: `at(*indices)` writes the code for one element."""

    shape: tuple[int, ...]
    at: Callable[..., Any]
    is_list: bool = False
    """Whether Python has a list here, which + joins and * repeats."""


@dataclass
class Variable:
    """A number that branches or loops assign. `place` identifies it between attempts."""

    name: str
    kind: int
    place: Hashable
    is_set: bool = False
    lost_array: bool = False


def is_known(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_known, value))
    return not isinstance(value, Number | Lazy)


def is_array(value: Any) -> bool:
    return isinstance(value, Lazy | tuple | list | range) or getattr(value, "ndim", 0) > 0


def as_number(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    if is_array(value):
        raise TypeError("this needs one number, and got an array")
    if isinstance(value, int | np.integer) and abs(int(value)) >= 2**63:
        value = float(value)
    if (kind := _KINDS.get(np.asarray(value).dtype.kind)) is None:
        raise TypeError(f"this needs a real number, and got {value!r:.60}")
    plain = (bool, int, float)[kind](value)
    code = repr(plain) if math.isfinite(plain) else repr(plain).replace("inf", "np.inf")
    return Number(f"({code.replace('nan', 'np.nan')})", kind)


class Program:
    """`kinds` holds each variable's widest kind so far. If it grows, the attempt is repeated."""

    def __init__(self, kinds: dict[Hashable, int]) -> None:
        self.lines: list[str] = []
        self.data: list[Any] = []
        self._kinds, self._depth, self._count = kinds, 1, itertools.count()

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def new_name(self) -> str:
        return f"t{next(self._count)}"

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.write(f"{head}:")
        self._depth += 1
        self.write("pass")
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, *bounds: Any) -> Iterator[Number]:
        name = self.new_name()
        with self.block(f"for {name} in range({', '.join(as_number(b).code for b in bounds)})"):
            yield Number(name, INT)

    def let(self, code: str, kind: int) -> Number:
        name = self.new_name()
        self.write(f"{name} = {code}")
        return Number(name, kind)

    def named(self, value: Any) -> Number:
        """A number under a name. CuPy fails on a conditional expression that tests literals."""
        number = as_number(value)
        return number if number.code.isidentifier() else self.let(number.code, number.kind)

    def give_up_if(self, condition: str) -> None:
        """A kernel cannot raise, and whoever called it reports a NaN with its point."""
        with self.block(f"if {condition}"):
            self.write("values[item] = np.nan")
            self.write("return")

    def variable(self, place: Hashable) -> Variable:
        kind = self._kinds.get(place, BOOL)
        return Variable(self.let(("False", "0", "np.nan")[kind], kind).code, kind, place)

    def store(self, variable: Variable, value: Any) -> None:
        number = as_number(value)
        if number.kind > self._kinds.get(variable.place, BOOL):
            self._kinds[variable.place] = number.kind
        variable.is_set = True
        self.write(f"{variable.name} = {number.cast(variable.kind)}")

    def load(self, variable: Variable) -> Number:
        return self.let(variable.name, variable.kind)

    def as_lazy(self, value: Any) -> Lazy:
        """Any number, array or nested sequence."""
        if isinstance(value, Lazy):
            return value
        if not is_array(value):
            return Lazy((), lambda: as_number(value))
        if isinstance(value, range):
            start, step = value.start, value.step
            return Lazy(
                (len(value),), lambda i: self.let(f"{start} + {step} * {as_number(i).code}", INT)
            )
        return self._from_data(value) if is_known(value) else self._from_parts(value)

    def _from_data(self, value: Any) -> Lazy:
        if np.ma.is_masked(value):
            raise TypeError("masked arrays are not supported; select the rows beforehand")
        array = np.asarray(value)
        if (kind := _KINDS.get(array.dtype.kind)) is None:
            raise TypeError(f"data must be real numbers; got dtype {array.dtype}")
        array = np.array(array, _DTYPES[kind], order="C")
        # One argument serves every use of the same data.
        contents = [(part.dtype, part.shape, part.tobytes()) for part in (*self.data, array)]
        if (slot := contents.index(contents[-1])) == len(self.data):
            self.data.append(array)

        def at(*indices: Any) -> Number:
            return self.let(f"data{slot}[{', '.join(as_number(i).code for i in indices)}]", kind)

        return Lazy(array.shape, at)

    def _from_parts(self, value: Any) -> Lazy:
        parts = [self.as_lazy(part) for part in value]
        if len({part.shape for part in parts}) > 1:
            raise ValueError("the parts of an array must have one shape")

        def at(first: Any, *rest: Any) -> Number:
            numbers = [as_number(part.at(*rest)) for part in parts]
            kind, index = max(number.kind for number in numbers), self.named(first).code
            chosen = self.let(numbers[0].cast(kind), kind)
            for position, number in enumerate(numbers[1:], 1):
                code = f"{number.cast(kind)} if {index} == {position} else {chosen.code}"
                chosen = self.let(code, kind)
            return chosen

        return Lazy((len(parts), *parts[0].shape), at)
