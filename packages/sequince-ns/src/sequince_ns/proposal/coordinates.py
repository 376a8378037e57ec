"""The coordinates in which the front door makes its proposals.

Its particles are the prior's standard normal coordinates z, and u = Φ(z) is the unit cube.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from sequince.arrays.types import Array, HostArray
from sequince.errors import ArgumentError
from sequince.model.priors import Prior
from sequince.model.transforms import (
    LOG_ROOT_TWO_PI,
    Bijection,
    BoundedTransform,
    ComposedTransform,
    PeriodicTransform,
    Transform,
)
from sequince.statistics.names import columns_by_name
from sequince_ns.proposal.bijections import InverseTransform, host_bijection
from sequince_ns.proposal.warps import Warp, misfit

_EDGE_WIDTH = 0.3
_EDGE_MASS = 0.03
_NARROW = 0.05
"""A column that leans on an edge with less spread than this may span decades there."""
_LAST_QUANTILE = 8.3
"""Beyond this z, Φ(z) rounds to one."""
_MOST_LOST = 0.005
_FURTHEST = 40.0
"""Reaching this z takes over a thousand levels, and a likelihood that grows for ever takes all."""


@dataclass(frozen=True)
class Straighten(Transform):
    """Puts each of `columns` back on the scale of u, unless the particles lean on its edges.

    Φ bends a straight ridge of the likelihood, which costs a thin ridge most of its proposals. But
    ellipsoids fit a hard edge badly, and in z there is none. The map has slope one at the mean, so
    a column can change over without upsetting the fit.

    With `slack`, the columns that lean are straightened too, unless that worsens the fit by more
    than so many nats. Draws beyond an edge cost no calls, and in z a mode there has a long tail.
    """

    columns: tuple[int, ...]
    slack: float | None = None

    def fit(self, particles: Array, weights: Array) -> Bijection:
        particles, weights = np.asarray(particles), np.asarray(weights)
        columns = np.array(self.columns, dtype=int)
        cube = special.ndtr(particles[:, columns])
        spread = np.sqrt(weights @ (cube - weights @ cube) ** 2)
        at_edge = weights @ (np.minimum(cube, 1 - cube) <= _EDGE_WIDTH * spread + 1e-6)
        is_clear = at_edge < _EDGE_MASS
        cautious = _straighten(columns[is_clear], weights @ particles)
        if self.slack is None or is_clear.all():
            return cautious
        bold = _straighten(columns[is_clear | (spread > _NARROW)], weights @ particles)
        loss = misfit(bold, particles, weights) - misfit(cautious, particles, weights)
        return bold if loss < self.slack else cautious


def _straighten(columns: HostArray, mean: HostArray) -> Bijection:
    centre = mean[columns, None]
    quantile, slope = special.ndtr(centre), np.exp(-0.5 * centre**2 - LOG_ROOT_TWO_PI)

    def log_volume(normal: HostArray) -> HostArray:
        return (0.5 * (normal - centre) * (normal + centre)).sum(axis=0)

    def forward(z: HostArray) -> tuple[HostArray, HostArray]:
        straight, normal = np.array(z.T, order="C"), z.T[columns]
        straight[columns] = centre + (special.ndtr(normal) - quantile) / slope
        return straight.T, log_volume(normal)

    def inverse(straight: HostArray) -> tuple[HostArray, HostArray]:
        z = np.array(straight.T, order="C")
        cube = quantile + (z[columns] - centre) * slope
        inside = (cube > 0) & (cube < 1)
        z[columns] = normal = special.ndtri(np.where(inside, cube, 0.5))
        return z.T, np.where(inside.all(axis=0), log_volume(normal), -math.inf)

    return host_bijection(forward, inverse)


class Coordinates(NamedTuple):
    for_chains: Transform
    for_replenishing: Transform
    for_refining: Transform
    is_periodic: bool


def proposal_coordinates(prior: Prior, columns: Sequence[int]) -> Coordinates:
    """`columns` are the periodic coordinates."""
    transforms: list[Transform] = []
    if columns:
        to_normal = _from_cube(columns, prior.ndim)
        turn = PeriodicTransform(dict.fromkeys(columns, (0, 1)))
        transforms += [InverseTransform(to_normal), turn, to_normal]
    flat = prior.flat_columns
    return Coordinates(
        ComposedTransform([*transforms, Straighten(flat)] if flat else transforms),
        # Replenishing thins its draws to the prior, so a poor fit there costs time but no calls.
        ComposedTransform([*transforms, Straighten(flat, slack=2.0), Warp()]),
        ComposedTransform([*transforms, Straighten(flat, slack=0.5), Warp()]),
        bool(columns),
    )


def require_within_reach(prior: Prior, particles: HostArray) -> None:
    """Refuse to go on with a population that is running away down the prior's tail."""
    sizes = np.abs(particles)
    if np.mean(sizes.max(axis=1) > _FURTHEST) > 0.5:
        column = int(np.argmax(sizes.max(axis=0)))
        name, value = _named_value(prior, column, particles[[np.argmax(sizes[:, column])]])
        raise ArgumentError(
            f"The likelihood still rises at {name} = {value:.4g}, which is "
            f"{_FURTHEST:g} standard deviations out in its prior. Check the sign of "
            "log_likelihood, or use a prior that covers the posterior."
        )


