"""Random numbers on any back end.

A key is a JAX key, or the generator of another library. Each function returns the key to use next.
"""

import math
from functools import cache
from importlib import import_module
from typing import Any, cast

import array_api_compat
import numpy as np
from orng.functional import create_functional_backend

from sequince.arrays import backend
from sequince.arrays.arguments import require_count
from sequince.arrays.types import AnyArray, AnyKey, Array, Key, Seed
from sequince.errors import ArgumentError

__all__ = ["as_generator", "as_seed", "log_uniform", "normal", "uniform"]

_FEWEST_FOR_BOX_MULLER = 1500


def uniform(key: AnyKey, shape: tuple[int, ...], like: AnyArray) -> tuple[AnyArray, AnyKey]:
    """Uniform draws from [0, 1).

    Args:
        key: The key that the step was given.
        shape: Of the draws.
        like: An array whose library, dtype and device they take.

    Returns:
        The draws, and the key to use next.

    Examples:
        >>> import numpy as np
        >>> from sequince import random
        >>> key, like = np.random.default_rng(0), np.zeros(1, np.float32)
        >>> draws, key = random.uniform(key, (5, 2), like)
        >>> draws.shape, bool((draws < 1).all())
        ((5, 2), True)
    """
    return _draw(source(like).random, key, like, size=shape)


def normal(key: AnyKey, shape: tuple[int, ...], like: AnyArray) -> tuple[AnyArray, AnyKey]:
    """Standard normal draws.

    Args:
        key: The key that the step was given.
        shape: Of the draws.
        like: An array whose library, dtype and device they take.

    Returns:
        The draws, and the key to use next.

    Examples:
        >>> import numpy as np
        >>> from sequince import random
        >>> key, like = np.random.default_rng(0), np.zeros(1, np.float32)
        >>> draws, key = random.normal(key, (5, 2), like)
        >>> draws.shape, draws.dtype
        ((5, 2), dtype('float32'))
    """
    return _draw(source(like).normal, key, like, size=shape, loc=0.0, scale=1.0)


