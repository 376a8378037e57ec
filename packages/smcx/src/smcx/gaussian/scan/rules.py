"""Taking a value from one computation and its derivatives from another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def with_derivatives(values: Callable[..., Any], differentiable: Callable[..., Any]) -> Any:
    """A function that is `values`, unless it is differentiated. The two must agree."""
    function = jax.custom_jvp(lambda *given: _batch_first(values(*given), given))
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

    results, changes = jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))
    return _batch_first(results, leaves), changes


def _batch_first(results: Any, arguments: Any) -> Any:
    """`results`, each with a leading batch axis under a `vmap` of any of the `arguments`.

    JAX assumes, and does not check, that a function and its rule put a batch on the same axes.
    """
    return jax.tree.map(lambda leaf: _first.bind(leaf, *jax.tree.leaves(arguments)), results)


def _to_front(arrays: Any, axes: Any) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    leaf, axis = arrays[0], axes[0]
    moved = lax.broadcast(leaf, (size,)) if axis is None else jnp.moveaxis(leaf, axis, 0)
    return _first.bind(moved, *arrays[1:]), 0


_first = Primitive("batch_first")
_first.def_impl(lambda first, *_: first)
_first.def_abstract_eval(lambda first, *_: first)
mlir.register_lowering(_first, lambda _, first, *others: [first])
batching.primitive_batchers[_first] = _to_front
ad.primitive_jvps[_first] = lambda primals, tangents: (_first.bind(*primals), tangents[0])


def anywhere(flag: Array) -> Array:
    """`flag`, or under `vmap`, whether it holds for any of the batch.

    Reverse mode fails on a rule whose `lax.cond` has a predicate for each member of a batch.
    """
    return _any.bind(flag)


_any = Primitive("any_of_batch")
_any.def_impl(lambda flag: flag)
_any.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_any, lambda _, flag: [flag])
batching.primitive_batchers[_any] = lambda flags, axes: (_any.bind(flags[0].any(axes[0])), None)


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


def zeroed(values: Array, where: Array | bool) -> Array:
    """`values` with rounding residue set to zero. An exact zero may still have a derivative."""
    return jnp.where(where, _zero(values), values)


def divide(numerator: Array, denominator: Array, where: Array | bool) -> Array:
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
