"""Counts and heavy tails, against a filter on a grid and a particle filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import smcx
from sequince import ArgumentError
from smcx.series import ARIMA, Level, Noise, Regression, Season

AR = ARIMA((1, 0, 0), constant=True)
GRID = np.linspace(-6, 7, 261)
CASES = {
    "poisson": (lambda x: stats.poisson(2 * np.exp(x)), [], {"exposure": 2}),
    "negative_binomial": (lambda x, a: stats.nbinom(1 / a, 1 / (1 + a * np.exp(x))), [0.5], {}),
    "binomial": (lambda x: stats.binom(3, special.expit(x)), [], {"trials": 3}),
    "student_t": (lambda x, s, nu: stats.t(nu, x, s**0.5), [0.3, 3], {}),
}


def simulated(family, length=100, seed=1):
    rng, (given, own, _) = np.random.default_rng(seed), CASES[family]
    signal = np.zeros(length)
    for time in range(1, length):
        signal[time] = 0.9 * signal[time - 1] + 0.4 * rng.normal()
    y = given(0.5 + signal, *own).rvs(random_state=rng).astype(float)
    y[[3, 40, 41]] = np.nan
    return y


def on_grid(family, y, params):
    """The exact log likelihood, and the probabilities of the next signal."""
    rho, mean, variance, *own = params
    given = CASES[family][0](GRID, *own)
    densities = (given.pdf if family == "student_t" else given.pmf)(y[:, None])
    moves = stats.norm.pdf(GRID, mean + rho * (GRID[:, None] - mean), variance**0.5) * 0.05
    mass, total = stats.norm.pdf(GRID, mean, (variance / (1 - rho**2)) ** 0.5) * 0.05, 0
    for density in np.nan_to_num(densities, nan=1):
        total += np.log(evidence := mass @ density)
        mass = mass * density / evidence @ moves
    return total, mass


@pytest.mark.parametrize(
    ("family", "seed"),
    [(family, 1) for family in CASES]
    + [pytest.param("student_t", seed, marks=pytest.mark.slow) for seed in (3, 4)],
)
def test_the_fit_is_the_exact_maximum_and_forecasts_are_exact_quantiles(family, seed):
    y, (given, _, sizes) = simulated(family, seed=seed), CASES[family]
    fitted = AR.fit(y, family=family, **sizes)
    point, errors = np.array([[*part.values()] for part in (fitted.params, fitted.standard_errors)])
    exact, mass = on_grid(family, y, point)
    assert abs(fitted.log_likelihood - exact) < 4 * fitted.log_likelihood_error < 0.5

    def loss(offsets):
        return -on_grid(family, y, point + errors * offsets)[0]

    # All but the first two parameters are positive.
    lows = np.append([-0.7, -0.7], np.maximum(-0.9 * point / errors, -0.7)[2:])
    best = optimize.minimize(loss, 0 * point, bounds=[(low, 0.7) for low in lows], tol=1e-2)
    # The top of a function with errors of e is within 2e of the true top. The search takes half
    # as many draws as the final value, and stops within 0.005.
    assert -best.fun - exact < 0.005 + 2 * 2**0.5 * fitted.log_likelihood_error
    forecast, following = fitted.forecast(1, level=0.9), given(GRID, *point[3:])
    assert forecast["mean"] == pytest.approx(mass @ following.mean(), rel=0.03, abs=0.02)
    step = 1e-9 if family == "student_t" else 1
    for end, level in ((forecast["lower"], 0.05), (forecast["upper"], 0.95)):
        assert mass @ following.cdf(end - step) - 0.01 < level < mass @ following.cdf(end) + 0.01
        assert step < 1 or end % 1 == 0
    assert min(test.p_value for test in fitted.residual_tests().values()) > 0.001


def test_a_poisson_regression_is_a_generalized_linear_model():
    rng = np.random.default_rng(2)
    inputs = np.column_stack([np.ones(300), rng.normal(size=300)])
    y = rng.poisson(np.exp(inputs @ [3, 0.5]))
    fitted, theirs = (
        Regression().fit(y, inputs, family="poisson"),
        sm.GLM(y, inputs, sm.families.Poisson()).fit(),
    )
    assert_allclose([*fitted.params.values()] / theirs.bse, theirs.params / theirs.bse, atol=0.02)
    assert_allclose([*fitted.standard_errors.values()], theirs.bse, rtol=1e-3)


def test_large_counts_are_gaussian_in_their_logs():
    rng, model = np.random.default_rng(3), Level() + Season(4) + Noise()
    logs = 20 + rng.normal(0, 0.1, 80).cumsum() + rng.normal(0, 0.1, 80)
    counts = np.exp(logs).round()
    ours, gaussian = model.fit(counts, family="poisson"), model.fit(logs)
    assert ours.params == pytest.approx(gaussian.params, rel=0.01, abs=1e-6)
    assert ours.log_likelihood == pytest.approx(
        gaussian.log_likelihood - logs[4:].sum() - logs[:4].sum(), abs=0.01
    )


def test_a_season_of_zeros_is_forecast_as_zero():
    y = np.random.default_rng(5).poisson(np.tile([5, 9, 7, 0], 30))
    forecast = (Level() + Season(4)).fit(y, family="poisson").forecast(4)
    assert_allclose(forecast["mean"], y.reshape(-1, 4).mean(axis=0), rtol=0.15, atol=0.02)
    assert forecast["upper"][3] == Level().fit([0] * 30, family="poisson").forecast(1)["upper"] == 0


@pytest.mark.parametrize("family", CASES)
def test_a_long_series_keeps_an_honest_error(family):
    y, (_, own, sizes) = simulated(family, 1000), CASES[family]
    point = np.array([0.9, 0.5, 0.16, *own])
    density = AR.log_likelihood(y, family=family, **sizes)._whole
    value, error = density.with_errors(density.system.entries(point[None]))
    assert abs(value - on_grid(family, y, point)[0]) < 4 * error < 1


def test_student_t_ignores_wild_values():
    rng = np.random.default_rng(4)
    level = rng.normal(0, 0.3, 150).cumsum()
    y = level + rng.normal(size=150) + 50 * np.isin(np.arange(150), [20, 70, 149])
    robust, plain = ((Level() + Noise()).fit(y, family=f) for f in ("student_t", "gaussian"))
    errors = [np.std(fitted.components()["level"] - level) for fitted in (robust, plain)]
    assert errors[0] < 0.55 < errors[1]


@pytest.mark.optimized
@pytest.mark.slow
def test_a_long_particle_filter_agrees():
    y, (rho, mean, variance) = simulated("poisson"), (point := [0.9, 1.2, 0.16])
    callbacks = (
        lambda key, n: mean + (variance / (1 - rho**2)) ** 0.5 * jax.random.normal(key, (n,)),
        lambda key, x: mean + rho * (x - mean) + variance**0.5 * jax.random.normal(key),
        lambda count, x: count[0] * x - jnp.exp(x) - jax.scipy.special.gammaln(count[0] + 1),
    )
    runs = [
        smcx.bootstrap_filter(seed, *callbacks, y, 20_000).marginal_loglik for seed in range(10)
    ]
    ours = AR.log_likelihood(y, family="poisson", draws=50_000)(point)
    assert abs(ours - np.mean(runs)) < 4 * stats.sem(runs) < 0.2


@pytest.mark.parametrize("change", [20, 180])
def test_a_forecast_of_counts_has_the_coefficients_uncertainty_in_any_units(change):
    # The later change leaves a coefficient unknown until the last blocks.
    rng = np.random.default_rng(6)
    inputs = np.column_stack([np.ones(201), rng.normal(size=201), np.arange(201) >= change])
    y, inputs[200, 1] = rng.poisson(np.exp(inputs[:200] @ [8, 0.1, 0.2])), 30
    theirs = sm.GLM(y, inputs[:200], sm.families.Poisson()).fit()
    log_mean, variance = (
        inputs[200] @ theirs.params,
        inputs[200] @ theirs.cov_params() @ inputs[200],
    )
    inputs *= [1, 1e9, 1e-6]
    forecast = Regression().fit(y, inputs[:200], family="poisson").forecast(1, inputs[200:])
    ends = np.log([forecast["lower"][0], forecast["upper"][0]]) - log_mean
    # Four standard errors of these quantiles, among 10,000 pairs of draws.
    assert_allclose(ends / np.sqrt(variance + np.exp(-log_mean)), [-1.96, 1.96], atol=0.11)


def test_a_refusal_shows_every_digit_and_how_to_mark_no_exposure():
    level, counts = Level(), [3, 5, 4, 8, 6]
    with pytest.raises(ArgumentError, match=r"got 3\.0000000000000004\."):
        level.fit([(0.1 + 0.2) * 10, *counts], family="poisson")
    with pytest.raises(ArgumentError, match="2000001 successes in 2000000 trials"):
        level.fit([2_000_001, *counts], family="binomial", trials=2_000_000)
    exposure = [1, 1, 1, 1, 1, 0]
    with pytest.raises(ArgumentError, match="no exposure by NaN in y"):
        level.fit([*counts, 0], family="poisson", exposure=exposure)
    marked = level.fit([*counts, None], family="poisson", exposure=exposure)
    assert marked.log_likelihood == level.fit([*counts, None], family="poisson").log_likelihood
