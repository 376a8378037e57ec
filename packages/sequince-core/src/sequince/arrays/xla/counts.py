"""Putting `rejection` in place of JAX's binomial and Poisson draws, while a sampler is traced.

`rewriting` cannot do it afterwards: JAX inlines its binomial sampler, which leaves no call to swap,
and refuses to trace its Poisson sampler with a Philox key. So the two public names are rebound
for the length of a trace. Any other kind of key still gets JAX's own draws.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.random import binomial, poisson
from jax.typing import ArrayLike, DTypeLike

from sequince.arrays.xla import rejection

_lock = threading.RLock()


@contextlib.contextmanager
def fast_counts(sampler: Callable[..., object]) -> Iterator[None]:
    """Rebind the names in `jax.random`, and in the sampler's module if it has imported them."""
    # The second is where `jax.random.multinomial` looks.
    scopes = vars(jax.random), binomial.__globals__, getattr(sampler, "__globals__", {})
    with _lock, contextlib.ExitStack() as undo:
        for scope in scopes:
            for name, (own, fast) in _SAMPLERS.items():
                if scope.get(name) is own:
                    scope[name] = fast
                    undo.callback(scope.__setitem__, name, own)
        yield


def is_philox(key: object) -> bool:
    """Whether it is of the kind that smcx hands to samplers."""
    return str(getattr(key, "dtype", "")) == "key<phx4>"


def _binomial(
    key: Array,
    n: ArrayLike,
    p: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    **options: None,
) -> Array:
    # JAX refuses integers, which could not mark an invalid draw.
    if options or not is_philox(key) or key.shape or jnp.issubdtype(dtype or float, jnp.integer):
        return binomial(key, n, p, shape, dtype, **options)
    return _draw_binomial(key, *_floats(shape, n, p)).astype(dtype or float)


def _poisson(
    key: Array,
    lam: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    **options: None,
) -> Array:
    if options or not is_philox(key) or key.shape:
        return poisson(key, lam, shape, dtype, **options)
    return _draw_poisson(key, *_floats(shape, lam)).astype(dtype or int)


def _floats(shape: Sequence[int] | None, *parameters: ArrayLike) -> list[Array]:
    arrays = [jnp.asarray(parameter, float) for parameter in parameters]
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays)) if shape is None else shape
    return [jnp.broadcast_to(array, shape) for array in arrays]


def _traced_once(draw: Callable[..., Array]) -> Callable[..., Array]:
    """`jax.jit`, with a memory that lasts when smcx has JAX trace a sampler afresh."""

    @functools.lru_cache
    def trace(is_wide: bool, *types: jax.core.AbstractValue) -> ClosedJaxpr:
        return jax.make_jaxpr(jax.jit(draw))(*types)

    def call(*arrays: Array) -> Array:
        closed = trace(jax.enable_x64.value, *map(jax.typeof, arrays))
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *arrays)[0]

    return call


_draw_binomial = _traced_once(rejection.binomial)
# JAX marks an invalid Poisson draw by -1.
_draw_poisson = _traced_once(lambda key, mean: jnp.nan_to_num(rejection.poisson(key, mean), nan=-1))
_SAMPLERS = {"binomial": (binomial, _binomial), "poisson": (poisson, _poisson)}
