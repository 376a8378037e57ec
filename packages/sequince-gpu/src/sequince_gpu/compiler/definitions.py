"""Finding the syntax tree of a function, and making a function from source.

A tree is kept once found. So a later edit of its file does no harm, and it can follow its function
to a pool's worker, where the file or the notebook may not exist.
"""

import __future__

import ast
import contextlib
import dis
import hashlib
import io
import linecache
import pickle
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, TypeAlias

import cloudpickle

from sequince_gpu.errors import TranslationError

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

found: dict[str, Definition] = {}
"""The definitions so far, under keys that are the same in every process."""


def define(source: str, name: str, scope: dict[str, Any]) -> FunctionType:
    """The function `name` of `source`, which `inspect` can find again as if it were in a file."""
    filename = f"<sequince_gpu {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec", flags=__future__.annotations.compiler_flag), scope)
    return scope[name]


def definition_of(function: FunctionType) -> Definition:
    """The `def` or `lambda` that `function` was compiled from."""
    if (key := _key(function.__code__)) not in found:
        found[key] = _search(function)
    return found[key]


def definitions_to_send(function: Callable[..., object], skipped: type) -> dict[str, Definition]:
    """The definitions of the functions that a pool would send as bytecode along with `function`.

    Instances of `skipped` send their own.
    """
    sent = {}

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            if isinstance(part, skipped) or hasattr(type(part), "__array__"):
                return int, ()
            reduced = super().reducer_override(part)
            if isinstance(part, FunctionType) and reduced is not NotImplemented:
                with contextlib.suppress(TranslationError):  # The density may never call it.
                    sent[_key(part.__code__)] = definition_of(part)
            return reduced

    # If it cannot be sent with its globals, it goes by name, to a worker that has its file.
    with contextlib.suppress(pickle.PicklingError, TypeError):
        Finder(io.BytesIO()).dump(function)
    return sent


@lru_cache(1024)
def _key(code: CodeType) -> str:
    return repr((code.co_firstlineno, code.co_code, _operands(code)))


def _operands(code: CodeType) -> list[object]:
    """Its names, constants and operators. A notebook compiles the same source to other opcodes."""
    return [
        _operands(step.argval) if isinstance(step.argval, CodeType) else repr(step.argval)
        for step in dis.get_instructions(code)
        if step.arg is not None and step.opcode not in (*dis.hasjrel, dis.EXTENDED_ARG)
    ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    for part in code.co_consts:
        if isinstance(part, CodeType):
            yield part
            yield from _nested(part)


@lru_cache(8)
def _parse(source: str) -> tuple[list[ast.AST], list[CodeType]]:
    try:
        tree = ast.parse(source)
        code = compile(tree, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        return [], []
    return list(ast.walk(tree)), list(_nested(code))


def _search(function: FunctionType) -> Definition:
    code = function.__code__
    # After an edit and a reload, the cache would still hold the old function.
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    nodes, compiled = _parse(source)
    matches: list[Any] = [node for node in nodes if _defines(node, code)]
    rivals = (other for other in compiled if other.co_firstlineno == code.co_firstlineno)
    if matches and _operands(code) in map(_operands, rivals):
        return matches[-1]
    reason = "its source was not found. Define it in a file or a notebook."
    if source:
        reason = f"the file has changed since {code.co_name} was defined. Reload it."
    raise TranslationError.at(code.co_filename, code.co_firstlineno, reason)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda):
        return False
    # Several lambdas can share a line, so the one wanted is the smallest around the instructions.
    start, stop = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno) and all(
        start <= (line, column) and (last_line, last_column) <= stop
        for line, last_line, column, last_column in code.co_positions()
        if line and last_column
    )
