"""The engine under `jit`, `grad` and `vmap`.

A call is one callback, which computes only the fields that the caller's program reads. The engine
gives the likelihood's gradient, and the scan gives every other derivative.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from smcx.data import Array
from smcx.gaussian import engine, on_host
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan import linear
from smcx.gaussian.scan.rules import with_derivatives
from smcx.gaussian.tasks import Task
from smcx.tracing.staging import compiled


def can_call() -> bool:
    # With several devices the arguments may be sharded, and a callback would gather them.
    return jax.default_backend() == "cpu" and jax.device_count() == 1


@compiled()
def solve(terms: Terms, task: Task) -> Fields:
    def values(terms: Terms, task: Task) -> Fields:
        return _call(_moments, sorted(task.wanted), terms, task.mask)

    def differentiable(terms: Terms, task: Task) -> Fields:
        fields = linear.solve(terms, task) | {"marginal_loglik": _log_likelihood(terms, task.mask)}
        return {name: fields[name] for name in task.wanted | {"marginal_loglik"}}

    return with_derivatives(values, differentiable)(terms, task)


def outliers(terms: Terms, mask: Array, limits: Array) -> Array:
    """`on_host.outliers` in a traced call."""
    given = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, terms))
    return _call(partial(_outliers, limits), ["marks"], given, mask)["marks"]


@jax.custom_jvp
def _log_likelihood(terms: Terms, mask: Array) -> Array:
    return _call(_moments, [], terms, mask)["marginal_loglik"]


@partial(_log_likelihood.defjvp, symbolic_zeros=True)
def _slope(primals: tuple[Terms, Array], tangents: tuple[Terms, Array]) -> tuple[Array, Array]:
    moving = {n: move for n, move in tangents[0].items() if not isinstance(move, SymbolicZero)}

    def by_scan(terms: Terms, mask: Array) -> Fields:
        def total(changed: Terms) -> Array:
            task = Task(frozenset({"log_evidence_increments"}), mask)
            return linear.solve(terms | changed, task)["marginal_loglik"]

        value, slopes = jax.value_and_grad(total)({name: terms[name] for name in moving})
        return slopes | {"marginal_loglik": value}

    found = with_derivatives(partial(_call, _gradient, list(moving)), by_scan)(*primals)
    value = found["marginal_loglik"]
    changes = ((found[name] * move).sum() for name, move in moving.items())
    return value, sum(changes, jnp.zeros_like(value))


def _call(fill: Any, names: list[str], terms: Terms, mask: Array) -> Fields:
    """The likelihood, and these fields or the derivatives by these terms, which `fill` writes."""
    names = ["marginal_loglik", *names]
    terms = terms if mask is None else terms | {"diffuse": mask}
    found = _engine.bind(*terms.values(), fill=fill, given=tuple(terms), names=tuple(names))
    return dict(zip(names, found, strict=True))


def _results(*arrays: Any, fill: Any, given: tuple[str, ...], names: tuple[str, ...]) -> list[Any]:
    terms = dict(zip(given, arrays, strict=True))
    *_, length, count = (emissions := terms["emissions"]).shape
    depth, size = emissions.ndim - 2, terms["initial_mean"].shape[-1]
    batch = np.broadcast_shapes(*(array.shape[:depth] for array in arrays))
    ends = {"means": (size,), "covariances": (size, size), "innovations": (count,)}
    shapes = {name: (length, *ends.get(name.rpartition("_")[2], ())) for name in names}
    shapes |= {name: term.shape[depth:] for name, term in terms.items()} | {"marginal_loglik": ()}
    return [jax.core.ShapedArray(batch + shapes[name], emissions.dtype) for name in names]


def _callback(*arrays: Array, fill: Any, given: tuple[str, ...], names: tuple[str, ...]) -> Any:
    """`fill` sees the axes of every `vmap` as one."""
    results = _results(*arrays, fill=fill, given=given, names=names)
    depth = arrays[given.index("emissions")].ndim - 2
    batch = results[0].shape[:depth]
    if 0 in batch:
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    def flat(array: Array) -> Array:
        own, shape = array.shape[:depth], array.shape[depth:]
        whole = jnp.broadcast_to(array, batch + shape) if math.prod(own) > 1 else array
        return whole.reshape(math.prod(whole.shape[:depth]), *shape)

    def on_buffers(_: object, out: Any, *buffers: Any) -> None:
        terms = dict(zip(given, map(np.asarray, buffers), strict=True))
        fill(dict(zip(names, map(np.asarray, out), strict=True)), terms, terms.pop("diffuse", None))

    shapes = [jax.ShapeDtypeStruct((math.prod(batch), *x.shape[depth:]), x.dtype) for x in results]
    found = buffer_callback(on_buffers, shapes)(*map(flat, arrays))
    return [part.reshape(result.shape) for part, result in zip(found, results, strict=True)]


def _batched(arrays: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    pairs = zip(arrays, axes, strict=True)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    return _engine.bind(*moved, **params), [0] * len(params["names"])


def _pruned(is_used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    # Later releases of JAX pass another argument before the equation.
    equation, kept = others[-1], [index for index, used in enumerate(is_used) if used]
    names = tuple(equation.params["names"][index] for index in kept)
    outputs = [equation.outvars[index] for index in kept]
    pruned = equation.replace(outvars=outputs, params=equation.params | {"names": names})
    return [bool(kept)] * len(equation.invars), pruned if kept else None


_engine = Primitive("kalman_engine")
_engine.multiple_results = True
_engine.def_impl(jax.jit(_callback, static_argnames=("fill", "given", "names")))
_engine.def_abstract_eval(_results)
mlir.register_lowering(_engine, mlir.lower_fun(_callback))
batching.primitive_batchers[_engine] = _batched
partial_eval.dce_rules[_engine] = _pruned


def _options(emissions: Array) -> Fields:
    return {"resolution": on_host.resolution(emissions), "may_widen": True}


def _moments(out: Fields, terms: Terms, mask: Array) -> None:
    model, emissions = on_host.as_model(terms, mask), terms["emissions"]
    shared = len(emissions) > 1 and all(term is None or len(term) == 1 for term in model)
    shared = shared and bool(((gaps := np.isnan(emissions)) == gaps[0]).all())
    direct = out if emissions.dtype == np.float64 else {}
    found = engine.moments(model, emissions, out, direct, shared=shared, **_options(emissions))
    if shared or not direct:
        with np.errstate(over="ignore"):
            for name, field in out.items():
                done = len(found[name]) if direct else 0
                field[done:] = found[name][: len(field) - done]


def _gradient(out: Fields, terms: Terms, mask: Array) -> None:
    model, emissions = on_host.as_model(terms, mask), terms["emissions"]
    bias = terms.get("observation_bias", np.zeros((1, emissions.shape[2])))
    if "emissions" in out:
        rows = bias if bias.ndim == 3 else bias[:, None].repeat(emissions.shape[1], axis=1)
        model = model._replace(observation_bias=rows)
    columns = range(model.initial_mean.shape[1] * any(name.endswith("matrix") for name in out))
    value, slopes = engine.gradient(model, emissions, columns, **_options(emissions))
    found: Fields = slopes._asdict() | {"marginal_loglik": value}
    if "emissions" in out:
        rows = found["observation_bias"]
        found |= {"emissions": -rows, "observation_bias": rows if bias.ndim == 3 else rows.sum(1)}
    for name, field in out.items():
        field[...] = found[name]


def _outliers(limits: Array, out: Fields, terms: Terms, mask: Array) -> None:
    for index, marks in enumerate(out["marks"]):
        own = {name: term[index % len(term)] for name, term in terms.items()}
        flat = None if mask is None else mask[index % len(mask)]
        marks[...] = on_host.outliers(own, flat, limits, may_scan=False)
