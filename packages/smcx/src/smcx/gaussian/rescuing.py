"""The scan, for the rare model in a traced call that the engine cannot resolve.

A branch in the caller's program would make every gradient compile six times as long, and a callback
that runs JAX can deadlock. So the scan runs in another process, which starts at the first need.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sequince.errors import ArgumentError
from smcx.data import Array
from smcx.gaussian import engine, failures, on_host
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan import linear
from smcx.gaussian.tasks import FILTERED, Task

_IDLE_SECONDS = 300


def moments(names: list[str], terms: Terms, mask: Array) -> Fields:
    return linear.solve(terms, Task(FILTERED.union(names) - {"marginal_loglik"}, mask))


def gradient(names: list[str], terms: Terms, mask: Array) -> Fields:
    def total(changed: Terms) -> Array:
        task = Task(frozenset({"log_evidence_increments"}), mask)
        return linear.solve(terms | changed, task)["marginal_loglik"]

    value, slopes = jax.value_and_grad(total)({n: terms[n] for n in names if n in terms})
    return slopes | {"marginal_loglik": value}


def rescue(method: Callable[..., Fields], out: Fields, terms: Terms, mask: Array) -> None:
    """Write into `out`, by a `method` above, each valid member of a batch that is NaN there."""
    if not (is_lost := np.isnan(out["marginal_loglik"])).any():
        return
    # A sampler may propose thousands of negative variances.
    for term in (term for name, term in terms.items() if name.endswith("covariance")):
        is_lost &= (term.diagonal(0, -2, -1) >= 0).reshape(len(term), -1).all(axis=1)
    for index in np.flatnonzero(is_lost):
        own = {name: term[index % len(term)].astype(float) for name, term in terms.items()}
        flat = None if mask is None else mask[index % len(mask)]
        try:
            failures.require_valid(own)
        except ArgumentError:
            continue
        # Data that float32 cannot resolve are refused whatever the method.
        if np.isnan(engine.log_likelihood(on_host.as_model(own, flat), own["emissions"])):
            found = _worker().submit(_in_float64, method, list(out), own, flat).result()
            for name, field in out.items():
                field[index] = found[name]


def outliers(terms: Terms, mask: Array, limits: Array) -> Array:
    """`on_host.outliers` in a traced call."""
    dtype = terms["emissions"].dtype

    def find(bits: Terms, mask: Array) -> Array:
        own = {name: np.ascontiguousarray(term).view(dtype) for name, term in bits.items()}
        given = own, None if mask is None else np.asarray(mask), limits
        found = on_host.outliers(*given, may_scan=False)
        return _worker().submit(on_host.outliers, *given).result() if np.isnan(found[0]) else found

    # The callback's thread would narrow float64 that is on only in a context.
    bits = {
        name: jax.lax.stop_gradient(jnp.asarray(x)).view(np.uint32) for name, x in terms.items()
    }
    shape = jax.ShapeDtypeStruct(terms["emissions"].shape[:1], np.float32)
    return jax.pure_callback(find, shape, bits, mask, vmap_method="sequential")


@functools.cache
def _worker() -> Any:
    import loky  # type: ignore[import-untyped, unused-ignore]

    # loky would take the compiled programs for a leak, and restart the process.
    settings = {"JAX_PLATFORMS": "cpu", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12"}
    return loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=settings)


def _in_float64(method: Callable[..., Fields], *given: Any) -> Fields:
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, method(*given))
