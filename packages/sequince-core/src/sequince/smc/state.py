"""A weighted population of particles."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from sequince import weights
from sequince.arrays import backend
from sequince.arrays.conversion import as_float_array, as_particles
from sequince.arrays.records import Record
from sequince.arrays.types import Array
from sequince.errors import ArgumentError
from sequince.statistics.genealogy import Genealogy


class Points(NamedTuple):
    """Positions, shape (n, d), with their log prior and log likelihood, shape (n,)."""

    particles: Array
    log_prior: Array
    log_likelihood: Array


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ParticleState(Record):
    """Particles, their log weights, and the density values already known for them.

    Args:
        particles: Shape (n, d), or (n,) for one coordinate. Arrays of NumPy, JAX, PyTorch and CuPy
            keep their library, device and floating dtype; anything else becomes NumPy float64.
        log_weights: Shape (n,), with any offset. By default they are equal.

    Examples:
        >>> import numpy as np
        >>> from sequince import ParticleState
        >>> state = ParticleState([0, 1], log_weights=np.log([1, 3]))
        >>> state.particles.shape, state.weights
        ((2, 1), array([0.25, 0.75]))
    """

    particles: Array
    log_weights: Array
    log_prior: Array
    log_likelihood: Array
    families: Array
    """Labels shared by particles with a recent common ancestor; see `statistics.genealogy`."""
    family_errors: Array
    metadata: dict[str, Any]
    """Snapshots that steps leave for later readers. The context's metadata is authoritative."""
    cache_owner: Any
    """The target that `log_prior` and `log_likelihood` were computed for, if any."""

    static_fields = ("cache_owner",)

    def __init__(self, particles: Any, log_weights: Any = None) -> None:
        with backend.on_device(particles):
            particles = as_particles(particles)
            self.__dict__.update(
                particles=particles,
                log_weights=_as_log_weights(log_weights, particles),
                log_prior=None,
                log_likelihood=None,
                **Genealogy.start(particles.shape[0], particles)._asdict(),
                metadata={},
                cache_owner=None,
            )

    @property
    def num_particles(self) -> int:
        return self.particles.shape[0]

    @property
    def ndim(self) -> int:
        """The number of coordinates of each particle."""
        return self.particles.shape[1]

    @property
    def weights(self) -> Array:
        """The weights, summing to one."""
        return weights.normalize(self.log_weights)

    @property
    def ess(self) -> Array:
        """The effective sample size, 1 / Σw²."""
        return weights.ess(self.log_weights)

    @property
    def points(self) -> Points:
        return Points(self.particles, self.log_prior, self.log_likelihood)

    @property
    def genealogy(self) -> Genealogy:
        return Genealogy(self.families, self.family_errors)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. New particles without density values drop the cache."""
        if "particles" in changes and "log_likelihood" not in changes:
            changes |= {"log_prior": None, "log_likelihood": None, "cache_owner": None}
        return super().replace(**changes)

    def with_points(self, points: Points) -> Self:
        return self.replace(**points._asdict())

    def reweighted(self, log_increments: Array) -> Self:
        """A copy with each weight multiplied by exp(log_increment)."""
        return self.replace(log_weights=self.log_weights + log_increments)

    def take(self, indices: Array, **fresh: Array) -> Self:
        """The particles at `indices`, with all that they carry, except the fields in `fresh`."""
        taken = {
            name: backend.take_rows(array, indices)
            for name, array in self.array_fields().items()
            if name not in ("metadata", *fresh) and array is not None
        }
        return super().replace(**taken, **fresh)

    def __repr__(self) -> str:
        # As a PyTree it can be mapped to other leaves, such as the labels of an error message.
        if not hasattr(self.particles, "dtype"):
            return f"ParticleState(particles={self.particles!r})"
        return f"ParticleState(particles={self.particles.dtype}{list(self.particles.shape)})"


def _as_log_weights(values: Any, particles: Array) -> Array:
    size = particles.shape[0]
    if values is None:
        return backend.full(size, -math.log(size), particles)
    log_weights = backend.asarray(as_float_array(values, "log_weights"), particles)
    if log_weights.shape != (size,):
        raise ArgumentError(
            f"log_weights must have shape ({size},), one for each particle; "
            f"got {tuple(log_weights.shape)}."
        )
    peak = 0.0 if backend.is_traced(log_weights) else backend.largest(log_weights)
    if not math.isfinite(peak):
        raise ArgumentError(
            f"log_weights must be finite or -inf, and not all -inf; the largest is {peak}."
        )
    return weights.log_normalize(log_weights)[0]
