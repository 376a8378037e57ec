from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from statsmodels.datasets import nile

import smcx
from sequince import ArgumentError, MemoryLimitError, ReliabilityWarning

LEVEL = (0, 1, 1, 1, 1, 1)
NAN = np.nan


def test_local_level():
    result = smcx.kalman_filter(*LEVEL, [1, 2, 3])
    assert result.marginal_loglik == pytest.approx(-5.231597971, abs=1e-9)
    assert_allclose(result.filtered_means[:, 0], [1 / 2, 7 / 5, 31 / 13], rtol=1e-14)
    assert_allclose(result.predicted_covariances[:, 0, 0], [1, 3 / 2, 8 / 5], rtol=1e-14)
    assert result.log_evidence_increments.sum() == pytest.approx(result.marginal_loglik)


def test_a_gap():
    result = smcx.kalman_smoother(*LEVEL, [1, NAN, 3])
    assert result.marginal_loglik == pytest.approx(-3.953689284, abs=1e-9)
    assert result.log_evidence_increments[1] == 0
    assert_allclose(result.filtered_means[:, 0], [1 / 2, 1 / 2, 16 / 7])
    assert_allclose(result.smoothed_means[:, 0], [6 / 7, 11 / 7, 16 / 7])


def test_partial_rows_with_correlated_noise():
    result = smcx.kalman_filter(0, 1, 1, 1, [1, 1], [[1, 0.5], [0.5, 2]], [[1, NAN], [NAN, 2]])
    assert result.marginal_loglik == pytest.approx(-3.382260712, abs=1e-9)
    assert_allclose(result.filtered_means[:, 0], [1 / 2, 8 / 7])


def test_no_observation_noise():
    result = smcx.kalman_smoother(0, 4 / 3, 0.5, 1, 1, 0, [1, 2, 3])
    assert result.marginal_loglik == pytest.approx(-6.400656636, abs=1e-9)
    assert_allclose(result.smoothed_means[:, 0], [1, 2, 3])
    assert not result.smoothed_covariances.any()


def test_a_known_slope():
    noise = np.diag([1, 0])
    result = smcx.kalman_smoother([0, 1], noise, [[1, 1], [0, 1]], noise, [1, 0], 1, [1, 2, 4])
    assert result.marginal_loglik == pytest.approx(-4.616213355, abs=1e-9)
    assert_allclose(result.smoothed_means[:, 0], np.array([9, 27, 46]) / 13)


def test_time_varying_transition():
    result = smcx.kalman_smoother(0, 1, [2, 0.5], 1, 1, 1, [1, 2, 3])
    assert result.marginal_loglik == pytest.approx(-5.595058897, abs=1e-9)
    assert_allclose(result.smoothed_means[:, 0], [0.87142857, 2.11428571, 2.02857143])


@pytest.mark.parametrize("ignored", [1, np.inf])
def test_diffuse_start(ignored):
    result = smcx.kalman_smoother(0, ignored, 1, 1, 1, 1, [1, 2, 3], diffuse=True)
    assert result.marginal_loglik == pytest.approx(-4.296536370, abs=1e-9)
    assert_allclose(result.smoothed_means[:, 0], [1.5, 2, 2.5])
    assert_allclose(result.predicted_covariances[:, 0, 0], [np.inf, 2, 5 / 3])


@pytest.mark.parametrize("unit", [1, 1e-7, 1e3])
def test_nile_in_any_units(unit):
    flow = nile.load_pandas().data["volume"] * unit
    model = 1, 1469.1 * unit**2, 1, 15099 * unit**2
    diffuse = smcx.kalman_filter(0, 0, *model, flow, diffuse=True)
    assert diffuse.marginal_loglik + 99 * np.log(unit) == pytest.approx(-633.4645636489, abs=1e-9)
    proper = smcx.kalman_filter(0, 1e7 * unit**2, *model, flow)
    assert proper.marginal_loglik + 100 * np.log(unit) == pytest.approx(-641.5855784594, abs=1e-9)
    assert proper.filtered_means[-1, 0] / unit == pytest.approx(798.37029261, abs=1e-8)


