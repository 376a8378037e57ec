"""Densities of three coordinates, written as users write them. Python itself gives the answers."""

import math
from functools import partial

import numpy as np
from scipy import linalg, special

_rng = np.random.default_rng(0)
TIMES, READINGS = np.linspace(0, 1, 7), _rng.normal(size=7)
DESIGN, GROUPS, COUNTS = _rng.normal(size=(7, 3)), _rng.integers(3, size=7), [3, 0, 1, 2, 5, 1, 0]
COVARIANCE = DESIGN.T @ DESIGN
CENTRES = np.array([[1, 0, -1], [0, 2, 0]])


def gaussian(x):
    return -0.5 * np.sum(x**2)


def loops(x):
    """An integer total that becomes a float, early returns, and names that C++ reserves."""
    double, new = 0, len(x)
    for i in range(new):
        if not -2 < x[i] < 2:
            return -math.inf
        if i > 0 and x[i - 1] > 1:
            continue
        double += x[i] * x[-1 - i] + i // 2 - (-i) % 3
    while new > 0:
        new -= 2
        for t, y in zip(TIMES, READINGS, strict=True):
            if y * x[0] > 2:
                return 0
            double -= abs(y - x[new] * t)
    return double


def normal(value, mean=0.0, *, scale):
    return -0.5 * ((value - mean) / scale) ** 2 - np.log(scale) - 0.5 * np.log(2 * np.pi)


def regression(theta):
    slope, intercept, σ = theta
    if σ <= 0 or abs(slope) > 2:
        return -np.inf
    residuals = READINGS - (slope * TIMES + intercept)
    rates = np.exp(DESIGN @ theta + theta[GROUPS])
    poisson = np.sum(np.array(COUNTS) * np.log(rates) - rates) / READINGS.std()
    return normal(residuals, scale=σ).sum() + poisson + math.lgamma(σ) + special.erf(slope)


def arrays(x):
    quadratic = x @ np.linalg.inv(COVARIANCE) @ np.linalg.solve(COVARIANCE, x)
    quadratic = quadratic + np.dot(x, DESIGN.T).mean() + special.xlogy(COUNTS, x[0] ** 2).sum()
    rosenbrock = sum(100 * (x[1:] - x[:-1] ** 2) ** 2) + np.linalg.norm(np.diff(x[::-1]))
    mixture = special.logsumexp(-0.5 * ((x - CENTRES) ** 2).sum(axis=1))
    outer = np.max(x[:, None] * TIMES[None, :], axis=-1).prod() + np.clip(x, -1, 0.5).min()
    kinked = np.where((x > 0) & ~(x > 1), x, np.tanh(x)) @ np.array([x[2], 1, x[0]])
    listed = sum(k * math.cos(v) for k, v in enumerate(x)) + max(x[0], 0, x[1]) + np.sum(x > 0)
    return mixture - quadratic - rosenbrock + outer + kinked + listed if np.any(x < 1) else 1


def functions(x):
    a, b, small = x[0], np.abs(x[1]), np.sin(x[2])
    logs = np.log1p(b) + np.log2(b) + math.log10(b) + np.expm1(a) + np.logaddexp(a, b) + b**a
    angles = np.tan(small) + np.arcsin(small) * math.acos(small) + np.arctan(a) + np.atan2(a, b)
    rest = np.sinh(a) + np.cosh(a) + np.hypot(a, b) + math.sqrt(b) + special.expit(a) + math.erfc(a)
    whole = np.floor(a) + np.ceil(b) + int(a) + a % 0.7 + a // -0.3 + math.isfinite(a) * 2
    return logs + angles + rest + whole - (-a) + np.isnan(a) + np.isinf(b) + np.maximum(a, 0)


def lists(x):
    """Python's lists are not arrays, and some tests here are between literals."""
    terms = [-v * v for v in x]
    total = special.logsumexp(terms[1:] + [0.0]) + math.prod(2 * terms) + sum([1, x[0]] - x[1])  # noqa: RUF005
    first, second, _ = np.array([x[2], x[0], 1]) - CENTRES[0]
    total += normal(*x[:2], scale=2) + np.where(len(x) > 2, x, 0).sum() + min(1, 2, first)
    return total + np.clip(second, 0, None) + x[0] * 1e30 / (2 * 10**30) + x[1] * 1e19 / 10**19


TABLE, OUTCOMES = _rng.normal(size=(101, 3)), _rng.integers(2, size=101)


def many_rows(x):
    """Sums long enough for a CPU to reorder, over a matrix that is read in both directions."""
    odds = TABLE @ x
    return np.sum(OUTCOMES * odds - np.log1p(np.exp(odds))) - np.log(1 + (odds @ TABLE) ** 2).sum()


FACTOR = linalg.cho_factor(COVARIANCE)


def routines(x):
    curve = (
        np.polyval(x, TIMES) + np.polyval([1, 2], x[0]) + np.interp(x[1] * TIMES, TIMES, READINGS)
    )
    walk = np.cumsum(np.concatenate([x, [1]]))
    spread = walk.std() + curve.sum() + np.var(np.outer(x, TIMES), axis=1, ddof=1) @ np.sign(x)
    tails = special.betaln(x[0] ** 2, 2.5) + special.log_ndtr(20 * x).sum()
    return spread + tails - x @ linalg.cho_solve(FACTOR, x)


def sums_in_place(x):
    """An array that a loop changes, and a number that becomes an array."""
    model, trend = np.zeros(len(TIMES)), 0
    for power in range(3):
        model += x[power] * TIMES**power
    for weight, series in zip(x, (TIMES, READINGS), strict=False):
        trend += weight * series
    model -= READINGS
    model *= trend
    return -model @ model


class Model:
    def __init__(self, data):
        self.data = data

    def prior(self, x, width):
        if width is None:
            return 0.0
        if x[0] > 0:
            shifted = x - 1
            value = np.square(shifted).sum()
        else:
            value = 2
        return -value / width

    def __call__(self, x):
        return self.prior(x, 3) + self.prior(x, None) - np.sum((self.data["y"] - x[1]) ** 2)


FIRST, SECOND = (lambda x: x[0] - 1), (lambda x: x[1] * 2)

EXAMPLES = {
    "gaussian": gaussian,
    "loops": loops,
    "regression": regression,
    "arrays": arrays,
    "functions": functions,
    "lists": lists,
    "many rows": many_rows,
    "routines": routines,
    "in place": sums_in_place,
    "object": Model({"y": READINGS}),
    "partial": partial(lambda x, power: FIRST(x) + SECOND(x) ** power, power=2),
}
