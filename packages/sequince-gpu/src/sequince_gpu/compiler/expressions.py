"""Evaluating a density's expressions: at once where they are known, or else as kernel code."""

import ast
import builtins
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from scipy import linalg, special

from sequince.arrays import backend
from sequince.kernels import is_on_host
from sequince_gpu.compiler import labels, routines
from sequince_gpu.compiler.functions import FUNCTIONS
from sequince_gpu.compiler.indexing import rows_of, subscript
from sequince_gpu.compiler.program import (
    BOOL,
    FLOAT,
    Lazy,
    Number,
    Program,
    Variable,
    as_number,
    is_array,
    is_known,
    labels_of,
)
from sequince_gpu.errors import TranslationError

_OPERATORS: dict[type, tuple[Callable[..., Any], Any]] = {
    ast.Add: (operator.add, np.add),
    ast.Sub: (operator.sub, np.subtract),
    ast.Mult: (operator.mul, np.multiply),
    ast.Div: (operator.truediv, np.divide),
    ast.FloorDiv: (operator.floordiv, np.floor_divide),
    ast.Mod: (operator.mod, np.remainder),
    ast.Pow: (operator.pow, np.power),
    ast.MatMult: (operator.matmul, np.matmul),
    ast.BitAnd: (operator.and_, np.bitwise_and),
    ast.BitOr: (operator.or_, np.bitwise_or),
    ast.BitXor: (operator.xor, np.bitwise_xor),
    ast.USub: (operator.neg, np.negative),
    ast.UAdd: (operator.pos, np.positive),
    ast.Invert: (operator.invert, np.invert),
    ast.Not: (operator.not_, np.logical_not),
    ast.Lt: (operator.lt, np.less),
    ast.LtE: (operator.le, np.less_equal),
    ast.Gt: (operator.gt, np.greater),
    ast.GtE: (operator.ge, np.greater_equal),
    ast.Eq: (operator.eq, np.equal),
    ast.NotEq: (operator.ne, np.not_equal),
}
_USER_ERRORS = TypeError, ValueError, LookupError, ArithmeticError, NameError, AttributeError
_METHODS = {"sum", "prod", "mean", "max", "min", "all", "any", "dot"}
_METHODS |= {"std", "var", "cumsum", "ravel", "copy"}
_DATA_METHODS = {"reshape", "flatten", "astype", "diagonal", *_METHODS}
_DATA_METHODS |= {"to_numpy", "dropna", "isna", "notna"}
# Calls of these on known values are made once. Anything else might be random, or have an effect.
_PURE = {
    id(value)
    for module in (math, np, np.linalg, linalg, special)
    for name in dir(module)
    if not name.startswith(("_", "save", "set", "put", "copyto", "place", "fill"))
    and callable(value := vars(module).get(name))
} | set(map(id, (*FUNCTIONS, range, round, bool, tuple, list, slice)))


