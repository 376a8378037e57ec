"""Taking a value from one computation and its derivatives from another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from smcx.data import Array


def with_derivatives(values: Callable[..., Any], differentiable: Callable[..., Any]) -> Any:
    """A function that is `values`, unless it is differentiated. The two must agree."""
    function = jax.custom_jvp(values)
    function.defjvp(partial(_derivative, differentiable), symbolic_zeros=True)
    return function


def _derivative(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        and tangent.dtype != jax.dtypes.float0
    }

    def of_moving(changed: dict[int, Array]) -> Any:
        merged = [changed.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, merged))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


def known_value(name: str, value: Callable[[Array], Array], rule: Any) -> Callable[[Array], Array]:
    """A function of arrays that is only ever taken where its `value` is known in advance.

    `rule(result, tangent)` is its derivative. JAX drops a `custom_jvp` rule when it splits a scan
    for reverse mode, which would make second derivatives wrong, so this is a primitive.
    """

    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        result = primitive.bind(*primals)
        return result, rule(result, *tangents)

    primitive = Primitive(name)
    primitive.def_impl(value)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(value, multiple_results=False))
    batching.primitive_batchers[primitive] = lambda arrays, axes: (
        primitive.bind(jnp.moveaxis(arrays[0], axes[0], 0)),
        0,
    )
    ad.primitive_jvps[primitive] = derivative
    return primitive.bind


_zero = known_value("zero_with_derivatives", jnp.zeros_like, lambda _, tangent: tangent)


def pinned(value: Array, formula: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it but for rounding."""
    return lax.stop_gradient(value) + _zero(formula)


def zeroed(values: Array, where: Array) -> Array:
    """`values` with rounding residue set to zero. An exact zero may still have a derivative."""
    return jnp.where(where, _zero(values), values)


def divide(numerator: Array, denominator: Array, where: Array) -> Array:
    """The quotient where `where` holds, and zero elsewhere, with finite derivatives."""
    denominator = jnp.where(where, denominator, 1)
    return jnp.where(where, _quotient(numerator, denominator), 0)


@jax.custom_jvp
def _quotient(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@_quotient.defjvp
def _quotient_derivative(primals: Array, tangents: Array) -> tuple[Array, Array]:
    # JAX's own rule squares the denominator, which leaves the range of float32 in small units.
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]
