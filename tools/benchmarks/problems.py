"""Evidence problems with known answers. The priors are uniform, all but one on a box.

Likelihoods take one point or a batch, and are written for any NumPy-like module `xp`. Nothing here
imports our packages, because the peers' environments load this file too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Problem:
    ndim: int
    low: Any
    high: Any
    log_likelihood: Callable[[Any], Any]
    log_evidence: float
    xp: Any
    mode_of: Callable[[Any], Any] | None = None
    """Labels each point with its mode, for problems whose `mode_masses` are known."""
    mode_masses: Any = None
    log_likelihood_upper_bound: float | None = None
    from_ball: bool = False
    """Whether the prior is uniform on the unit ball, which only `from_cube` knows about."""

    @property
    def widths(self) -> Any:
        return np.broadcast_to(np.subtract(self.high, self.low), self.ndim)

    def log_prior(self, x: Any) -> Any:
        inside = self.xp.all((x >= self.low) & (x <= self.high), axis=-1)
        return self.xp.where(inside, -float(np.log(self.widths).sum()), -math.inf)

    def from_cube(self, cube: Any) -> Any:
        if not self.from_ball:
            return self.low + (self.high - self.low) * cube
        normal = special.ndtri(cube)
        squares = (normal**2).sum(axis=-1, keepdims=True)
        radius = special.gammainc(self.ndim / 2, squares / 2) ** (1 / self.ndim)
        return normal * (radius / np.sqrt(squares))

    def draw(self, seed: int, count: int) -> Any:
        cube = np.random.default_rng([seed, 1]).random((count, self.ndim))
        return self.xp.asarray(self.from_cube(cube))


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
    return Problem(ndim, -6, 6, log_likelihood, exact, xp, lambda x: 1 * (x[:, 0] > 0), [0.5, 0.5])


def two_modes(ndim: int, distance: float, spreads: tuple[float, float], xp: Any = np) -> Problem:
    """Normal modes of equal mass, on the diagonal of the unit cube."""
    centres = 0.5 + np.array([-0.5, 0.5]) * distance / math.sqrt(ndim)

    def log_likelihood(x: Any) -> Any:
        first, second = (
            -0.5 * (((x - centre) / sd) ** 2).sum(axis=-1) - ndim * (math.log(sd) + LOG_ROOT_TWO_PI)
            for centre, sd in zip(centres, spreads, strict=True)
        )
        return xp.logaddexp(first, second)

    return Problem(ndim, 0, 1, log_likelihood, math.log(2), xp)


def cauchy(ndim: int, xp: Any = np) -> Problem:
    """Independent long tails, whose contours are stars."""

    def log_likelihood(x: Any) -> Any:
        return -xp.log1p(x * x).sum(axis=-1)

    return Problem(ndim, -100, 100, log_likelihood, ndim * math.log(math.atan(100) / 100), xp)


def eggbox(xp: Any = np) -> Problem:
    def log_likelihood(x: Any) -> Any:
        return (2 + xp.cos(x[..., 0] / 2) * xp.cos(x[..., 1] / 2)) ** 5

    def mode_of(x: Any) -> Any:
        return np.rint(x / (2 * math.pi)).astype(int) @ [6, 1]

    # The peaks lie on a chessboard, and those on an edge of the prior are cut in half.
    inside = np.array([0.5, 1, 1, 1, 1, 0.5])
    masses = np.outer(inside, inside) * (np.add.outer(range(6), range(6)) % 2 == 0)
    return Problem(
        2, 0, 10 * math.pi, log_likelihood, 235.8559, xp, mode_of, masses.ravel() / masses.sum()
    )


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

    # The lower of the two skewed modes ends at 0.45, where the upper has 0.15% of its mass left.
    return Problem(
        ndim, 0, 1, log_likelihood, 0.0, xp, lambda x: (x[:, :2] > [0.45, 0.5]) @ [2, 1], [0.25] * 4
    )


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


def spike_and_slab(xp: Any = np) -> Problem:
    def log_likelihood(x: Any) -> Any:
        squares = (x**2).sum(axis=-1)
        slab, spike = (
            math.log(share) - 0.5 * squares / sd**2 - 10 * (math.log(sd) + LOG_ROOT_TWO_PI)
            for share, sd in ((0.1, 0.1), (0.9, 0.01))
        )
        return xp.logaddexp(slab, spike)

    peak = float(log_likelihood(np.zeros(10)))
    return Problem(
        10, -1, 1, log_likelihood, -0.93616, xp, log_likelihood_upper_bound=peak, from_ball=True
    )


def _log_mean_over(log_values: Any, grid: Any) -> float:
    peak = log_values.max()
    return peak + math.log(np.trapezoid(np.exp(log_values - peak), grid) / np.ptp(grid))


def nile(xp: Any = np) -> Problem:
    """One change in the level of the Nile's flow: its position, both levels, and the noise."""
    flow = np.loadtxt(Path(__file__).parents[2] / "docs/examples/nile.csv", delimiter=",")[:, 1]
    times, noises = np.arange(100), np.linspace(50, 300, 501)

    def log_likelihood(x: Any) -> Any:
        levels = xp.where(times < x[..., :1], x[..., 1:2], x[..., 2:3])
        squares = ((flow - levels) ** 2).sum(axis=-1)
        return -0.5 * squares / x[..., 3] ** 2 - 100 * (xp.log(x[..., 3]) + LOG_ROOT_TWO_PI)

    def over_level(part: Any) -> Any:
        spread = noises / math.sqrt(len(part))
        inside = special.ndtr((1500 - part.mean()) / spread) - special.ndtr(
            (500 - part.mean()) / spread
        )
        misfit = len(part) * (0.5 * part.var() / noises**2 + np.log(noises) + LOG_ROOT_TWO_PI)
        return np.log(spread * inside / 1000) + LOG_ROOT_TWO_PI - misfit

    by_change = [over_level(flow[:k]) + over_level(flow[k:]) for k in range(1, 100)]
    exact = _log_mean_over(special.logsumexp(by_change, axis=0), noises) - math.log(99)
    return Problem(
        4, np.array([0, 500, 500, 50]), np.array([99, 1500, 1500, 300]), log_likelihood, exact, xp
    )


