"""Centring the elements of a hierarchical model that the data pin down.

Such an element has a fixed value, so its normal coordinate z swings with its prior's scale, along a
thin curved ridge. A pilot fit tells how much the data say of it. Taking that for one normal
observation gives its posterior for any values of the sites before it, and the new coordinate
follows that posterior. At the pilot's own values, the new coordinate is about z.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sequince.arrays.types import HostArray
from sequince.frameworks.quantiles import Array, Law
from sequince.proposals.mean_field import PAIRS, fit_peak

_PINNED = 0.45
"""A site is centred if the data leave an element under this share of its prior's width."""
_LOOSE = 0.7
"""Elements with more are left as they are, since their likelihood may have a flat side."""
_MOST_NARROWING = 5.0
_NUDGE = 1e-4
_TAIL = 3.0
"""The new coordinate's tails are heavier than normal from about here, which bounds the weights."""


class Pilot(NamedTuple):
    """The fit of one site. Its first two arrays have z's shape, and the next two its own."""

    mean: Array
    width: Array
    """Both are of z."""
    value: Array
    slope: Array
    """Of the value, as all of z rises."""
    point: HostArray
    """The values of all the sites."""

    def of_step(self, step: Array) -> "Pilot":
        mean, width, value, slope = (jnp.asarray(array)[step] for array in self[:4])
        return Pilot(mean, width, value, slope, self.point)


class Place(NamedTuple):
    """Where a site lies among the normal coordinates, and among the values."""

    coordinates: HostArray
    columns: HostArray
    is_elementwise: bool
    is_in_loop: bool
    """Then the first axis of both is the step's."""


def fit_pilots(
    from_normal: Callable[[Array], Array],
    log_likelihood: Callable[[Array], Array],
    ndim: int,
    places: Mapping[str, Place],
) -> dict[str, Pilot]:
    """For those sites that need centring. The functions are JAX's, and take one point."""

    def at(normal: Array) -> tuple[Array, Array]:
        point = from_normal(normal)
        return log_likelihood(point) - normal @ normal / 2, point

    # Compiling takes far longer than the fit, so there is one function, for one size of batch.
    both = jax.jit(jax.vmap(jax.value_and_grad(at, has_aux=True)))
    try:
        compiled = both.lower(np.zeros((2 * PAIRS, ndim))).compile()
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return {}  # The model has an operation with no derivative.

    @np.errstate(all="ignore")
    def log_posterior(normal: HostArray) -> tuple[HostArray, HostArray]:
        (values, _), slopes = jax.device_get(compiled(normal))
        is_sane = np.isfinite(values + slopes.sum(axis=1))
        return np.where(is_sane, values, -np.inf), np.where(is_sane[:, None], slopes, 0)

    def point_at(nudged: Any = slice(0)) -> HostArray:
        normal = np.tile(peak.mean, (2 * PAIRS, 1))
        normal[0, nudged] += _NUDGE
        return np.asarray(compiled(normal)[0][1])[0]

    peak = fit_peak(log_posterior, np.zeros(ndim), np.random.default_rng(0))
    pilots = {}
    for name, (coordinates, columns, is_elementwise, is_in_loop) in places.items():
        widths = np.exp(peak.log_scales[coordinates])
        # Where a value has several coordinates, the fit is too narrow for most of them.
        if peak.bound > -np.inf and (widths.min() if is_elementwise else widths.max()) < _PINNED:
            # Each step of a loop also moves the later ones, so it is nudged alone.
            steps = (
                zip(coordinates, columns, strict=True) if is_in_loop else [(coordinates, columns)]
            )
            nudged = np.reshape([point_at(some)[own] for some, own in steps], columns.shape)
            point = point_at()
            slope = (nudged - point[columns]) / _NUDGE
            pilots[name] = Pilot(peak.mean[coordinates], widths, point[columns], slope, point)
    return pilots


def centred(law: Law, pilot: Pilot) -> Law:
    """A stand-in for a law that has `to_normal`."""
    to_normal: Any = law.to_normal
    is_pinned = pilot.width < _LOOSE
    left = pilot.width.clip(max=_LOOSE) ** 2
    # Where the pilot's value lies in the present prior, and how much narrower that prior is.
    place, shrinkage = jax.jvp(to_normal, (pilot.value,), (pilot.slope,))
    precision = 1 - left + left * shrinkage**2
    shift = ((1 - left) * place + left * pilot.mean * shrinkage) / precision
    scale = jnp.sqrt(shrinkage**2 / precision + _MOST_NARROWING**-2)
    shift -= scale * pilot.mean
    is_moved = is_pinned & (shrinkage != 0) & jnp.isfinite(shift)

    def log_ratio(z: Array) -> Array:
        stretched = (z - shift) / (scale * _TAIL)
        new = _TAIL * jnp.arcsinh(stretched)
        return (new**2 - z**2 + jnp.log1p(stretched**2)) / 2 + jnp.log(scale)

    def log_weight(x: Array) -> Array:
        own = law.log_weight(x).sum() if law.log_weight else 0.0
        return own + jnp.where(is_moved, log_ratio(to_normal(x)), 0.0).sum()

    def from_normal(new: Array) -> Array:
        z = jnp.where(is_moved, shift + scale * _TAIL * jnp.sinh(new / _TAIL), new)
        return law.from_normal(z)

    return Law(from_normal, log_weight, law.normal_shape)
