"""Two estimates of the variance of a log likelihood, from one run.

The first is the core's, which takes a particle's error to be w - 1/N: the first-order change in the
log of the mean weight when that particle is left out. A filter's ESS often falls to a handful,
where that is several times too small, so here the change is taken in full, as in a jackknife.

Where the data pull the state far into the cloud's tail, the paths that matter most were never
drawn, and the jackknife cannot count them. The second estimate can, from a mean that any run
measures well. Weights that shift a normal cloud by δ deviations add (exp(δ²) - 1) / N to the
variance. Each resampling's δ starts from its own weights, and grows as later data favour the
descendants of the same particles. It is rough, so it serves only to check the first.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from sequince.statistics.genealogy import Genealogy

_FEW_PARTICLES = 100
"""With fewer, families die out so fast that their errors, which sum to zero, would cancel."""
_FEWEST_FAMILIES = 10
"""Starting new families any sooner would hide what later data add to an error."""
_LARGEST_WEIGHT = 1 - 1e-6
_LAGS, _STEPS_PER_DEVIATION = 4, 16
_GAIN = 1.3
"""Four lags of a log weight show only part of a shift. This was fitted, with the warning's rule."""


class Lineage(NamedTuple):
    """What each particle inherits, and the two variances so far."""

    families: Array
    family_errors: Array
    shifts: Array
    """Its ancestors' scores at the last four resamplings, whose weighted means are the δ. Each is a
    signed byte of one int32, so that resampling moves them as one array."""
    variance: Array
    tail_variance: Array

    @classmethod
    def founded(cls, log_weights: Array) -> Self:
        errors = jnp.zeros_like(log_weights)
        return cls(jnp.arange(len(errors)), errors, errors.astype(jnp.int32), errors[0], errors[0])

    def resampled(self, weights: Array, ancestors: Array) -> Self:
        """The lineage after these normalised weights have chosen these ancestors."""
        families, errors, shifts, *variances = self._reweighted(weights)
        offspring = Genealogy(families, errors).resampled(
            ancestors, restart=len(ancestors) < _FEW_PARTICLES, fewest=_FEWEST_FAMILIES
        )
        shifts = shifts.at[ancestors].get(mode="clip", wrap_negative_indices=False)
        return type(self)(jnp.asarray(offspring[0]), jnp.asarray(offspring[1]), shifts, *variances)

    def variances(self, weights: Array) -> tuple[Array, Array]:
        """Both estimates, for a run that ends with these normalised weights."""
        last = self._reweighted(weights)
        rest = sum(_tail_term(weights, last.shifts << 8 * lag) for lag in range(_LAGS))
        return jnp.maximum(last.variance, 0), last.tail_variance + rest

    def _reweighted(self, weights: Array) -> Self:
        # Single precision is ample for an error bar, and its logarithm is faster.
        even, single = 1 / len(weights), weights.astype(jnp.float32)
        log_others = jnp.log1p(-jnp.minimum(single, _LARGEST_WEIGHT))
        errors = math.log1p(-min(even, _LARGEST_WEIGHT)) - log_others.astype(weights.dtype)
        after, added = Genealogy(self.families, self.family_errors).reweighted(errors)
        return type(self)(
            self.families,
            jnp.asarray(after.family_errors),
            self.shifts << 8 | _scores(single) & 0xFF,
            self.variance + jnp.asarray(added),
            self.tail_variance + _tail_term(weights, self.shifts),
        )


def _scores(weights: Array) -> Array:
    """The log weights in deviations, about a mean that is the δ of these weights alone."""
    logs = jnp.log(weights * len(weights) + 1e-9)
    divergence = jnp.maximum(weights @ logs, 0)
    deviation = jnp.sqrt(weights @ (logs - divergence) ** 2 + 0.01)
    scores = jnp.sqrt(divergence) + _GAIN * (logs - divergence) / deviation
    return jnp.round(scores * _STEPS_PER_DEVIATION).clip(-128, 127).astype(jnp.int32)


def _tail_term(weights: Array, shifts: Array) -> Array:
    """The variance that the resampling in the top byte has added."""
    shift = weights @ (shifts >> 24).astype(weights.dtype) / _STEPS_PER_DEVIATION
    return jnp.expm1(jnp.maximum(shift, 0) ** 2) / len(weights)
