"""Faster normal draws inside samplers, which is where most particle filters spend their time.

XLA vectorises only the innermost loop. Over a cloud that is the few coordinates of one particle,
so `jax.random.normal` runs at scalar speed, and in float64 it calls a scalar logarithm besides.
A traced sampler has those calls replaced by one with the same distribution, which is still a
function of its key alone, but runs as one flat loop of plain arithmetic over the whole cloud.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_GOLDEN = 0x9E3779B97F4A7C15


def normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Standard normal draws from a key of two words."""
    size, (high, low) = math.prod(shape), jax.random.key_data(key)
    draw: Callable[..., jax.Array]
    if dtype == jnp.float32:
        # Particles differ in the low word, so coordinates differ in the high one.
        highs = high + jnp.arange(size, dtype=jnp.uint32) * jnp.uint32(_GOLDEN >> 32)
        draw, counters = _by_philox, [highs, jnp.full(size, low)]
    else:
        # Consecutive keys get consecutive stretches of one sequence.
        start = (high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)) * size
        draw, counters = _by_splitmix, [start + jnp.arange(size, dtype=jnp.uint64)]
    return (_flat(draw) if size > 1 else draw)(*counters).reshape(shape)


def _flat(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """An elementwise function of vectors, which stays one loop under `vmap`."""

    @jax.custom_batching.custom_vmap
    def apply(*vectors: jax.Array) -> jax.Array:
        # The condition always holds. With no branch, XLA would merge the loop into its neighbours.
        always = (vectors[0][:1] | 1).all()
        return lax.cond(always, function, lambda *v: jnp.zeros_like(function(*v)), *vectors)

    @apply.def_vmap
    def over_batch(size: int, is_batched: list[bool], *rows: jax.Array) -> tuple[jax.Array, bool]:
        shape = size, rows[0].shape[-1]
        return apply(*(jnp.broadcast_to(row, shape).ravel() for row in rows)).reshape(shape), True

    return apply


def _by_philox(high: jax.Array, low: jax.Array) -> jax.Array:
    """Draws in float32, from Philox2x32-10 with a key of zero. They reach 6.7."""
    multiplier = lax.full_like(low, 0xD256D193)
    for turn in range(10):
        key = np.uint32(turn * (_GOLDEN >> 32) % 2**32)
        low, high = (
            lax.bitwise_xor(lax.mulhi(low, multiplier), key) ^ high,
            lax.mul(low, multiplier),
        )
    uniform, angle = _midpoint(low >> 1, 31, jnp.float32), _midpoint(high >> 9, 23, jnp.float32)
    # Rounding up to one would give an exact zero, which a model may divide by.
    return _box_muller(jnp.log(jnp.minimum(uniform, 1 - 2.0**-24)), angle, terms=6)


def _by_splitmix(positions: jax.Array) -> jax.Array:
    """Draws in float64, from SplitMix64. They reach 7.7."""
    bits = positions * jnp.uint64(_GOLDEN)
    bits = (bits ^ (bits >> 30)) * jnp.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * jnp.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    uniform = _midpoint(bits >> 22, 42, jnp.float64)
    return _box_muller(_log(uniform), _midpoint(bits & (2**22 - 1), 22, jnp.float64), terms=10)


def _midpoint(cell: jax.Array, width: int, dtype: Any) -> jax.Array:
    """The middle of one of 2^width equal cells of the unit interval."""
    return (cell.astype(f"int{8 * cell.itemsize}").astype(dtype) + 0.5) * 2.0**-width


def _box_muller(log_uniform: jax.Array, fraction: jax.Array, terms: int) -> jax.Array:
    """√(-2 log u) sin θ, where half a turn of θ gives every value of the sine."""
    angle = math.pi * (fraction - 0.5)
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(terms)]
    return jnp.sqrt(-2 * log_uniform) * angle * _series(angle * angle, taylor)


def _log(value: jax.Array) -> jax.Array:
    """The logarithm of a positive float64, as k log 2 + 2 artanh(s) with |s| < 0.172."""
    bits = lax.bitcast_convert_type(value, jnp.int64)
    exponent = (lax.bitcast_convert_type(value * math.sqrt(2), jnp.int64) >> 52) - 1023
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    artanh = ratio * _series(ratio * ratio, [1 / (2 * k + 1) for k in range(10)])
    return exponent.astype(jnp.float64) * math.log(2) + 2 * artanh


def _series(value: jax.Array, coefficients: list[float]) -> jax.Array:
    total = lax.full_like(value, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * value + coefficient
    return total


def with_fast_normals(jaxpr: Any) -> Any:
    """`jaxpr` with `normal` in place of `jax.random.normal`, in calls, branches and loops too."""
    return jaxpr.replace(eqns=[_rewritten(equation) for equation in jaxpr.eqns])


def _rewritten(equation: Any) -> Any:
    def within(inner: Any) -> Any:
        if isinstance(inner, tuple):
            return tuple(map(within, inner))
        return core.ClosedJaxpr(with_fast_normals(inner.jaxpr), inner.consts)

    if (name := _BODIES.get(equation.primitive.name)) is None:
        return equation
    inner = equation.params[name]
    if _is_normal(equation):
        (key,), (result,) = inner.in_avals, inner.out_avals
        inner = jax.make_jaxpr(partial(normal, shape=result.shape, dtype=result.dtype))(key)
    else:
        inner = within(inner)
    return equation.replace(params=equation.params | {name: inner})


def _is_normal(equation: Any) -> bool:
    variables = *equation.invars, *equation.outvars
    if equation.params.get("name") != "_normal" or len(variables) != 2:
        return False
    key, result = (variable.aval for variable in variables)
    if key.shape or str(key.dtype) != "key<phx4>" or result.dtype not in (jnp.float32, jnp.float64):
        return False
    # The caller may have a function of the same name, but only JAX's has this trace.
    draw = partial(jax.random.normal, shape=result.shape, dtype=result.dtype)
    genuine = jax.make_jaxpr(draw)(key).eqns
    return result.size > 0 and any(
        e.params.get("jaxpr") is equation.params["jaxpr"] for e in genuine
    )
