"""Checks on what callbacks return. Each takes the callback's name and its traced result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sequince.errors import ArgumentError
from smcx.tracing.precision import widened
from smcx.tracing.staging import PyTree, describe, spec


def as_arrays(name: str, returned: object) -> PyTree:
    """What a callback returned, with each leaf an array of a definite dtype."""

    def convert(leaf: ArrayLike) -> jax.Array:
        array = jnp.asarray(leaf)
        return jnp.asarray(array, array.dtype) if jax.typeof(array).weak_type else array

    try:
        return jax.tree.map(convert, returned)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must return arrays; got {returned!r:.200}.") from error


def as_state(name: str, returned: object) -> PyTree:
    """`as_arrays`, in the precision of the call."""
    return jax.tree.map(widened, as_arrays(name, returned))


def matching(expected: PyTree, what: str) -> Callable[[str, object], PyTree]:
    """A check that a callback keeps the structure, shapes and dtypes of `expected`."""

    def check(name: str, returned: object) -> PyTree:
        for state in (as_arrays(name, returned), as_state(name, returned)):
            if jax.tree.flatten(jax.tree.map(spec, state)) == jax.tree.flatten(expected):
                return state
        raise ArgumentError(
            f"{name} must keep the structure, shapes and dtypes of {what}: expected "
            f"{describe(expected)}; got {describe(state)}."
        )

    return check


def log_density(name: str, returned: object) -> jax.Array:
    """A check that a callback returns one real number."""
    value = as_state(name, returned)
    if not isinstance(value, jax.Array) or value.size != 1 or value.dtype.kind in "bc":
        raise ArgumentError(
            f"{name} must return one log density for one particle, shape (); got "
            f"{describe(value)}. Sum the terms of independent coordinates."
        )
    return value.reshape(()).astype(value.dtype if value.dtype.kind == "f" else float)


def cloud_of(count: int) -> Callable[[str, object], PyTree]:
    """A check that a callback returns `count` particles."""

    def check(name: str, returned: object) -> PyTree:
        cloud = as_state(name, returned)
        leaves = jax.tree.leaves(cloud)
        if not leaves or any(leaf.shape[:1] != (count,) for leaf in leaves):
            raise ArgumentError(
                f"{name} must return arrays of shape ({count}, ...), with a row for each "
                f"particle; got {describe(cloud)}."
            )
        return cloud

    return check
