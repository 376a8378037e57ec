"""The random keys that callbacks receive.

On a CPU, Philox draws several times faster than JAX's default, Threefry. Both are keyed by two
32-bit words, so the loops pass words around and each sampler wraps them in the kind that it takes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from sequince import random
from sequince.arrays.arguments import require_callable
from sequince.arrays.xla.counts import fast_counts
from sequince.errors import ArgumentError
from smcx.tracing.returns import as_arrays, cloud_of
from smcx.tracing.staging import Callback, PyTree, describe, has_fast_draws, stage

Seed: TypeAlias = jax.Array | int | np.random.Generator

WORDS = jax.ShapeDtypeStruct((2,), jnp.uint32)
_PURPOSE_STRIDES = 0x6A09E667, 0xBB67AE85


def as_key(seed: Seed) -> jax.Array:
    """The caller's key, or one made from an integer or a NumPy generator."""
    key = seed
    if not isinstance(key, jax.Array):
        key = cast(jax.Array, random.start_stream(seed, jnp.zeros(()), "key"))
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.shape == ():
            return key
    elif key.dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    raise ArgumentError(
        f"key must be one JAX key, such as jax.random.key(0); got {key.dtype} of shape "
        f"{key.shape}. Use jax.vmap to run with several."
    )


def root(key: jax.Array) -> jax.Array:
    """The words that a whole run derives from."""
    return jax.random.bits(key, (2,), jnp.uint32)


def _fastest() -> str:
    # JAX 0.10 cannot compile Philox for several devices.
    return "philox4x32" if jax.device_count() == 1 else "threefry2x32"


def wrap(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=_fastest())


def derive(words: jax.Array, index: jax.Array | int) -> jax.Array:
    """Independent words for one time step."""
    return jax.random.key_data(jax.random.fold_in(wrap(words), index))


def branch(words: jax.Array, purpose: int) -> jax.Array:
    """Other words for each of a few purposes. `for_particles` says why no hash is needed."""
    return words ^ jnp.array([(purpose + 1) * odd % 2**32 for odd in _PURPOSE_STRIDES], jnp.uint32)


def for_particles(words: jax.Array, count: int) -> jax.Array:
    """Words for each particle.

    A counter-based generator gives independent streams for any distinct keys, so consecutive ones
    serve, and save the hash that `jax.random.split` would spend on each particle.
    """
    lows = words[1] + jnp.arange(count, dtype=jnp.uint32)
    return jnp.stack([jnp.full(count, words[0]), lows], axis=1)


def stage_sampler(
    name: str,
    sampler: Callable[..., PyTree],
    *examples: PyTree,
    bound: tuple[int, int] | None = None,
    key_last: bool = False,
    check: Callable[[str, object], PyTree] = as_arrays,
) -> Callback:
    """Stage a function of a key and `examples`. The result takes words first, in the key's place.

    `bound` is a position among the examples and a Python integer to insert there, such as a count.
    """
    require_callable(name, sampler)

    def stage_with(implementation: str) -> Callback:
        def keyed(words: jax.Array, *given: PyTree) -> PyTree:
            key, rest = jax.random.wrap_key_data(words, impl=implementation), list(given)
            if bound is not None:
                rest.insert(*bound)
            with fast_counts(sampler) if has_fast_draws.value else nullcontext():
                return sampler(*rest, key) if key_last else sampler(key, *rest)

        return stage(name, keyed, WORDS, *examples, check=check)

    try:
        return stage_with(_fastest())
    except NotImplementedError:
        # JAX's own Poisson sampler, kept under another name, takes no other kind.
        return stage_with("threefry2x32")


def stage_cloud(
    name: str, sampler: Callable[..., PyTree], count: int, *examples: PyTree
) -> Callback:
    """Stage `sampler(key, count, *examples)`, which draws all the particles at once."""
    return stage_sampler(name, sampler, *examples, bound=(0, count), check=cloud_of(count))


def stage_vectors(name: str, sampler: Callable[..., PyTree], count: int) -> Callback:
    """`stage_cloud` for real vectors. Numbers become vectors of one."""

    def check(name: str, returned: object) -> jax.Array:
        cloud = cloud_of(count)(name, returned)
        if not isinstance(cloud, jax.Array) or cloud.ndim > 2 or cloud.dtype.kind != "f":
            raise ArgumentError(
                f"{name} must return floats of shape ({count}, d); got {describe(cloud)}. "
                "jax.flatten_util.ravel_pytree turns a PyTree into a vector."
            )
        if cloud.dtype.itemsize < 4:
            raise ArgumentError(f"{name} must return float32 or float64; got {describe(cloud)}.")
        return cloud.reshape(count, -1)

    return stage_sampler(name, sampler, bound=(0, count), check=check)
