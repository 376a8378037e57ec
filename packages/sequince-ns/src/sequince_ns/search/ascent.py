"""From one point to the smooth peak above it, in a few hundred calls.

This is BFGS on the log posterior, kept as a basis of conjugate directions. Central differences
along them give the slope, and also the curvature by which each is scaled (Coope, 1987). The steps
are about as wide as the peak, so neither units nor the ripple of a numerical solver matter.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from sequince import weights
from sequince.arrays.types import HostArray
from sequince.model.transforms import LOG_ROOT_TWO_PI
from sequince_ns.likelihood import Likelihood, Sample, Weighted, joined
from sequince_ns.search.climbing import stretch, tempered, widths_and_slopes

_LENGTHS = np.array([0.15, 0.45, 1.0, 2.2])
"""The parts of a quasi-Newton step that are tried at once."""
_SMALL_GAIN = 0.1
"""In nats."""
_MOST_STEPS = 200
_MOST_LOOKS, _MUCH_WIDER = 8, 6.0
_DEGREES_OF_FREEDOM = 8
_MOST_BATCHES, _ESS_EACH = 10, 15
"""Sampling ends sooner, at this effective size for each parameter."""


_EDGE, _SPAN = 0.02, math.sqrt(12)


@dataclass(frozen=True)
class _Straight:
    """The posterior in coordinates where a straight ridge is straight, as it is not in z.

    A uniform parameter is measured in its standard deviations, and near its ends by a logarithm.
    """

    likelihood: Likelihood

    def of(self, normal: HostArray) -> HostArray:
        inset = _EDGE * np.log(np.expm1(special.ndtr(-np.abs(normal)) / _EDGE) + 1e-300)
        return np.where(self._is_flat, np.sign(normal) * _SPAN * (0.5 - inset), normal)

    def at(self, points: HostArray) -> tuple[Sample, HostArray]:
        """The points in z, and their log posteriors here. The prior's far tails are left out."""
        inset = np.maximum((0.5 - np.abs(points) / _SPAN) / _EDGE, -600)
        tail, log_slopes = _EDGE * np.logaddexp(0, inset), special.log_expit(inset)
        normal = np.where(self._is_flat, -np.sign(points) * special.ndtri(tail), points)
        log_priors = np.where(
            self._is_flat, log_slopes - math.log(_SPAN), -(points**2) / 2 - LOG_ROOT_TWO_PI
        )
        values = np.full(len(points), -math.inf)
        is_near = (np.abs(normal) < np.maximum(np.median(np.abs(normal), axis=0) + 2, 7)).all(
            axis=1
        )
        values[is_near] = self.likelihood(normal[is_near])
        return Sample(normal, values), values + log_priors.sum(axis=1)

    def heights(self, points: HostArray) -> HostArray:
        """What an ascent maximises. A uniform prior also pulls, as a normal of its width would.

        A parameter that the data say nothing of would otherwise stay where it began, and an end of
        its range nearby would pass for the side of a narrow peak.
        """
        return self.at(points)[1] - points**2 @ self._is_flat / 2

    @property
    def _is_flat(self) -> HostArray:
        prior = self.likelihood.prior
        return np.isin(np.arange(prior.ndim), prior.flat_columns)


class Summit(NamedTuple):
    """The end of an ascent. The point and the basis are in the coordinates of `_Straight`."""

    point: HostArray
    basis: HostArray
    height: float
    sample: Sample
    noise: float
    log_mass: float
    """A rough value, to compare summits by."""

    def holds(self, point: HostArray, height: float) -> bool:
        whitened = np.linalg.solve(self.basis, point - self.point)
        return bool(
            height < self.height + 1 + 2 * self.noise and whitened @ whitened < 4 + len(point)
        )


def calls_to_sample(ndim: int) -> int:
    """The fewest that `sample_around` needs."""
    return _batch_size(ndim) + ndim * (ndim + 1)


def _batch_size(ndim: int) -> int:
    return 40 + 12 * ndim


def ascend(
    likelihood: Likelihood, lead: Sample, noise: float, known: Sequence[Summit] = ()
) -> Summit:
    """The peak above `lead`, which may be one of `known`. It stops in time to sample there."""
    ndim = lead.points.shape[1]
    likelihood.require_calls(calls_to_sample(ndim) + 10 * ndim)
    posterior, widths = _Straight(likelihood), widths_and_slopes(likelihood, lead)[0]
    point = posterior.of(lead.points)[0]
    height = max(posterior.heights(point[None])[0], -1e300)
    basis = np.diag(posterior.of(lead.points + widths)[0] - point)
    step, earlier, failures = np.zeros(ndim), np.zeros(ndim), 0

    def heights(offsets: HostArray) -> HostArray:
        """Rises of the log posterior, at offsets in the basis."""
        return posterior.heights(point + offsets @ basis.T) - height

    for _ in range(_MOST_STEPS):
        if likelihood.calls_left <= calls_to_sample(ndim) + 2 * ndim + 3 * len(_LENGTHS):
            break
        # Far from the peak the values are huge, and a short step would be lost in their errors.
        width = min(0.15 + _reach(noise) + 1e-3 * np.linalg.norm(earlier), 1e6)
        slopes, bends = _differences(heights(width * _both_ways(np.eye(ndim))), width)
        # The prior alone bends by one over a unit length.
        scales = np.minimum(np.clip(bends, 1e-2, 1e2) ** -0.5, 1 / np.linalg.norm(basis, axis=0))
        basis, slopes, earlier, step = (
            basis * scales,
            slopes * scales,
            earlier * scales,
            step / scales,
        )
        if (bend := step @ (earlier - slopes)) > 1e-6 * (step @ step):
            change = step / math.sqrt(bend * (step @ step)) - (earlier - slopes) / bend
            basis, slopes = (
                basis + np.outer(basis @ step, change),
                slopes + change * (step @ slopes),
            )
        step, gain = slopes / max(np.abs(basis @ slopes).max(), 1), 0.0
        for shrink in (1, 0.03, 1e-3):
            if (rises := heights(np.outer(shrink * _LENGTHS, step))).max() > 0:
                step, gain = step * shrink * _LENGTHS[rises.argmax()], rises.max()
                break
        step = step * (gain > 0)
        point, height, earlier = point + basis @ step, height + gain, slopes
        failures = failures + 1 if gain < _SMALL_GAIN else 0
        for summit in known:
            if summit.holds(point, height):
                return summit
        if failures == 2:
            break
    top, (log_posterior,) = posterior.at(point[None])
    log_mass = max(log_posterior, -1e300) + np.linalg.slogdet(basis).logabsdet
    return Summit(point, basis, height, top, noise, float(log_mass))


