"""Pictures of results. Each function returns a pyplot figure, to show, save or change.

They need the extra `plots`. Names are drawn as they are spelled, never as formulas.
"""

from sequince.plots.posteriors import corner, traces
from sequince.plots.runs import diagnostics
from sequince.plots.states import bands
from sequince.results import Curves, Monitored

__all__ = ["Curves", "Monitored", "bands", "corner", "diagnostics", "traces"]