class Expressions:
    """The expressions of one call of `function`, and the values of its local `names`."""

    def __init__(self, program: Program, function: FunctionType, names: dict[str, Any]) -> None:
        self.program, self._function, self.names = program, function, names

    def place(self, node: Any, name: str = "") -> tuple[Any, ...]:
        return self._function.__code__, ast.dump(node, include_attributes=True), name

    @contextmanager
    def blaming(self, node: Any) -> Iterator[None]:
        try:
            yield
        except TranslationError:
            raise
        except _USER_ERRORS as error:
            if self._function.__module__ == routines.__name__:
                raise  # The line to show is the user's call.
            filename, reason = self._function.__code__.co_filename, str(error).rstrip(". ")
            raise TranslationError.at(filename, node.lineno, f"{reason}.") from error

    def value(self, node: Any) -> Any:
        with self.blaming(node):
            value = self._value(node)
        if isinstance(value, Lazy):
            # Elements are written later, from another line.
            return replace(value, at=self._blamed(value.at, node))
        if backend.is_array(value) and not isinstance(value, np.ndarray | np.generic):
            return np.asarray(value) if is_on_host(value) else backend.to_numpy(value)
        return value

    def _blamed(self, at: Callable[..., Any], node: Any) -> Callable[..., Any]:
        def element(*indices: Any) -> Any:
            with self.blaming(node):
                return self.program.element(at, *indices)

        return element

    def condition(self, node: Any) -> Any:
        """A bool if it is known, and otherwise a Number."""
        value = self.value(node)
        return bool(value) if is_known(value) else Number(as_number(value).cast(BOOL), BOOL)

    def _value(self, node: Any) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return self._look_up(name)
            case ast.Tuple(parts) | ast.List(parts):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self.value, parts))
            case ast.Slice(lower, upper, step):
                bounds = [part and self.value(part) for part in (lower, upper, step)]
                if not is_known(bounds):
                    raise TypeError("a slice's bounds must not change; use a loop")
                return slice(*bounds)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Subscript(owner, key):
                return self._subscript(self.value(owner), self.value(key))
            case ast.UnaryOp(operation, operand):
                return self.operate(operation, self.value(operand))
            case ast.BinOp(left, operation, right):
                return self.operate(operation, self.value(left), self.value(right))
            case ast.Compare(left, [operation], [right]):
                return self.operate(operation, self.value(left), self.value(right))
            case ast.Compare(left, signs, rights):
                links = zip([left, *rights], signs, rights, strict=False)
                pairs: list[ast.expr] = [
                    ast.copy_location(ast.Compare(a, [sign], [b]), node) for a, sign, b in links
                ]
                return self._value(ast.copy_location(ast.BoolOp(ast.And(), pairs), node))
            case ast.BoolOp(operation, [first, *rest]):
                others = ast.copy_location(ast.BoolOp(operation, rest), node)
                branches = (others, first) if isinstance(operation, ast.And) else (first, others)
                return self._select(node, first, *branches) if rest else self.value(first)
            case ast.IfExp(test, chosen, other):
                return self._select(node, test, chosen, other)
            case ast.GeneratorExp(element, [source]) | ast.ListComp(element, [source]):
                return self._comprehension(node, element, source)
            case ast.Call(function, arguments, keywords):
                named = {keyword.arg: self.value(keyword.value) for keyword in keywords}
                given = [value for argument in arguments for value in self._spread(argument)]
                return self._call(self.value(function), given, named)
        raise TypeError(f"{ast.unparse(node)} is not supported")

    def _spread(self, argument: Any) -> Any:
        if isinstance(argument, ast.Starred):
            return self._unrolled(self.value(argument.value))
        return [self.value(argument)]

    def _unrolled(self, value: Any) -> Any:
        if not isinstance(value, Lazy):
            return value
        return list(map(rows_of(self.program, value).at, range(value.shape[0])))

    def _look_up(self, name: str) -> Any:
        function = self._function
        if name in self.names:
            value = self.names[name]
            if not isinstance(value, Variable):
                return value
            if value.is_set and not value.lost_array:
                return self.program.load(value)
        if name in self.names or name in function.__code__.co_varnames:
            raise NameError(
                f"{name} has no value here. An array lasts only to the end of its branch or loop"
            )
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return self.program.inputs.read(getattr, cells[name], "cell_contents")
        for scope in function.__globals__, vars(builtins):
            if name in scope:
                return self.program.inputs.read(operator.getitem, scope, name)
        raise NameError(f"{name} is not defined")

    def _attribute(self, owner: Any, name: str) -> Any:
        if name == "dot" and (labels_of(owner) or isinstance(owner, np.ndarray)):
            return MethodType(np.matmul if labels_of(owner) else np.dot, owner)
        if isinstance(owner, dict) and name in ("keys", "values", "items"):
            return partial(list, self.program.inputs.read(_listed, owner, name))
        if is_known(owner):
            return self.program.inputs.read(getattr, owner, name)
        if name in ("std", "var") and labels_of(owner):
            return partial(getattr(np, name), owner, ddof=1)
        if name in _METHODS:
            return MethodType(getattr(np, name), owner)
        array = self.program.as_lazy(owner)
        if name == "T":
            return replace(array, shape=array.shape[::-1], at=lambda *i: array.at(*i[::-1]))
        sizes = {"shape": array.shape, "size": math.prod(array.shape), "ndim": len(array.shape)}
        if name not in sizes:
            raise AttributeError(f".{name} is not supported")
        return sizes[name]

    def _subscript(self, owner: Any, key: Any) -> Any:
        if is_known(key) and not isinstance(owner, Lazy | Number):
            return self.program.inputs.read(operator.getitem, owner, key)
        part = subscript(self.program, owner, key)
        return replace(part, is_list=True) if _is_list(owner) and isinstance(key, slice) else part

    def operate(self, operation: Any, *operands: Any) -> Any:
        if isinstance(operation, ast.Is | ast.IsNot):
            return (operands[0] is operands[1]) == isinstance(operation, ast.Is)
        if type(operation) not in _OPERATORS:
            raise TypeError(f"the operator {type(operation).__name__} is not supported")
        plain, ufunc = _OPERATORS[type(operation)]
        if is_known(operands):
            with np.errstate(all="ignore"):
                return plain(*operands)
        # Python joins, repeats and compares lists whole, where NumPy would take their elements.
        others = [operand for operand in operands if not _is_list(operand)]
        if not others and ufunc is not np.add:
            raise TypeError("lists and tuples can only be joined or repeated; use np.array")
        if not others or (ufunc is np.multiply and len(others) == 1 and _is_count(others[0])):
            return plain(*map(self._unrolled, operands))
        return labels.apply(self.program, ufunc, *operands)

    def _select(self, node: Any, test: Any, chosen: Any, other: Any) -> Any:
        if is_known(condition := self.condition(test)):
            return self.value(chosen if condition else other)
        result = self.program.variable(self.place(node))
        for head, branch in (f"if {condition.code}", chosen), ("else", other):
            with self.program.block(head):
                self.program.store(result, self.value(branch))
        return self.program.load(result)

    def _comprehension(self, node: ast.expr, element: ast.expr, source: ast.comprehension) -> Any:
        if source.ifs:
            raise TypeError("a comprehension cannot filter; write `a if test else b`")
        program, place = self.program, self.place(node)
        rows = rows_of(program, self.value(source.iter))
        frozen = {
            name: program.load(value) if _is_loadable(value) else value
            for name, value in self.names.items()
        }

        def value_at(row: Any) -> Any:
            names = frozen | dict(self.unpack(source.target, rows.at(row)))
            return Expressions(program, self._function, names).value(element)

        def number_at(row: Any) -> Number:
            with program.unrolling_on_error(place, rows.shape[0]):
                return as_number(value_at(row))

        if program.is_unrolled(place):
            return list(map(value_at, range(rows.shape[0])))
        return Lazy(rows.shape, number_at, is_list=True)

    def unpack(self, target: Any, value: Any) -> list[tuple[str, Any]]:
        """The names that assigning `value` to `target` binds, with their values."""
        if isinstance(target, ast.Name):
            return [(target.id, value)]
        if not isinstance(target, ast.Tuple | ast.List):
            raise TypeError("only plain names can be assigned to; arrays cannot be changed")
        if not is_array(value):
            raise TypeError("a number cannot be unpacked")
        size = value.shape[0] if isinstance(value, Lazy) else len(value)
        if size != len(target.elts):
            raise ValueError(f"{size} values cannot be unpacked into {len(target.elts)} names")
        pairs = zip(target.elts, self._unrolled(value), strict=True)
        return [bound for inner, part in pairs for bound in self.unpack(inner, part)]

    def _call(self, function: Any, arguments: list[Any], keywords: dict[Any, Any]) -> Any:
        if isinstance(function, partial):
            arguments, keywords = [*function.args, *arguments], function.keywords | keywords
            return self._call(function.func, arguments, keywords)
        if isinstance(function, MethodType) and id(function.__func__) in _PURE:
            function, arguments = function.__func__, [function.__self__, *arguments]
        is_foldable = id(function) in _PURE and function not in (zip, enumerate)
        if isinstance(owner := getattr(function, "__self__", None), np.ndarray) or labels_of(owner):
            is_foldable = function.__name__ in _DATA_METHODS
        if is_foldable and is_known([*arguments, *keywords.values()]):
            with np.errstate(all="ignore"):
                return function(*arguments, **keywords)
        if id(function) in _PURE and function in FUNCTIONS:
            return labels.apply(self.program, function, *arguments, **keywords)
        return self.program.inline(function, arguments, keywords)


def _listed(mapping: dict[Any, Any], method: str) -> list[Any]:
    return list(getattr(mapping, method)())


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, Lazy) and value.is_list)


def _is_count(value: Any) -> bool:
    return not is_array(value) and as_number(value).kind != FLOAT


def _is_loadable(value: Any) -> bool:
    return isinstance(value, Variable) and value.is_set and not value.lost_array
