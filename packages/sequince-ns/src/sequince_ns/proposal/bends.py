"""Coordinates that straighten the thin curved ridge of a hierarchical model with precise data.

Given a few coordinates, the drivers, the others are nearly normal. Their mean and their Cholesky
factor are found by Laplace's method at some values of the drivers, and polynomials join those up.
Any polynomials give a bijection with a known volume, so a poor fit costs only efficiency.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sequince.arrays.types import Array, HostArray
from sequince.model.transforms import Bijection, Transform
from sequince.proposals.mean_field import LogPosterior, Peak
from sequince_ns.proposal.bijections import host_bijection
from sequince_ns.proposal.laplace import Conditional, Laplace, find_drivers

REACH = 5.0
"""The bend stops changing this many standard deviations out in the drivers."""
_HIGHEST_DEGREE, _MOST_TERMS, _MOST_COEFFICIENTS = 14, 60, 2e7
_MOST_MOVES, _MOST_WIDENING = 20, 8.0


@dataclass(frozen=True, eq=False)
class Bend(Transform):
    """The drivers are `centre + root @ u`, and the others `mean + lower @ (scales * v)`.

    A straight point has v in the others' columns, and w in the drivers'. Then u is
    `w + skews * (hypot(w, 3) - 5)`, which moves the middle and leaves ±4 in place. The mean, the
    log scales and the unit triangle `lower` are polynomials of u, with a row for each term.
    """

    is_driver: HostArray
    centre: HostArray
    root: HostArray
    powers: HostArray
    means: HostArray
    log_scales: HostArray
    lowers: HostArray
    skews: HostArray

    def fit(self, particles: Array, weights: Array) -> Bijection:
        return host_bijection(self.straightened, lambda straight: self.bent(straight)[:2])

    def conditional(self, drivers: HostArray) -> tuple[HostArray, HostArray]:
        """The mean and the Cholesky factor of the others, at one value of the drivers."""
        terms = monomials(np.linalg.solve(self.root, drivers - self.centre), self.powers)
        factor = np.tensordot(terms, self.lowers, 1) * np.exp(terms @ self.log_scales)
        return terms @ self.means, factor

    @np.errstate(all="ignore")
    def bent(
        self, straight: HostArray
    ) -> tuple[HostArray, HostArray, Callable[[HostArray], HostArray]]:
        """The points, the log volume at each, and the map from their gradients to `straight`'s."""
        w, size = straight[:, self.is_driver], self.means.shape[1]
        knee = np.hypot(w, 3)
        u, stretch = w + self.skews * (knee - 5), 1 + self.skews * w / knee
        terms = monomials(u, self.powers)
        log_scales = terms @ self.log_scales
        scales, stacked = np.exp(log_scales), self.lowers.reshape(-1, size)
        scaled = scales * straight[:, ~self.is_driver]
        by_term = (scaled @ stacked.T).reshape(len(u), -1, size) + self.means
        points = np.empty_like(straight)
        points[:, self.is_driver] = self.centre + u @ self.root.T
        points[:, ~self.is_driver] = (terms[:, None] @ by_term)[:, 0]

        def pull_back(slopes: HostArray) -> HostArray:
            others, pulled = slopes[:, ~self.is_driver], np.empty_like(slopes)
            of_scaled = (terms[:, :, None] * others[:, None]).reshape(len(u), -1) @ stacked
            of_terms = np.vecdot(by_term, others[:, None])
            of_terms += (of_scaled * scaled + 1) @ self.log_scales.T
            lowered = np.maximum(self.powers - np.eye(u.shape[1], dtype=int)[:, None], 0)
            rates = np.stack([monomials(u, each) for each in lowered], axis=1) * self.powers.T
            of_u = np.vecdot(rates, of_terms[:, None]) * (np.abs(u) < REACH)
            of_u += slopes[:, self.is_driver] @ self.root
            pulled[:, self.is_driver] = of_u * stretch + 9 * self.skews / (knee**3 * stretch)
            pulled[:, ~self.is_driver] = of_scaled * scales
            return pulled

        log_volumes = log_scales.sum(axis=1) + np.log(stretch).sum(axis=1)
        return points, log_volumes + np.linalg.slogdet(self.root)[1], pull_back

    @np.errstate(all="ignore")
    def straightened(self, points: HostArray) -> tuple[HostArray, HostArray]:
        """The inverse of `bent`, and the same log volumes."""
        straight = np.empty_like(points)
        drivers, others = points[:, self.is_driver], points[:, ~self.is_driver]
        u = np.linalg.solve(self.root, (drivers - self.centre).T).T
        shifted, left, terms = u + 5 * self.skews, 1 - self.skews**2, monomials(u, self.powers)
        straight[:, self.is_driver] = (shifted - self.skews * np.sqrt(shifted**2 + 9 * left)) / left
        scaled = others - terms @ self.means
        for column in range(1, scaled.shape[1]):
            row = terms @ self.lowers[:, column, :column]
            scaled[:, column] -= np.vecdot(row, scaled[:, :column])
        straight[:, ~self.is_driver] = scaled * np.exp(-terms @ self.log_scales)
        return straight, self.bent(straight)[1]

    def of_straight(self, log_posterior: LogPosterior) -> LogPosterior:
        @np.errstate(all="ignore")
        def straight_log_posterior(straight: HostArray) -> tuple[HostArray, HostArray]:
            points, log_volumes, pull_back = self.bent(straight)
            values, slopes = log_posterior(points)
            values, slopes = values + log_volumes, pull_back(slopes)
            is_sane = np.isfinite(values + slopes.sum(axis=1))
            return np.where(is_sane, values, -math.inf), np.where(is_sane[:, None], slopes, 0)

        return straight_log_posterior


