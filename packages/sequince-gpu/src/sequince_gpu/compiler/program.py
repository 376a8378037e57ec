"""The kernel being written, and the values that stand for its numbers and arrays.

A value is a `Number` or a `Lazy` array, which depend on the point, or else any Python object,
which is *known* and is computed with at once. Shapes are always known.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray
from sequince_gpu.compiler.inputs import Inputs

BOOL, INT, FLOAT = range(3)
_CASTS = "np.bool_", "np.int64", "np.float64"
_DTYPES = np.bool_, np.int64, np.float64
_KINDS = {"b": BOOL, "i": INT, "u": INT, "f": FLOAT}
LONG_LOOP = 48
"""The compiler unrolls a shorter loop, and vectorises the one around it."""
_MOST_UNROLLED = 64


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
    labels: tuple[Any, ...] = ()
    """The index of each axis, where Python has a pandas object."""
    memory: object = field(default_factory=object)
    """The same for an array and its views, all of which `+=` would change in Python."""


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


def labels_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Lazy):
        return value.labels
    return tuple(value.axes) if hasattr(value, "iloc") else ()


def memory_of(value: Any) -> object:
    return value.memory if isinstance(value, Lazy) else value


def _refuse_masked(value: Any) -> None:
    if np.ma.is_masked(value):
        raise TypeError("masked arrays are not supported; select the rows beforehand")


def as_number(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    if is_array(value):
        raise TypeError("this needs one number, and got an array")
    _refuse_masked(value)
    if isinstance(value, int | np.integer) and abs(int(value)) >= 2**63:
        value = float(value)
    if (kind := _KINDS.get(np.asarray(value).dtype.kind)) is None:
        raise TypeError(f"this needs a real number, and got {value!r:.60}")
    plain = (bool, int, float)[kind](value)
    code = repr(plain) if math.isfinite(plain) else repr(plain).replace("inf", "np.inf")
    return Number(f"({code.replace('nan', 'np.nan')})", kind)


class Program:
    """One attempt at writing the kernel.

    Args:
        lessons: What earlier attempts learnt about places in the source: the widest kind of each
            variable, and the loops that must be unrolled. If this one adds to it, it is repeated.
        inline: Writes out a call. It takes this program, a function, arguments and keywords.
    """

    def __init__(self, lessons: dict[Hashable, int], inline: Callable[..., Any]) -> None:
        self.lines: list[str] = []
        self.data: list[HostArray] = []
        self.inputs = Inputs()
        self.calls: list[tuple[object, dict[str, Any]]] = []
        """The function and the local names of each call that is being written."""
        self.inline = partial(inline, self)
        self.must_repeat = False
        self._slots: dict[Hashable, int] = {}
        self._lessons, self._count = lessons, itertools.count()
        self._elements: list[dict[Hashable, Any]] = [{}]
        """For each open block, the elements that it has computed."""

    def write(self, line: str) -> None:
        self.lines.append("    " * len(self._elements) + line)

    def new_name(self) -> str:
        return f"t{next(self._count)}"

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.write(f"{head}:")
        self._elements.append({})
        self.write("pass")
        yield
        self._elements.pop()

    @contextmanager
    def loop(self, *bounds: Any) -> Iterator[Number]:
        name = self.new_name()
        with self.block(f"for {name} in range({', '.join(as_number(b).code for b in bounds)})"):
            yield Number(name, INT)

    def is_unrolled(self, place: Hashable) -> bool:
        return ("unrolled", place) in self._lessons

    @contextmanager
    def unrolling_on_error(self, place: Hashable, turns: float) -> Iterator[None]:
        """If a short loop cannot be a loop of the kernel, the next attempt writes out each turn.

        Its index is then known, so a turn can replace an array, or pick a name or a function.
        """
        try:
            yield
        except (TypeError, ValueError):
            if turns <= _MOST_UNROLLED and not (self.must_repeat or self.is_unrolled(place)):
                self._lessons["unrolled", place], self.must_repeat = True, True
            raise

    def reserve(self) -> Callable[[str], None]:
        """A function that writes a statement here, later, once its kinds are known."""
        line = len(self.lines)
        self.write("pass")

        def write(statement: str) -> None:
            self.lines[line] += f"; {statement}"

        return write

    def element(self, at: Callable[..., Any], *indices: Any) -> Any:
        """`at(*indices)`, which is not written again if an open block has it already."""
        for computed in self._elements:
            if (at, indices) in computed:
                return computed[at, indices]
        self._elements[-1][at, indices] = value = at(*indices)
        return value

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
        kind = self._lessons.get(place, BOOL)
        return Variable(self.let(("False", "0", "np.nan")[kind], kind).code, kind, place)

    def store(self, variable: Variable, value: Any) -> None:
        number = as_number(value)
        if number.kind > self._lessons.get(variable.place, BOOL):
            self._lessons[variable.place], self.must_repeat = number.kind, True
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
            code = f"{value.start} + {value.step} * "
            return Lazy((len(value),), lambda i: self.let(code + as_number(i).code, INT))
        return self._from_data(value) if is_known(value) else self._from_parts(value)

    def _from_data(self, value: Any) -> Lazy:
        _refuse_masked(value)
        array = np.asarray(value)
        if (kind := _KINDS.get(array.dtype.kind)) is None:
            raise TypeError(f"data must be real numbers; got dtype {array.dtype}")

        def at(*indices: Any) -> Number:
            codes = [as_number(index).code for index in indices]
            # The axis whose loop a CPU will vectorise goes last: the longest, or among long ones
            # the innermost, whose index has the newest name.
            ranks = [
                (code.isidentifier(), min(size, LONG_LOOP), len(code), code)
                for code, size in zip(codes, array.shape, strict=True)
            ]
            axes = sorted(range(array.ndim), key=ranks.__getitem__)
            stored = np.array(array.transpose(axes), _DTYPES[kind], order="C")
            steps = (stride // stored.itemsize for stride in stored.strides)
            offset = " + ".join(f"{codes[a]} * {step}" for a, step in zip(axes, steps, strict=True))
            return self.let(f"{self._argument(stored.reshape(-1))}[{offset}]", kind)

        return Lazy(array.shape, at, memory=array)

    def _argument(self, data: HostArray) -> str:
        """One argument serves every use of the same data."""
        contents = data.dtype, hashlib.sha256(data.data).digest()
        if (slot := self._slots.setdefault(contents, len(self.data))) == len(self.data):
            self.data.append(data)
        return f"data{slot}"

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