def require_within_precision(prior: Prior, particles: HostArray, weights: HostArray) -> None:
    """Refuse a posterior that has piled up where the prior's quantiles have run out of digits."""
    is_far = np.abs(particles) > _LAST_QUANTILE
    for column in np.flatnonzero(weights @ is_far > _MOST_LOST).tolist():
        rows = is_far[:, column]
        values = prior.from_normal(particles[rows])
        further = particles[rows] * np.where(np.arange(prior.ndim) == column, 2, 1)
        is_stuck = (prior.from_normal(further) == values).all(axis=1)
        if weights[rows] @ is_stuck > _MOST_LOST:
            name, value = _named_value(prior, column, particles[rows][is_stuck])
            raise ArgumentError(
                f"The posterior of {name} runs past {value}, "
                "the furthest that its prior reaches in floating point, so the evidence would be "
                "wrong. Use a prior that covers the posterior."
            )


def _from_cube(columns: Sequence[int], ndim: int) -> Transform:
    chosen = np.isin(np.arange(ndim), columns)
    return BoundedTransform(np.where(chosen, 0, -math.inf), np.where(chosen, 1, math.inf))


def _named_value(prior: Prior, axis: int, normal: HostArray) -> tuple[str, float]:
    """What a coordinate sets, at the first of the points."""
    if (name := prior.coordinate_names[axis]) not in prior.names:
        return name, normal[0, axis]
    return name, prior.from_normal(normal[:1])[0, prior.names.index(name)]


def periodic_coordinates(periodic: Iterable[int | str], prior: Prior) -> list[int]:
    """Those of the columns, or of the whole arrays, that `periodic` names."""
    known, names = columns_by_name(prior.names), set()
    for entry in [periodic] if isinstance(periodic, str | int | np.integer) else periodic:
        is_index = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        if isinstance(entry, str) and entry in known:
            names |= {prior.names[column] for column in known[entry].flat}
        elif is_index and -len(prior.names) <= int(entry) < len(prior.names):
            names.add(prior.names[int(entry)])
        else:
            raise ArgumentError(
                f"periodic must hold names from {prior.names} or their indices; got {entry!r}."
            )
    # An angle that is held fixed for one run can stay in the list.
    if others := sorted(names - set(prior.coordinate_names) - set(prior.layout.fixed)):
        raise ArgumentError(
            f"periodic holds {others[0]}, which is derived from other parameters. Name the one "
            "that is sampled."
        )
    return [axis for axis, name in enumerate(prior.coordinate_names) if name in names]
