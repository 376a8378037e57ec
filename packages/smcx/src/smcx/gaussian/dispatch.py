"""Choosing the form of the linear filter's loop, once it is known how the call is transformed.

A call left as it is becomes one kernel, which computes only the fields that the caller reads. A
batch shares its covariances if it has one model and the same gaps. Derivatives take every step,
since a covariance can be steady while its derivative is not.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from smcx.data import Array
from smcx.gaussian.arguments import Fields, Model
from smcx.gaussian.kernel import LARGEST_FUSED, as_one_kernel
from smcx.gaussian.recursion import MATRICES, Carry, recur

_recur = jax.jit(recur, static_argnames=("wanted", "reuse"))


def solve(carry: Carry, model: Model, count: Array, wanted: frozenset[str]) -> Fields:
    """`recur`, in its fastest form."""
    if count is not None:
        return _single(carry, model, count, wanted)
    every_step = partial(_recur, count=None, wanted=wanted, reuse=False)
    shapes, fields = jax.tree.flatten_with_path(jax.eval_shape(every_step, carry, model))
    outputs = tuple((path[0].key, shape) for path, shape in shapes)

    @jax.custom_jvp
    def values(*arguments: Any) -> Fields:
        leaves, structure = jax.tree.flatten(arguments)
        return jax.tree.unflatten(fields, _loop.bind(*leaves, structure=structure, outputs=outputs))

    values.defjvp(partial(_derivative, every_step), symbolic_zeros=True)
    return values(carry, model)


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


def _single(carry: Carry, model: Model, count: Array, wanted: frozenset[str]) -> Fields:
    run = partial(recur, wanted=wanted, reuse=True)
    widths = [len(carry.mean), *(leaf.shape[-1] for leaf in jax.tree.leaves(model))]
    if max(widths) > LARGEST_FUSED:
        return run(carry, model, lax.optimization_barrier(count))
    return as_one_kernel(run, carry, model, count)


def _lower(*leaves: Array, structure: Any, outputs: Any) -> list[Array]:
    carry, model = structure.unflatten(leaves)
    count = jnp.int32(len(model.varying["observed"]))
    return jax.tree.leaves(_single(carry, model, count, frozenset(dict(outputs))))


def _prune(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    outputs = equation.params["outputs"]
    wanted = {name for (name, _), used in zip(outputs, is_used, strict=True) if used}
    kept = [index for index, (name, _) in enumerate(outputs) if name in wanted]
    pruned = equation.replace(
        outvars=[equation.outvars[index] for index in kept],
        params=equation.params | {"outputs": tuple(outputs[index] for index in kept)},
    )
    return [bool(kept)] * len(equation.invars), pruned if kept else None


def _batch(leaves: Any, axes: Any, *, structure: Any, outputs: Any) -> tuple[Any, Any]:
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    carry, model = structure.unflatten(moved)
    carry_axes, model_axes = structure.unflatten(None if axis is None else 0 for axis in axes)
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)

    def run(model: Model, model_axes: Model, reuse: bool) -> Fields:
        single = partial(_recur, count=None, wanted=frozenset(dict(outputs)), reuse=reuse)
        return jax.vmap(single, (carry_axes, model_axes), axis_size=size)(carry, model)

    def with_gaps(model: Model, observed: Any) -> Model:
        return model._replace(varying=model.varying | {"observed": observed})

    separately, masks = partial(run, model, model_axes, False), model.varying["observed"]
    term_axes = model_axes.fixed | model_axes.varying
    if jax.tree.leaves([carry_axes.factor, *(term_axes[name] for name in MATRICES)]):
        fields = separately()
    elif term_axes["observed"] is None:
        fields = run(model, model_axes, True)
    else:
        together = partial(run, with_gaps(model, masks[0]), with_gaps(model_axes, None), True)
        fields = lax.cond(jnp.all(masks == masks[:1]), together, separately)
    return jax.tree.leaves(fields), [0] * len(outputs)


# `outputs` holds the field and the shape of each array that it returns.
_loop = Primitive("kalman_loop")
_loop.multiple_results = True
_loop.def_impl(jax.jit(_lower, static_argnames=("structure", "outputs")))
_loop.def_abstract_eval(
    lambda *_, structure, outputs: [jax.core.ShapedArray(s.shape, s.dtype) for _, s in outputs]
)
mlir.register_lowering(_loop, mlir.lower_fun(_lower))
partial_eval.dce_rules[_loop] = _prune
batching.primitive_batchers[_loop] = _batch
