"""The core's single-run variance of a log likelihood, for a cloud of any structure."""

from typing import NamedTuple, Self

import jax.numpy as jnp

from sequince import ParticleState, backend, genealogy
from smcx.data import Array

_FEW_PARTICLES = 100
"""With fewer, the core would keep the families until one was left, whose errors sum to zero."""


class Lineage(NamedTuple):
    """Each particle's family and that family's error, and the variance booked so far."""

    families: Array
    family_errors: Array
    variance: Array

    @classmethod
    def founded(cls, log_weights: Array) -> Self:
        xp = backend.namespace(log_weights)
        errors = xp.zeros_like(log_weights)
        return cls(xp.arange(len(errors)), errors, xp.sum(errors[:0]))

    def resampled(self, weights: Array, ancestors: Array) -> Self:
        """The lineage after these normalised weights have chosen these ancestors."""
        state, added = genealogy.settle(self._as_state(), weights)
        state = genealogy.renew(state.take(ancestors), always=len(ancestors) < _FEW_PARTICLES)
        return type(self)(state.families, state.family_errors, self.variance + added)

    def total_variance(self, weights: Array) -> Array:
        """The variance, counting the reweighting since the last resampling."""
        return jnp.maximum(self.variance + genealogy.settle(self._as_state(), weights)[1], 0)

    def _as_state(self) -> ParticleState:
        # The core's bookkeeping reads only the number and dtype of the particles.
        blank = ParticleState(backend.namespace(self.families).zeros_like(self.family_errors))
        return blank.replace(families=self.families, family_errors=self.family_errors)
