from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import smcx
from sequince import ArgumentError, ConfigurationError, MemoryLimitError, ReliabilityWarning

FLOW = sm.datasets.nile.load_pandas().data["volume"]
NOISE = np.random.default_rng(0).normal(size=100)


def local_level(series, variances):
    model = 0, 0, 1, variances["level"], 1, variances["noise"]
    return smcx.kalman_filter(*model, series, diffuse=True).marginal_loglik


def normal(mean, variance, series=NOISE):
    return -0.5 * jnp.sum((series - mean) ** 2 / variance + jnp.log(variance))


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(powers=st.tuples(*[st.integers(-15, 15)] * 2), unit=st.sampled_from([1, 1e-7, 1e3]))
def test_the_nile_maximum_from_any_start_in_any_units(powers, unit):
    start = {"noise": 10.0 ** powers[0], "level": 10.0 ** powers[1]}
    found = smcx.fit(partial(local_level, FLOW * unit), start)
    assert found.converged
    assert found.params["noise"] / unit**2 == pytest.approx(15098.518, abs=5e-4)
    assert found.params["level"] / unit**2 == pytest.approx(1469.176, abs=5e-4)
    assert found.log_likelihood + 99 * np.log(unit) == pytest.approx(-633.46456364, abs=1e-8)
    assert not jax.config.jax_enable_x64


def test_a_variance_whose_optimum_is_zero(compilations):
    series, start = NOISE + np.diff(NOISE, prepend=0), {"noise": 1, "level": 1}
    smcx.fit(partial(local_level, FLOW.to_numpy()), start)
    compilations.clear()
    found = smcx.fit(partial(local_level, series), start)
    assert not compilations
    assert found.converged
    assert found.params == {"level": 0, "noise": pytest.approx(series.var(ddof=1), rel=1e-6)}
    assert np.isnan(found.standard_errors["level"])
    assert found.standard_errors["noise"] == pytest.approx(
        series.var(ddof=1) * (2 / 99) ** 0.5, rel=1e-3
    )


@pytest.mark.parametrize("start", [(1, 1), (100, 100), (0, 0)])
def test_an_offset_in_the_data_changes_nothing(start):
    # With no noise at all these data count as certain, and the likelihood jumps to -0.9.
    near = smcx.fit(partial(local_level, FLOW), {"noise": 1, "level": 1})
    far = smcx.fit(partial(local_level, FLOW + 1e13), dict(zip(near.params, start, strict=True)))
    assert far.converged
    assert far.params == pytest.approx(near.params, rel=0.01)
    assert far.standard_errors == pytest.approx(near.standard_errors, rel=0.02)


def test_a_flat_direction_may_lead_to_higher_ground():
    # At a share of zero the other coordinate has no effect, and at its start the share only harms.
    found = smcx.fit(lambda p: p[0] * (1 - 9 * (p[1] - 0.5) ** 2) - jnp.sqrt(p[0]) ** 4, [1, 0.0])
    assert_allclose(found.params, [0.5, 0.5], rtol=1e-5)
    found = smcx.fit(lambda p: p.prod() - jnp.sum(p**2) ** 2 / 10, np.zeros(3))
    assert_allclose(np.abs(found.params), 5 / 6, rtol=1e-5)


def test_the_end_of_a_level_ridge_is_no_estimate():
    found = smcx.fit(lambda p: normal(0, jnp.sum(jnp.sqrt(p) ** 2)), np.array([0, 3]))
    assert found.params.sum() == pytest.approx(np.mean(NOISE**2))
    assert np.isinf(found.standard_errors).all()


@pytest.mark.parametrize(
    ("variance", "starts"), [(jnp.exp, [-40, 0, 40]), (jnp.square, [1e-9, 1e9]), (abs, [3])]
)
def test_transformed_parameters_with_plateaus(variance, starts):
    for start in starts:
        found = smcx.fit(lambda p: normal(p[0], 0.01 + variance(p[1])), [100, start])
        assert found.converged
        assert_allclose(found.params[0], NOISE.mean(), atol=1e-7)
        assert_allclose(0.01 + variance(found.params[1]), NOISE.var(), rtol=1e-6)
        assert found.standard_errors[0] == pytest.approx(NOISE.std() / 10, rel=1e-3)
        assert variance is jnp.exp or found.params[1] > 0


@pytest.mark.parametrize("count", [3, 30])
def test_badly_scaled_and_correlated_coefficients(count):
    units = np.logspace(-9, 9, count)
    design = np.random.default_rng(1).normal(size=(100, count)) + 1e3
    found = smcx.fit(lambda p: normal((design * units) @ p, 1.0), np.zeros(count))
    inverse = np.linalg.pinv(design)
    errors = np.linalg.norm(inverse, axis=1)
    assert_allclose(found.params * units / errors, inverse @ NOISE / errors, atol=1e-5)
    assert_allclose(found.standard_errors * units, errors, rtol=1e-4)


@pytest.mark.parametrize(
    "function", [lambda p: normal(*jnp.abs(p)), lambda p: normal(p["mean"], p.variance)]
)
def test_a_series_keeps_its_names(function):
    found = smcx.fit(function, pd.Series({"mean": 1, "variance": 2}))
    assert dict(found.params) == pytest.approx({"mean": NOISE.mean(), "variance": NOISE.var()})
    assert found.standard_errors["mean"] == pytest.approx(NOISE.std() / 10, rel=1e-3)
    assert "variance" in repr(found)


