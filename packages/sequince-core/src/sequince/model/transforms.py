"""Changes of coordinates in which a mutation makes its proposals.

Particles always stay in the user's coordinates. A transform is fitted to some particles, and the
resulting `Bijection` maps x to z and back. Both directions also return log |dx/dz|, which turns a
density in x into one in z. It is -inf at a z that no x maps to.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from sequince.arrays import backend
from sequince.arrays.types import Array
from sequince.errors import ArgumentError
from sequince.statistics.covariance import cholesky, weighted_moments

Map: TypeAlias = Callable[[Array], tuple[Array, Array]]

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_CANDIDATE_CUTS = 16


class Bijection(NamedTuple):
    forward: Map
    inverse: Map


class Transform(ABC):
    depends_on_particles: ClassVar[bool] = True

    @abstractmethod
    def fit(self, particles: Array, weights: Array) -> Bijection:
        """The bijection for a population of shape (n, d), with weights that sum to one."""


def _no_volume_change(points: Array) -> Array:
    return backend.full(points.shape[0], 0.0, points)


@dataclass(frozen=True)
class IdentityTransform(Transform):
    saved_name = "IdentityTransform"
    depends_on_particles: ClassVar[bool] = False

    def fit(self, particles: Array, weights: Array) -> Bijection:
        def unchanged(points: Array) -> tuple[Array, Array]:
            return points, _no_volume_change(points)

        return Bijection(unchanged, unchanged)


@dataclass(frozen=True)
class AffineTransform(Transform):
    """Gives the particles zero mean and identity covariance.

    Examples:
        >>> import numpy as np
        >>> from sequince import AffineTransform
        >>> x = np.array([[10.0], [30.0]])
        >>> z, log_volume = AffineTransform().fit(x, np.array([0.5, 0.5])).forward(x)
        >>> z.round(6).tolist()
        [[-1.0], [1.0]]
    """

    def fit(self, particles: Array, weights: Array) -> Bijection:
        xp = backend.namespace(particles)
        mean, covariance = weighted_moments(particles, weights)
        factor = cholesky(covariance)
        whitener = xp.linalg.inv(factor)
        log_volume = xp.sum(xp.log(xp.linalg.diagonal(factor)))
        return Bijection(
            lambda x: ((x - mean) @ whitener.T, _no_volume_change(x) + log_volume),
            lambda z: (z @ factor.T + mean, _no_volume_change(z) + log_volume),
        )


@dataclass(frozen=True, init=False)
class BoundedTransform(Transform):
    """Opens an interval to the real line by the probit, and a half-line by the logarithm.

    Args:
        lower: A number, or one for each coordinate, shape (d,). It may be -inf.
        upper: The same, and above `lower`. It may be inf.

    Examples:
        >>> import numpy as np
        >>> from sequince import BoundedTransform
        >>> x = np.array([[0.5, 1.0]])
        >>> BoundedTransform(0, [1, np.inf]).fit(x, np.ones(1)).forward(x)[0]
        array([[0., 0.]])
    """

    lower: Any
    upper: Any
    depends_on_particles: ClassVar[bool] = False

    def __init__(self, lower: Any, upper: Any) -> None:
        lower, upper = np.asarray(lower, float), np.asarray(upper, float)
        fits = max(lower.ndim, upper.ndim) <= 1 and len({lower.size, upper.size} - {1}) <= 1
        if not fits or not np.all(lower < upper):
            raise ArgumentError(
                "lower and upper must be numbers or vectors of one length, with lower < upper; "
                f"got {lower.tolist()} and {upper.tolist()}."
            )
        self.__dict__.update(lower=lower, upper=upper)

    def fit(self, particles: Array, weights: Array) -> Bijection:
        xp = backend.namespace(particles)
        ndim = particles.shape[1]
        if {self.lower.size, self.upper.size} - {1, ndim}:
            raise ArgumentError(f"The bounds do not match the {ndim} coordinates of the particles.")
        lower, upper = (np.broadcast_to(bound, ndim) for bound in (self.lower, self.upper))
        has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
        # x = origin + stretch × g(z), where g is the normal CDF, the exponential, or the identity.
        origins = np.where(has_lower, lower, np.where(has_upper, upper, 0))
        stretches = np.where(has_upper, np.where(has_lower, upper - lower, -1), 1)
        origin, stretch = backend.asarray(origins, particles), backend.asarray(stretches, particles)
        is_interval = backend.flag(has_lower & has_upper, particles)
        is_half_line = backend.flag(has_lower ^ has_upper, particles)
        log_stretch = float(np.log(np.abs(stretches)).sum())
        limits = xp.finfo(particles.dtype)
        tiny, almost_one = float(limits.smallest_normal), 1 - float(limits.eps)

        def pick(interval: Array, half_line: Array, line: Array) -> Array:
            return xp.where(is_interval, interval, xp.where(is_half_line, half_line, line))

        def log_volume(z: Array) -> Array:
            terms = pick(-0.5 * z * z - LOG_ROOT_TWO_PI, z, xp.zeros_like(z))
            return xp.sum(terms, axis=1) + log_stretch

        def forward(x: Array) -> tuple[Array, Array]:
            g = (x - origin) / stretch
            probit = backend.special("ndtri", xp.clip(g, tiny, almost_one))
            z = pick(probit, xp.log(xp.clip(g, tiny, None)), g)
            return z, log_volume(z)

        def inverse(z: Array) -> tuple[Array, Array]:
            grown = xp.exp(xp.clip(z, None, math.log(limits.max) / 2))
            return origin + stretch * pick(backend.special("ndtr", z), grown, z), log_volume(z)

        return Bijection(forward, inverse)


@dataclass(frozen=True, init=False)
class PeriodicTransform(Transform):
    """Turns each periodic coordinate until its two ends meet where there are few particles.

    A mode that lay across the ends becomes one piece.

    Args:
        bounds: For the index of each periodic coordinate, its (lower, upper).

    Examples:
        >>> import numpy as np
        >>> from sequince import PeriodicTransform
        >>> x = np.array([[359.0], [1.0]])
        >>> z, _ = PeriodicTransform({0: (0, 360)}).fit(x, np.array([0.5, 0.5])).forward(x)
        >>> float(z[1, 0] - z[0, 0])
        2.0
    """

    bounds: dict[int, tuple[float, float]]

    def __init__(self, bounds: Mapping[int, Sequence[float]]) -> None:
        checked = {int(index): (float(low), float(high)) for index, (low, high) in bounds.items()}
        if not all(0 < high - low < math.inf for low, high in checked.values()):
            raise ArgumentError(
                f"Periodic bounds must be finite, with lower < upper; got {bounds}."
            )
        self.__dict__.update(bounds=checked)

    def fit(self, particles: Array, weights: Array) -> Bijection:
        xp = backend.namespace(particles)
        ndim = particles.shape[1]
        if not all(0 <= index < ndim for index in self.bounds):
            raise ArgumentError(
                f"Periodic indices {list(self.bounds)} must be from 0 to {ndim - 1}."
            )
        ends = np.array([self.bounds.get(index, (0.0, 1.0)) for index in range(ndim)])
        lower = backend.asarray(ends[:, 0], particles)
        period = backend.asarray(ends[:, 1] - ends[:, 0], particles)
        is_periodic = backend.flag([index in self.bounds for index in range(ndim)], particles)
        shift = period * _emptiest_cut((particles - lower) / period, weights)

        def turn(points: Array, by: Array) -> Array:
            return xp.where(is_periodic, lower + (points - lower + by) % period, points)

        def inverse(z: Array) -> tuple[Array, Array]:
            outside = xp.any(is_periodic & ((z < lower) | (z > lower + period)), axis=1)
            return turn(z, shift), xp.where(outside, -math.inf, _no_volume_change(z))

        return Bijection(lambda x: (turn(x, -shift), _no_volume_change(x)), inverse)


def _emptiest_cut(turns: Array, weights: Array) -> Array:
    """For each column of positions in [0, 1), a position with little mass around it."""
    xp = backend.namespace(turns)
    cuts = backend.asarray(np.arange(_CANDIDATE_CUTS) / _CANDIDATE_CUTS, turns)
    distances = xp.abs((turns - cuts[:, None, None] + 0.5) % 1 - 0.5)
    mass = weights @ xp.astype(distances < 1 / _CANDIDATE_CUTS, turns.dtype)
    # Taking the first cut that is good enough keeps it in place from one iteration to the next.
    good = mass <= 1.5 * xp.min(mass, axis=0) + 0.002
    return xp.take(cuts, xp.argmax(xp.astype(good, xp.int32), axis=0))


@dataclass(frozen=True)
class ComposedTransform(Transform):
    """Several transforms, the first applied first.

    Examples:
        >>> import numpy as np
        >>> import sequince as sq
        >>> both = sq.ComposedTransform([sq.BoundedTransform(0, np.inf), sq.AffineTransform()])
        >>> x = np.array([[1.0], [100.0]])
        >>> both.fit(x, np.array([0.5, 0.5])).forward(x)[0].round(6).tolist()
        [[-1.0], [1.0]]
    """

    transforms: Sequence[Transform]

    @property
    def depends_on_particles(self) -> bool:  # type: ignore[override]
        return any(transform.depends_on_particles for transform in self.transforms)

    def fit(self, particles: Array, weights: Array) -> Bijection:
        bijections = []
        for transform in self.transforms:
            bijections.append(transform.fit(particles, weights))
            particles, _ = bijections[-1].forward(particles)
        return compose(bijections)


def compose(bijections: Sequence[Bijection]) -> Bijection:
    """Several bijections, the first applied first."""

    def chain(maps: list[Map]) -> Map:
        def apply(points: Array) -> tuple[Array, Array]:
            total = _no_volume_change(points)
            for direction in maps:
                points, log_volume = direction(points)
                total = total + log_volume
            return points, total

        return apply

    forwards, inverses = [b.forward for b in bijections], [b.inverse for b in bijections]
    return Bijection(chain(forwards), chain(inverses[::-1]))


def as_transform(transform: Transform | str | None) -> Transform:
    """Resolve a `particle_transform` argument."""
    if isinstance(transform, Transform):
        return transform
    if transform is None or transform == "affine":
        return IdentityTransform() if transform is None else AffineTransform()
    raise ArgumentError(
        f'particle_transform must be a Transform, "affine" or None; got {transform!r}.'
    )
