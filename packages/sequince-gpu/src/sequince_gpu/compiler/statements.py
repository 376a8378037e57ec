"""Turning a density's statements, and those of the functions that it calls, into one kernel."""

import ast
import inspect
import linecache
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from sequince.arrays.backend import Array
from sequince.kernels import Kernel
from sequince_gpu.compiler.cuda import define
from sequince_gpu.compiler.expressions import Expressions
from sequince_gpu.compiler.operations import rows_of
from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    Lazy,
    Program,
    Variable,
    as_number,
    is_array,
    is_known,
)
from sequince_gpu.errors import TranslationError

_LIBRARIES = "numpy", "scipy", "pandas", "jax", "torch", "cupy", "random"


def as_kernel(function: Callable[[Any], Any], ndim: int) -> tuple[Kernel, list[Array]]:
    """`kernel(item, values, points, mask, mask_step, *data)` for `ndim` coordinates, and `data`."""
    kinds: dict[Hashable, int] = {}
    while True:
        before, program = dict(kinds), Program(kinds)
        try:
            _write_density(program, function, ndim)
        except TranslationError:
            if kinds == before:
                raise
        if kinds == before:
            break
    data = "".join(f", data{slot}" for slot in range(len(program.data)))
    source = "\n".join(
        [f"def density(item, values, points, mask, step{data}):", *program.lines, ""]
    )
    scope = {"np": np, "simd": np, "math": math, "__name__": __name__}
    return define(source, "density", scope), program.data


def _write_density(program: Program, function: Any, ndim: int) -> None:
    with program.block("if not mask[item * step]"):
        program.write("return")
    point = Lazy(
        (ndim,),
        lambda axis: program.let(f"np.float64(points[item, {as_number(axis).code}])", FLOAT),
    )
    try:
        value = _inline(program, (), function, [point], {}, is_density=True)
    except TypeError as error:
        raise TranslationError(f"Cannot translate {function!r}: {error}.") from error
    program.write(f"values[item] = {value.cast(FLOAT)}")


def _inline(
    program: Program,
    callers: tuple[Any, ...],
    function: Any,
    arguments: list[Any],
    keywords: dict[str, Any],
    is_density: bool = False,
) -> Any:
    function, arguments, keywords = _unwrap(function, arguments, keywords)
    if function in callers:
        raise TypeError("recursion is not supported")
    bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    bound.apply_defaults()
    expressions = Expressions(program, function, partial(_inline, program, (*callers, function)))
    expressions.names.update(bound.arguments)
    return _Call(expressions, _parse(function), is_density).run()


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


def _parse(function: FunctionType) -> ast.FunctionDef | ast.Lambda:
    code = function.__code__
    # After an edit and a reload, the cache would still hold the old function.
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    # Several lambdas can share a line, so the one wanted is the smallest around the instructions.
    spans = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if line and last_column
    ]

    def is_it(node: Any) -> bool:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            return (node.name, first) == (code.co_name, code.co_firstlineno)
        if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>":
            return False
        start, stop = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        is_around = all(start <= begin and end <= stop for begin, end in spans)
        return node.lineno == code.co_firstlineno and is_around

    found: list[Any] = list(filter(is_it, ast.walk(ast.parse(source))))
    if not found:
        reason = "its source was not found. Define it in a file or a notebook."
        raise TranslationError.at(code.co_filename, code.co_firstlineno, reason)
    return found[-1]


class _Call:
    """One call of a function, written out in place.

    Outside branches and loops a name is simply rebound. Within them, it is a `Variable`.
    """

    def __init__(self, expressions: Expressions, node: Any, is_density: bool) -> None:
        self._expressions, self._program = expressions, expressions.program
        self._node, self._is_density = node, is_density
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
                if is_array(old := expressions.value(target)):
                    raise TypeError("arrays cannot be changed in place; write a = a + b")
                self._assign(target, expressions.operate(operation, old, expressions.value(value)))
            case ast.Return(value) if value is not None:
                self._return(expressions.value(value))
                return True
            case ast.Break() | ast.Continue():
                self._program.write(ast.unparse(node))
                return True
            case ast.If():
                return self._if(node)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                self._loop(node)
            case _:
                raise TypeError("this statement is not supported")
        return False

    def _assign(self, target: Any, value: Any) -> None:
        names = self._expressions.names
        for name, part in self._expressions.unpack(target, value):
            old = names.get(name)
            is_new = isinstance(old, Variable) and not old.is_set
            if isinstance(old, Variable) and not is_array(part):
                self._program.store(old, part)
            elif name in self._fixed or (isinstance(old, Variable) and not is_new):
                raise TypeError(
                    f"a branch or loop can replace {name} only if it is always a number"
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

    def _loop(self, node: ast.For | ast.While) -> None:
        turns = self._while(node) if isinstance(node, ast.While) else self._for(node)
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

    @contextmanager
    def _for(self, node: ast.For) -> Iterator[None]:
        source, value = node.iter, self._expressions.value
        if isinstance(source, ast.Call) and value(source.func) is range:
            bounds = [as_number(value(bound)) for bound in source.args]
            if any(bound.kind == FLOAT for bound in bounds):
                raise TypeError("range takes integers")
            element: Callable[[Any], Any] = as_number
        else:
            rows = rows_of(self._program, value(source))
            bounds, element = [as_number(rows.shape[0])], rows.at
        with self._program.loop(*bounds) as index:
            self._assign(node.target, element(index))
            yield