def test_nearly_equal_sensors_in_float32():
    eye = np.eye(3)
    model = np.zeros(3), eye, eye, eye, [[1, 1, 1], [1, 1, 1 + 1e-4]], 1e-8 * np.eye(2), [[1, 1]]
    result = jax.jit(smcx.kalman_filter)(*map(np.float32, model))
    assert result.filtered_covariances.dtype == np.float32
    assert_allclose(np.diag(result.filtered_covariances[0]), [0.62501, 0.62501, 0.49999], atol=1e-3)


def test_a_vague_trend_in_float32():
    rng = np.random.default_rng(0)
    series = np.float32(5 + 0.1 * np.arange(50) + rng.normal(0, 0.1, 50))
    model = [0, 0], 1e6 * np.eye(2), [[1, 1], [0, 1]], np.diag([1e-4, 1e-6]), [1, 0], 0.01, series
    wide, narrow = smcx.kalman_smoother(*model), smcx.kalman_smoother(*map(np.float32, model))
    assert (wide.smoothed_means.dtype, narrow.smoothed_means.dtype) == (np.float64, np.float32)
    assert float(narrow.marginal_loglik) == pytest.approx(wide.marginal_loglik, abs=0.01)
    assert_allclose(narrow.smoothed_means, wide.smoothed_means, atol=1e-4)
    assert_allclose(narrow.smoothed_covariances, wide.smoothed_covariances, rtol=1e-2, atol=1e-8)


def test_a_huge_prior_variance_loses_no_digits():
    result = smcx.kalman_filter(0, 1e18, 1, 0, 1, 1e-6, [1, 2, 3])
    exact = [float(1 / (Fraction(1, 10**18) + n * 10**6)) for n in (1, 2, 3)]
    assert_allclose(result.filtered_covariances[:, 0, 0], exact, rtol=1e-7)


def test_what_is_certain_adds_nothing_and_what_is_impossible_is_named():
    constant = 0, 1, 1, 0, 0.3, 0
    result = smcx.kalman_filter(*constant, [0.7, 0.7, 0.7])
    assert result.log_evidence_increments[1:].tolist() == [0, 0]
    with pytest.warns(ReliabilityWarning, match="step 2"):
        assert smcx.kalman_filter(*constant, [0.7, 0.7, 0.8]).marginal_loglik == -np.inf


@pytest.mark.parametrize(
    "series",
    [
        [1, None, 3],
        (1.0, NAN, 3.0),
        np.array([[1], [NAN], [3]]),
        np.ma.masked_equal([1, 2, 3], 2),
        pd.Series([1, None, 3], dtype="Int64", index=pd.date_range("2020", periods=3)),
        pd.DataFrame({"flow": pd.array([1, pd.NA, 3], dtype="Float64")}),
        jnp.array([1, NAN, 3]),
    ],
)
def test_data_in_any_form(series):
    result = smcx.kalman_filter(np.zeros(1), *LEVEL[1:], series)
    assert result.marginal_loglik == pytest.approx(-3.953689284, abs=1e-9)


def test_one_emission():
    result = smcx.kalman_smoother(0, 1, np.zeros((0, 1, 1)), 1, 1, 1, [2], transition_bias=5)
    assert_allclose([result.smoothed_means[0, 0], result.smoothed_covariances[0, 0, 0]], [1, 0.5])


