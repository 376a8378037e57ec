"""Did the Nile's flow change level? Compare a constant level with one change point.

Usage: nile.py [PLOT_FILE]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import sequince_ns

YEARS, FLOW = np.loadtxt(Path(__file__).with_name("nile.csv"), delimiter=",", unpack=True)

LEVEL = stats.uniform(loc=500, scale=1000)
NOISE = stats.uniform(loc=50, scale=250)
FIRST_YEAR_OF_NEW_LEVEL = stats.randint(1872, 1971)


def log_likelihood_of_levels(levels, noise):
    squares = np.sum((FLOW - levels) ** 2, axis=1)
    return -0.5 * squares / noise**2 - len(FLOW) * np.log(noise * np.sqrt(2 * np.pi))


def constant(parameters):
    level, noise = parameters.T
    return log_likelihood_of_levels(level[:, None], noise)


def change_point(parameters):
    year, before, after, noise = parameters.T
    levels = np.where(year[:, None] > YEARS, before[:, None], after[:, None])
    return log_likelihood_of_levels(levels, noise)


def fit_both():
    steady_prior = {"level": LEVEL, "noise": NOISE}
    changed_prior = {
        "year": FIRST_YEAR_OF_NEW_LEVEL,
        "before": LEVEL,
        "after": LEVEL,
        "noise": NOISE,
    }
    return (
        sequince_ns.sample(constant, steady_prior, seed=1, vectorized=True),
        sequince_ns.sample(change_point, changed_prior, seed=2, vectorized=True),
    )


def year_probabilities(changed):
    samples, weights = changed.posterior_samples()
    return np.bincount((samples[:, 0] - YEARS[0]).astype(int), weights, minlength=len(YEARS))


def plot(changed, path):
    samples, weights = changed.posterior_samples()
    year, before, after, _ = samples.T
    mean_level = [weights @ np.where(year > when, before, after) for when in YEARS]
    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(YEARS, FLOW, ".", color="0.4", label="observed")
    top.step(YEARS, mean_level, where="mid", label="posterior mean level")
    top.set(ylabel="flow (10⁸ m³ a year)", title="The Nile at Aswan")
    top.legend()
    bottom.bar(YEARS, year_probabilities(changed))
    bottom.set(xlabel="year", ylabel="P(new level starts)")
    figure.savefig(path, dpi=120)


def main(plot_file="nile.png"):
    steady, changed = fit_both()
    for name, result in (("constant level", steady), ("change point", changed)):
        print(f"{name:16}log Z = {result.log_evidence:.2f} +/- {result.log_evidence_error:.2f}")
    log_factor, error = sequince_ns.bayes_factor(changed, steady)
    print(f"log Bayes factor for a change: {log_factor:.2f} +/- {error:.2f}")
    print("first year of the new level:")
    for year, probability in zip(YEARS, year_probabilities(changed), strict=True):
        if probability >= 0.005:
            print(f"  {year:.0f}  {probability:.2f}")
    plot(changed, plot_file)
    print(f"saved {plot_file}")


if __name__ == "__main__":
    main(*sys.argv[1:])
