"""Turning a density's statements, and those of the functions that it calls, into one kernel."""

import ast
import inspect
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.types import HostArray
from sequince.kernels import Kernel
from sequince_gpu.compiler.definitions import Definition, define, definition_of
from sequince_gpu.compiler.expressions import Expressions
from sequince_gpu.compiler.indexing import rows_of
from sequince_gpu.compiler.inputs import Inputs
from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    Lazy,
    Program,
    Variable,
    as_number,
    is_array,
    is_known,
    labels_of,
    memory_of,
)
from sequince_gpu.errors import TranslationError

_LIBRARIES = "numpy", "scipy", "pandas", "jax", "torch", "cupy", "random", "xarray"
_FLOAT = re.compile(r"\((-?\d+(?:\.\d+(?:e[-+]\d+)?|e[-+]\d+))\)")
"""A float as `as_number` writes it."""


class Translation(NamedTuple):
    """A density as the source of `kernel(item, values, points, mask, mask_step, *data)`."""

    source: str
    data: list[HostArray]
    inputs: Inputs

    def kernel(self, simd: ModuleType = np) -> Kernel:
        """The kernel, which takes some elementary functions and long sums from `simd`."""
        return _define_kernel(self.source, simd)


def translate_density(function: Callable[[Any], Any], ndim: int) -> Translation:
    """The log density `function`, for points of `ndim` coordinates and its data as they are now."""
    lessons: dict[Hashable, int] = {}
    while True:
        program = Program(lessons, _inline)
        try:
            _write_density(program, function, ndim)
        except TranslationError:
            if not program.must_repeat:
                raise
        if not program.must_repeat:
            break
    # Floats are arguments too, so that a kernel need not be compiled again when one changes.
    floats: list[float] = []

    def as_argument(literal: re.Match[str]) -> str:
        # Knowing a power of two lets the compiler multiply in place of dividing.
        if abs(math.frexp(value := float(literal[1]))[0]) in (0, 0.5):
            return literal[0]
        floats.append(value)
        return f"(c{len(floats) - 1})"

    body = _FLOAT.sub(as_argument, "\n".join(program.lines))
    data = "".join(f", data{slot}" for slot in range(len(program.data)))
    head = f"def density(item, values, points, mask, step, floats{data}):\n"
    head += "".join(f"    c{slot} = floats[{slot}]\n" for slot in range(len(floats)))
    return Translation(f"{head}{body}\n", [np.array(floats), *program.data], program.inputs)


@lru_cache(256)
def _define_kernel(source: str, simd: ModuleType) -> Kernel:
    return define(source, "density", {"np": np, "simd": simd, "math": math, "__name__": __name__})


def _write_density(program: Program, function: Callable[[Any], Any], ndim: int) -> None:
    with program.block("if not mask[item * step]"):
        program.write("return")
    point = Lazy(
        (ndim,),
        lambda axis: program.let(f"np.float64(points[item, {as_number(axis).code}])", FLOAT),
    )
    # This notes the data among the function's defaults, or a partial's arguments.
    program.inputs.read(lambda whole, _: whole, function)
    try:
        value = program.inline(function, [point], {})
    except (TypeError, RecursionError) as error:
        raise TranslationError(f"Cannot translate {function!r}: {error}.") from error
    program.write(f"values[item] = {value.cast(FLOAT)}")


