"""Putting `rejection` in place of JAX's binomial and Poisson draws, while a sampler is traced.

`rewriting` cannot do it afterwards: JAX inlines its binomial sampler, which leaves no call to swap,
and refuses to trace its Poisson sampler with a Philox key. So the two public names are rebound
for the length of a trace. Any other kind of key still gets JAX's own draws.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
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


_draw_binomial = jax.jit(rejection.binomial)
# JAX marks an invalid Poisson draw by -1.
_draw_poisson = jax.jit(lambda key, mean: jnp.nan_to_num(rejection.poisson(key, mean), nan=-1))
_SAMPLERS = {"binomial": (binomial, _binomial), "poisson": (poisson, _poisson)}
