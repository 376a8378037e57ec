"""Refusing the one derivative that factors cannot carry.

The smoothers regress on the filtered sources, and sigma points lie along them. A source with no
variance takes no part in either, so they miss the effect of giving it some.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from smcx.data import Array
from smcx.gaussian.arguments import Fields, Terms
from smcx.gaussian.factors import factorize


def guarded(fields: Fields, terms: Terms, *, reads_prior: bool) -> Fields:
    """`fields`, with NaN derivatives by a variance of zero if the state is ever near singular."""
    variances = [jnp.diagonal(terms[name], 0, -2, -1) for name in terms if "covariance" in name]
    prior = terms["initial_covariance"] if reads_prior else None
    arrays = {name: field for name, field in fields.items() if name != "carry"}
    return fields | _unchanged(arrays, variances, prior)


@jax.custom_jvp
def _unchanged(fields: Fields, variances: list[Array], prior: Array) -> Fields:
    return fields


@partial(_unchanged.defjvp, symbolic_zeros=True)
def _spoiled(primals: Any, tangents: Any) -> tuple[Fields, Fields]:
    (fields, variances, prior), (changes, moves, _) = primals, tangents
    states = fields["filtered_covariances"]
    states = states if prior is None else jnp.concatenate([prior[None], states])
    is_singular = jax.vmap(_is_near_singular)(jax.lax.stop_gradient(states)).any()
    spoilers = [
        jnp.sum(jnp.where(is_singular & (variance == 0), jnp.nan, jnp.zeros_like(variance)) * move)
        for variance, move in zip(variances, moves, strict=True)
        if not isinstance(move, SymbolicZero)
    ]
    return fields, {
        name: change if isinstance(change, SymbolicZero) else sum(spoilers, change)
        for name, change in changes.items()
    }


def _is_near_singular(covariance: Array) -> Array:
    share = float(jnp.finfo(covariance.dtype).eps) ** 0.5
    is_slight = factorize(covariance)[0].variances <= share * jnp.diagonal(covariance)
    return is_slight.any() & jnp.isfinite(covariance).all()
