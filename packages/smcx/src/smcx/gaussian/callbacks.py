"""The engine under `jit`, `grad` and `vmap`.

The likelihood, the filter's fields and the smoother's are a callback each, so that JAX drops those
that the caller does not read. The engine gives the likelihood's gradient, and the scan gives every
other derivative. The scan also takes over where the engine has too few digits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from smcx.data import Array
from smcx.gaussian import engine, on_host, rescuing
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan import linear
from smcx.gaussian.scan.rules import with_derivatives
from smcx.gaussian.tasks import FILTERED, Task
from smcx.tracing.staging import compiled


def can_call() -> bool:
    # With several devices the arguments may be sharded, and a callback would gather them.
    return jax.default_backend() == "cpu" and jax.device_count() == 1


@compiled()
def solve(terms: Terms, task: Task) -> Fields:
    def values(terms: Terms, task: Task) -> Fields:
        fields = _call(_moments, _shapes(terms, FILTERED), terms, task.mask)
        if rest := task.wanted - FILTERED:
            fields |= _call(_moments, _shapes(terms, rest), terms, task.mask)
        return {name: fields[name] for name in task.wanted}

    def differentiable(terms: Terms, task: Task) -> Fields:
        fields = linear.solve(terms, task)
        return {name: fields[name] for name in task.wanted}

    fields = with_derivatives(values, differentiable)(terms, task)
    return fields | {"marginal_loglik": _log_likelihood(terms, task.mask)}


def _shapes(terms: Terms, names: frozenset[str]) -> dict[str, tuple[int, ...]]:
    (length, count), size = terms["emissions"].shape, len(terms["initial_mean"])
    ends = {"means": (size,), "covariances": (size, size), "innovations": (count,)}
    return {name: (length, *ends.get(name.rpartition("_")[2], ())) for name in names}


@jax.custom_jvp
def _log_likelihood(terms: Terms, mask: Array) -> Array:
    return _call(_moments, {}, terms, mask)["marginal_loglik"]


@partial(_log_likelihood.defjvp, symbolic_zeros=True)
def _slope(primals: tuple[Terms, Array], tangents: tuple[Terms, Array]) -> tuple[Array, Array]:
    moving = {n: move for n, move in tangents[0].items() if not isinstance(move, SymbolicZero)}
    by_engine = partial(_call, _gradient, {name: move.shape for name, move in moving.items()})
    found = with_derivatives(by_engine, partial(rescuing.gradient, list(moving)))(*primals)
    value = found["marginal_loglik"]
    return value, sum(
        ((found[n] * move).sum() for n, move in moving.items()), jnp.zeros_like(value)
    )


def _call(
    fill: Callable[[Fields, engine.Model, Array], None],
    shapes: dict[str, tuple[int, ...]],
    terms: Terms,
    mask: Array,
) -> Fields:
    """The likelihood and fields of these `shapes`, by `fill`. It sees `vmap`'s axes as one."""

    def on_buffers(_: object, out: Fields, terms: Terms, mask: Array) -> None:
        depth = len(terms["emissions"].shape) - 2
        batch = out["marginal_loglik"].shape[:depth]

        def flat(buffer: Any) -> Array:
            array = np.asarray(buffer)
            own, shape = array.shape[:depth], array.shape[depth:]
            if own != batch and max(own) > 1:
                array, own = np.broadcast_to(array, batch + shape), batch
            return array.reshape(math.prod(own), *shape)

        if 0 not in batch:
            out, terms = ({name: flat(x) for name, x in part.items()} for part in (out, terms))
            mask = None if mask is None else flat(mask)
            fill(out, on_host.as_model(terms, mask), terms["emissions"])
            rescuing.rescue(
                rescuing.moments if fill is _moments else rescuing.gradient, out, terms, mask
            )

    dtype, shapes = terms["emissions"].dtype, shapes | {"marginal_loglik": ()}
    results = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    return buffer_callback(on_buffers, results, vmap_method="expand_dims")(terms, mask)


def _moments(out: Fields, model: engine.Model, emissions: Array) -> None:
    shared = len(emissions) > 1 and all(term is None or len(term) == 1 for term in model)
    shared = shared and bool(((gaps := np.isnan(emissions)) == gaps[0]).all())
    engine.fill(out, model, emissions, shared=shared, resolution=on_host.resolution(emissions))


def _gradient(out: Fields, model: engine.Model, emissions: Array) -> None:
    bias = model.observation_bias
    if "emissions" in out:
        bias = np.zeros((1, emissions.shape[2])) if bias is None else bias
        rows = bias if bias.ndim == 3 else bias[:, None].repeat(emissions.shape[1], axis=1)
        model = model._replace(observation_bias=rows)
    columns = range(model.initial_mean.shape[1] * any(name.endswith("matrix") for name in out))
    value, slopes = engine.gradient(
        model, emissions, columns, resolution=on_host.resolution(emissions)
    )
    found: Fields = slopes._asdict() | {"marginal_loglik": value}
    if "emissions" in out and bias is not None:
        rows = found["observation_bias"]
        found |= {"emissions": -rows, "observation_bias": rows if bias.ndim == 3 else rows.sum(1)}
    for name, field in out.items():
        field[...] = found[name]
