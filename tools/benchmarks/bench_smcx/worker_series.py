"""Ready-made models beside statsmodels: whole fits, their maxima, and likelihoods of counts."""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import statsmodels.api as sm
from bench_smcx.timing import best_time
from statsmodels.tsa.statespace.tests.results import results_sarimax

from smcx.series import ARIMA, Level, Noise, Season, Trend


def pair(kind: str, period: int) -> tuple[Any, Any]:
    """Our model, and a function from a series to statsmodels' with its default options."""

    def arima(order: Any, seasonal: Any = (0, 0, 0, 0), trend: Any = None) -> tuple[Any, Any]:
        ours = ARIMA(order, seasonal, constant=trend is not None)
        return ours, lambda y: sm.tsa.SARIMAX(y, None, order, seasonal, trend)

    def structural(ours: Any, level: str, **options: Any) -> tuple[Any, Any]:
        return Noise() + ours, lambda y: sm.tsa.UnobservedComponents(y, level, **options)

    if kind == "two seasons":
        waves = [{"period": 365.25, "harmonics": 10}]
        ours = Level() + Season(7) + Season(365.25, 10)
        return structural(ours, "llevel", seasonal=7, freq_seasonal=waves)
    return {
        "level": structural(Level(), "llevel"),
        "trend": structural(Trend(), "lltrend"),
        "trend, season": structural(Trend() + Season(period), "lltrend", seasonal=period),
        "level, harmonic": structural(
            Level() + Season(period, 1),
            "llevel",
            freq_seasonal=[{"period": period, "harmonics": 1}],
        ),
        "(2,0,1), mean": arima((2, 0, 1), trend="c"),
        "(1,1,1), drift": arima((1, 1, 1), trend="c"),
        "(2,1,2)": arima((2, 1, 2)),
        "airline": arima((0, 1, 1), (0, 1, 1, period)),
    }[kind]


def fits() -> list[Any]:
    monthly = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean()
    rng, days = np.random.default_rng(0), np.arange(1500)
    daily = rng.normal(0, 0.1, 1500).cumsum() + np.sin(days / 58.13) + (days % 7 > 4)
    cases = [
        ("Nile", sm.datasets.nile.load().data["volume"], "level", 4),
        ("US GDP", np.log(sm.datasets.macrodata.load().data["realgdp"]), "trend", 4),
        ("sunspots", sm.datasets.sunspots.load().data["SUNACTIVITY"], "(2,0,1), mean", 4),
        ("wholesale prices", np.array(results_sarimax.wpi1_data), "(1,1,1), drift", 4),
        ("passengers", np.log(results_sarimax.air2_data), "airline", 12),
        ("quarterly CO₂", monthly[::3], "trend, season", 4),
        ("monthly CO₂", monthly, "trend, season", 12),
        ("simulated days", daily + rng.normal(0, 0.5, 1500), "two seasons", 7),
    ]
    rows = []
    for name, y, kind, period in cases:
        ours, peer_of = pair(kind, period)
        our_time = best_time(lambda m=ours, y=y: m.fit(y).standard_errors)[1]
        their_time = best_time(lambda m=peer_of, y=y: m(y).fit(disp=0).bse)[1]
        rows.append([name, kind, len(y), 1e3 * our_time, their_time / our_time])
    return rows


def maxima(path: str) -> list[Any]:
    """Our maximum minus our likelihood at statsmodels' estimates, so that both use one formula."""
    kinds = ["level", "trend", "trend, season", "level, harmonic"]
    kinds += ["(2,0,1), mean", "(1,1,1), drift", "(2,1,2)", "airline"]
    rows = []
    with Path(path).open() as file:
        collection = json.load(file)
    for index, (name, period, y) in enumerate(collection):
        ours, peer_of = pair(kind := kinds[index % len(kinds)], period)
        try:
            theirs = peer_of(np.array(y)).fit(disp=0, return_params=True)
        except np.linalg.LinAlgError:
            continue
        if kind.endswith(("mean", "drift")):
            # Theirs is an intercept, and comes first.
            mean = theirs[0] / (1 - theirs[1 : 1 + int(kind[1])].sum())
            theirs = np.array([*theirs[1:-1], mean, theirs[-1]])
        fitted = ours.fit(y)
        excess = fitted.log_likelihood - ours.log_likelihood(y)(theirs)
        rows.append([name, kind, excess, fitted.converged])
    return rows


def counts() -> list[Any]:
    """The time to a given error is in proportion to a call's time, times its variance."""
    import jax
    import jax.numpy as jnp

    import smcx

    rho, variance, rng, rows = 0.9, 0.09, np.random.default_rng(0), []
    callbacks = (
        lambda key, n: (variance / (1 - rho**2)) ** 0.5 * jax.random.normal(key, (n,)),
        lambda key, x: rho * x + variance**0.5 * jax.random.normal(key),
    )
    for length, mean in ((100, 0.0), (100, 3.0), (1000, 1.0)):
        signal = np.zeros(length)
        for step in range(1, length):
            signal[step] = rho * signal[step - 1] + variance**0.5 * rng.normal()
        y = rng.poisson(np.exp(mean + signal))

        def log_poisson(count, x, mean=mean):
            constant = jax.scipy.special.gammaln(count[0] + 1)
            return count[0] * (x + mean) - jnp.exp(x + mean) - constant

        def particles(seed=0, y=y, observe=log_poisson):
            run = smcx.bootstrap_filter(seed, *callbacks, observe, y, 4000, store_history=False)
            return float(run.marginal_loglik)

        their_time, runs = best_time(particles)[1], [particles(seed) for seed in range(24)]
        fitted = ARIMA((1, 0, 0), constant=True).log_likelihood(y, family="poisson")
        our_time, value = best_time(lambda f=fitted, m=mean: f([rho, m, variance]))[1:]
        # The density's random numbers are fixed, so its error is that of a longer run, scaled.
        entries = fitted._whole.system.entries(np.array([[rho, mean, variance]]))
        error = fitted._whole.with_errors(entries, 256 * 36)[1].item() * 6
        spread = float(np.std(runs, ddof=1))
        ratio = their_time * spread**2 / (our_time * error**2)
        figures = 1e3 * our_time, error, 1e3 * their_time, spread, value - np.mean(runs), ratio
        rows.append([length, float(y.mean()), *figures])
    return rows


def many(path: str, order: Any, seasonal: Any) -> float:
    with Path(path).open() as file:
        collection = {name: np.array(y) for name, _, y in json.load(file)}
    model = ARIMA(order, seasonal)
    model.fit(next(iter(collection.values())))
    start = time.perf_counter()
    model.fit_many(collection)
    return time.perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    task, *arguments = json.loads(sys.argv[1])
    tasks = {"fits": fits, "maxima": maxima, "counts": counts, "many": many}
    print(json.dumps(tasks[task](*arguments)))
