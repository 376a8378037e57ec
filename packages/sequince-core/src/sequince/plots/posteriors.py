"""Corner plots and traces."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sequince.arrays.extras import import_extra
from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError
from sequince.plots.figures import (
    AS_SPELLED,
    add_legend,
    chosen_columns,
    new_figure,
    stacked_panels,
)
from sequince.statistics.samples import Sampled, Samples, samples_of

_FEWEST_BINS, _MOST_BINS, _MOST_WHOLE_BINS = 16, 40, 120
_MOST_POINTS = 100_000
_MOST_COLORED_CHAINS, _MOST_CHAINS, _MOST_STEPS = 6, 32, 4000


def corner(
    result: Sampled | Mapping[str, Sampled],
    *,
    names: Any = None,
    only: Any = None,
    **options: Any,
) -> Any:
    """Each parameter's marginal, and for each pair the regions that hold 68% and 95%.

    Args:
        result: A sampler's result, or a dict of them to overlay, with its keys as the legend.
        names: New names for the parameters.
        only: The names or indices of those to show, up to 24; by default, all that are not fixed.
        options: For `corner.corner`: `truths`, say, or `labels`, which may be formulas.

    Returns:
        A pyplot figure.

    Examples:
        >>> import numpy as np
        >>> import sequince as sq
        >>> samples = sq.Samples(np.random.default_rng(0).normal(size=(1000, 2)), ["a", "b"])
        >>> sq.plots.corner(samples, truths=[0, 0]).savefig("corner.png")
    """
    results = result if isinstance(result, Mapping) else {"": result}
    all_samples = [samples_of(each, names) for each in results.values()]
    if not all_samples:
        raise ArgumentError("corner needs at least one result; got an empty dict.")
    if only is None:
        only = _not_fixed(all_samples[0])
        for option in {"truths", "labels"} & set(options):
            if options[option] is not None and len(options[option]) == len(all_samples[0].names):
                options[option] = [list(options[option])[column] for column in only]
    clouds = _matched(all_samples, only)
    library, labels = import_extra("corner", "plots"), clouds[0].names
    bins = min(_num_bins(cloud.values) for cloud in clouds)
    grids = [_grid([cloud.values[:, i] for cloud in clouds], bins) for i in range(len(labels))]
    is_whole = [grid.is_whole for grid in grids]
    side = 1.5 + len(labels) * (2.0 if len(labels) <= 6 else 1.4)
    figure = new_figure(side, side)
    for index, cloud in enumerate(clouds):
        settings = {
            "range": [(grid.low, grid.high) for grid in grids],
            "bins": [grid.bins for grid in grids],
            "levels": (0.68, 0.95),
            "smooth": 1.0,
            "color": f"C{index}",
            "plot_datapoints": False,
            "plot_density": False,
            "fill_contours": len(clouds) == 1,
            "no_fill_contours": True,
            "hist_kwargs": {"density": True, "color": options.get("color", f"C{index}")},
            "truth_color": "0.2",
            "max_n_ticks": 4,
            "quiet": True,
        }
        # Spread over its unit cell, a whole number is smoothed no more than any other.
        spread = np.random.default_rng(0).uniform(-0.5, 0.5, cloud.values.shape) * is_whole
        library.corner(cloud.values + spread, fig=figure, **settings | options)
    _tidy(figure, grids, [] if "labels" in options else labels)
    if isinstance(result, Mapping):
        lines = [figure.axes[0].plot([], color=f"C{index}")[0] for index in range(len(clouds))]
        add_legend(figure, dict(zip(results, lines, strict=True)), loc="upper right")
    return figure


def _not_fixed(samples: Samples) -> list[int]:
    bounds = samples.annotations.get("bounds", [(0, 1)] * len(samples.names))
    return [column for column, (low, high) in enumerate(bounds) if low < high]


def _matched(all_samples: list[Samples], only: Any) -> list[Samples]:
    """Equally weighted samples of the same parameters, in the order of the first."""
    labels = [all_samples[0].names[i] for i in chosen_columns(all_samples[0].names, only)]
    clouds = []
    for samples in all_samples:
        if missing := [name for name in labels if name not in samples.names]:
            raise ArgumentError(
                f"A result with the parameters {list(samples.names)} lacks {missing}. "
                "Pass names= to name all alike, or only= to choose those that they share."
            )
        values = samples.pooled().values[:, chosen_columns(samples.names, labels)]
        clouds.append(Samples(values, labels, samples.weights).resampled(_MOST_POINTS))
    return clouds


class _Grid(NamedTuple):
    low: float
    high: float
    bins: int
    is_whole: bool


def _num_bins(points: HostArray) -> int:
    """Fewer for few distinct points, whose noise would look like structure."""
    rows = np.ascontiguousarray(points).view((np.void, points[0].nbytes))
    shares = np.unique(rows, return_counts=True)[1] / len(points)
    return int(np.clip(3.2 * (shares @ shares) ** (-1 / 3), _FEWEST_BINS, _MOST_BINS))


def _grid(columns: list[HostArray], bins: int) -> _Grid:
    """The range and number of bins for one parameter. Whole numbers get equally many each."""
    ends = np.array([np.quantile(c, [0.001, 0.999], method="inverted_cdf") for c in columns])
    low, high = float(ends.min()), float(ends.max())
    if high - low < _MOST_WHOLE_BINS and all((c == np.round(c)).all() for c in columns):
        cells = int(high - low) + 3
        return _Grid(low - 1.5, high + 1.5, cells * -(-_MOST_BINS // cells), True)
    margin = 0.08 * (high - low) or 0.1 * abs(low)
    return _Grid(low - margin, high + margin, bins, False)


def _tidy(figure: Any, grids: list[_Grid], labels: Any) -> None:
    """Let matplotlib place the labels. corner puts them at a fixed distance, over long numbers."""
    panels = np.reshape(figure.axes, (len(grids), len(grids)))
    for index, panel in enumerate(panels.diagonal()):
        if panel.patches:
            panel.set_ylim(0, 1.1 * max(patch.get_xy()[:, 1].max() for patch in panel.patches))
        for axis in (panels[-1, index].xaxis, *([panels[index, 0].yaxis] if index else [])):
            # An offset or a power of ten would be printed over the neighbouring panel.
            axis.set_major_formatter("{x:.13g}")
            if grids[index].is_whole:
                axis.get_major_locator().set_params(integer=True)
            if labels:
                axis.set_label_text(labels[index], **AS_SPELLED)
    figure.set_layout_engine("constrained", h_pad=0.03, w_pad=0.03, hspace=0, wspace=0)
    figure.align_labels()


def traces(result: Sampled, *, names: Any = None, only: Any = None) -> Any:
    """Each parameter and the log density along the Markov chains, with burn-in shaded.

    Of a large ensemble it shows 32 evenly spaced walkers, and of a long run 4,000 steps. The
    vertical range is that after burn-in, widened threefold if the start lies outside it.

    Args:
        result: The result of an MCMC sampler, or `Samples` of shape (step, chain, parameter).
        names: New names for the parameters.
        only: The names or indices of those to show, up to 24.

    Returns:
        A pyplot figure.

    Examples:
        >>> import numpy as np
        >>> import sequince as sq
        >>> chains = sq.Samples(np.random.default_rng(0).normal(size=(200, 4, 2)), burn_in=20)
        >>> len(sq.plots.traces(chains, names=["a", "b"]).axes)
        2
    """
    samples = samples_of(result, names)
    if not samples.is_chain:
        raise ArgumentError(
            f"traces needs Markov chains, and {type(result).__name__} has none. "
            "Use plots.diagnostics to see how its run went."
        )
    series = [
        (samples.names[i], samples.values[..., i]) for i in chosen_columns(samples.names, only)
    ]
    heights = {"lp": "log density", "log_likelihood": "log likelihood"}
    series += [(heights[k], samples.statistics[k]) for k in heights if k in samples.statistics][:1]
    num_steps, num_chains, _ = samples.values.shape
    steps = np.arange(0, num_steps, -(-num_steps // _MOST_STEPS))
    chains = slice(None, None, -(-num_chains // _MOST_CHAINS))
    figure, panels = stacked_panels([name for name, _ in series], "recorded step")
    for panel, (_, values) in zip(panels, series, strict=True):
        shown = values[steps, chains]
        if num_chains <= _MOST_COLORED_CHAINS:
            entries = {
                f"chain {i}": line for i, line in enumerate(panel.plot(steps, shown, lw=0.7))
            }
        else:
            panel.plot(steps, shown, color="C0", lw=0.5, alpha=0.15)
            entries = {"one chain": panel.plot(steps, shown[:, 0], color="0.1", lw=0.5)[0]}
        if samples.burn_in:
            panel.axvspan(0, samples.burn_in, color="0.88", zorder=0)
            late = shown[(steps >= samples.burn_in)[:, None] & np.isfinite(shown)]
            if late.size and (span := np.ptp(late)) > 0:
                low, high = panel.get_ylim()
                panel.set_ylim(max(low, late.min() - span), min(high, late.max() + span))
    if samples.burn_in:
        entries["burn-in"] = panels[0].patches[0]
    add_legend(figure, entries, loc="outside upper right", ncols=len(entries))
    return figure
