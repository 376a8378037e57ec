"""The core's single-run variance of a log likelihood, and a measure of when it is too small.

The core takes a particle's error to be w - 1/N, which is the first-order change in the log of the
mean weight when that particle is left out. A filter's ESS often falls to a handful, where that is
several times too small, so here the change is taken in full, as in a jackknife.

Where the data pull the state far into the cloud's tail, the paths that matter most were never
drawn, and no estimate from the run can count them. The sign of that is a takeover: one family gains
much of the weight in one reweighting, more than the ESS would explain.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from sequince.statistics.genealogy import Genealogy

_FEW_PARTICLES = 100
"""With fewer, families die out so fast that their errors, which sum to zero, would cancel."""
_FEWEST_FAMILIES = 10
"""Starting new families any sooner would cut a takeover short."""
_LARGEST_WEIGHT = 1 - 1e-6


class Lineage(NamedTuple):
    """Each particle's family and that family's error, and what has been booked so far."""

    families: Array
    family_errors: Array
    variance: Array
    takeover: Array
    """The largest g³ (20 + g / Σ error²), where g is the most that a family gains in one step."""

    @classmethod
    def founded(cls, log_weights: Array) -> Self:
        errors = jnp.zeros_like(log_weights)
        return cls(jnp.arange(len(errors)), errors, errors[0], errors[0])

    def resampled(self, weights: Array, ancestors: Array) -> Self:
        """The lineage after these normalised weights have chosen these ancestors."""
        families, errors, *booked = self.settled(weights)
        offspring = Genealogy(families, errors).resampled(
            ancestors, restart=len(ancestors) < _FEW_PARTICLES, fewest=_FEWEST_FAMILIES
        )
        return type(self)(*map(jnp.asarray, offspring), *booked)

    def settled(self, weights: Array) -> Self:
        """The lineage after the reweighting since the last resampling."""
        even = 1 / len(weights)
        # Single precision is ample for an error bar, and its logarithm is faster.
        log_others = jnp.log1p(-jnp.minimum(weights.astype(jnp.float32), _LARGEST_WEIGHT))
        errors = math.log1p(-min(even, _LARGEST_WEIGHT)) - log_others.astype(weights.dtype)
        after, added = Genealogy(self.families, self.family_errors).reweighted(errors)
        totals = jnp.asarray(after.family_errors)
        gain = jnp.max(totals - self.family_errors)
        takeover = jnp.fmax(self.takeover, gain**3 * (20 + gain / (errors @ errors + 1e-12)))
        return type(self)(self.families, totals, self.variance + jnp.asarray(added), takeover)
