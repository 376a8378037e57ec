"""A filter's or smoother's states over time."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from sequince.arrays.arguments import choose
from sequince.arrays.backend import to_numpy
from sequince.arrays.conversion import as_host_array, dates_of
from sequince.arrays.extras import import_extra
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.plots.figures import add_legend, chosen_columns, stacked_panels
from sequince.statistics.names import as_names
from sequince.statistics.samples import weighted_quantiles

# For each kind, the field of a particle result. A Gaussian one has KIND_means and KIND_covariances.
_CLOUDS = {
    "smoothed": "smoothed_particles",
    "filtered": "filtered_particles",
    "predicted": "predicted_particles",
    "observation": "observations",
    "state": "states",
}
_LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
_SCORES = np.array([[NormalDist().inv_cdf(level)] for level in _LEVELS])

_States = tuple[Any, Callable[[int], HostArray]]
"""The states' names, and a function from one's index to its quantiles, shape (level, time)."""


def bands(
    result: Any,
    *,
    kind: str | None = None,
    times: Any = None,
    data: Any = None,
    names: Any = None,
    only: Any = None,
) -> Any:
    """The median and the central 50% and 95% of each state over time.

    Args:
        result: From a Gaussian or particle filter, smoother or forecast, for one series of T times.
        kind: "smoothed", "filtered" or "predicted", or for a forecast "observation" or "state". By
            default, the first of these that the result has.
        times: Shape (T,). By default the index of pandas `data`, or 0 to T - 1.
        data: Shape (T,) or (T, k), drawn as points: the first column in the first panel, and so on.
        names: One for each state.
        only: The names or indices of those to show, up to 24.

    Returns:
        A pyplot figure.

    Examples:
        >>> import smcx
        >>> from sequince import plots
        >>> data = [0.3, 1.2, 0.9, 1.5]
        >>> result = smcx.kalman_filter(0.0, 1.0, 1.0, 0.1, 1.0, 0.5, data)
        >>> plots.bands(result, data=data, names=["level"]).axes[0].get_ylabel()
        'level'
    """
    readers = {
        prefix: read
        for prefix, cloud in _CLOUDS.items()
        for field, read in ((f"{prefix}_covariances", _gaussian), (cloud, _particles))
        if hasattr(result, field)
    }
    if not readers:
        raise ArgumentError(
            f"bands takes filtered or forecast states; got {type(result).__name__}."
        )
    kind = next(iter(readers)) if kind is None else kind
    labels, quantiles_of = choose("kind", kind, readers)(result, kind)
    labels = as_names(labels if names is None else names, len(labels))
    columns = chosen_columns(labels, only)
    quantiles = [quantiles_of(column) for column in columns]
    x_label, times, points = _aligned(times, data, quantiles[0].shape[1])
    figure, panels = stacked_panels([labels[column] for column in columns], x_label, height=2.2)
    entries, median = {}, f"{kind if kind.endswith('ed') else 'forecast'} median"
    for index, (panel, rows) in enumerate(zip(panels, quantiles, strict=True)):
        if index < points.shape[1]:
            (entries["data"],) = panel.plot(times, points[:, index], ".", color="0.25", ms=3)
        (entries[median],) = panel.plot(times, rows[2], color="C0", lw=1.2)
        entries["50%"] = panel.fill_between(times, *rows[[1, 3]], color="C0", alpha=0.35, lw=0)
        entries["95%"] = panel.fill_between(times, *rows[[0, 4]], color="C0", alpha=0.18, lw=0)
    if times.dtype.kind == "M":
        dates, axis = import_extra("matplotlib.dates", "plots"), panels[-1].xaxis
        axis.set_major_formatter(dates.ConciseDateFormatter(axis.get_major_locator()))
    add_legend(figure, entries, loc="outside upper right", ncols=4)
    return figure


def _gaussian(result: Any, kind: str) -> _States:
    means = to_numpy(getattr(result, f"{kind}_means"))
    _require_one_series(means)
    variances = np.diagonal(to_numpy(getattr(result, f"{kind}_covariances")), axis1=1, axis2=2)
    # A diffuse state that the data have not yet determined has no mean to draw.
    spreads = np.sqrt(np.where(np.isfinite(variances), np.maximum(variances, 0), np.nan))
    labels = [f"{_noun(kind)}[{index}]" for index in range(means.shape[1])]
    return labels, lambda i: means[:, i] + _SCORES * spreads[:, i]


def _particles(result: Any, kind: str) -> _States:
    trees = import_extra("jax.tree_util", "jax")
    leaves = trees.tree_leaves_with_path(getattr(result, _CLOUDS[kind]))
    log_weights = getattr(result, f"{kind}_log_weights", None)
    log_weights = np.zeros(leaves[0][1].shape[:2]) if log_weights is None else to_numpy(log_weights)
    _require_one_series(log_weights)
    if len(log_weights) < len(getattr(result, "ess", ())):
        raise ArgumentError("bands needs each time's particles. Filter with store_history=True.")
    columns = {}
    for path, leaf in leaves:
        name, leaf = trees.keystr(path, simple=True, separator=".") or _noun(kind), to_numpy(leaf)
        for entry in np.ndindex(leaf.shape[2:]):
            columns[f"{name}{list(entry) or ''}"] = leaf[..., *entry]

    def quantiles_of(index: int) -> HostArray:
        # Time by time, since a history can fill most of the memory.
        clouds = zip(list(columns.values())[index], log_weights, strict=True)
        return np.transpose([_quantiles(*cloud) for cloud in clouds])

    return list(columns), quantiles_of


def _quantiles(values: HostArray, log_weights: HostArray) -> HostArray:
    if not np.isfinite(peak := log_weights.max()):
        return _LEVELS * np.nan
    return weighted_quantiles(
        values.astype(float), np.exp(log_weights - peak, dtype=float), _LEVELS
    )


def _noun(kind: str) -> str:
    return kind if kind == "observation" else "state"


def _require_one_series(array: HostArray) -> None:
    if array.ndim != 2:
        raise ArgumentError(
            "bands draws one series, and this result holds a batch. Pick one first: "
            "jax.tree.map(lambda array: array[0], result)."
        )


def _aligned(times: Any, data: Any, length: int) -> tuple[str, HostArray, HostArray]:
    """The label and values of the time axis, and the data in columns."""
    points = np.empty((length, 0)) if data is None else as_host_array(data, "data")
    if (dates := dates_of(data)) is not None:
        # The filters put dated rows in order.
        points = points[dates.argsort()]
        times = dates if times is None else times
        times = times.sort_values() if hasattr(times, "sort_values") else times
    if times is None:
        times = data.index if hasattr(data, "iloc") else np.arange(length)
    if hasattr(times, "end_time"):  # matplotlib cannot draw pandas periods.
        times = times.to_timestamp()
    if np.shape(times) != (length,) or points.shape[:1] != (length,):
        raise ArgumentError(
            f"times and data must each have the result's {length} rows; "
            f"got shapes {np.shape(times)} and {None if data is None else points.shape}. "
            "If periods are absent from dated data, add their rows with data.asfreq(...)."
        )
    label = getattr(times, "name", None)
    points = points[:, None] if points.ndim == 1 else points
    return "time" if label is None else str(label), np.asarray(times), points
