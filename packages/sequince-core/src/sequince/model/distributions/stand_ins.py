"""A copy of a user's function in which `stats.norm(mu, tau)` only notes its arguments.

SciPy takes half a millisecond to freeze a distribution, a thousand times as long as such a
function needs. The copy sees stand-ins under the names by which the function knows SciPy. Neither
SciPy nor the function is changed, and a name that is missed only costs time.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from sequince.model.pointwise import REPLACEMENTS, NotPointwise

_MODULES = frozenset({"math", "numpy", "scipy", "scipy.stats", "scipy.stats.distributions"})
_DEEPEST_HELPER = 3
_TYPE_TESTS = frozenset({"isinstance", "type", "hasattr", "isscalar", "ZeroDivisionError"})
"""With these, a function can tell a batch from a point, and the batch cannot notice."""


class Unfrozen:
    """A family and its arguments. Used in any other way, it is the frozen distribution."""

    __slots__ = "args", "family", "kwds"

    def __init__(self, family: Any, args: tuple[Any, ...], kwds: dict[str, Any]) -> None:
        self.family, self.args, self.kwds = family, args, kwds

    def __getattr__(self, name: str) -> Any:
        return getattr(self.family(*self.args, **self.kwds), name)


class FamilyStandIn:
    def __init__(self, family: Any) -> None:
        self.family = family

    def __call__(self, *args: Any, **kwds: Any) -> Unfrozen:
        return Unfrozen(self.family, args, kwds)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.family, name)


class _Module:
    def __init__(self, module: ModuleType, for_batches: bool) -> None:
        self._module, self._for_batches = module, for_batches

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := _stand_in(getattr(self._module, name), self._for_batches))
        return found


_module = functools.cache(_Module)


@functools.cache
def _family_types() -> tuple[type, ...]:
    from scipy import stats

    joint = stats.multivariate_normal, stats.multivariate_t, stats.dirichlet
    return stats.rv_continuous, stats.rv_discrete, *map(type, joint)


def _stand_in(value: Any, for_batches: bool) -> Any:
    if isinstance(value, ModuleType):
        return _module(value, for_batches) if value.__name__ in _MODULES else value
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return REPLACEMENTS.get(value, value) if for_batches else value
    if isinstance(value, type):
        from scipy import stats

        return FamilyStandIn(value) if value in (stats.Normal, stats.Uniform) else value
    return FamilyStandIn(value) if isinstance(value, _family_types()) else value


def with_stand_ins(function: Any, for_batches: bool, depth: int = 0) -> Callable[..., Any]:
    """The copy, with the values that the function's global names have now.

    The helpers that it calls from its own module are copied too.
    """
    if isinstance(function, functools.partial):
        inner = with_stand_ins(function.func, for_batches, depth)
        return functools.partial(inner, *function.args, **function.keywords)
    if isinstance(function, MethodType):
        return MethodType(with_stand_ins(function.__func__, for_batches, depth), function.__self__)
    if not isinstance(function, FunctionType) or depth > _DEEPEST_HELPER:
        return function

    def replaced(value: Any) -> Any:
        if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            return with_stand_ins(value, for_batches, depth + 1)
        return _stand_in(value, for_batches)

    def replaced_cell(cell: CellType) -> CellType:
        with suppress(ValueError):  # It is empty.
            if (value := replaced(cell.cell_contents)) is not cell.cell_contents:
                return CellType(value)
        return cell

    code, space = function.__code__, function.__globals__
    used = set(_names_in(code))
    if for_batches and used & _TYPE_TESTS:
        raise NotPointwise
    names = {name: replaced(space[name]) for name in used if name in space}
    cells = tuple(map(replaced_cell, function.__closure__ or ()))
    copy = FunctionType(code, space | names, None, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
