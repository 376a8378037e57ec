"""Callbacks as data, so that equal callbacks share one executable.

Caching by a function's identity goes stale when a global changes, and misses whenever a factory
builds a new closure. So each call traces the callbacks, which takes a millisecond. A `Callback` is
a PyTree whose leaves are the floats and arrays that the function used, and whose structure is what
it did with them. `jax.jit` then reuses an executable exactly when the computation is the same.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from sequince.arrays.arguments import require_callable, require_memory
from sequince.arrays.types import HostArray
from sequince.arrays.xla.literals import hoisted
from sequince.arrays.xla.manual_axes import call_unvarying, untyped_tracing
from sequince.arrays.xla.rewriting import DRAWS, rewritten
from sequince.errors import ArgumentError
from smcx.tracing.calls import is_plain_call as is_plain_call
from smcx.tracing.calls import require_plain_call as require_plain_call

PyTree: TypeAlias = Any
P = ParamSpec("P")
R = TypeVar("R")

# These are new objects in every trace, and matter only to derivatives.
_DERIVATIVE_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})

_MOST_EXECUTABLES = 48
"""Each holds some 10 MB and hundreds of memory mappings, of which Linux allows 65,530."""
_MOST_FRESH_TRACES = 1000
"""Each leaves about 100 kB in JAX's caches."""

has_fast_draws = jax.make_user_context(True)
"""If false, only normal draws are swapped. Earlier checkpoints noted their models that way."""


@dataclass(frozen=True)
class _Program:
    jaxpr: core.Jaxpr = field(compare=False)
    output: PyTree = field(compare=False)
    fingerprint: Hashable
    has_derivative_rules: bool
    num_literals: int
    """This many of the constants, the first, were plain floats."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Callback:
    """A traced function. Call it with arguments like those that it was staged with."""

    constants: list[jax.Array | HostArray]
    program: _Program = field(metadata={"static": True})

    @property
    def output(self) -> PyTree:
        """The shape and dtype of each array that it returns."""
        return self.program.output

    def __call__(self, *arguments: PyTree) -> PyTree:
        jaxpr = rewritten(self.program.jaxpr, DRAWS if has_fast_draws.value else ["normal"])
        results = jax.core.eval_jaxpr(jaxpr, [], *self.constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.output), results)


def stage(
    name: str,
    function: Callable[..., Any],
    *examples: PyTree,
    check: Callable[[str, object], PyTree] = lambda name, returned: returned,
) -> Callback:
    """Trace `function` on arguments like `examples`, passing its result through `check`.

    A last argument of None stands for the input of a model that has none, and is not passed on.
    """
    require_callable(name, function)

    def traced(*arguments: PyTree) -> PyTree:
        return check(name, function(*(arguments[:-1] if arguments[-1] is None else arguments)))

    try:
        closed, output = _trace(traced, examples)
    except Exception as error:
        if not isinstance(error, ArgumentError):
            given = ", ".join(describe(example) for example in examples if example is not None)
            error.add_note(f"Raised while smcx traced {name}({given}).")
        raise
    # The program outlives this call, so it must not hold on to the constants.
    jaxpr = closed.jaxpr
    jaxpr, floats = hoisted(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]))
    operations, has_rules = _summarize(jaxpr)
    fingerprint = operations, jax.tree.structure(output)
    program = _Program(jaxpr, jax.tree.map(spec, output), fingerprint, has_rules, len(floats))
    return Callback([*floats, *closed.consts], program)


_trace_number = jax.make_user_context(None)
_fresh_numbers = itertools.count(1)
_bodies_seen: weakref.WeakSet[core.Jaxpr] = weakref.WeakSet()


def _trace(
    function: Callable[..., Any], examples: tuple[PyTree, ...]
) -> tuple[core.ClosedJaxpr, PyTree]:
    """The closed jaxpr and output shapes, with the globals that loop bodies read as they are now.

    JAX remembers the trace of a loop's or branch's body by that function's identity. A body that
    has been here before is such a memory, and tracing under a new number passes it by.
    """

    def trace(number: int) -> tuple[core.ClosedJaxpr, PyTree]:
        with _trace_number(number), untyped_tracing():
            return jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*examples)

    traced = trace(_trace_number.value or 0)
    bodies = _bodies(traced[0].jaxpr)
    if _bodies_seen.isdisjoint(bodies):
        _bodies_seen.update(bodies)
        return traced
    if (number := next(_fresh_numbers)) % _MOST_FRESH_TRACES == 0:
        jax.clear_caches()
    return trace(number)


def _bodies(jaxpr: core.Jaxpr) -> list[core.Jaxpr]:
    """Those of its loops and branches. A call of `jax.jit` asks to be remembered."""
    names = "scan", "while", "cond", "checkpoint", "remat2"
    loops = [equation for equation in jaxpr.eqns if equation.primitive.name in names]
    outer = [body for loop in loops for body in core.jaxprs_in_params(loop.params)]
    return outer + [inner for body in outer for inner in _bodies(body)]


_jitted: dict[Hashable, tuple[Any, list[None]]] = {}
"""From the least recently used: a jitted copy of a function, and a mark for each of its traces."""


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` with these keyword arguments static, for a function that may take `Callback`s.

    JAX keeps each executable as long as its function lives. So each set of shapes gets a copy of
    the function, which can be dropped.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            is_plain = is_plain_call()
            if not is_plain and _has_derivative_rules(args):
                # Two callbacks may agree in value and differ in their custom derivatives.
                return call_unvarying(jax.jit(functools.partial(function, **kwargs)), *args)
            shapes = [getattr(leaf, "shape", None) for leaf in jax.tree.leaves(args)]
            key = function, *kwargs.values(), *shapes
            _jitted[key] = entry = _jitted.pop(key, None) or _jit_copy(function, static)
            run = functools.partial(entry[0], **kwargs)
            return run(*args) if is_plain else call_unvarying(run, *args)

        return call

    return decorate


def _jit_copy(function: Callable[..., Any], static: tuple[str, ...]) -> tuple[Any, list[None]]:
    traces: list[None] = []

    @functools.wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        traces.append(None)
        while sum(len(marks) for _, marks in list(_jitted.values())) > _MOST_EXECUTABLES:
            _jitted.pop(next(iter(_jitted)), None)
        return function(*args, **kwargs)

    return jax.jit(counted, static_argnames=static), traces


def spec(array: jax.Array | HostArray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def row_spec(tree: PyTree) -> PyTree:
    """The shapes and dtypes of one entry along the leading axis."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tree)