def proposal_noise(key: AnyKey, shape: tuple[int, ...], like: AnyArray) -> tuple[AnyArray, AnyKey]:
    """Like `normal`, with single-precision digits, in under half the time on a CPU.

    That is ample for a proposal whose Hastings term relies only on the noise's symmetry.
    """
    xp, size = backend.namespace(like), math.prod(shape)
    single = backend.asarray(0.0, like, xp.float32)
    if backend.library(like) != "numpy" or size < _FEWEST_FOR_BOX_MULLER:
        values, key = normal(key, shape, single)
        return xp.astype(values, like.dtype), key
    # NumPy's own sampler is scalar code, while the functions of Box and Muller are vectorised.
    draws, key = uniform(key, (2, (size + 1) // 2), single)
    radii, angles = xp.sqrt(-2 * xp.log(1 - draws[0])), draws[1] * (2 * math.pi)
    pairs = xp.concat([radii * xp.cos(angles), radii * xp.sin(angles)], dtype=like.dtype)
    return pairs[:size].reshape(shape), key


def walk_noise(key: Key, shape: tuple[int, ...], like: Array) -> tuple[Array, Key]:
    """`proposal_noise`, which on JAX is faster still, but takes longer to compile."""
    if backend.library(like) != "jax":
        return proposal_noise(key, shape, like)
    from sequince.arrays.xla.rewriting import draw_rewritten

    return draw_rewritten(proposal_noise, key, shape, like)


def log_uniform(key: AnyKey, shape: tuple[int, ...], like: AnyArray) -> tuple[AnyArray, AnyKey]:
    """Logarithms of uniform draws. They are always finite.

    Args:
        key: The key that the step was given.
        shape: Of the draws.
        like: An array whose library, dtype and device they take.

    Returns:
        The draws, and the key to use next.

    Examples:
        >>> import numpy as np
        >>> from sequince import random
        >>> key, like = np.random.default_rng(0), np.zeros(1, np.float32)
        >>> draws, key = random.log_uniform(key, (5, 2), like)
        >>> draws.shape, bool((draws <= 0).all())
        ((5, 2), True)
    """
    values, key = uniform(key, shape, like)
    return backend.namespace(like).log1p(-values), key


def host_seed(key: AnyKey, like: AnyArray) -> tuple[int, AnyKey]:
    """A seed for a library that has its own generator."""
    values, key = uniform(key, (3,), like)
    return int.from_bytes((backend.to_numpy(values) * 2**16).astype("<u2").tobytes(), "little"), key


def as_seed(rng: Any, name: str = "rng") -> int:
    """An integer as it is, or one from a JAX key or a NumPy, PyTorch or CuPy generator.

    A generator is advanced, so two calls that are given the same one differ.

    Examples:
        >>> import numpy as np
        >>> from sequince.random import as_seed
        >>> as_seed(7), as_seed(np.random.default_rng(0)) == as_seed(np.random.default_rng(0))
        (7, True)
    """
    if _is_jax_key(rng):
        import jax

        return int.from_bytes(np.asarray(jax.random.bits(rng, (7,), np.uint8)).tobytes(), "little")
    if isinstance(rng, np.random.Generator) or type(rng).__module__.startswith("cupy.random"):
        return int(rng.integers(2**62))
    if type(rng).__module__.startswith("torch") and not backend.is_array(rng):
        import torch

        return int(torch.randint(2**62, (), generator=rng, device=rng.device))
    try:
        return require_count(name, rng.item() if getattr(rng, "ndim", 1) == 0 else rng, minimum=0)
    except ArgumentError:
        raise ArgumentError(
            f"{name} must be a non-negative integer or a random generator; got {rng!r}."
        ) from None


def as_generator(seed: Seed | None, name: str = "seed") -> np.random.Generator:
    """A NumPy generator from any seed, or from the operating system's entropy for None.

    Examples:
        >>> from sequince.random import as_generator
        >>> as_generator(7).random() == as_generator(7).random()
        True
    """
    return np.random.default_rng(None if seed is None else as_seed(seed, name))


def start_stream(rng: Seed | None, like: Array, name: str = "rng") -> int | Key:
    """The random state of a new run: a key for JAX arrays, and an integer for the others."""
    if backend.library(like) != "jax":
        return as_seed(rng, name)
    import jax

    if _is_jax_key(rng):
        return cast(Key, rng)
    words = np.random.SeedSequence(as_seed(rng, name)).generate_state(2)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def key_for_iteration(stream: int | Key, index: int, like: Array) -> Key:
    """The key that an iteration starts with.

    Mutable generators are made afresh from (seed, index), so a checkpoint need not save their
    state and an interrupted iteration leaves no trace.
    """
    if not isinstance(stream, int):
        return stream
    if backend.library(like) == "cupy":
        return import_module("cupy.random").default_rng(_WideSeed(stream, spawn_key=(index,)))
    seed = np.random.SeedSequence(stream, spawn_key=(index,)).generate_state(1, np.uint64)[0]
    return source(like).init_state(seed=int(seed) >> 1, generator=None)


class _WideSeed(np.random.SeedSequence):
    """CuPy asks for one 32-bit word, though cuRAND takes 63 bits. Iterations would share seeds."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return super().generate_state(n_words, np.uint64) >> np.uint64(1)


def export_stream(stream: Any) -> Any:
    """A random state as plain data."""
    if isinstance(stream, int):
        return stream
    import jax

    implementation = str(jax.random.key_impl(stream)) if _is_typed(stream) else None
    return {"words": np.asarray(jax.random.key_data(stream)), "implementation": implementation}


def import_stream(data: Any) -> int | Key:
    """The inverse of `export_stream`."""
    if isinstance(data, int):
        return data
    import jax

    words = jax.numpy.asarray(data["words"])
    if data["implementation"] is None:
        return words
    return jax.random.wrap_key_data(words, impl=data["implementation"])


def _draw(method: Any, key: AnyKey, like: AnyArray, **arguments: Any) -> tuple[AnyArray, AnyKey]:
    if backend.library(like) != "jax":
        values, key = method(key, dtype=_dtype(like), **arguments)
        return backend.asarray(values, like), key
    quick, key = split_quick(key)
    return method(quick, dtype=like.dtype, **arguments)[0], key


def split_quick(key: Any) -> tuple[Any, Any]:
    """From a JAX key, one for drawing many numbers, and the next key of the caller's own kind."""
    import jax

    words = jax.random.key_data(key)
    # JAX 0.10 cannot compile Philox for several devices.
    if words.shape != (2,) or jax.device_count() > 1:
        return tuple(jax.random.split(key))
    # On a CPU, Philox is three times as fast as JAX's default, and its key has the same two words.
    quick, following = jax.random.split(jax.random.wrap_key_data(words, impl="philox4x32"))
    words = jax.random.key_data(following)
    if not _is_typed(key):
        return quick, words
    return quick, jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _is_jax_key(value: Any) -> bool:
    if not array_api_compat.is_jax_array(value):
        return False
    return _is_typed(value) or (value.ndim == 1 and value.dtype == np.uint32)


def _is_typed(key: Array) -> bool:
    import jax

    return jax.numpy.issubdtype(key.dtype, jax.dtypes.prng_key)


def _dtype(like: Array) -> Any:
    if backend.library(like) != "array_api_strict":
        return like.dtype
    return np.float32 if like.dtype == backend.namespace(like).float32 else np.float64


def source(like: Array) -> Any:
    """The orng back end whose functions take the keys used with `like`."""
    name = backend.library(like)
    return _create_source(name, like.device if name == "torch" else None)


@cache
def _create_source(library: str, device: Any) -> Any:
    name = "numpy" if library == "array_api_strict" else library
    return create_functional_backend(name, device=device, pure=name == "jax")
