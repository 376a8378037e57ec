"""Deciding when a recursion has stopped changing, so that its last step can be reused.

A change too small to see in one step can still add up over a long series. In float64 the sum stays
negligible. In float32 it does not, so a value must stay near one anchor for many steps, which
allows it less drift in each than rounding alone would cause.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from smcx.data import Array
from smcx.gaussian.factors import Factor

_FLOAT32_STEPS = 16


class Steadiness(NamedTuple):
    """For how many steps a value has stayed near `anchor` (if None, near its last value)."""

    anchor: Any
    steps: Array

    @classmethod
    def of(cls, value: Any) -> "Steadiness":
        is_narrow = jax.tree.leaves(value)[0].dtype == jnp.float32
        return cls(value if is_narrow else None, jnp.int32(0))

    @property
    def is_steady(self) -> Array:
        return self.steps >= (1 if self.anchor is None else _FLOAT32_STEPS)

    def kept_if(self, is_same_step: Array) -> "Steadiness":
        return self._replace(steps=jnp.where(is_same_step, self.steps, 0))

    def after_step(
        self, is_near: Callable[[Any, Any], Array], before: Any, after: Any
    ) -> "Steadiness":
        if self.anchor is None:
            return Steadiness(None, is_near(before, after).astype(jnp.int32))
        anchor = jax.tree.map(lambda a, b: jnp.where(self.steps > 0, a, b), self.anchor, before)
        return Steadiness(anchor, self.steps + 1).kept_if(is_near(anchor, after))


def are_factors_near(growths: Array, before: Factor, after: Factor) -> Array:
    """Whether they differ by rounding alone, which each variance magnifies by its `growths`."""
    moved = Factor(after.loadings - before.loadings, after.variances).deviations()
    change, tolerance = jnp.abs(after.variances - before.variances), _tolerance(moved) * growths
    return jnp.all(
        (change <= tolerance * after.variances) & (moved <= tolerance * after.deviations())
    )


def are_moments_near(before: Array, after: Array) -> Array:
    deviations = jnp.sqrt(jnp.where(jnp.eye(len(after), dtype=bool), after, 0).sum(axis=0))
    slack = _tolerance(after) * deviations[:, None] * deviations[None]
    return jnp.all(jnp.abs(after - before) <= slack)


def _tolerance(like: Array) -> float:
    return (8 if like.dtype == jnp.float32 else max(4, len(like))) * float(
        jnp.finfo(like.dtype).eps
    )
