"""The layout and lettering that the plots share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sequince.arrays.extras import import_extra
from sequince.errors import ArgumentError
from sequince.statistics.names import columns_of

AS_SPELLED = {"parse_math": False, "usetex": False}
_MOST_PANELS = 24
_LONGEST_UPRIGHT_LABEL = 20


def new_figure(width: float, height: float, **options: Any) -> Any:
    return import_extra("matplotlib.pyplot", "plots").figure(figsize=(width, height), **options)


def stacked_panels(names: Sequence[str], x_label: str, height: float = 1.7) -> tuple[Any, Any]:
    """A figure, and a labelled panel for each name over one x axis."""
    figure = new_figure(8, 0.8 + height * len(names), layout="constrained")
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    for panel, name in zip(panels, names, strict=True):
        if max(map(len, name.split("\n"))) > _LONGEST_UPRIGHT_LABEL:
            panel.set_title(name, loc="left", fontsize="medium", **AS_SPELLED)
        else:
            panel.set_ylabel(name, **AS_SPELLED)
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.01)
    panels[-1].set_xlabel(x_label, **AS_SPELLED)
    figure.align_ylabels()
    return figure, panels


def add_legend(figure: Any, entries: Mapping[str, Any], **options: Any) -> None:
    # Labels are set afterwards, since a legend leaves out any that starts with an underscore.
    legend = figure.legend(entries.values(), ["label"] * len(entries), frameon=False, **options)
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=str(label), **AS_SPELLED)


def chosen_columns(names: Sequence[str], only: Any) -> list[int]:
    """The indices of the names, arrays or indices in `only`; by default, all."""
    wanted = range(len(names)) if only is None else [only] if isinstance(only, str | int) else only
    columns: list[int] = []
    for entry in wanted:
        found = entry if entry in range(len(names)) else columns_of(entry, names, "Each of only")
        columns += map(int, np.ravel(found))
    if not 0 < len(columns) <= _MOST_PANELS:
        raise ArgumentError(
            f"A figure can show from 1 to {_MOST_PANELS} quantities; got {len(columns)}. "
            f"Choose among them, as in only={list(names[:2])}."
        )
    return columns