def _reach(noise: float) -> float:
    """The step, in widths of the peak, over which its bend stands out from the noise."""
    return 3 * math.sqrt(noise)


def _both_ways(offsets: HostArray) -> HostArray:
    return np.concatenate([offsets, -offsets])


def _differences(rises: HostArray, width: float) -> tuple[HostArray, HostArray]:
    """Slopes and sizes of curvature. An edge of the support counts as a sharp bend."""
    ahead, behind = np.split(np.maximum(rises, -1e100), 2)
    is_inside = np.minimum(ahead, behind) > -1e100
    inwards = np.sign(ahead - behind) * np.maximum(np.maximum(ahead, behind), 0)
    slopes = np.where(is_inside, (ahead - behind) / 2, inwards) / width
    return slopes, np.where(is_inside, np.abs(ahead + behind) / width**2, 4.0)


def _curvature(heights: Callable[[HostArray], HostArray], ndim: int) -> HostArray:
    """The change of basis that makes the curvature the identity."""
    first, second = np.triu_indices(ndim)
    offsets = (np.eye(ndim)[first] + np.eye(ndim)[second]) / 2
    rises = heights(_both_ways(offsets))
    _, bends = _differences(rises, 1.0)
    own, is_inside = bends[first == second], np.isfinite(rises).reshape(2, -1).all(axis=0)
    hessian = np.zeros((ndim, ndim))
    hessian[second, first] = (2 * bends - (own[first] + own[second]) / 2) * is_inside
    np.fill_diagonal(hessian, own)
    values, vectors = np.linalg.eigh(hessian)
    return vectors * np.clip(np.abs(values), 0.02, 1e4) ** -0.5


def _shape(posterior: _Straight, summit: Summit) -> tuple[HostArray, float]:
    """A root of the peak's covariance, no wider than the prior; and the log of its determinant."""

    def heights(offsets: HostArray) -> HostArray:
        return posterior.heights(summit.point + offsets @ basis.T) - summit.height

    factor, ndim = summit.basis, len(summit.point)
    # An ascent stops on reaching a level ridge. Its length takes several looks, each wider.
    for _ in range(_MOST_LOOKS):
        basis = factor * (1 + _reach(summit.noise))
        axes, lengths, _ = np.linalg.svd(basis @ _curvature(heights, ndim))
        lengths = np.minimum(lengths, 1.0)
        factor = axes * lengths
        is_wider = np.linalg.norm(basis.T @ axes / lengths, -2) < 1 / _MUCH_WIDER
        if not is_wider or posterior.likelihood.calls_left < calls_to_sample(ndim):
            break
    return factor, float(np.log(lengths).sum())


def sample_around(
    likelihood: Likelihood, summit: Summit, rng: np.random.Generator
) -> list[Weighted]:
    """Draws from a Student-t with the peak's curvature, weighted towards the posterior.

    The mass may lie off the peak, or beyond a step, so each batch moves the next, as in `climbing`.
    """
    posterior, point, ndim = _Straight(likelihood), summit.point, len(summit.point)
    size, (factor, log_volume) = _batch_size(ndim), _shape(posterior, summit)
    standard = stats.multivariate_t(shape=np.eye(ndim), df=_DEGREES_OF_FREEDOM)
    batches: list[Weighted] = []
    ess = 0.0
    for _ in range(_MOST_BATCHES):
        noise = standard.rvs(size, random_state=rng).reshape(size, -1)
        draws, heights = posterior.at(point + noise @ factor.T)
        log_weights = heights + log_volume - standard.logpdf(noise)
        if not (kept := log_weights > -math.inf).any():
            break
        shares, (power,) = tempered(log_weights[None])
        log_mass = float(weights.logsumexp(log_weights)) - math.log(size)
        if batches and log_mass > batches[-1].log_mass + 1.5:
            batches, ess = [], 0.0
        added = power / (shares[0] @ shares[0])
        batches.append(Weighted(draws.take(kept), added * shares[0, kept], log_mass))
        if (ess := ess + added) > _ESS_EACH * ndim or likelihood.calls_left < size:
            break
        change = stretch(noise[None], shares)[0]
        point, factor = point + shares[0] @ noise @ factor.T, factor @ change
        log_volume += np.log(np.diag(change)).sum()
    if not batches:
        return []
    samples, parts, log_masses = zip(*batches, strict=True)
    return [Weighted(joined(*samples), np.concatenate(parts) / ess, float(np.median(log_masses)))]
