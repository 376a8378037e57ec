"""How often one particle filter is over three error bars off, and how often it warns."""

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from bench_smcx import flu
from harness import print_table
from jax.scipy.stats import norm
from scipy.stats import multivariate_normal

import smcx


def linear(rho, scale, series=None, length=None):
    """An AR(1) state seen through unit noise: its callbacks, its data and the exact answer."""
    model = (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: rho * state + scale * jr.normal(key),
        norm.logpdf,
    )
    if series is None:
        series = smcx.simulate(1, *model[:2], lambda key, x: x + jr.normal(key), length)[1]
    steps = np.arange(len(series))
    effects = np.tril(rho ** abs(steps[:, None] - steps)) * np.where(steps == 0, 1, scale)
    covariance = effects @ effects.T + np.eye(len(series))
    return model, series, multivariate_normal.logpdf(series, cov=covariance)


def volatility():
    model = (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: 0.95 * state + 0.3 * jr.normal(key),
        lambda emission, state: norm.logpdf(emission[0], scale=jnp.exp(state / 2)),
    )
    series = smcx.simulate(1, *model[:2], lambda k, x: jnp.exp(x / 2) * jr.normal(k), 200)[1]
    return model, series, float(smcx.log_likelihood(0, model, series, 0.03))


def main(quick: bool) -> None:
    cases = [
        ("level that jumps by 4", linear(1, 0.3, np.repeat([0.0, 4], 15)), 2000),
        ("level that jumps by 4", linear(1, 0.3, np.repeat([0.0, 4], 15)), 20_000),
        ("level that jumps by 2", linear(1, 0.3, np.repeat([0.0, 2], 15)), 2000),
        ("level too slow for a ramp", linear(1, 0.3, 0.4 * np.arange(30)), 2000),
        # The answer is that of R's pomp.
        ("flu", (flu.model(flu.PARAMS), flu.IN_BED, -74.33), 1000),
        ("sound level, T = 30", linear(1, 0.3, length=30), 2000),
        ("sound AR(1), T = 200", linear(0.9, 0.5, length=200), 1000),
        ("sound slow level, T = 200", linear(1, 0.1, length=200), 1000),
        ("sound AR(1), T = 1,000", linear(0.95, 0.3, length=1000), 1000),
        ("sound volatility, T = 200", volatility(), 1000),
    ]
    rows, seeds = [], range(100 if quick else 1000)
    for name, (model, series, exact), count in cases:
        runs = [smcx.bootstrap_filter(s, *model, series, count, store_history=False) for s in seeds]
        misses, bars, is_warned = np.array(
            [(run.log_evidence - exact, run.log_evidence_error, bool(run.warnings)) for run in runs]
        ).T
        is_off = abs(misses) > 3 * bars
        shares = (f"{np.mean(flags):.0%}" for flags in (is_off, is_warned, is_off > is_warned))
        rows.append([name, f"{count:,}", misses.std(), np.median(bars), *shares])
    header = ["model", "particles", "scatter", "error bar", "off", "warned", "off and unwarned"]
    print_table(f"Error bars of {len(seeds):,} runs", header, rows)
