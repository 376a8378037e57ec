"""Each move's proposal. A function writes y for the walker x, and returns the log Hastings term.

Arithmetic is in float64 whatever the coordinates' type, and is rounded once, into y.
"""

from typing import Any

import numpy as np

from ensemble.arrays import Array


def stay(x: Array, y: Array) -> Any:
    """Propose nothing: the walker is rejected without a call of the density."""
    for axis in range(len(x)):
        y[axis] = x[axis]
    return np.float64(-np.inf)


def stretch(x: Array, y: Array, companion: Array, scale: float, fraction: float) -> Any:
    """y = c + z (x - c), where z has density proportional to 1/√z on [1/scale, scale]."""
    root = 1.0 + (scale - 1.0) * fraction
    factor = root * (root / scale)
    for axis in range(len(x)):
        y[axis] = companion[axis] + factor * (np.float64(x[axis]) - companion[axis])
    return (np.float64(len(x)) - 1.0) * np.log(factor)


def differential(x: Array, y: Array, first: Array, second: Array, factor: float) -> Any:
    """y = x + γ (c1 - c2)."""
    for axis in range(len(x)):
        y[axis] = x[axis] + factor * (np.float64(first[axis]) - second[axis])
    return np.float64(0.0)


def snooker(
    x: Array,
    y: Array,
    reference: Array,
    first: Array,
    second: Array,
    scale: float,
) -> Any:
    """y = x + s (e · (c1 - c2)) e, where e is the unit vector from the reference to x."""
    largest = np.float64(0.0)
    for axis in range(len(x)):
        largest = max(largest, np.abs(np.float64(x[axis]) - reference[axis]))
    if largest == 0.0:
        return stay(x, y)
    # Dividing by the largest offset keeps the squares in range, whatever the units.
    unit = 1.0 / largest
    square = np.float64(0.0)
    projection = np.float64(0.0)
    for axis in range(len(x)):
        offset = (np.float64(x[axis]) - reference[axis]) * unit
        square += offset * offset
        projection += offset * (np.float64(first[axis]) - second[axis])
    growth = scale * projection * unit / square
    for axis in range(len(x)):
        y[axis] = x[axis] + growth * (np.float64(x[axis]) - reference[axis])
    return (np.float64(len(x)) - 1.0) * np.log(np.abs(1.0 + growth))


def crank_nicolson(
    x: Array,
    y: Array,
    fit: Array,
    noise: Array,
    step: float,
    freedom: float,
    variate: float,
) -> Any:
    """y - μ = √(1 - ρ²) (x - μ) + ρ √Z L w, for the fit (μ, L) and a standard normal w.

    Z is inverse gamma given x, so that the step is reversible for a Student t with ν = `freedom`.
    `variate` is a gamma draw of shape (ν + d)/2. With ν = ∞, Z = 1; with ρ = `step` = 1 as well,
    y is an independent draw from N(μ, L L'). `noise[0]` is w, and the other rows are scratch.
    """
    ndim = np.int64(len(x))
    if not fit[0, 0] > 0.0:
        return stay(x, y)
    white, drawn = noise[1], noise[2]
    for row in range(ndim):
        white[row], drawn[row] = x[row] - fit[ndim, row], 0.0
    before = np.float64(0.0)
    for row in range(ndim):
        solved, fresh = white[row] * fit[ndim + 1, row], noise[0, row]
        for column in range(np.uint64(row), np.uint64(ndim)):
            entry = fit[row, column]
            white[column] -= entry * solved
            drawn[column] += entry * fresh
        white[row] = solved
        before += solved * solved
    kept = np.sqrt(1.0 - step * step)
    spread = step * np.sqrt(0.5 * (freedom + before) / variate) if freedom < np.inf else step
    after = np.float64(0.0)
    for row in range(ndim):
        latest = kept * white[row] + spread * noise[0, row]
        after += latest * latest
        y[row] = fit[ndim, row] + (kept * (x[row] - fit[ndim, row]) + spread * drawn[row])
    if freedom < np.inf:
        return 0.5 * (freedom + ndim) * np.log1p((after - before) / (freedom + before))
    return 0.5 * (after - before)
