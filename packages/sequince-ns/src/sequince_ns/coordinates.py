"""The coordinates in which the front door makes its proposals.

Its particles are the prior's standard normal coordinates z, and u = Φ(z) is the unit cube.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special

from sequince.backend import Array
from sequince.errors import ArgumentError
from sequince.priors import Prior
from sequince.transforms import (
    LOG_ROOT_TWO_PI,
    Bijection,
    BoundedTransform,
    ComposedTransform,
    InverseTransform,
    PeriodicTransform,
    Transform,
)

_EDGE_WIDTH = 0.3
_EDGE_MASS = 0.03


@dataclass(frozen=True)
class Straighten(Transform):
    """Puts each of `columns` back on the scale of u, unless the particles lean on its edges.

    Φ bends a straight ridge of the likelihood, which costs a thin ridge most of its proposals. But
    ellipsoids fit a hard edge badly, and in z there is none. The map has slope one at the mean, so
    a column can change over without upsetting the fit.
    """

    columns: tuple[int, ...]

    def fit(self, particles: Array, weights: Array) -> Bijection:
        columns = np.array(self.columns, dtype=int)
        cube = special.ndtr(particles[:, columns])
        spread = np.sqrt(weights @ (cube - weights @ cube) ** 2)
        at_edge = weights @ (np.minimum(cube, 1 - cube) <= _EDGE_WIDTH * spread + 1e-6)
        columns = columns[at_edge < _EDGE_MASS]
        centre = (weights @ particles[:, columns])[:, None]
        log_slope = -0.5 * centre**2 - LOG_ROOT_TWO_PI
        quantile, slope = special.ndtr(centre), np.exp(log_slope)

        def log_volume(normal: Array) -> Array:
            return (0.5 * (normal - centre) * (normal + centre)).sum(axis=0)

        def forward(z: Array) -> tuple[Array, Array]:
            straight, normal = np.array(z.T, order="C"), z.T[columns]
            straight[columns] = centre + (special.ndtr(normal) - quantile) / slope
            return straight.T, log_volume(normal)

        def inverse(straight: Array) -> tuple[Array, Array]:
            z = np.array(straight.T, order="C")
            cube = quantile + (z[columns] - centre) * slope
            inside = (cube > 0) & (cube < 1)
            z[columns] = normal = special.ndtri(np.where(inside, cube, 0.5))
            return z.T, np.where(inside.all(axis=0), log_volume(normal), -math.inf)

        return Bijection(forward, inverse)


def proposal_coordinates(prior: Prior, periodic: Iterable[int | str]) -> Transform:
    transforms: list[Transform] = []
    if columns := _periodic_columns(periodic, prior):
        is_periodic = np.isin(np.arange(prior.ndim), columns)
        to_normal = BoundedTransform(
            np.where(is_periodic, 0, -math.inf), np.where(is_periodic, 1, math.inf)
        )
        turn = PeriodicTransform(dict.fromkeys(columns, (0, 1)))
        transforms += [InverseTransform(to_normal), turn, to_normal]
    if prior.flat_columns:
        transforms.append(Straighten(prior.flat_columns))
    return ComposedTransform(transforms)


def _periodic_columns(periodic: Iterable[int | str], prior: Prior) -> list[int]:
    columns = set()
    for entry in [periodic] if isinstance(periodic, str | int) else periodic:
        is_index = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if entry in prior.names:
            columns.add(prior.names.index(entry))
        elif is_index and -prior.ndim <= int(entry) < prior.ndim:
            columns.add(int(entry) % prior.ndim)
        else:
            raise ArgumentError(
                f"periodic must hold names from {prior.names} or their indices; got {entry!r}."
            )
    return sorted(columns)
