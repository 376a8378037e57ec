"""A seeded generator of evidence problems with exact answers, in random sizes and units.

The constants of `sample` were chosen on seeds below 1,000, and seeds from 1,000 are for reporting.
Nothing here imports our packages, because the peers' environments load this file too.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats


@dataclass(frozen=True)
class Problem:
    family: str
    batch: Callable[[Any], Any]
    prior: list[Any]
    log_evidence: float

    @property
    def ndim(self):
        return len(self.prior)

    def from_cube(self, cube):
        """For the peers. SciPy's own quantile functions would take most of their time."""
        is_normal, locations, scales = self._columns
        return locations + scales * np.where(is_normal, special.ndtri(cube), cube)

    @cached_property
    def _columns(self):
        assert {each.dist.name for each in self.prior} <= {"norm", "uniform"}
        rows = [(each.dist.name == "norm", *(each.args or (0, 1))) for each in self.prior]
        return [np.array(column) for column in zip(*rows, strict=True)]

    def log_likelihood(self, x):
        """Of one point or of a batch."""
        return self.batch(np.atleast_2d(x)).reshape(np.shape(x)[:-1])


def log_normal(x, sd):
    return -0.5 * (x / sd) ** 2 - np.log(sd) - 0.5 * math.log(2 * math.pi)


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def log_mean(function, low, high, count):
    """The log of the mean of exp(function) over an interval, by the midpoint rule."""
    grid = low + (high - low) * (np.arange(count) + 0.5) / count
    values = [function(part) for part in np.array_split(grid, count // 2000 + 1)]
    return float(special.logsumexp(np.concatenate(values))) - math.log(count)


def tone(rng, cells=None, strength=None):
    """A frequency and two amplitudes, from unevenly spaced readings. The noise may hide it."""
    size, cells = rng.integers(30, 100), cells or log_uniform(rng, 100, 10_000)
    times, width = rng.uniform(-0.5, 0.5, size) + rng.uniform(-0.3, 0.3), log_uniform(rng, 0.5, 3)
    amplitude = (strength or rng.uniform(3, 12)) * math.sqrt(2 / size)
    phases = 2 * math.pi * (rng.uniform(0, cells) * times + rng.random())
    data = amplitude * np.sin(phases) + rng.normal(size=size)

    def basis(frequencies):
        angles = 2 * math.pi * np.outer(frequencies, times)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def batch(x):
        return -0.5 * ((data - (x[:, None, 1:] @ basis(x[:, 0]))[:, 0]) ** 2).sum(axis=1)

    def given_frequency(frequencies):
        design = width * basis(frequencies)
        precision, seen = np.eye(2) + design @ design.mT, design @ data
        explained = (seen * np.linalg.solve(precision, seen[..., None])[..., 0]).sum(axis=1)
        return 0.5 * (explained - data @ data - np.linalg.slogdet(precision)[1])

    prior = [stats.uniform(0, cells), stats.norm(0, width), stats.norm(0, width)]
    return Problem("tone", batch, prior, log_mean(given_frequency, 0, cells, int(25 * cells)))


def line(rng):
    """The place and height of a faint line in a noisy spectrum, over a flat continuum."""
    size, width = rng.integers(100, 500), rng.uniform(1, 3)

    def profile(places):
        return np.exp(-0.5 * np.minimum(((np.arange(size) - places[:, None]) / width) ** 2, 100))

    height = rng.uniform(2, 8) / math.sqrt(width * math.sqrt(math.pi))
    data = 0.3 + height * profile(rng.uniform(0, size, 1))[0] + rng.normal(size=size)

    def batch(x):
        return -0.5 * ((data - x[:, 1:2] * profile(x[:, 0]) - x[:, 2:]) ** 2).sum(axis=1)

    def given_place(places):
        design = np.stack([3 * profile(places), np.ones((len(places), size))], axis=1)
        precision, seen = np.eye(2) + design @ design.mT, design @ data
        explained = (seen * np.linalg.solve(precision, seen[..., None])[..., 0]).sum(axis=1)
        return 0.5 * (explained - data @ data - np.linalg.slogdet(precision)[1])

    prior = [stats.uniform(0, size), stats.norm(0, 3), stats.norm()]
    return Problem("line", batch, prior, log_mean(given_place, 0, size, 20 * size))


def mixture(rng):
    """The means of a normal mixture, and maybe its weights. The labels can be in any order."""
    count, has_weights = rng.integers(2, 5), rng.random() < 0.5
    size, spread = {2: 15, 3: 10, 4: 8}[count], log_uniform(rng, 3, 30)
    data = rng.normal(0, spread, count)[np.arange(size) % count] + rng.normal(size=size)

    def batch(x):
        shares = x[:, count:] if has_weights else np.ones_like(x)
        log_shares = np.log(shares / shares.sum(axis=1, keepdims=True))
        terms = log_shares[:, :, None] + log_normal(data - x[:, :count, None], 1.0)
        return np.logaddexp.reduce(terms, axis=1).sum(axis=1)

    # Given which component each reading belongs to, the means and the weights integrate exactly.
    labels = np.array(list(itertools.product(range(count), repeat=size)))
    members = labels[:, None, :] == np.arange(count)[:, None]
    sizes, sums = members.sum(axis=2), members @ data
    inflation = 1 + sizes * spread**2
    terms = 0.5 * ((spread * sums) ** 2 / inflation - np.log(inflation)).sum(axis=1)
    if has_weights:
        terms += (
            special.gammaln(1 + sizes).sum(axis=1) + math.lgamma(count) - math.lgamma(count + size)
        )
    else:
        terms -= size * math.log(count)
    prior = [stats.norm(0, spread)] * count + [stats.expon()] * count * has_weights
    return Problem("mixture", batch, prior, special.logsumexp(terms) + log_normal(data, 1.0).sum())


def ridge(rng, product=None, error=None):
    """Only the product of two parameters is measured. The ridge is thinnest at its tips."""
    product, extra = product or log_uniform(rng, 0.02, 0.5), rng.integers(0, 4)
    sd = product * (error or log_uniform(rng, 0.01, 0.1))

    def batch(x):
        return log_normal(x[:, 0] * x[:, 1] - product, sd) + log_normal(x[:, 2:], 0.2).sum(axis=1)

    # The product of two standard uniform variables has the density -log p.
    low, high = product - 8 * sd, product + 8 * sd
    exact = log_mean(lambda p: log_normal(p - product, sd) + np.log(-np.log(p)), low, high, 2000)
    exact += math.log(high - low) + extra * log_normal(0.0, math.hypot(1, 0.2))
    return Problem("ridge", batch, [stats.uniform()] * 2 + [stats.norm()] * extra, exact)


def bend(rng):
    """Each later parameter follows its own parabola of the first."""
    extra = rng.integers(1, 6)
    curves, sds = rng.normal(0, 0.7, extra), np.exp(rng.uniform(-4, -1, extra))

    def batch(x):
        return log_normal(x[:, 1:] - curves * (x[:, :1] ** 2 - 1), sds).sum(axis=1)

    def given_first(first):
        centres = curves * (first[:, None] ** 2 - 1)
        return log_normal(first, 1.0) + log_normal(centres, np.hypot(2, sds)).sum(axis=1)

    exact = log_mean(given_first, -8, 8, 4000) + math.log(16)
    return Problem("bend", batch, [stats.norm()] + [stats.norm(0, 2)] * extra, exact)


def funnel(rng):
    """Random effects, centred, with an unknown log spread."""
    size, least = rng.integers(3, 10), rng.uniform(-3, -1)
    data = rng.normal(0, math.hypot(1, log_uniform(rng, 0.2, 2)), size)

    def batch(x):
        return (log_normal(x[:, 1:], np.exp(x[:, :1])) + log_normal(x[:, 1:] - data, 1.0)).sum(
            axis=1
        )

    def given_spread(log_spreads):
        return log_normal(data, np.hypot(1, np.exp(log_spreads))[:, None]).sum(axis=1)

    # The effects' box is so wide that the integral over them is that over all space.
    prior = [stats.uniform(least, 2 - least)] + [stats.uniform(-20, 40)] * size
    return Problem(
        "funnel", batch, prior, log_mean(given_spread, least, 2, 2000) - size * math.log(40)
    )


def edge(rng):
    """A normal peak that the sides of the prior cut off, or that lies beyond them."""
    ndim = rng.integers(1, 9)
    sds = np.exp(rng.uniform(-6, -1, ndim))
    insides = sds * rng.uniform(-3, 2, ndim)
    centres = np.where(rng.random(ndim) < 0.5, insides, 1 - insides)
    exact = np.log(special.ndtr(insides / sds) - special.ndtr((insides - 1) / sds)).sum()
    return Problem(
        "edge", lambda x: log_normal(x - centres, sds).sum(axis=1), [stats.uniform()] * ndim, exact
    )


def modes(rng):
    """Separate normal peaks, each with its own mass, widths and axes."""
    return _peaks(rng, rng.integers(2, 7), rng.integers(2, 6), log_uniform(rng, 0.02, 0.2), 0)


def outlying_modes(rng):
    """More of them, and those far out in the prior are so much higher that they weigh as much."""
    return _peaks(rng, rng.integers(4, 8), rng.integers(4, 10), 0.03, 1)


def _peaks(rng, ndim, count, width, levelling):
    peaks = []
    for _ in range(count):
        axes = (
            stats.ortho_group.rvs(ndim, random_state=rng) * width * np.exp(rng.normal(0, 0.4, ndim))
        )
        peaks.append((rng.normal(0, 0.8, ndim), axes @ axes.T))
    densities = [stats.multivariate_normal(*peak) for peak in peaks]
    overlaps = np.array(
        [stats.multivariate_normal.logpdf(mean, cov=np.eye(ndim) + cov) for mean, cov in peaks]
    )
    log_masses = rng.normal(size=count) - levelling * overlaps

    def batch(x):
        terms = [np.atleast_1d(density.logpdf(x)) for density in densities]
        return np.logaddexp.reduce(log_masses[:, None] + terms)

    return Problem("modes", batch, [stats.norm()] * ndim, special.logsumexp(log_masses + overlaps))


def narrow_mode(rng, ndim=None):
    """Half of the mass is in a peak 10 to 50 times narrower than the other, and far from it."""
    ndim = ndim or rng.integers(2, 5)
    sds, centres = 0.05 / np.array([1, 100 ** (1 / ndim) * 5]), rng.normal(0, 0.02, (2, ndim))
    centres += [[0.38], [0.66]]

    def batch(x):
        return np.logaddexp(*(log_normal(x - centres[k], sds[k]).sum(axis=1) for k in (0, 1)))

    return Problem("narrow mode", batch, [stats.uniform()] * ndim, math.log(2))


def in_other_units(problem, rng):
    """With the parameters shuffled, shifted and scaled, and a constant added to the likelihood."""
    order, offset = rng.permutation(problem.ndim), rng.normal(0, 1000)
    units = 10 ** rng.uniform(-8, 8, problem.ndim)
    origins = units * rng.normal(0, 100, problem.ndim)
    prior = []
    for column, origin, unit in zip(order, origins, units, strict=True):
        old = problem.prior[column]
        location, scale = (*old.args, 0, 1)[:2]
        prior.append(old.dist(origin + unit * location, unit * scale))

    def batch(x):
        return problem.batch(np.maximum((x - origins) / units, lows)[:, np.argsort(order)]) + offset

    # Rounding must not take a parameter back past the edge of its old prior.
    lows = np.array([problem.prior[column].support()[0] for column in order]) + 1e-300
    return replace(problem, batch=batch, prior=prior, log_evidence=problem.log_evidence + offset)


FAMILIES = (tone, line, mixture, ridge, bend, funnel, edge, modes)


RUGGED_PROBLEMS = {
    "faint-tone": lambda xp: tone(np.random.default_rng(1000), cells=10_000, strength=6.5),
    "strong-tone": lambda xp: tone(np.random.default_rng(1001), cells=10_000, strength=20),
    "narrow-mode-2": lambda xp: narrow_mode(np.random.default_rng(1002), 2),
    "narrow-mode-4": lambda xp: narrow_mode(np.random.default_rng(1003), 4),
}


def generate(seed):
    rng = np.random.default_rng([seed, 2])
    return in_other_units(FAMILIES[seed % len(FAMILIES)](rng), rng)
