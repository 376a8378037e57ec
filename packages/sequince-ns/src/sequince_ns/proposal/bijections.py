"""Bijections that work on NumPy arrays alone, as the core's transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias, cast

from sequince.arrays.types import Array, HostArray
from sequince.model.transforms import Bijection, Map, Transform

HostMap: TypeAlias = Callable[[HostArray], tuple[HostArray, HostArray]]


def host_bijection(forward: HostMap, inverse: HostMap) -> Bijection:
    return Bijection(cast(Map, forward), cast(Map, inverse))


def on_host(direction: Map) -> HostMap:
    """One direction of a bijection, which keeps the library of its argument."""
    return cast(HostMap, direction)


@dataclass(frozen=True)
class InverseTransform(Transform):
    """A transform that does not depend on the particles, run backwards."""

    transform: Transform
    depends_on_particles: ClassVar[bool] = False

    def fit(self, particles: Array, weights: Array) -> Bijection:
        def reverse(direction: Map) -> Map:
            def apply(points: Array) -> tuple[Array, Array]:
                mapped, log_volume = direction(points)
                return mapped, -log_volume

            return apply

        forward, inverse = self.transform.fit(particles, weights)
        return Bijection(reverse(inverse), reverse(forward))
