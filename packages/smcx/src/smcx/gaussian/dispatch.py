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
from smcx.gaussian import time_parallel
from smcx.gaussian.arguments import Fields, Model
from smcx.gaussian.factors import uncoupled
from smcx.gaussian.kernel import IS_TESTED_JAX, as_one_kernel, can_fuse
from smcx.gaussian.recursion import MATRICES, Carry, recur

_recur = jax.jit(recur, static_argnames=("wanted", "reuse"))


def solve(carry: Carry, model: Model, count: Array, wanted: frozenset[str]) -> Fields:
    """`recur`, in its fastest form. Only a plain call may give a `count`."""
    given = carry, model, jnp.int32(len(model.varying["observed"])) if count is None else count

    def every_step(carry: Carry, model: Model, _: Array) -> Fields:
        return _recur(carry, model, None, wanted=wanted, reuse=False)

    shapes, fields = jax.tree.flatten_with_path(jax.eval_shape(every_step, *uncoupled(given)))
    outputs = tuple((path[0].key, shape) for path, shape in shapes)

    @jax.custom_jvp
    def values(*arguments: Any) -> Fields:
        leaves, structure = jax.tree.flatten(uncoupled(arguments))
        return jax.tree.unflatten(fields, _loop.bind(*leaves, structure=structure, outputs=outputs))

    values.defjvp(partial(_derivative, every_step), symbolic_zeros=True)
    return values(*given)


def solve_in_parallel(carry: Carry, model: Model, wanted: frozenset[str]) -> Fields:
    """The same by prefix scans, which lack the couplings that a singular model's slopes need."""

    def by_scans(carry: Carry, model: Model) -> Fields:
        return time_parallel.solve(uncoupled(carry), uncoupled(model), wanted)

    def with_derivatives(carry: Carry, model: Model) -> Fields:
        terms = model.fixed | model.varying
        shocks = terms["transition_covariance"].variances
        # Nothing leads into the first time.
        shocks = shocks[1:] if shocks.ndim == 2 else shocks
        is_regular = shocks.all() & terms["observation_covariance"].variances.all()
        is_regular &= carry.factor.variances.all()
        in_sequence = partial(_recur, count=None, wanted=wanted, reuse=False)
        return lax.cond(is_regular, by_scans, in_sequence, carry, model)

    values = jax.custom_jvp(by_scans)
    values.defjvp(partial(_derivative, with_derivatives), symbolic_zeros=True)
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


def _is_small(carry: Carry, model: Model) -> bool:
    return can_fuse(max(leaf.shape[-1] for leaf in jax.tree.leaves((carry.mean, model))))


def _lower(*leaves: Array, structure: Any, outputs: Any) -> list[Array]:
    carry, model, count = structure.unflatten(leaves)
    run = partial(recur, wanted=frozenset(dict(outputs)), reuse=True)
    if _is_small(carry, model):
        return jax.tree.leaves(as_one_kernel(run, carry, model, count))
    return jax.tree.leaves(run(carry, model, lax.optimization_barrier(count)))


def _prune(is_used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    # Later releases of JAX pass another argument before the equation.
    equation = others[-1]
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
    batched = {index: moved[index] for index, axis in enumerate(axes) if axis is not None}
    carry, model, _ = structure.unflatten(moved)
    carry_axes, model_axes, _ = structure.unflatten(None if axis is None else 0 for axis in axes)

    def at_once(model: Model, model_axes: Model, reuse: bool) -> list[Array]:
        single = partial(_recur, count=None, wanted=frozenset(dict(outputs)), reuse=reuse)
        return jax.tree.leaves(jax.vmap(single, (carry_axes, model_axes))(carry, model))

    def one(own: dict[int, Array]) -> list[Array]:
        arguments = [own.get(index, leaf) for index, leaf in enumerate(moved)]
        return _loop.bind(*arguments, structure=structure, outputs=outputs)

    def separately() -> list[Array]:
        if _is_small(carry, model):
            return lax.map(one, batched)
        return at_once(model, model_axes, False)

    def with_gaps(model: Model, observed: Any) -> Model:
        return model._replace(varying=model.varying | {"observed": observed})

    masks, term_axes = model.varying["observed"], model_axes.fixed | model_axes.varying
    if jax.tree.leaves([carry_axes.factor, *(term_axes[name] for name in MATRICES)]):
        results = separately()
    elif term_axes["observed"] is None:
        results = at_once(model, model_axes, True)
    else:
        together = partial(at_once, with_gaps(model, masks[0]), with_gaps(model_axes, None), True)
        results = lax.cond(jnp.all(masks == masks[:1]), together, separately)
    return results, [0] * len(outputs)


# `outputs` holds the field and the shape of each array that it returns.
_loop = Primitive("kalman_loop")
_loop.multiple_results = True
_loop.def_impl(jax.jit(_lower, static_argnames=("structure", "outputs")))
_loop.def_abstract_eval(
    lambda *_, structure, outputs: [jax.core.ShapedArray(s.shape, s.dtype) for _, s in outputs]
)
mlir.register_lowering(_loop, mlir.lower_fun(_lower))
batching.primitive_batchers[_loop] = _batch
if IS_TESTED_JAX:
    partial_eval.dce_rules[_loop] = _prune
