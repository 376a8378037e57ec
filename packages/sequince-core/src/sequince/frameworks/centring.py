"""Centring the elements of a hierarchical model that the data pin down.

Such an element has a fixed value, so its normal coordinate z swings with its prior's scale, along a
thin curved ridge. A pilot fit tells how much the data say of it. Taking that for one normal
observation gives its posterior for any values of the sites before it, and the new coordinate
follows that posterior. At the pilot's own values, the new coordinate is about z.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.types import HostArray
from sequince.frameworks.quantiles import Array, Law
from sequince.model.gradients import ValueAndGradient
from sequince.model.priors import Prior, log_standard_normal
from sequince.proposals.mean_field import fit_peak

_PINNED = 0.45
"""A site is centred if the data leave an element under this share of its prior's width."""
_LOOSE = 0.7
"""Elements with more are left as they are, since their likelihood may have a flat side."""
_MOST_NARROWING = 5.0
_TAIL = 3.0
"""The new coordinate's tails are heavier than normal from about here, which bounds the weights."""


class Pilot(NamedTuple):
    """The fit of one site. Each array has the site's shape."""

    mean: HostArray
    width: HostArray
    """Both are of z."""
    value: HostArray
    slope: HostArray
    """Of the value, by z."""


def fit_pilots(
    gradient: ValueAndGradient, prior: Prior, places: Mapping[str, tuple[HostArray, HostArray]]
) -> dict[str, Pilot]:
    """For those sites that need centring. `places` has each one's coordinates and columns."""

    @np.errstate(all="ignore")
    def log_posterior(normal: HostArray) -> tuple[HostArray, HostArray]:
        points, pull_back = prior.from_normal_with_pullback(normal)
        values, slopes = gradient(points)
        values, slopes = values + log_standard_normal(normal), pull_back(slopes) - normal
        is_sane = np.isfinite(values + slopes.sum(axis=1))
        return np.where(is_sane, values, -np.inf), np.where(is_sane[:, None], slopes, 0)

    peak = fit_peak(log_posterior, np.zeros(prior.ndim), np.random.default_rng(0))
    pilots = {}
    for name, (coordinates, columns) in places.items():
        widths = np.exp(peak.log_scales[coordinates])
        if peak.bound > -np.inf and widths.min() < _PINNED:
            both = np.tile(peak.mean, (2, 1))
            both[1, coordinates] += 1e-4
            value, nudged = prior.from_normal(both)[:, columns]
            pilots[name] = Pilot(peak.mean[coordinates], widths, value, (nudged - value) / 1e-4)
    return pilots


def centred(law: Law, pilot: Pilot) -> Law:
    """A stand-in for a law of independent elements, which has `to_normal`."""
    to_normal: Any = law.to_normal
    is_pinned = (pilot.width < _LOOSE) & (pilot.slope > 0)
    left = np.where(is_pinned, pilot.width**2, 0.5)
    # Where the pilot's value lies in the present prior, and how much narrower that prior is.
    place, shrinkage = jax.jvp(to_normal, (pilot.value,), (pilot.slope,))
    precision = 1 - left + left * shrinkage**2
    shift = ((1 - left) * place + left * pilot.mean * shrinkage) / precision
    scale = jnp.sqrt(shrinkage**2 / precision + _MOST_NARROWING**-2)
    shift -= scale * pilot.mean
    is_moved = is_pinned & jnp.isfinite(shift)

    def log_ratio(z: Array) -> Array:
        stretched = (z - shift) / (scale * _TAIL)
        new = _TAIL * jnp.arcsinh(stretched)
        return (new**2 - z**2 + jnp.log1p(stretched**2)) / 2 + jnp.log(scale)

    def log_weight(x: Array) -> Array:
        own = law.log_weight(x) if law.log_weight else 0.0
        return own + jnp.where(is_moved, log_ratio(to_normal(x)), 0.0)

    def from_normal(new: Array) -> Array:
        z = jnp.where(is_moved, shift + scale * _TAIL * jnp.sinh(new / _TAIL), new)
        return law.from_normal(z)

    return Law(from_normal, log_weight)
