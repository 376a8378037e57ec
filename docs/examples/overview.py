"""Draw the README's picture: a period search, a curved posterior and a forecast.

Usage: overview.py [PLOT_FILE]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import ensemble
import sequince_ns
from smcx import series


def period_search(axes):
    """Nightly readings cannot tell a frequency from its alias, so the posterior has two modes."""
    rng = np.random.default_rng(0)
    nights = np.sort(rng.choice(200, 40, replace=False)) + rng.normal(0, 0.015, 40)
    readings = 1.5 * np.sin(2 * np.pi * 0.31 * nights) + rng.normal(size=40)

    def log_likelihood(x):
        angles = 2 * np.pi * x[:, :1] * nights
        misses = readings - x[:, 1:2] * np.sin(angles) - x[:, 2:] * np.cos(angles)
        return -0.5 * np.sum(misses**2 + np.log(2 * np.pi), axis=1)

    prior = {"frequency": stats.uniform(0, 1), "a": stats.norm(), "b": stats.norm()}
    result = sequince_ns.sample(log_likelihood, prior, seed=0, vectorized=True)
    axes.hist(result["frequency"], bins=125, range=(0, 1), density=True)
    evidence = f"log Z = {result.log_evidence:.2f} ± {result.log_evidence_error:.2f}"
    axes.set(title=f"sequince_ns: {evidence}", xlabel="cycles a day", ylabel="posterior", yticks=[])


def curved_posterior(axes):
    def log_density(x):
        return -0.5 * (x[:, 0] ** 2 + (2 * x[:, 1] - x[:, 0] ** 2) ** 2)

    start = np.random.default_rng(0).normal(0, 0.01, (64, 2))
    result = ensemble.run(log_density, start, 20_000, seed=0, vectorized=True)
    axes.plot(*result.draws(4000).T, ".", markersize=2, alpha=0.4)
    axes.set(title="ensemble: draws of a posterior", xlabel="a", ylabel="b")


def forecast(axes):
    year, quarter, gdp = np.loadtxt(Path(__file__).with_name("us_gdp.csv"), delimiter=",").T
    dates = year + (quarter - 1) / 4
    ahead = (series.Trend() + series.Cycle()).fit(np.log(gdp)).forecast(20)
    axes.plot(dates[-80:], gdp[-80:] / 1000, ".", color="0.3", markersize=3)
    mean, lower, upper = (np.exp(ahead[name]) / 1000 for name in ("mean", "lower", "upper"))
    future = dates[-1] + np.arange(1, 21) / 4
    axes.plot(future, mean)
    axes.fill_between(future, lower, upper, alpha=0.25)
    axes.set(
        title="smcx: a forecast, with its 95% band", xlabel="year", ylabel="US GDP, $ trillion"
    )


def main(plot_file="overview.png"):
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    panels = period_search, curved_posterior, forecast
    for draw, axes in zip(panels, figure.subplots(1, 3), strict=True):
        draw(axes)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(plot_file, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