def test_float64_results_survive_arithmetic_and_the_flag_is_untouched():
    means = smcx.kalman_filter(*LEVEL, [1e9 + 1, 2, 3]).filtered_means
    assert 2 * means[0, 0] - 1e9 == pytest.approx(1, abs=4 * np.spacing(1e9))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation_covariance": -1}, "observation_covariance must be symmetric and positive"),
        ({"transition_covariance": [[1, 2], [2, 1]]}, "transition_covariance must be symmetric"),
        ({"transition_covariance": [[0, 1e-9], [1e-9, 1]]}, "transition_covariance must be"),
        ({"initial_covariance": [[1, 0.5], [0, 1]]}, "initial_covariance must be symmetric"),
        ({"observation_covariance": [1, -1, 1]}, r"observation_covariance\[1\] must be"),
        ({"transition_matrix": [[1, NAN], [0, 1]]}, r"transition_matrix must be finite.*\[0, 1\]"),
        ({"emissions": [1, np.inf, 3]}, "emissions must be finite"),
        ({"transition_matrix": np.ones((3, 2, 2))}, r"\(2, 2\), or \(2, 2, 2\).*\(3, 2, 2\)"),
        ({"observation_matrix": np.eye(2)}, r"observation_matrix.*\(1, 2\).*got shape \(2, 2\)"),
        ({"transition_covariance": 1}, r"transition_covariance must have shape \(2, 2\)"),
        ({"emissions": []}, "emissions must have shape"),
        ({"emissions": ["a", "b"]}, "emissions must"),
        ({"initial_mean": None}, "initial_mean must be an array"),
        ({"inputs": [1, 2, 3]}, "inputs would have no effect"),
        ({"observation_input_matrix": 1}, "observation_input_matrix needs inputs"),
        ({"observation_input_matrix": 1, "inputs": [1, 2]}, r"inputs.*\(3,\).*got shape \(2,\)"),
        ({"diffuse": [0, 1]}, "Boolean mask"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model = {
        "initial_mean": [0, 0],
        "initial_covariance": np.eye(2),
        "transition_matrix": np.eye(2),
        "transition_covariance": np.eye(2),
        "observation_matrix": [1, 0],
        "observation_covariance": 1,
        "emissions": [1, 2, 3],
    }
    with pytest.raises(ArgumentError, match=message):
        smcx.kalman_filter(**model | change)


def test_a_negative_variance_is_nan_under_jit():
    run = jax.jit(lambda q: smcx.kalman_smoother(0, 1, 1, [[q]], 1, 1, [1, 2, 3]))
    assert all(np.isnan(field).all() for field in jax.tree.leaves(run(-0.1)))
    assert run(1.0).marginal_loglik == pytest.approx(-5.231597971)


def test_too_much_memory_is_refused():
    eye = np.eye(1000)
    with pytest.raises(MemoryLimitError, match="GiB"):
        smcx.kalman_filter(eye[0], eye, eye, eye, eye[0], 1, np.zeros(10**6))


@pytest.mark.parametrize(("noise", "variance", "value"), [(4e-7, 1, NAN), (0, 3e6, 0)])
def test_a_slow_drift_in_float32_is_not_taken_for_a_steady_state(noise, variance, value):
    steps = 100_000
    result = smcx.kalman_smoother(0, 1, 1, noise, 1, variance, np.full(steps, value, np.float32))
    last = 1 + (steps - 1) * noise if noise else 1 / (1 + steps / variance)
    # Each step moves the variance by a few units of rounding, so it is resolved to about a sixth.
    assert result.filtered_covariances[-1, 0, 0] - 1 == pytest.approx(last - 1, rel=0.2)
    assert result.smoothed_covariances[-1, 0, 0] == result.filtered_covariances[-1, 0, 0]


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_variances_beyond_float32_are_not_narrowed(unit):
    series, variance = np.float32([unit, 2 * unit, 3 * unit]), unit**2
    result = smcx.kalman_filter(0, variance, 1, variance, 1, variance, series)
    assert result.marginal_loglik + 3 * np.log(unit) == pytest.approx(-5.231597971, abs=1e-6)


def test_a_bad_model_is_refused_even_if_nothing_is_observed():
    with pytest.raises(ArgumentError, match="transition_covariance"):
        smcx.kalman_filter(0, 1, 1, -1, 1, 1, [NAN] * 3)


def test_dates_are_not_numbers():
    with pytest.raises(ArgumentError, match="emissions"):
        smcx.kalman_filter(*LEVEL, pd.Series(pd.to_datetime(["2020-01-01", None])))


def test_a_lagged_input_may_lack_its_first_row():
    lagged = pd.Series([1.0, 2, 3]).shift()
    result = smcx.kalman_filter(*LEVEL, [1, 3, 6], inputs=lagged, transition_input_matrix=1)
    assert result.marginal_loglik == pytest.approx(-5.231597971, abs=1e-9)


def test_a_jitted_function_may_close_over_the_model_and_the_data():
    # XLA aborts the process if it folds a constant into the fused loop.
    series = np.arange(8, dtype=np.float32)
    compiled = jax.jit(lambda: smcx.kalman_smoother(*LEVEL, series).marginal_loglik)()
    covariance = np.minimum.outer(series, series) + 1 + np.eye(8)
    assert compiled == pytest.approx(multivariate_normal.logpdf(series, cov=covariance), rel=1e-5)