def _inline(
    program: Program, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    function, arguments, keywords = _unwrap(function, list(arguments), keywords)
    if any(function is caller for caller, _ in program.calls):
        raise TypeError("recursion is not supported")
    bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    bound.apply_defaults()
    names = dict(bound.arguments)
    call = _Call(Expressions(program, function, names), definition_of(function), not program.calls)
    program.calls.append((function, names))
    value = call.run()
    program.calls.pop()
    return value


def _unwrap(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The plain function behind a partial, a method, a callable object or a Numba function."""
    if isinstance(function, partial):
        return _unwrap(function.func, [*function.args, *arguments], function.keywords | keywords)
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, MethodType):
        function, arguments = function.__func__, [function.__self__, *arguments]
    elif hasattr(function, "py_func"):
        function = function.py_func
    elif callable(function) and isinstance(type(function).__call__, FunctionType):
        function, arguments = type(function).__call__, [function, *arguments]
    if (
        not isinstance(function, FunctionType)
        or str(function.__module__).split(".")[0] in _LIBRARIES
    ):
        raise TypeError(f"{name} is not supported here; docs/gpu.md lists the functions that are")
    return function, arguments, keywords


class _Call:
    """One call of a function, written out in place.

    Outside branches and loops a name is simply rebound. Within them, it is a `Variable`.
    """

    def __init__(self, expressions: Expressions, node: Definition, is_density: bool) -> None:
        self._expressions, self._program = expressions, expressions.program
        self._node: Any = node
        self._is_density = is_density
        self._depth = 0
        self._fixed: set[str] = set()

    def run(self) -> Any:
        node, program = self._node, self._program
        body = node.body
        if isinstance(node, ast.Lambda):
            body = [ast.copy_location(ast.Return(body), body)]
        self._value: Any = None
        self._result = program.variable(self._expressions.place(node))
        self._returned = program.let("False", BOOL).code
        # A loop of one turn gives an early return somewhere to break to.
        with program.loop(1):
            if not self._block(body):
                with self._expressions.blaming(body[-1]):
                    raise TypeError("the function can end here without returning a value")
        return program.load(self._result) if self._result.is_set else self._value

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether every path through the statements leaves them early."""
        for statement in statements:
            with self._expressions.blaming(statement):
                if self._statement(statement):
                    return True
        return False

    def _statement(self, node: Any) -> bool:
        expressions = self._expressions
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Assign(targets, value):
                result = expressions.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                self._assign(target, expressions.value(value))
            case ast.AugAssign(target, operation, value):
                old = expressions.value(target)
                new = expressions.operate(operation, old, expressions.value(value))
                if is_array(old) and not isinstance(old, tuple):
                    self._require_unshared(ast.unparse(target), old)
                self._assign(target, new)
            case ast.Return(value) if value is not None:
                self._return(expressions.value(value))
                return True
            case ast.Break() | ast.Continue():
                self._program.write(ast.unparse(node))
                return True
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[]):
                return self._for(node)
            case ast.While(orelse=[]):
                self._loop(node, self._while(node))
            case _:
                raise TypeError("this statement is not supported")
        return False

    def _require_unshared(self, name: str, array: Any) -> None:
        """`a += b` is written as `a = a + b`, which is the same only if nothing else sees `a`."""
        program, own = self._program, self._expressions.names
        others = [
            value
            for _, names in program.calls
            for other, value in names.items()
            if names is not own or other != name
        ]
        is_data = is_known(array) and labels_of(array)
        if is_data or _overlaps(memory_of(array), [*others, *program.inputs.objects]):
            raise TypeError(
                f"changing {name} in place would change the data or another variable too; "
                f"write it as in {name} = {name} + step"
            )

    def _assign(self, target: Any, value: Any) -> None:
        names = self._expressions.names
        for name, part in self._expressions.unpack(target, value):
            old = names.get(name)
            is_new = isinstance(old, Variable) and not old.is_set
            if isinstance(old, Variable) and not is_array(part):
                self._program.store(old, part)
            elif name in self._fixed or (isinstance(old, Variable) and not is_new):
                raise TypeError(
                    f"a branch or loop can replace {name} only if it is always a number; "
                    "use np.where, or a `for` loop of at most 64 turns with no break or continue"
                )
            else:
                if isinstance(old, Variable):
                    old.lost_array = True
                names[name] = part

    def _return(self, value: Any) -> None:
        if self._is_density:
            value = as_number(value)
        if self._depth == 0 and not self._result.is_set:
            self._value = value
            return
        self._program.store(self._result, value)
        self._program.write(f"{self._returned} = True")
        self._program.write("break")

    @contextmanager
    def _variables_of(self, node: Any) -> Iterator[None]:
        """Hold the numbers that a branching or looping statement assigns in variables."""
        names, program, fixed = self._expressions.names, self._program, set(self._fixed)
        stores = (part for part in ast.walk(node) if isinstance(part, ast.Name))
        made = {}
        for name in sorted({part.id for part in stores if isinstance(part.ctx, ast.Store)}):
            old = names.get(name)
            # A variable cannot hold None, so a later `is None` would always be false.
            if is_array(old) or (old is None and name in names):
                self._fixed.add(name)
            elif not isinstance(old, Variable):
                made[name] = names[name] = program.variable(self._expressions.place(node, name))
                if old is not None:
                    program.store(made[name], old)
        yield
        self._fixed = fixed
        for name, variable in made.items():
            del names[name]
            if variable.is_set and not variable.lost_array:
                names[name] = program.load(variable)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        names = self._expressions.names
        outer = dict(names)
        self._depth += 1
        yield
        self._depth -= 1
        names.update(outer)

    def _if(self, node: ast.If) -> bool:
        if is_known(condition := self._expressions.condition(node.test)):
            return self._block(node.body if condition else node.orelse)
        leaves = []
        with self._variables_of(node):
            for head, branch in (f"if {condition.code}", node.body), ("else", node.orelse):
                with self._program.block(head), self._inside():
                    leaves.append(self._block(branch))
        return all(leaves)

    def _loop(self, node: ast.For | ast.While, turns: AbstractContextManager[None]) -> None:
        with self._variables_of(node), self._inside(), turns:
            self._block(node.body)
        if any(isinstance(part, ast.Return) for part in ast.walk(node)):
            with self._program.block(f"if {self._returned}"):
                self._program.write("break")

    @contextmanager
    def _while(self, node: ast.While) -> Iterator[None]:
        with self._program.block("while True"):
            condition = as_number(self._expressions.condition(node.test))
            with self._program.block(f"if not {condition.code}"):
                self._program.write("break")
            yield

    def _for(self, node: ast.For) -> bool:
        program, source, value = self._program, node.iter, self._expressions.value
        if isinstance(source, ast.Call) and value(source.func) is range:
            bounds, element = [value(bound) for bound in source.args], None
            if any(as_number(bound).kind == FLOAT for bound in bounds):
                raise TypeError("range takes integers")
        else:
            rows = rows_of(program, value(source))
            bounds, element = [rows.shape[0]], rows.at

        def begin_turn(index: Any) -> None:
            self._assign(node.target, index if element is None else element(index))

        @contextmanager
        def turns() -> Iterator[None]:
            with program.loop(*bounds) as index:
                begin_turn(index)
                yield

        if program.is_unrolled(place := self._expressions.place(node)) and is_known(bounds):
            for index in range(*bounds):
                begin_turn(index)
                if self._block(node.body):
                    return True
            return False
        jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
        length = len(range(*bounds)) if is_known(bounds) and not jumps else math.inf
        with program.unrolling_on_error(place, length):
            self._loop(node, turns())
        return False


def _overlaps(memory: object, values: Sequence[Any]) -> bool:
    for other in map(memory_of, values):
        if isinstance(memory, np.ndarray) and isinstance(other, np.ndarray):
            if np.may_share_memory(memory, other):
                return True
        elif other is memory or (isinstance(other, tuple | list) and _overlaps(memory, other)):
            return True
    return False
