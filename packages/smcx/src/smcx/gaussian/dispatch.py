"""Choosing the form of the linear filter's loop, once it is known how the call is transformed.

A call left as it is becomes one kernel, which computes only the fields that the caller reads. A
batch shares its covariances if it has one model and the same gaps. Derivatives take every step
in a second pass, since a covariance can be steady while its derivative is not.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from smcx.data import Array
from smcx.gaussian import derivatives, time_parallel
from smcx.gaussian.arguments import Fields, Model
from smcx.gaussian.kernel import IS_TESTED_JAX, as_one_kernel, can_fuse
from smcx.gaussian.recursion import MATRICES, Carry, recur
from smcx.gaussian.rules import anywhere, with_derivatives

_recur = jax.jit(recur, static_argnames=("wanted", "shortcuts"))


def solve(carry: Carry, model: Model, count: Array, wanted: frozenset[str]) -> Fields:
    """`recur`, in its fastest form. Only a plain call may give a `count`."""
    values = partial(_values, wanted=wanted)
    if count is not None:
        return values(carry, model, count=count)
    return with_derivatives(values, partial(_differentiable, wanted=wanted))(carry, model)


def solve_in_parallel(carry: Carry, model: Model, wanted: frozenset[str]) -> Fields:
    """`solve` by prefix scans. The derivatives of a singular model are taken in sequence."""
    by_scans = partial(time_parallel.solve, wanted=wanted)

    def differentiable(carry: Carry, model: Model) -> Fields:
        terms = model.fixed | model.varying
        shocks = terms["transition_noise"].variances
        # Nothing leads into the first time.
        shocks = shocks[1:] if shocks.ndim == 2 else shocks
        is_regular = shocks.all() & terms["observation_noise"].variances.all()
        is_regular &= carry.factor.variances.all()
        in_sequence = partial(_differentiable, wanted=wanted)
        return lax.cond(anywhere(~is_regular), in_sequence, by_scans, carry, model)

    return with_derivatives(by_scans, differentiable)(carry, model)


def _every_step(carry: Carry, model: Model, wanted: frozenset[str]) -> Fields:
    return _recur(carry, model, None, wanted=wanted, shortcuts=False)


def _differentiable(carry: Carry, model: Model, wanted: frozenset[str]) -> Fields:
    # A drawn path moves with the factors themselves.
    if "backwards" in wanted:
        return _every_step(carry, model, wanted)
    return derivatives.in_two_passes(_values, _every_step, carry, model, wanted)


def _values(carry: Carry, model: Model, wanted: frozenset[str], count: Array = None) -> Fields:
    count = jnp.int32(len(model.varying["observed"])) if count is None else count
    shapes = jax.eval_shape(partial(_every_step, wanted=wanted), carry, model)
    shapes, fields = jax.tree.flatten_with_path(shapes)
    outputs = tuple((path[0].key, shape) for path, shape in shapes)
    leaves, structure = jax.tree.flatten((carry, model, count))
    return jax.tree.unflatten(fields, _loop.bind(*leaves, structure=structure, outputs=outputs))


def _is_small(carry: Carry, model: Model) -> bool:
    return can_fuse(max(leaf.shape[-1] for leaf in jax.tree.leaves((carry.mean, model))))


def _lower(*leaves: Array, structure: Any, outputs: Any) -> list[Array]:
    carry, model, count = structure.unflatten(leaves)
    run = partial(recur, wanted=frozenset(dict(outputs)), shortcuts=True)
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

    def at_once(model: Model, model_axes: Model, shortcuts: bool) -> list[Array]:
        single = partial(_recur, count=None, wanted=frozenset(dict(outputs)), shortcuts=shortcuts)
        return jax.tree.leaves(jax.vmap(single, (carry_axes, model_axes))(carry, model))

    def one(own: dict[int, Array]) -> list[Array]:
        arguments = [own.get(index, leaf) for index, leaf in enumerate(moved)]
        return _loop.bind(*arguments, structure=structure, outputs=outputs)

    def separately() -> list[Array]:
        if jax.default_backend() == "cpu":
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