def monomials(u: HostArray, powers: HostArray) -> HostArray:
    """Shape (..., driver) to shape (..., term)."""
    ladder = np.polynomial.polynomial.polyvander(np.clip(u, -REACH, REACH), powers.max())
    return ladder[..., np.arange(powers.shape[1]), powers].prod(axis=-1)


@np.errstate(all="ignore")
def fit_bend(
    log_posterior: LogPosterior, peak: Peak, rng: np.random.Generator, suspects: Sequence[int] = ()
) -> Bend | None:
    """None if no few coordinates explain why the posterior is not normal."""
    if not (found := find_drivers(log_posterior, peak, suspects, rng)):
        return None
    given, middle = found
    centre, root = peak.mean[given.is_driver], np.diag(np.exp(peak.log_scales[given.is_driver]))
    means, log_scales, lowers, _ = (each[None] for each in _parts(middle))
    powers = _powers(len(centre), 0)
    bend = Bend(given.is_driver, centre, root, powers, means, log_scales, lowers, 0 * centre)
    # Newton's method on the drivers' marginal density, which may be far wider than the peak.
    for _ in range(_MOST_MOVES):
        if not (refitted := _refit(given, bend, centre, root, 2, 1.0, rng)):
            return None
        bend, log_marginal = refitted
        step, widening = _newton_step(log_marginal, bend.powers, root)
        for drivers in centre + np.outer(0.4 ** np.arange(4), root @ step):
            fit = given.laplace(drivers, *bend.conditional(drivers))
            if fit and fit.log_mass > middle.log_mass:
                centre, middle = drivers, fit
                break
        root = root @ widening
        if step @ step < 1 and np.abs(np.log2(np.linalg.svdvals(widening))).max() < 1:
            break
    root = np.linalg.cholesky(root @ root.T)
    low, high = np.array(
        [[_extent(given, bend, centre, middle, axis) for axis in side * root.T] for side in (-1, 1)]
    )
    centre, root = centre + root @ (high - low) / 2, root * (high + low) / 8
    bend = replace(bend, skews=np.clip(2 * (high - low) / (high + low), -0.8, 0.8))
    most = min(_MOST_TERMS, _MOST_COEFFICIENTS / middle.factor.size)
    degrees = (n for n in range(_HIGHEST_DEGREE, 2, -1) if math.comb(n + len(centre), n) <= most)
    refitted = _refit(given, bend, centre, root, next(degrees, 2), 0.9 * REACH, rng)
    return refitted[0] if refitted else None


