"""The points that a user gives as `start`, in the prior's normal coordinates."""

from typing import Any

import numpy as np
from scipy import optimize

from sequince.arrays.conversion import as_host_array
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.model.priors import Prior
from sequince.results import Result
from sequince.statistics.names import as_names, columns_by_name
from sequince.statistics.samples import Samples

_MOST_LEADS = 32
_INSIDE = 5.0
"""A point on an edge of the prior is moved in to this many standard deviations."""


def as_leads(start: Any, prior: Prior) -> HostArray:
    """Shape (n, d), with at most a few dozen rows."""
    points = _as_points(start, prior)
    points = points[np.unique(np.linspace(0, len(points) - 1, _MOST_LEADS).round().astype(int))]
    if not prior.is_invertible:
        leads = np.array([_preimage(point, prior) for point in points])
    else:
        _require_within_bounds(points, prior)
        leads = np.nan_to_num(prior.to_normal(points))
        for axis in np.flatnonzero((np.abs(leads) > _INSIDE).any(axis=0)).tolist():
            _move_off_the_edge(leads, axis, prior)
    if prior.constraint is not None and not prior.constraint(prior.from_normal(leads)).any():
        raise ArgumentError("start has no point that the prior's constraint allows.")
    return leads


def _spreads(prior: Prior) -> HostArray:
    return np.ptp(prior.from_normal(np.random.default_rng(0).uniform(-1, 1, (16, prior.ndim))), 0)


def _require_within_bounds(points: HostArray, prior: Prior) -> None:
    slack, (low, high) = 1e-9 * _spreads(prior), prior.bounds.T
    is_outside = ((points < low - slack) | (points > high + slack)) & (low < high)
    for row, column in np.argwhere(is_outside):
        raise ArgumentError(
            f"start has {prior.names[column]} = {points[row, column]}, which is outside its prior."
        )


def _move_off_the_edge(leads: HostArray, axis: int, prior: Prior) -> None:
    """On an edge, unlike in a far tail, a coordinate can grow with no effect on the point."""
    further = leads.copy()
    further[:, axis] *= 1.05
    moves = np.abs(prior.from_normal(further) - prior.from_normal(leads))
    is_on_edge = (moves <= 1e-9 * _spreads(prior)).all(axis=1) | (np.abs(leads[:, axis]) > 37)
    leads[is_on_edge, axis] = np.clip(leads[is_on_edge, axis], -_INSIDE, _INSIDE)


def _by_column(start: Any, prior: Prior) -> dict[str, HostArray]:
    """An array entry, of one point or of several, is split into its columns."""
    given, columns = {str(name): name for name in start.keys()}, dict[str, HostArray]()  # noqa: SIM118
    for name, at in columns_by_name(prior.names).items():
        if name in given:
            values = as_host_array(start[given[name]], "start")
            if values.shape[values.ndim - at.ndim :] != at.shape:
                raise ArgumentError(f"start has shape {values.shape} for {name}, not {at.shape}.")
            elements = (prior.names[column] for column in at.flat)
            columns.update(zip(elements, values.reshape(-1, at.size).T, strict=True))
    return columns


def _as_points(start: Any, prior: Prior) -> HostArray:
    """Shape (n, column). A fixed or derived column that is not given is NaN."""
    width = len(prior.names)
    if isinstance(start, Result | Samples):
        samples = start.as_samples().resampled(_MOST_LEADS)
        is_named = as_names(None, width) not in (samples.names, prior.names)
        start = (
            dict(zip(samples.names, samples.values.T, strict=True)) if is_named else samples.values
        )
    if isinstance(start, list | tuple) and start and all(hasattr(each, "keys") for each in start):
        return np.concatenate([_as_points(each, prior) for each in start])
    is_given = np.full(width, True)
    if hasattr(start, "keys") and (
        (columns := _by_column(start, prior)) or isinstance(start, dict)
    ):
        is_given = np.array([name in columns for name in prior.names])
        missing = [name for name in prior.names if name not in columns]
        needed = [name for name in missing if name in prior.coordinate_names]
        if needed or len(columns) < prior.ndim:
            raise ArgumentError(f"start has no value for {', '.join(needed or missing)}.")
        try:
            values = np.broadcast_arrays(*(columns.get(name, np.nan) for name in prior.names))
        except ValueError as error:
            raise ArgumentError(f"The entries of start differ in length: {error}") from error
        start = np.stack(values, axis=1)
    points = as_host_array(start, "start")
    if width == 1 and points.ndim < 2:
        points = points.reshape(-1, 1)
    is_shaped = points.shape[-1:] == (width,) and points.size
    if not (is_shaped and np.isfinite(points[..., is_given]).all()):
        raise ArgumentError(
            f"start must hold one or more finite points of {width} parameters, as an array, a "
            f"dict, a data frame or a result; got {np.array2string(points, threshold=12)}."
        )
    return points.reshape(-1, width)


def _preimage(point: HostArray, prior: Prior) -> HostArray:
    """A transform or a discrete prior has no inverse, so this searches for one."""
    normal = np.random.default_rng(0).standard_normal((256, prior.ndim))

    def gaps(z: HostArray) -> HostArray:
        return np.nan_to_num(prior.from_normal(z) - point)

    # On this scale a parameter that spans decades counts as much as any other.
    unit = np.quantile(np.abs(first := gaps(normal)), 0.1, axis=0, method="higher") + 1e-300
    unit = np.where(unit > 1e-299, unit, 1.0)
    guess = normal[np.abs(np.arcsinh(first / unit)).sum(axis=1).argmin()]
    for axis, name in enumerate(prior.coordinate_names):
        # A scan crosses the steps of a discrete parameter, which have no slope.
        line = np.where(np.arange(prior.ndim) == axis, np.c_[-4:4:801j], guess)
        misses = np.abs(np.arcsinh(gaps(line) / unit))
        misses = misses[:, prior.names.index(name)] if name in prior.names else misses.sum(axis=1)
        (best,) = np.nonzero(misses == misses.min())
        guess = line[best[len(best) // 2]]
    return optimize.least_squares(
        lambda z: np.arcsinh(gaps(z[None])[0] / unit), guess, bounds=(-_INSIDE, _INSIDE)
    ).x
