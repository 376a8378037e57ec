"""How a run went, stage by stage."""

from typing import Any

import numpy as np

from sequince.arrays.backend import to_numpy
from sequince.errors import ArgumentError
from sequince.plots.figures import stacked_panels
from sequince.results import Curves, Monitored

_MOST_MARKERS = 80


def diagnostics(result: Any) -> Any:
    """How a run went, with one panel for each quantity that it recorded.

    Args:
        result: A sampler's result, or anything else with `run_curves()`. For a filter's result, the
            panels are its `log_evidence_increments` and any `ess`.

    Returns:
        A pyplot figure.

    Examples:
        >>> from scipy import stats
        >>> import sequince as sq
        >>> prior = sq.Prior([stats.norm()])
        >>> smc, _, _ = sq.make_standard_bayesian_smc(prior, lambda x: -1.5 * x[:, 0] ** 2)
        >>> result = smc.run(sq.ParticleState(prior.sample(500, rng=0)), rng=0)
        >>> sq.plots.diagnostics(result).axes[0].get_ylabel()
        'temperature'
    """
    curves = result.run_curves() if isinstance(result, Monitored) else _filter_curves(result)
    x = np.asarray(curves.x)
    figure, panels = stacked_panels(list(curves.panels), curves.x_label)
    for panel, values in zip(panels, curves.panels.values(), strict=True):
        values = np.asarray(values, float)
        for line in np.atleast_2d(values.T):
            panel.plot(x, line, marker=".", markevery=_marked(line), lw=1)
        _choose_scale(panel, values[np.isfinite(values)])
    if x.dtype.kind == "i":
        panels[-1].xaxis.get_major_locator().set_params(integer=True)
    return figure


def _marked(values: Any) -> Any:
    """Every point of a short curve, and of a long one those that no line reaches."""
    is_absent = np.pad(np.isnan(values), 1, constant_values=True)
    return (is_absent[:-2] & is_absent[2:]) | (len(values) <= _MOST_MARKERS)


def _filter_curves(result: Any) -> Curves:
    increments = getattr(result, "log_evidence_increments", None)
    if increments is None or increments.ndim != 1:
        raise ArgumentError(
            f"diagnostics takes the result of one sampler or filter; got {type(result).__name__}"
            + ("." if increments is None else " for a batch of series.")
        )
    increments = to_numpy(increments)
    # A gap adds nothing, and drawn as zero it would look like the best prediction of all.
    is_gap = np.abs(increments) < 1e-12
    panels = {"log likelihood\nof the emission": np.where(is_gap, np.nan, increments)}
    if hasattr(result, "ess"):
        panels["effective\nsample size"] = to_numpy(result.ess)
    return Curves("time", np.arange(len(increments)), panels)


def _choose_scale(panel: Any, values: Any) -> None:
    """Logarithmic if a few values dwarf the rest, and from zero if none is negative."""
    if not values.size:
        return
    sizes = np.abs(values)
    rises_by_decades = values.min() > 0 and (np.diff(values) >= 0).all()
    if rises_by_decades and values[-1] > 100 * values[0]:
        panel.set_yscale("log")
    elif values.min() < 0 and sizes.max() > 50 * max(typical := np.quantile(sizes, 0.25), 1):
        panel.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(max(typical, 1))))
        panel.yaxis.get_major_locator().set_params(numticks=6)
    elif values.min() >= 0 and values.max() > 0:
        panel.set_ylim(0, 1.08 * values.max())
