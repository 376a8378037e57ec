"""Refusing the derivatives that do not exist.

Sigma points and drawn paths lie along the square root of a covariance, which has no derivative by a
change that raises its rank. Reverse mode cannot tell such a change from one that keeps the rank.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.scan.factors import factorize


def guarded(fields: Fields, terms: Terms, *, is_drawn: bool) -> Fields:
    """`fields`, with NaN derivatives by any entry that could raise the rank of a covariance.

    Sigma points are spared while the state is far from singular.
    """
    covariances = {name: term for name, term in terms.items() if name.endswith("covariance")}
    arrays = {name: field for name, field in fields.items() if name != "rejected"}
    return fields | _unchanged(is_drawn, arrays, covariances)


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _unchanged(is_drawn: bool, fields: Fields, covariances: Terms) -> Fields:
    return fields


@partial(_unchanged.defjvp, symbolic_zeros=True)
def _spoiled(is_drawn: bool, primals: Any, tangents: Any) -> tuple[Fields, Fields]:
    fields, (changes, moves) = primals[0], tangents
    states, covariances = jax.lax.stop_gradient((fields["filtered_covariances"], primals[1]))
    states = jnp.concatenate([covariances["initial_covariance"][None], states])
    is_at_risk = is_drawn or jax.vmap(_is_near_singular)(states).any()
    spoilers = [
        jnp.sum(jnp.where(is_at_risk & _can_raise_rank(term), jnp.nan, 0 * term) * moves[name])
        for name, term in covariances.items()
        if not isinstance(moves[name], SymbolicZero)
    ]
    return fields, {
        name: change if isinstance(change, SymbolicZero) else sum(spoilers, change)
        for name, change in changes.items()
    }


@partial(jnp.vectorize, signature="(n,n)->(n,n)")
def _can_raise_rank(covariance: Array) -> Array:
    is_zero = jnp.diagonal(covariance) == 0
    is_tied = (factorize(covariance)[0].variances == 0) & ~is_zero
    return jnp.diag(is_zero) | is_tied.any()


def _is_near_singular(covariance: Array) -> Array:
    share = float(jnp.finfo(covariance.dtype).eps) ** 0.75
    is_slight = factorize(covariance)[0].variances <= share * jnp.diagonal(covariance)
    return is_slight.any() & jnp.isfinite(covariance).all()
