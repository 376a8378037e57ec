"""A model's terms as the scan reads them: factored, checked, and split by whether they vary."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from smcx.gaussian.arguments import Terms, is_varying
from smcx.gaussian.scan.factors import Factor, factorize, symmetric
from smcx.gaussian.scan.rules import pinned
from smcx.gaussian.scan.update import Spread


def _factorize(covariance: Array) -> tuple[Spread, Array, Array]:
    """Also returns the covariance without the rounding that its factor drops."""
    if covariance.ndim == 3:
        return jax.vmap(_factorize)(covariance)
    factor, is_valid = factorize(covariance)
    return Spread.of_noise(factor), is_valid, pinned(factor.covariance(), symmetric(covariance))


class Model(NamedTuple):
    """Terms, and each covariance's spread as its "noise". At one time they are `fixed | row`."""

    fixed: dict[str, Any]
    varying: dict[str, Any]
    """Each has a row for each emission. "observed" marks the entries that are not gaps."""


def prepare(terms: Terms, start: tuple[Array, Factor] | None = None) -> tuple[Array, Factor, Model]:
    """The mean and factor of `start` or the prior, which are NaN for a bad model, and the rest."""
    emissions, model = terms["emissions"], Model({}, {})
    is_model_valid, are_values_valid = jnp.asarray(True), ~jnp.isinf(emissions).any()
    for name, term in terms.items():
        parts = {name: term}
        if name != "emissions":
            are_values_valid &= jnp.isfinite(term).all()
        if name.endswith("covariance"):
            parts[name.replace("covariance", "noise")], is_valid, parts[name] = _factorize(term)
            is_model_valid &= is_valid.all()
        if not is_varying(name, term):
            model.fixed.update(parts)
        else:
            # No transition leads into the start of a series.
            model.varying.update(parts if len(term) == len(emissions) else _delayed(parts))
    model.varying["observed"] = ~jnp.isnan(emissions)
    pop = model.fixed.pop
    mean, factor = start or (pop("initial_mean"), pop("initial_noise").factor)
    # The covariances must not depend on the data, or series in a batch could not share them.
    factor = factor._replace(variances=factor.variances * poison(is_model_valid, mean))
    return mean * poison(is_model_valid & are_values_valid, mean), factor, model


def poison(is_valid: Array, like: Array) -> Array:
    """One or NaN. As a factor, it spoils the derivatives of a bad value too."""
    return jnp.where(is_valid, jnp.ones((), like.dtype), jnp.nan)


def _delayed(term: Any) -> Any:
    return jax.tree.map(lambda part: jnp.pad(part, [(1, 0)] + [(0, 0)] * (part.ndim - 1)), term)