def num_bytes(shapes: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def require_room(size: int, request: str, remedy: str, arguments: PyTree = ()) -> None:
    """`require_memory`, for each member of any batch that `vmap` has made of the `arguments`."""
    require_memory(size, request, remedy, like="jax")
    if is_plain_call():
        return
    probe = jax.custom_batching.custom_vmap(lambda *arrays: ())

    @probe.def_vmap
    def over_batch(count: int, is_batched: list[bool], *arrays: jax.Array) -> PyTree:
        require_room(count * size, f"{request} in a batch of {count:,}", remedy, arrays)
        return (), ()

    traced = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.core.Tracer)]
    probe(*jax.lax.stop_gradient(traced))


def describe(tree: PyTree) -> str:
    """A PyTree's structure, with each array's dtype and shape."""
    labels = jax.tree.map(lambda leaf: f"{leaf.dtype} of shape {leaf.shape}", tree)
    return str(labels).replace("'", "")


def _has_derivative_rules(tree: PyTree) -> bool:
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Callback))
    return any(isinstance(part, Callback) and part.program.has_derivative_rules for part in parts)


_summaries: weakref.WeakKeyDictionary[core.Jaxpr, tuple[Hashable, bool]] = (
    weakref.WeakKeyDictionary()
)


def _summarize(jaxpr: core.Jaxpr) -> tuple[Hashable, bool]:
    """All that decides a jaxpr's values, and whether it has custom derivatives besides."""
    if jaxpr in _summaries:
        return _summaries[jaxpr]
    numbers: dict[core.Var, int] = {}
    has_rules = False

    def variable(var: core.Var | core.Literal) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, numbers.setdefault(var, len(numbers))

    def setting(value: Any) -> Hashable:
        nonlocal has_rules
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            inner = getattr(value, "jaxpr", value)
            operations, inner_rules = _summarize(cast(core.Jaxpr, inner))
            has_rules |= inner_rules
            return operations, setting(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return tuple(map(setting, value))
        if isinstance(value, jax.core.Tracer):
            return object()
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value.dtype, setting(jax.random.key_data(value))
        if isinstance(value, np.ndarray | jax.Array):
            return value.dtype, value.shape, np.asarray(value).tobytes()
        return value if isinstance(value, Hashable) else object()

    parts: list[Hashable] = [tuple(map(variable, (*jaxpr.constvars, *jaxpr.invars)))]
    for equation in jaxpr.eqns:
        has_rules |= not _DERIVATIVE_RULES.isdisjoint(equation.params)
        settings = [pair for pair in equation.params.items() if pair[0] not in _DERIVATIVE_RULES]
        variables = tuple(map(variable, (*equation.invars, *equation.outvars)))
        parts.append((equation.primitive, setting(settings), variables))
    summary = _summaries[jaxpr] = (*parts, tuple(map(variable, jaxpr.outvars))), has_rules
    return summary
