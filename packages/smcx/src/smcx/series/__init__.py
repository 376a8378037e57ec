"""Ready-made models of one time series. Components add up, and their sum is fitted to the data."""

from smcx.series.components import ARIMA, Cycle, Level, Model, Noise, Regression, Season, Trend
from smcx.series.density import SeriesDensity
from smcx.series.many import SeriesFits
from smcx.series.results import SeriesFit

__all__ = [
    "ARIMA",
    "Cycle",
    "Level",
    "Model",
    "Noise",
    "Regression",
    "Season",
    "SeriesDensity",
    "SeriesFit",
    "SeriesFits",
    "Trend",
]