def test_a_saddle_is_left_and_an_edge_is_found():
    found = smcx.fit(lambda p: -((p[0] * p[1] - 1) ** 2) - (p[0] - p[1]) ** 2 / 10, (0, 0))
    assert_allclose(np.abs(found.params), 1, rtol=1e-5)
    found = smcx.fit(lambda p: jnp.where(p[0] > 0.3, np.nan, p[0] - (p[1] - p[0]) ** 2), (0, 0))
    assert found.converged
    assert_allclose([found.params, found.standard_errors], [[0.3, 0.3], [np.nan, 0.5**0.5]], 1e-5)


@pytest.mark.parametrize("combine", [jnp.add, jnp.multiply])
def test_what_the_data_do_not_determine_has_an_infinite_error(combine):
    found = smcx.fit(lambda p: normal(p[0], combine(p[1], p[2])), np.array([1, 2, 3, 4]))
    assert_allclose(found.standard_errors, [NOISE.std() / 10, *[np.inf] * 3], rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: p[0] - p[1] ** 2,
        lambda p: normal(0, p[0], 0.0) - p[1] ** 2,
        lambda p: jnp.where(p[0] + p[1] > 3, np.nan, -((p[0] - 3) ** 2) - (p[1] - 3) ** 2),
        lambda p: -jnp.abs(NOISE[:99] - p[0]).sum() - p[1] ** 2,
    ],
    ids=["unbounded", "unbounded at an edge", "a slanting edge", "a kink"],
)
def test_failure_is_reported(function):
    with pytest.warns(ReliabilityWarning, match="no maximum"):
        assert not smcx.fit(function, [1, 0]).converged


def test_bad_arguments_are_named():
    with pytest.raises(ArgumentError, match="transition_covariance must be"):
        smcx.fit(partial(local_level, FLOW), {"noise": 1, "level": -1})
    with pytest.raises(ArgumentError, match="is -inf at initial_params"):
        smcx.fit(jnp.log, 0)
    with pytest.raises(ArgumentError, match=r"one number.*\(2,\)"):
        smcx.fit(jnp.sin, np.ones(2))
    with pytest.raises(ArgumentError, match="finite numbers"):
        smcx.fit(jnp.sin, np.nan)
    with pytest.raises(MemoryLimitError, match="1,000,000 parameters"):
        smcx.fit(jnp.sum, np.ones(10**6))
    with pytest.raises(ConfigurationError, match="plainly"):
        jax.jit(partial(smcx.fit, jnp.sin))(1.0)


def assert_fits_as(peer, model_of, series, start, **options):
    """Compare with statsmodels, whose own search is run on until it stops moving."""
    theirs = peer.fit(method="nm", maxiter=5000, xtol=1e-9, ftol=1e-12, disp=0, cov_type="approx")

    def run(params):
        prior, model, biases = model_of(params)
        return smcx.kalman_filter(*prior, *model, series, **biases, **options)

    ours = smcx.fit(lambda params: run(params).marginal_loglik, np.array(start))
    assert ours.converged
    assert ours.log_likelihood == pytest.approx(theirs.llf, abs=1e-7)
    assert_allclose(ours.params / theirs.bse, theirs.params / theirs.bse, atol=1e-4)
    assert_allclose(ours.standard_errors, theirs.bse, rtol=1e-3)
    _, model, biases = model_of(ours.params)
    forecast = smcx.kalman_forecast(run(ours.params), *model, 12, **biases)
    ends = np.hstack(forecast.observation_interval(0.9))
    future = theirs.get_forecast(12, exog=np.ones(12) if biases else None)
    assert_allclose(ends, future.conf_int(alpha=0.1), atol=1e-3)


@pytest.mark.slow
def test_sunspots_as_an_arma_agree_with_statsmodels(x64):
    series = sm.datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()

    def arma(params):
        mean, first, second, average, variance = params
        transition, shock = [[first, 1], [second, 0]], jnp.array([1, average])
        noise = variance * jnp.outer(shock, shock)
        prior = smcx.stationary_start(transition, noise)
        return prior, (transition, noise, [1, 0], 0), {"observation_bias": mean}

    peer = sm.tsa.SARIMAX(series, np.ones(len(series)), order=(2, 0, 1))
    assert_fits_as(peer, arma, series, [0, 0, 0, 0, 1])


@pytest.mark.slow
def test_quarterly_carbon_dioxide_with_gaps_agrees_with_statsmodels(x64):
    series = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()[::3]
    transition = np.zeros((5, 5))
    transition[[0, 0, 1, 3, 4], [0, 1, 1, 2, 3]], transition[2, 2:] = 1, -1

    def seasonal(params):
        noise = jnp.diag(jnp.pad(params[1:], (0, 2)))
        return (np.zeros(5), np.zeros((5, 5))), (transition, noise, [1, 0, 1, 0, 0], params[0]), {}

    peer = sm.tsa.UnobservedComponents(series, "lltrend", seasonal=4, use_exact_diffuse=True)
    assert np.isnan(series).any()
    assert_fits_as(peer, seasonal, series, [1, 1, 1, 1], diffuse=True)


@pytest.mark.parametrize("num_seen", [0, 1])
def test_a_series_that_says_nothing_is_refused(num_seen):
    # A diffuse start uses up the first emission.
    series = np.where(np.arange(100) < num_seen, 3.0, np.nan)
    with pytest.raises(ArgumentError, match="nothing to fit"):
        smcx.fit(partial(local_level, series), {"noise": 1, "level": 1})