def _extent(
    given: Conditional, bend: Bend, centre: HostArray, middle: Laplace, axis: HostArray
) -> float:
    """How far along `axis` the drivers' density has fallen as a normal one has at 4."""
    lengths, depths, fit = [0.0], [0.0], middle
    for length in 2 * 1.5 ** np.arange(8):
        drivers = centre + length * axis
        further = _laplace(given, bend, drivers, [fit])
        lengths.append(length)
        fit = further or fit
        depths.append(math.sqrt(2 * max(middle.log_mass - fit.log_mass, 0)) if further else 4)
        if depths[-1] >= 4:
            break
    return float(np.interp(4, depths[-2:], lengths[-2:]))


def _laplace(
    given: Conditional, bend: Bend, drivers: HostArray, near: list[Laplace]
) -> Laplace | None:
    """From the bend's guess or from a fit nearby, since far out a polynomial runs away."""
    modes, factors = zip(bend.conditional(drivers), *(fit[:2] for fit in near), strict=True)
    best = int(np.argmax(given.at(drivers, np.array(modes))[0]))
    return given.laplace(drivers, modes[best], factors[best])


def _powers(count: int, degree: int) -> HostArray:
    """Shape (term, driver). For a quadratic: the constant, the slopes, then an upper triangle."""
    choices = itertools.combinations_with_replacement(range(count + 1), degree)
    return np.array([np.bincount(np.array(each, int), minlength=count + 1)[1:] for each in choices])


def _parts(fit: Laplace) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    scales = np.diag(fit.factor)
    return fit.mode, np.log(scales), fit.factor / scales, np.array(fit.log_mass)


def _refit(
    given: Conditional,
    old: Bend,
    centre: HostArray,
    root: HostArray,
    degree: int,
    radius: float,
    rng: np.random.Generator,
) -> tuple[Bend, HostArray] | None:
    """A bend for drivers within `radius`, and the coefficients of their log marginal density."""
    powers = _powers(len(centre), degree)
    directions = rng.standard_normal((len(powers), len(centre)))
    lengths = radius * np.sin(np.linspace(0, math.pi / 2, len(powers) + 1)[1:])
    design = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    design = np.vstack([design, -design])
    rows: list[int] = []
    fits: list[Laplace] = []
    for row, drivers in enumerate(centre + design @ root.T):
        nearest = np.argsort(np.linalg.norm(design[rows] - design[row], axis=1))[:1]
        if fit := _laplace(given, old, drivers, [fits[each] for each in nearest]):
            rows.append(row)
            fits.append(fit)
        elif row - len(rows) >= len(design) // 4:
            return None
    sizes = radius ** powers.sum(axis=1)
    solver = np.linalg.pinv(monomials(design[rows], powers) / sizes) / sizes[:, None]
    means, log_scales, lowers, log_marginal = (
        np.tensordot(solver, each, 1) for each in zip(*map(_parts, fits), strict=True)
    )
    bend = Bend(old.is_driver, centre, root, powers, means, log_scales, lowers, old.skews)
    return bend, log_marginal


def _newton_step(
    quadratic: HostArray, powers: HostArray, root: HostArray
) -> tuple[HostArray, HostArray]:
    """Towards the mean and the root of the normal distribution that has this log density."""
    count = powers.shape[1]
    curvature = np.zeros((count, count))
    curvature[np.triu_indices(count)] = -quadratic[count + 1 :]
    sizes, axes = np.linalg.eigh(curvature + curvature.T)
    priors = np.square(root @ axes).sum(axis=0)
    widening = axes / np.sqrt(np.maximum(sizes, np.maximum(priors, _MOST_WIDENING**-2)))
    pull = quadratic[1 : count + 1] @ widening
    return widening @ pull / max(np.linalg.norm(pull) / 3, 1), widening
