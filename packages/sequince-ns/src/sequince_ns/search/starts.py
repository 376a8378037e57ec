"""The points that a user gives as `start`, in the prior's normal coordinates."""

from typing import Any

import numpy as np
from scipy import optimize

from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.priors import Prior
from sequince.results import Result
from sequince.statistics.names import as_names
from sequince.statistics.samples import Samples

_MOST_LEADS = 32
_INSIDE = 5.0
"""A point on an edge of the prior is moved in to this many standard deviations."""


def as_leads(start: Any, prior: Prior) -> HostArray:
    """Shape (n, d), with at most a few dozen rows."""
    points = _as_points(start, prior)
    points = points[np.unique(np.linspace(0, len(points) - 1, _MOST_LEADS).round().astype(int))]
    if not prior.is_continuous:
        return np.array([_preimage(point, prior) for point in points])
    normal = np.asarray(prior.to_normal(points))
    ends = prior.from_normal(np.outer([-40, 40], np.ones(prior.ndim)))
    slack = 1e-9 * np.abs(
        np.diff(prior.from_normal(np.outer([-1, 1], np.ones(prior.ndim))), axis=0)
    )
    for row, column in np.argwhere((points < ends[0] - slack) | (points > ends[1] + slack)):
        raise ArgumentError(
            f"start has {prior.names[column]} = {points[row, column]}, which is outside its prior."
        )
    is_on_edge = (points <= ends[0] + slack) | (points >= ends[1] - slack)
    return np.where(is_on_edge, np.clip(normal, -_INSIDE, _INSIDE), normal)


def _as_points(start: Any, prior: Prior) -> HostArray:
    if isinstance(start, Result | Samples):
        samples = start.as_samples().resampled(_MOST_LEADS)
        is_named = as_names(None, prior.ndim) not in (samples.names, prior.names)
        start = (
            dict(zip(samples.names, samples.values.T, strict=True)) if is_named else samples.values
        )
    if isinstance(start, list | tuple) and start and all(hasattr(each, "keys") for each in start):
        return np.concatenate([_as_points(each, prior) for each in start])
    if hasattr(start, "keys"):
        columns = {str(name): start[name] for name in start.keys()}  # noqa: SIM118
        if not (missing := [name for name in prior.names if name not in columns]):
            values = (np.ravel(as_host_array(columns[name], "start")) for name in prior.names)
            try:
                start = np.stack(np.broadcast_arrays(*values), axis=1)
            except ValueError as error:
                raise ArgumentError(f"The entries of start differ in length: {error}") from error
        elif isinstance(start, dict) or len(missing) < prior.ndim:
            raise ArgumentError(f"start has no value for {', '.join(missing)}.")
    points = as_host_array(start, "start")
    if prior.ndim == 1 and points.ndim < 2:
        points = points.reshape(-1, 1)
    if points.shape[-1:] != (prior.ndim,) or not points.size or not np.isfinite(points).all():
        raise ArgumentError(
            f"start must hold one or more finite points of {prior.ndim} parameters, as an array, a "
            f"dict, a data frame or a result; got {np.array2string(points, threshold=12)}."
        )
    return points.reshape(-1, prior.ndim)


def _preimage(point: HostArray, prior: Prior) -> HostArray:
    """A transform or a discrete prior has no inverse, so this searches for one."""
    normal = np.random.default_rng(0).standard_normal((256, prior.ndim))
    draws = prior.from_normal(normal)
    # On this scale a parameter that spans decades counts as much as any other.
    unit = np.quantile(np.abs(draws - point), 0.1, axis=0, method="higher") + 1e-300
    unit = np.where(unit > 1e-299, unit, 1.0)
    guess = normal[np.abs(np.arcsinh((draws - point) / unit)).sum(axis=1).argmin()]
    for column in range(prior.ndim):
        # A scan crosses the steps of a discrete parameter, which have no slope.
        line = np.where(np.arange(prior.ndim) == column, np.c_[-4:4:801j], guess)
        misses = np.abs(prior.from_normal(line)[:, column] - point[column])
        (best,) = np.nonzero(misses == misses.min())
        guess = line[best[len(best) // 2]]
    return optimize.least_squares(
        lambda z: np.arcsinh((prior.from_normal(z[None])[0] - point) / unit),
        guess,
        bounds=(-_INSIDE, _INSIDE),
    ).x
