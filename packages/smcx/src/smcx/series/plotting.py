"""The figure of a fitted series."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sequince.arrays.types import HostArray
from sequince.plots.figures import add_legend, stacked_panels
from smcx.series.observations import Observations, Table


def plot(
    data: Observations,
    components: Mapping[str, HostArray],
    errors: Mapping[str, HostArray],
    residuals: HostArray,
    forecast: Table | None,
) -> Any:
    shown = [name for name in components if name != "noise"]
    label = getattr(data.labels, "name", None)
    figure, panels = stacked_panels(["data", *shown, "residual"], str(label or "time"))
    times = _times(data.labels, 0, len(data.values))
    entries = {"data": panels[0].plot(times, data.values, ".-", color="0.25", lw=0.6, ms=2)[0]}
    band = {"alpha": 0.25, "lw": 0}
    if forecast is not None:
        ahead = _times(getattr(forecast, "index", None), len(times), len(forecast))
        (entries["forecast"],) = panels[0].plot(ahead, forecast["mean"], color="C1", lw=1.2)
        ends = forecast["lower"], forecast["upper"]
        entries["its interval"] = panels[0].fill_between(ahead, *ends, color="C1", **band)
    for panel, name in zip(panels[1:], shown, strict=False):
        mean, reach = components[name], 1.96 * errors[name]
        (entries["smoothed"],) = panel.plot(times, mean, color="C0", lw=1.2)
        entries["95%"] = panel.fill_between(times, mean - reach, mean + reach, color="C0", **band)
    panels[-1].axhspan(-1.96, 1.96, color="0.7", **band)
    panels[-1].plot(times, residuals, ".", color="0.25", ms=3)
    add_legend(figure, entries, loc="outside upper right", ncols=5)
    return figure


def _times(labels: Any, first: int, count: int) -> Any:
    """What matplotlib can put on an axis, which periods and durations are not."""
    labels = labels.to_timestamp() if hasattr(labels, "end_time") else labels
    is_drawable = labels is not None and labels.dtype.kind in "iufM"
    return labels if is_drawable else first + np.arange(count)
