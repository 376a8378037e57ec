"""Swapping two operations in a traced callback for forms that are fast over a whole cloud.

One is the normal draw; see `normals`. The other is a sum over a few coordinates, which XLA hands to
a library that spends some 10 ns on each particle's row. Written out term by term, it joins the loop
that computes its terms.
"""

import functools
import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from smcx.normals import normal

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_MOST_TERMS = 16


def for_clouds(jaxpr: Any) -> Any:
    """`jaxpr` with both swaps made, in calls, branches and loops too."""
    return jaxpr.replace(eqns=[_rewritten(equation) for equation in jaxpr.eqns])


def _rewritten(equation: Any) -> Any:
    def within(inner: Any) -> Any:
        if isinstance(inner, tuple):
            return tuple(map(within, inner))
        return core.ClosedJaxpr(for_clouds(inner.jaxpr), inner.consts)

    if _is_short_sum(equation):
        (call,) = jax.make_jaxpr(_term_by_term)(equation.invars[0].aval).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    if (name := _BODIES.get(equation.primitive.name)) is None:
        return equation
    inner = equation.params[name]
    if _is_normal(equation):
        (key,), (result,) = inner.in_avals, inner.out_avals
        inner = jax.make_jaxpr(partial(normal, shape=result.shape, dtype=result.dtype))(key)
    else:
        inner = within(inner)
    return equation.replace(params=equation.params | {name: inner})


@jax.jit
def _term_by_term(terms: jax.Array) -> jax.Array:
    return functools.reduce(operator.add, [terms.ravel()[index] for index in range(terms.size)])


def _is_short_sum(equation: Any) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    terms, total = equation.invars[0].aval, equation.outvars[0].aval
    return total.shape == () and 3 <= terms.size <= _MOST_TERMS and terms.dtype.kind == "f"


def _is_normal(equation: Any) -> bool:
    variables = *equation.invars, *equation.outvars
    if equation.params.get("name") != "_normal" or len(variables) != 2:
        return False
    key, result = (variable.aval for variable in variables)
    if key.shape or str(key.dtype) != "key<phx4>" or result.dtype not in (jnp.float32, jnp.float64):
        return False
    # The caller may have a function of the same name, but only JAX's has this trace.
    draw = partial(jax.random.normal, shape=result.shape, dtype=result.dtype)
    genuine = jax.make_jaxpr(draw)(key).eqns
    return result.size > 0 and any(
        e.params.get("jaxpr") is equation.params["jaxpr"] for e in genuine
    )
