"""Evidence problems with known answers. Each has a uniform prior on a box.

Likelihoods take one point or a batch, and are written for any NumPy-like module `xp`. Nothing here
imports our packages, because the peers' environments load this file too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Problem:
    ndim: int
    low: float
    high: float
    log_likelihood: Callable[[Any], Any]
    log_evidence: float
    xp: Any

    def log_prior(self, x: Any) -> Any:
        inside = self.xp.all((x >= self.low) & (x <= self.high), axis=-1)
        return self.xp.where(inside, -self.ndim * math.log(self.high - self.low), -math.inf)

    def draw(self, seed: int, count: int) -> Any:
        rng = np.random.default_rng([seed, 1])
        return self.xp.asarray(rng.uniform(self.low, self.high, (count, self.ndim)))


def gaussian(ndim: int, xp: Any = np) -> Problem:
    lags = np.abs(np.subtract.outer(np.arange(ndim), np.arange(ndim)))
    factor = np.linalg.cholesky(0.25 * 0.95**lags)
    whiten = xp.asarray(np.linalg.inv(factor).T)
    peak = float(-np.log(np.diag(factor)).sum() - ndim * LOG_ROOT_TWO_PI)

    def log_likelihood(x: Any) -> Any:
        return peak - 0.5 * ((x @ whiten) ** 2).sum(axis=-1)

    return Problem(ndim, -5, 5, log_likelihood, -ndim * math.log(10), xp)


def shells(ndim: int, xp: Any = np) -> Problem:
    def log_likelihood(x: Any) -> Any:
        across = (x[..., 1:] ** 2).sum(axis=-1)
        left, right = (xp.sqrt((x[..., 0] - centre) ** 2 + across) for centre in (-3.5, 3.5))
        both = xp.logaddexp(-50 * (left - 2) ** 2, -50 * (right - 2) ** 2)
        return both + math.log(10) - LOG_ROOT_TWO_PI

    exact = {2: -1.7456, 10: -14.5905, 30: -60.1278}[ndim]
    return Problem(ndim, -6, 6, log_likelihood, exact, xp)


def eggbox(xp: Any = np) -> Problem:
    def log_likelihood(x: Any) -> Any:
        return (2 + xp.cos(x[..., 0] / 2) * xp.cos(x[..., 1] / 2)) ** 5

    return Problem(2, 0, 10 * math.pi, log_likelihood, 235.8559, xp)


def log_gamma(ndim: int, xp: Any = np) -> Problem:
    first_normal = (ndim + 2) // 2

    def skewed(x: Any, centre: float) -> Any:
        scaled = 30 * (x - centre)
        return scaled - xp.exp(scaled)

    def normal(x: Any, centre: float) -> Any:
        return -450 * (x - centre) ** 2 - LOG_ROOT_TWO_PI

    def log_likelihood(x: Any) -> Any:
        return (
            xp.logaddexp(skewed(x[..., 0], 1 / 3), skewed(x[..., 0], 2 / 3))
            + xp.logaddexp(normal(x[..., 1], 1 / 3), normal(x[..., 1], 2 / 3))
            + skewed(x[..., 2:first_normal], 2 / 3).sum(axis=-1)
            + normal(x[..., first_normal:], 2 / 3).sum(axis=-1)
            + (ndim * math.log(30) - math.log(4))
        )

    return Problem(ndim, 0, 1, log_likelihood, 0.0, xp)


def rosenbrock(ndim: int, xp: Any = np) -> Problem:
    def log_likelihood(x: Any) -> Any:
        head, tail = x[..., :-1], x[..., 1:]
        return -(100 * (tail - head**2) ** 2 + (1 - head) ** 2).sum(axis=-1)

    return Problem(ndim, -5, 5, log_likelihood, {2: -5.8041, 10: -43.1084}[ndim], xp)


def funnel(ndim: int, xp: Any = np) -> Problem:
    """Neal's funnel, with x[0] ~ N(0, 1) the log of the others' standard deviation."""

    def log_likelihood(x: Any) -> Any:
        log_scale, squares = x[..., 0], (x[..., 1:] ** 2).sum(axis=-1)
        exponent = log_scale**2 + squares * xp.exp(-2 * log_scale)
        return -0.5 * exponent - (ndim - 1) * log_scale - ndim * LOG_ROOT_TWO_PI

    grid = np.linspace(-8, 8, 4001)
    inside = np.array([math.erf(20 / math.sqrt(2) / math.exp(v)) for v in grid]) ** (ndim - 1)
    mass = np.trapezoid(np.exp(-0.5 * grid**2 - LOG_ROOT_TWO_PI) * inside, grid)
    return Problem(ndim, -20, 20, log_likelihood, math.log(mass) - ndim * math.log(40), xp)


PROBLEMS: dict[str, Callable[..., Problem]] = {
    "gaussian-10": partial(gaussian, 10),
    "gaussian-30": partial(gaussian, 30),
    "shells-2": partial(shells, 2),
    "shells-10": partial(shells, 10),
    "eggbox": eggbox,
    "loggamma-10": partial(log_gamma, 10),
    "rosenbrock-2": partial(rosenbrock, 2),
}
HARDER_PROBLEMS: dict[str, Callable[..., Problem]] = {
    "shells-30": partial(shells, 30),
    "funnel-10": partial(funnel, 10),
    "rosenbrock-10": partial(rosenbrock, 10),
}