def _regression(table: Any, width: float, largest_noise: float, xp: Any) -> Problem:
    """The first column on the others, all standardised: the coefficients, and then the noise."""
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    rows, size = table.shape
    response, design = table[:, 0], np.column_stack([np.ones(rows), table[:, 1:]])

    def log_likelihood(x: Any) -> Any:
        squares = ((response - x[..., :size] @ design.T) ** 2).sum(axis=-1)
        return -0.5 * squares / x[..., size] ** 2 - rows * (xp.log(x[..., size]) + LOG_ROOT_TWO_PI)

    # The box is so wide that the integral over the coefficients is that over all space.
    noises = np.linspace(0.01, largest_noise, 4001)
    residual = np.linalg.lstsq(design, response)[1][0]
    given_noise = -0.5 * residual / noises**2 - (rows - size) * (np.log(noises) + LOG_ROOT_TWO_PI)
    log_volume = -0.5 * np.linalg.slogdet(design.T @ design)[1] - size * math.log(2 * width)
    low, high = np.array([-width] * size + [0.01]), np.array([width] * size + [largest_noise])
    exact = _log_mean_over(given_noise, noises) + log_volume
    return Problem(size + 1, low, high, log_likelihood, exact, xp)


def longley(xp: Any = np) -> Problem:
    """Employment regressed on six nearly collinear predictors."""
    return _regression(
        np.loadtxt(Path(__file__).with_name("longley.csv"), delimiter=","), 20, 0.5, xp
    )


def gdp(xp: Any = np) -> Problem:
    """The quarterly growth of US output, regressed on that of the three quarters before."""
    path = Path(__file__).parents[2] / "docs/examples/us_gdp.csv"
    growth = np.diff(np.log(np.loadtxt(path, delimiter=",")[:, -1]))
    return _regression(np.lib.stride_tricks.sliding_window_view(growth, 4)[:, ::-1], 2, 3, xp)


def schools(xp: Any = np) -> Problem:
    """Rubin's (1981) eight schools, centred: the mean effect, its log spread, and each effect."""
    seen, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])

    def log_normals(offsets: Any, scales: Any, xp: Any) -> Any:
        return (-0.5 * (offsets / scales) ** 2 - xp.log(scales) - LOG_ROOT_TWO_PI).sum(axis=-1)

    def log_likelihood(x: Any) -> Any:
        between = log_normals(x[..., 2:] - x[..., :1], xp.exp(x[..., 1:2]), xp)
        return between + log_normals(x[..., 2:] - seen, errors, xp)

    # The effects' box is so wide that the integral over them is that over all space.
    means, log_spreads = np.linspace(-30, 50, 801), np.linspace(0, 3, 301)
    given_spread = [
        _log_mean_over(log_normals(seen - means[:, None], np.hypot(errors, spread), np), means)
        for spread in np.exp(log_spreads)
    ]
    exact = _log_mean_over(np.array(given_spread), log_spreads) - 8 * math.log(200)
    low, high = np.array([-30, 0] + [-90] * 8), np.array([50, 3] + [110] * 8)
    return Problem(10, low, high, log_likelihood, exact, xp)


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
    "gaussian-50": partial(gaussian, 50),
    "cauchy-10": partial(cauchy, 10),
    "spike-and-slab": spike_and_slab,
}
REAL_DATA_PROBLEMS: dict[str, Callable[..., Problem]] = {
    "nile": nile,
    "longley": longley,
    "gdp": gdp,
    "schools": schools,
}
ALL_PROBLEMS = PROBLEMS | HARDER_PROBLEMS | REAL_DATA_PROBLEMS
