"""The core's single-run variance of a log likelihood, for a cloud of any structure.

The core takes a particle's error to be w - 1/N, which is the first-order change in the log of the
mean weight when that particle is left out. A filter's ESS often falls to a handful, where that is
several times too small, so here the change is taken in full, as in a jackknife.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from sequince.statistics.genealogy import Genealogy

_FEW_PARTICLES = 100
"""With fewer, the core would keep the families until one was left, whose errors sum to zero."""
_LARGEST_WEIGHT = 1 - 1e-6


class Lineage(NamedTuple):
    """Each particle's family and that family's error, and the variance booked so far."""

    families: Array
    family_errors: Array
    variance: Array

    @classmethod
    def founded(cls, log_weights: Array) -> Self:
        errors = jnp.zeros_like(log_weights)
        return cls(jnp.arange(len(errors)), errors, errors[0])

    def resampled(self, weights: Array, ancestors: Array) -> Self:
        """The lineage after these normalised weights have chosen these ancestors."""
        genealogy, added = self._settled(weights)
        genealogy = genealogy.resampled(ancestors, restart=len(ancestors) < _FEW_PARTICLES)
        return type(self)(genealogy.families, genealogy.family_errors, self.variance + added)

    def total_variance(self, weights: Array) -> Array:
        """The variance, counting the reweighting since the last resampling."""
        return jnp.maximum(self.variance + self._settled(weights)[1], 0)

    def _settled(self, weights: Array) -> tuple[Any, Any]:
        even = 1 / len(weights)
        # Single precision is ample for an error bar, and its logarithm is faster.
        log_others = jnp.log1p(-jnp.minimum(weights.astype(jnp.float32), _LARGEST_WEIGHT))
        errors = math.log1p(-min(even, _LARGEST_WEIGHT)) - log_others.astype(weights.dtype)
        return Genealogy(self.families, self.family_errors).reweighted(errors)
