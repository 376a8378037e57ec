"""Swapping a few operations in a traced function for forms that are fast over a whole cloud.

They are the normal and gamma draws and the splitting of keys (see `normals` and `rejection`), and a
sum over a few coordinates, which XLA hands to a library that spends some 10 ns on each particle's
row. Written out term by term, it joins the loop that computes its terms.
"""

import functools
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from sequince.arrays.xla.counts import is_philox
from sequince.arrays.xla.normals import normal, split
from sequince.arrays.xla.rejection import log_gamma

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_MOST_TERMS = 16
DRAWS = "normal", "random_gamma", "random_split"


def call_rewritten(function: Callable[..., Any], *arguments: Any, draws: bool = True) -> Any:
    """`function(*arguments)`, traced and `rewritten`. Call it under `jit`."""
    closed, output = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = rewritten(closed.jaxpr, DRAWS if draws else ())
    leaves = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(output), leaves)


@partial(jax.jit, static_argnums=(0, 2))
def draw_rewritten(draw: Callable[..., Any], key: jax.Array, *arguments: Any) -> Any:
    """`draw(key, shape, like)` by the fast normal draw, whether or not the caller is compiled."""
    return call_rewritten(lambda key: draw(key, *arguments), key)


def rewritten(jaxpr: core.Jaxpr, draws: Collection[str] = DRAWS) -> core.Jaxpr:
    """`jaxpr` with its sums and these kinds of draw swapped, in calls, branches and loops too."""
    return jaxpr.replace(eqns=[_swapped(equation, draws) for equation in jaxpr.eqns])


def _swapped(equation: core.JaxprEqn, draws: Collection[str]) -> core.JaxprEqn:
    def within(inner: Any) -> Any:
        if isinstance(inner, tuple):
            return tuple(map(within, inner))
        return core.ClosedJaxpr(rewritten(inner.jaxpr, draws), inner.consts)

    if _is_short_sum(equation):
        return _as_call(equation, partial(_term_by_term, shape=_shaped(equation.outvars[0]).shape))
    if equation.primitive.name in draws and is_philox(_shaped(equation.invars[0])):
        # Newer releases of JAX add settings, such as a sharding, that are None unless asked for.
        settings = {name: value for name, value in equation.params.items() if value is not None}
        if settings.keys() - {"shape", "log_space"}:
            return equation
        draw: Callable[..., jax.Array] = partial(_FAST[equation.primitive.name], **settings)
        for _ in _shaped(equation.invars[0]).shape:
            draw = jax.vmap(draw)
        return _as_call(equation, jax.jit(draw))
    if (name := _BODIES.get(equation.primitive.name)) is None:
        return equation
    inner = equation.params[name]
    is_normal = "normal" in draws and _is_normal(equation)
    inner = _traced_draw(normal, equation) if is_normal else within(inner)
    return equation.replace(params=equation.params | {name: inner})


def _shaped(variable: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast("jax.core.ShapedArray", variable.aval)


def _as_call(equation: core.JaxprEqn, jitted: Callable[..., jax.Array]) -> core.JaxprEqn:
    (call,) = jax.make_jaxpr(jitted)(*(variable.aval for variable in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _gamma(key: jax.Array, shape: jax.Array, log_space: bool) -> jax.Array:
    logs = log_gamma(key, shape.astype(float))
    return (logs if log_space else jnp.exp(logs)).astype(shape.dtype)


_FAST: dict[str, Callable[..., jax.Array]] = {"random_gamma": _gamma, "random_split": split}


@partial(jax.jit, static_argnames="shape")
def _term_by_term(terms: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    rows = terms.reshape(*shape, -1)
    return functools.reduce(operator.add, [rows[..., index] for index in range(rows.shape[-1])])


def _is_short_sum(equation: core.JaxprEqn) -> bool:
    """Whether it adds a few floats along the last axes."""
    if equation.primitive.name != "reduce_sum":
        return False
    terms, total = _shaped(equation.invars[0]), _shaped(equation.outvars[0])
    is_last = all(axis >= total.ndim for axis in equation.params["axes"])
    is_few = 0 < 3 * total.size <= terms.size <= _MOST_TERMS * total.size
    return is_last and is_few and terms.dtype.kind == "f"


def _traced_draw(draw: Callable[..., jax.Array], equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """The trace of `draw` from the key, or the batch of keys, of `equation` to its result."""
    key, result = _shaped(equation.invars[0]), _shaped(equation.outvars[0])
    draw = partial(draw, shape=result.shape[key.ndim :], dtype=result.dtype)
    for _ in key.shape:
        draw = jax.vmap(draw)
    return jax.make_jaxpr(draw)(key)


def _is_normal(equation: core.JaxprEqn) -> bool:
    variables = *equation.invars, *equation.outvars
    if equation.params.get("name") != "_normal" or len(variables) != 2:
        return False
    key, result = map(_shaped, variables)
    if not is_philox(key) or result.dtype not in (jnp.float32, jnp.float64):
        return False
    # The caller may have a function of the same name, but only JAX's comes from this source line.
    genuine = _traced_draw(jax.random.normal, equation).eqns
    return result.size > 0 and _source(equation) in [_source(e) for e in genuine]


def _source(equation: core.JaxprEqn) -> str | None:
    inner = equation.params.get("jaxpr")
    return inner and inner.jaxpr.debug_info.func_src_info
