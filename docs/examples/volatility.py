"""How volatile is US growth? Fit a stochastic volatility, smooth it and forecast it.

Quarterly growth is normal about a fixed mean, and its log standard deviation is an AR(1) process.

Usage: volatility.py [PLOT_FILE]
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.scipy.stats import beta, expon, norm
from matplotlib.figure import Figure

import smcx

YEAR, QUARTER, GDP = np.loadtxt(Path(__file__).with_name("us_gdp.csv"), delimiter=",", unpack=True)
TIMES = (YEAR + (QUARTER - 0.5) / 4)[1:]
GROWTH = 400 * np.diff(np.log(GDP))
"""In percent a year."""
HORIZON = 20


def prior(key, count):
    keys = jr.split(key, 4)
    return {
        "mean_growth": 3 + 2 * jr.normal(keys[0], (count,)),
        "level": 1 + jr.normal(keys[1], (count,)),
        "persistence": jr.beta(keys[2], 9, 1.5, (count,)),
        "shock": 0.2 * jr.exponential(keys[3], (count,)),
    }


def log_prior(params):
    return (
        norm.logpdf(params["mean_growth"], 3, 2)
        + norm.logpdf(params["level"], 1)
        + beta.logpdf(params["persistence"], 9, 1.5)
        + expon.logpdf(params["shock"], scale=0.2)
    )


def expected(previous, params):
    return params["level"] + params["persistence"] * (previous - params["level"])


def transition(key, state, params):
    return expected(state, params) + params["shock"] * jr.normal(key)


def emit(key, state, params):
    return params["mean_growth"] + jnp.exp(state) * jr.normal(key)


def model(params):
    def initial(key, count):
        return params["level"] + 0.5 * jr.normal(key, (count,))

    def log_observation(emission, state):
        return norm.logpdf(emission[0], params["mean_growth"], jnp.exp(state))

    return initial, lambda key, state: transition(key, state, params), log_observation


def smooth(params):
    """Paths of the log standard deviation, with the parameters held fixed."""

    def log_transition(state, previous):
        return norm.logpdf(state, expected(previous, params), params["shock"])

    filtered = smcx.bootstrap_filter(2, *model(params), GROWTH, num_particles=4000)
    print(smcx.diagnose(filtered))
    return smcx.backward_smoother(3, filtered, log_transition)


def plot(smoothed, forecast, path):
    future = TIMES[-1] + np.arange(1, HORIZON + 1) / 4
    figure = Figure(figsize=(9, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(TIMES, GROWTH, color="0.3", lw=0.9, label="observed")
    top.plot(future, forecast.observation_means, "C1", label="forecast mean and 95% interval")
    top.fill_between(future, *forecast.observation_interval(), color="C1", alpha=0.25, lw=0)
    top.set(ylabel="growth (% a year)", title="US real GDP, quarter by quarter")
    low, middle, high = np.exp(smcx.weighted_quantile(smoothed, [0.025, 0.5, 0.975])).T
    bottom.plot(TIMES, middle, "C0", label="smoothed median and 95% interval")
    bottom.fill_between(TIMES, low, high, color="C0", alpha=0.25, lw=0)
    middle = np.exp(np.median(forecast.states, axis=1))
    bottom.plot(future, middle, "C1", label="forecast median and 95% interval")
    bottom.fill_between(future, *np.exp(forecast.state_interval()), color="C1", alpha=0.25, lw=0)
    bottom.set(xlabel="year", ylabel="its standard deviation", ylim=(0, None))
    for panel in (top, bottom):
        panel.legend(loc="upper left", bbox_to_anchor=(0.5, 1), frameon=False)
        panel.margins(x=0.01)
    figure.savefig(path, dpi=120)


def main(plot_file="volatility.png"):
    posterior = smcx.smc2(1, model, log_prior, prior, GROWTH, num_samples=500)
    print(f"log Z = {posterior.log_evidence:.2f} +/- {posterior.log_evidence_error:.2f}")
    print(posterior.table())
    smoothed = smooth(smcx.weighted_mean(posterior))
    forecast = smcx.particle_forecast(4, posterior, transition, emit, HORIZON, num_paths=20_000)
    plot(smoothed, forecast, plot_file)
    print(f"saved {plot_file}")
    return posterior, smoothed, forecast


if __name__ == "__main__":
    main(*sys.argv[1:])
