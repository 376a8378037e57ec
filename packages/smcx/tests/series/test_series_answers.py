"""Published values, and statsmodels as an oracle."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, signal, stats
from statsmodels.stats.diagnostic import acorr_ljungbox
from statsmodels.tsa.statespace.tests.results import results_sarimax

from smcx.series import ARIMA, Cycle, Level, Noise, Regression, Season, Trend

AIRLINE = ARIMA((0, 1, 1), (0, 1, 1, 12))
PASSENGERS = np.log(results_sarimax.air2_data)
FLOW = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
RNG = np.random.default_rng(0)
INPUTS = np.column_stack([RNG.normal(size=144), np.arange(144) >= 100])
GAPPY = np.where(RNG.random(144) < 0.1, np.nan, PASSENGERS + INPUTS @ [0.02, 0.3])
SHOCKS = np.random.default_rng(1).normal(size=(4, 600))
DAMPED = (signal.lfilter([1], [1, -0.9], SHOCKS[0]) + 2 * SHOCKS[1]).cumsum() + 2 * SHOCKS[2]
DAMPED += signal.lfilter([1], [1, -1.2, 0.9], SHOCKS[3])


def test_the_airline_model_gives_statas_values():
    fitted = AIRLINE.fit(PASSENGERS)
    assert fitted.log_likelihood == pytest.approx(244.6965, abs=1e-4)
    assert (fitted.aic, fitted.bic) == pytest.approx((-483.393, -474.767), abs=1e-3)
    assert [fitted["ma1"], fitted["seasonal_ma1"]] == pytest.approx([-0.4018, -0.5569], abs=1e-4)
    errors = [fitted.standard_errors[name] for name in ("ma1", "seasonal_ma1")]
    assert errors == pytest.approx([0.0896442, 0.0731055], rel=1e-3)


@pytest.mark.parametrize(
    ("column", "rows", "model", "higher"),
    [
        ("realgdp", slice(None), ARIMA((2, 1, 2)), [1.67237, -0.67262, -1.30933, 0.32086, 2934]),
        ("realcons", slice(-80, None), ARIMA((2, 1, 2)), [0.0784, 0.8647, 0.3601, -0.6398, 1057]),
        (
            "realgovt",
            slice(-80, None),
            ARIMA((2, 0, 1), constant=True),
            [1.99456, -0.99616, -1, 892.9, 169.8],
        ),
    ],
)
def test_a_start_that_lags_is_followed_to_its_higher_maximum(column, rows, model, higher):
    y = sm.datasets.macrodata.load().data[column][rows]
    assert model.fit(y).log_likelihood > model.log_likelihood(y)(higher) - 1e-4


def test_wholesale_prices_give_statas_values():
    fitted = ARIMA((1, 1, 1), constant=True).fit(results_sarimax.wpi1_data)
    assert fitted.log_likelihood == pytest.approx(-135.3513, abs=1e-4)
    assert list(fitted.params.values()) == pytest.approx([0.8742, -0.412, 0.7498, 0.5257], abs=1e-3)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    power=st.integers(-30, 30), offset=st.sampled_from([0, -1e3, 1e9]), padding=st.integers(0, 9)
)
def test_the_nile_in_any_units(power, offset, padding):
    unit = 10.0**power
    flow = np.pad((FLOW + offset) * unit, padding, constant_values=np.nan)
    fitted = (Level() + Noise()).fit(flow)
    assert_allclose(np.array([*fitted.params.values()]) / unit**2, [1469.176, 15098.518], 1e-4)
    assert fitted.log_likelihood + 99 * np.log(unit) == pytest.approx(-633.464564, abs=1e-5)


def unobserved(**options):
    return lambda y, inputs: sm.tsa.UnobservedComponents(
        y, exog=inputs, mle_regression=False, use_exact_diffuse=True, **options
    )


def sarimax(order, seasonal, **options):
    return lambda y, inputs: sm.tsa.SARIMAX(
        y, inputs, order, seasonal, mle_regression=False, use_exact_diffuse=True, **options
    )


@pytest.mark.parametrize("y", [PASSENGERS + INPUTS @ [0.02, 0.3], GAPPY], ids=["whole", "gaps"])
@pytest.mark.parametrize(
    ("model", "peer_of"),
    [
        (Noise() + Trend() + Season(12), unobserved(level="lltrend", seasonal=12)),
        (
            Noise() + Level() + Season(7.5, 2),
            unobserved(level="llevel", freq_seasonal=[{"period": 7.5, "harmonics": 2}]),
        ),
        (AIRLINE, sarimax((0, 1, 1), (0, 1, 1, 12))),
        (ARIMA((2, 1, 0), (1, 0, 1, 12)), sarimax((2, 1, 0), (1, 0, 1, 12))),
        (ARIMA((3, 1, 1)), sarimax((3, 1, 1), (0, 0, 0, 0))),
    ],
    ids=lambda part: str(part).replace(" ", "")[:30].partition("<")[0],
)
def test_everything_agrees_with_statsmodels_at_our_estimates(model, peer_of, y):
    fitted = (model + Regression()).fit(y, INPUTS)
    assert fitted.converged
    assert fitted.names[-2:] == ("x0", "x1")
    params, peer = np.array([*fitted.params.values()]), peer_of(y, INPUTS)
    if "seasonal_ar1" in fitted.names:
        assert peer.param_names[2:4] == ["ar.S.L12", "ma.S.L12"]
    theirs = peer.smooth(params[:-2], cov_type="none")
    is_counted = ~np.isnan(residuals := fitted.residuals())
    assert is_counted.sum() == fitted.num_observations
    kept = 2 if isinstance(model, ARIMA) else peer.k_states
    expected = theirs.llf_obs[is_counted].sum() - kept * np.log(2 * np.pi) / 2
    assert fitted.log_likelihood == pytest.approx(expected, abs=1e-6)
    assert_allclose(
        residuals[102:],
        np.where(is_counted, theirs.standardized_forecasts_error[0], np.nan)[102:],
        atol=1e-6,
    )
    assert_allclose(params[-2:], theirs.filtered_state[-2:, -1], atol=1e-7)
    errors = np.sqrt(theirs.filtered_state_cov[-2:, -2:, -1].diagonal())
    assert_allclose([*fitted.standard_errors.values()][-2:], errors, rtol=1e-6)

    forecast, future = (
        fitted.forecast(14, INPUTS[-14:], level=0.8),
        theirs.get_forecast(14, exog=INPUTS[-14:]),
    )
    assert_allclose(
        np.c_[forecast["lower"], forecast["upper"]], future.conf_int(alpha=0.2), atol=1e-6
    )
    parts = fitted.components()
    total = sum(parts[name] for name in parts.dtype.names if name != "slope")
    assert_allclose(total[~np.isnan(y)], y[~np.isnan(y)])
    if "level" in parts.dtype.names:
        assert_allclose(parts["level"], theirs.level.smoothed, atol=1e-6)
        spread = fitted.components(standard_errors=True)["level"]
        assert_allclose(spread[102:] ** 2, theirs.level.smoothed_cov[102:], rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ARIMA((2, 0, 2), constant=True), sm.datasets.sunspots.load().data["SUNACTIVITY"]),
        (Trend(damped=True) + Cycle() + Noise(), DAMPED),
        (
            Regression(drifting=True) + Noise(),
            INPUTS[:, 0] * FLOW.repeat(2)[:144] + RNG.normal(0, 30, 144),
        ),
    ],
    ids=["ARMA", "damped", "drifting"],
)
def test_estimates_are_a_peak_of_the_density_with_its_curvature(model, y):
    inputs = INPUTS[:, 0] if "Regression" in str(model) else None
    fitted, density = model.fit(y, inputs), model.log_likelihood(y, inputs)
    assert density(fitted.params) == pytest.approx(fitted.log_likelihood, abs=1e-9)
    point, errors = np.array([[*part.values()] for part in (fitted.params, fitted.standard_errors)])
    axes = 1e-3 * np.diag(errors)[np.isfinite(errors)]
    corners = [
        (a * axes[:, None] + b * axes).reshape(-1, len(point)) for a in (1, -1) for b in (1, -1)
    ]
    curvature = np.dot([-1, 1, 1, -1], [density(point + corner) for corner in corners]) / 4e-6
    assert_allclose(np.linalg.inv(curvature.reshape(len(axes), -1)).diagonal(), 1, rtol=0.02)
    assert_allclose(density(point + axes), density(point - axes), atol=1e-5)


def test_damped_states_have_the_covariances_that_define_them():
    lags, y = np.arange(30), RNG.normal(size=30)
    cycle = linalg.toeplitz(2 / (1 - 0.8**2) * 0.8**lags * np.cos(2 * np.pi * lags / 7))
    density = (Cycle() + Noise()).log_likelihood(y)
    expected = stats.multivariate_normal.logpdf(y, cov=cycle + np.eye(30) / 2)
    assert density([2, 0.8, 7, 0.5]) == pytest.approx(expected)
    changes = linalg.toeplitz(2 / (1 - 0.8**2) * 0.8 ** lags[:-1]) + 3 * np.eye(29)
    expected = stats.multivariate_normal.logpdf(np.diff(y), cov=changes)
    assert Trend(damped=True).log_likelihood(y, given=1)([3, 2, 0.8]) == pytest.approx(expected)
    assert density([[2, 1, 7, 0.5], [-2, 0.8, 7, 0.5], [2, 0.8, 1, 0.5]]).tolist() == [-np.inf] * 3


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), p=st.integers(0, 2), d=st.integers(0, 2), q=st.integers(1, 3))
@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
def test_arma_terms_are_stationary_and_invertible_whatever_the_data(seed, p, d, q):
    y = np.random.default_rng(seed).normal(size=60)
    fitted = ARIMA((p, d, q), constant=True).fit(y.cumsum() if seed % 2 else y)
    terms = np.array([*fitted.params.values()])
    assert (np.abs(np.roots([1, *-terms[:p]])) < 1).all()
    assert (np.abs(np.roots([1, *terms[p : p + q]])) < 1 + 1e-7).all()


def test_a_variance_of_zero_is_exact_and_has_no_error():
    y = np.diff(np.random.default_rng(1).normal(size=101))
    fitted = (Level() + Noise()).fit(y)
    assert fitted.params == {"level_variance": 0, "noise_variance": pytest.approx(y.var(ddof=1))}
    assert np.isnan(fitted.standard_errors["level_variance"])


def test_the_residual_tests_are_the_usual_ones():
    fitted = AIRLINE.fit(pd.Series(PASSENGERS))
    found, residuals = fitted.residual_tests(), fitted.residuals().dropna()
    assert_allclose(found["ljung_box"], acorr_ljungbox(residuals, [24], model_df=2).iloc[0])
    assert_allclose(found["jarque_bera"], sm.stats.jarque_bera(residuals)[:2])
    assert_allclose(
        found["heteroskedasticity"],
        sm.tsa.stattools.breakvar_heteroskedasticity_test(residuals.to_numpy())[:2],
    )


def test_given_rows_make_models_with_different_starts_comparable():
    models, unit = [Level() + Noise(), Trend() + Season(4)], 1000
    for model in models:
        small, large = (model.log_likelihood(FLOW * k, given=5) for k in (1, unit))
        point = np.full(len(small.names), 1e3)
        assert small.num_observations == 95
        assert small(point) - large(point * unit**2) == pytest.approx(95 * np.log(unit))
    theirs = unobserved(level="llevel")(FLOW, None).loglikeobs([9e3, 1e3])[5:].sum()
    assert models[0].log_likelihood(FLOW, given=5)([1e3, 9e3]) == pytest.approx(theirs)
