"""How often one particle filter is over three error bars off, and how often it warns."""

import jax.numpy as jnp
import jax.random as jr
import numpy as np
from bench_smcx import flu
from harness import print_table
from jax.scipy.stats import norm, poisson
from scipy import stats

import smcx

GRID = np.linspace(-25, 25, 1501)
# Each gives a draw of an emission, and its log density.
NORMAL = lambda rng, x: rng.normal(x), lambda y, x: norm.logpdf(y, x)
VOLATILITY = (
    lambda rng, x: rng.normal(0, np.exp(x / 2)),
    lambda y, x: norm.logpdf(y, 0, jnp.exp(x / 2)),
)
COUNTS = lambda rng, x: rng.poisson(3 * np.exp(x)), lambda y, x: poisson.logpmf(y, 3 * jnp.exp(x))
HEAVY = (
    lambda rng, x: x + rng.standard_t(3),
    lambda y, x: np.log(2 / np.pi / 3**0.5) - 2 * jnp.log1p((y - x) ** 2 / 3),
)
SQUARE = lambda rng, x: rng.normal(x * x / 4), lambda y, x: norm.logpdf(y, x * x / 4)


def autoregression(rho, scale, series, sensor=NORMAL):
    """Independent AR(1) states, one to a column: callbacks, data and the answer by quadrature."""
    series = np.reshape(series, (len(series), -1))
    size, step, exact = series.shape[1:], GRID[1] - GRID[0], 0.0
    moves = stats.norm.pdf(GRID[:, None], rho * GRID, scale) * step
    masses = stats.norm.pdf(GRID[:, None]) * step
    for factors in np.exp(np.asarray(sensor[1](series[:, None], GRID[:, None]), float)):
        masses = masses * factors
        exact += np.log(masses.sum(axis=0)).sum()
        masses = moves @ (masses / masses.sum(axis=0))
    model = (
        lambda key, count: jr.normal(key, (count, *size)),
        lambda key, state: rho * state + scale * jr.normal(key, size),
        lambda emission, state: sensor[1](emission, state).sum(),
    )
    return model, series, exact


def simulated(rho, scale, shape, sensor=NORMAL, *, faster=1, jump=0):
    """The same with data of its own, whose state may move `faster`, or `jump` half way."""
    rng = np.random.default_rng(1)
    states = rng.normal(size=shape)
    for time in range(1, len(states)):
        states[time] = rho * states[time - 1] + faster * scale * states[time]
        states[time] += jump * (time == len(states) // 2)
    return autoregression(rho, scale, sensor[0](rng, states), sensor)


def fitted_on():
    """Models of the kinds that the warning's rule was chosen on."""
    jump = np.repeat([0.0, 1], 15)
    yield "level that jumps by 4", autoregression(1, 0.3, 4 * jump), 2000
    yield "level that jumps by 4", autoregression(1, 0.3, 4 * jump), 20_000
    yield "level that jumps by 2", autoregression(1, 0.3, 2 * jump), 2000
    yield "level too slow for a ramp", autoregression(1, 0.3, 0.4 * np.arange(30)), 2000
    yield "quick level that jumps by 5", simulated(1, 0.6, 60, jump=5), 1000
    # The answer is that of R's pomp.
    yield "flu", (flu.model(flu.PARAMS), flu.IN_BED, -74.33), 1000
    yield "sound level, T = 30", simulated(1, 0.3, 30), 2000
    start, move = autoregression(0.9, 0.5, [0])[0][:2]
    series = smcx.simulate(1, start, move, lambda key, x: x + jr.normal(key), 200)[1]
    yield "sound AR(1), T = 200", autoregression(0.9, 0.5, series), 1000
    yield "sound slow level, T = 200", simulated(1, 0.1, 200), 1000
    yield "sound AR(1), T = 1,000", simulated(0.95, 0.3, 1000), 1000


def held_out():
    """Kinds that had no part in it."""
    sensors = {"volatility": VOLATILITY, "counts": COUNTS, "Student's t": HEAVY, "x²": SQUARE}
    for name, sensor in sensors.items():
        yield f"sound {name}", simulated(0.95, 0.2, 100, sensor), 1000
        yield f"{name}, 4 times too slow", simulated(0.95, 0.1, 100, sensor, faster=4), 1000
        yield f"{name} with a jump", simulated(0.95, 0.2, 100, sensor, jump=4), 1000
    yield "sound counts, 4 states", simulated(0.9, 0.2, (50, 4), COUNTS), 4000
    yield "counts, 4 states, 2 times too slow", simulated(0.9, 0.1, (50, 4), COUNTS, faster=2), 4000


def main(quick: bool) -> None:
    seeds = range(100 if quick else 1000)
    for cases in (fitted_on, held_out):
        rows = []
        for name, (model, series, exact), count in cases():
            runs = [
                smcx.bootstrap_filter(seed, *model, series, count, store_history=False)
                for seed in seeds
            ]
            misses, bars, is_warned = np.array(
                [(r.log_evidence - exact, r.log_evidence_error, bool(r.warnings)) for r in runs]
            ).T
            is_off = abs(misses) > 3 * bars
            shares = (f"{np.mean(flags):.0%}" for flags in (is_off, is_warned, is_off > is_warned))
            rows.append([name, f"{count:,}", misses.std(), np.median(bars), *shares])
        header = ["model", "particles", "scatter", "error bar", "off", "warned", "off and unwarned"]
        print_table(f"Error bars of {len(seeds):,} runs. {cases.__doc__}", header, rows)
