"""The compiled engine, against the JAX scan and exact answers."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import smcx
from smcx.gaussian import arguments, engine, tasks
from smcx.gaussian.scan import linear

from .kalman_models import assert_agree, by_joint_density, plain_model, random_model

seeds = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def split(model, free=0):
    terms = arguments.with_inputs_folded(model, True) if "inputs" in model else model
    mask = np.arange(len(model["initial_mean"])) < free
    return engine.Model(*map(terms.get, engine.Model._fields[:-1]), mask), model["emissions"]


@pytest.mark.slow
def test_the_scan_gives_the_same_fields(x64):
    for seed in range(60):
        model = random_model(seed, 4, 2, gaps=seed % 3 / 3, rank=[None, 2][seed % 2])
        mask = np.arange(4) < seed % 5
        terms = tasks.with_diffuse({"diffuse": mask}, arguments.with_inputs_folded(model, True))[0]
        expected = linear.solve(terms, tasks.Task(tasks.FILTERED | tasks.SMOOTHED, mask))
        found = smcx.kalman_smoother(**model, diffuse=mask)
        # The means and finite covariances of an undetermined state are arbitrary.
        is_known = np.isfinite(expected["predicted_covariances"]).all(axis=(1, 2))
        for name, field in expected.items():
            rows = is_known if name.startswith(("predicted", "filtered")) else ...
            assert_allclose(getattr(found, name)[rows], field[rows], 1e-7, 1e-7, err_msg=name)


@seeds
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 18),
    count=st.integers(1, 10),
    free=st.integers(0, 3),
    varying=st.booleans(),
)
def test_gradients_of_any_shape_match_differences(seed, size, count, free, varying):
    model, series = split(random_model(seed, size, count, 20, varying=varying), free)
    slopes, rng = engine.gradient(model, series, range(size))[1], np.random.default_rng(seed)
    for name, term in zip(model._fields[:-1], model, strict=False):
        step = 1e-6 * rng.normal(size=term.shape)
        step = step + step.mT if name.endswith("covariance") else step
        low, high = (
            engine.log_likelihood(model._replace(**{name: term + sign * step}), series)
            for sign in (-1, 1)
        )
        expected = pytest.approx((high - low) / 2, rel=1e-5, abs=1e-10)
        assert np.vdot(getattr(slopes, name), step) == expected, name
    last = engine.gradient(model, series, [size - 1])[1]
    assert_allclose(last.transition_matrix[..., -1], slopes.transition_matrix[..., -1], atol=1e-12)


def test_the_gradient_where_a_direction_is_never_determined():
    series = np.random.default_rng(0).normal(size=30)

    def at(weight):
        return split(plain_model(np.eye(2), np.eye(2), [[weight, 1]], 1, series), 2)

    change = engine.log_likelihood(*at(0.6 + 1e-6)) - engine.log_likelihood(*at(0.6 - 1e-6))
    slope = engine.gradient(*at(0.6), [0])[1].observation_matrix[0, 0]
    assert slope == pytest.approx(change / 2e-6, rel=1e-6)


def test_a_batch_on_threads_and_series_that_share_a_model():
    model, series = split(random_model(0, length=60), 2)
    scales = np.append(np.linspace(0.5, 2, 399), -1)
    batch = engine.Model(*(term[None] for term in model))
    batch = batch._replace(transition_covariance=scales[:, None, None] * model[3])
    found = engine.log_likelihood(batch, series[None])
    assert np.isnan(found[-1])
    assert found[-2] == engine.log_likelihood(
        model._replace(transition_covariance=2 * model[3]), series
    )
    names, one = tasks.FILTERED | tasks.SMOOTHED, engine.Model(*(term[None] for term in model))
    shared = engine.moments(one, scales[:, None, None] * series, names, shared=True)
    for name, field in engine.moments(model, -series, names).items():
        assert_allclose(shared[name][-1], field, atol=1e-12, err_msg=name)


def test_a_long_deterministic_trend_keeps_its_smoothed_variances():
    length = 20_000
    model = plain_model([[1, 1], [0, 1]], np.zeros((2, 2)), [[1, 0]], 1, np.zeros(length))
    found = smcx.kalman_smoother(**model, diffuse=True).smoothed_covariances[[0, 20, -1], 1, 1]
    assert_allclose(found, 12 / (length**3 - length), rtol=1e-6)


def test_a_model_that_strains_a_dense_covariance_is_right():
    # Two sensors of one state, which differ by a millionth of its deviation.
    model = 0, 1, 1, 1, [1, 1], 1e-14 * np.eye(2)
    found = smcx.kalman_filter(*model, [[0, 1e-7]]).marginal_loglik
    assert found == pytest.approx(-np.log(2 * np.pi) - np.log(2e-14) / 2 - 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("diffuse", [False, True])
def test_a_break_that_strains_a_dense_covariance_is_right_however_called(diffuse, x64, tmp_path):
    # A huge shock cuts the series in two, and the gap hides the lost digits for a step.
    series, shocks = np.random.default_rng(0).normal(size=14), np.tile(np.eye(2), (13, 1, 1))
    series[6], series[11], shocks[3] = np.nan, 40, 3e17 * np.eye(2)
    model = np.zeros(2), np.eye(2), np.diag([1, -1]), shocks, [1, 1], 1
    options = {"diffuse": diffuse, "gate": 0.999}
    whole = smcx.kalman_filter(*model, series, **options)
    after = smcx.kalman_filter(
        *model[:3], np.eye(2), *model[4:], series[4:], diffuse=True, gate=0.999
    )
    assert np.flatnonzero(whole.rejected).tolist() == [11]
    assert_allclose(whole.filtered_means[6:], after.filtered_means[2:], rtol=1e-6)

    stream = smcx.kalman_stream(*model, **options)
    for time, emission in enumerate(series):
        latest = stream.update(emission)
        if time == 8:
            stream.save(tmp_path / "saved")
            stream = smcx.kalman_stream(*model, **options).restore(tmp_path / "saved")
    assert stream.marginal_loglik == pytest.approx(float(whole.marginal_loglik), rel=1e-8)
    assert_allclose(latest.filtered_covariances[0], after.filtered_covariances[-1], rtol=1e-6)
    if diffuse:
        return

    def log_likelihood(noise):
        return smcx.kalman_filter(*model[:5], noise, series, **options).marginal_loglik

    slope = (log_likelihood(1.001) - log_likelihood(0.999)) / 0.002
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_likelihood)))(np.array([-1.0, 1]))
    assert_allclose([values, slopes], [[np.nan, whole.marginal_loglik], [np.nan, slope]], rtol=1e-5)
    traced = jax.jit(lambda y: smcx.kalman_filter(*model, y, **options))(series)
    assert_allclose(traced.filtered_means, whole.filtered_means, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shock", [1e8, 1e9, 1e12])
def test_smoothed_covariances_after_a_huge_shock(shock, x64):
    series, shocks = np.random.default_rng(0).normal(size=14), np.tile(np.eye(2), (13, 1, 1))
    shocks[3] *= shock
    start, sensor = (np.zeros(2), np.eye(2), np.array([[1, 1], [0, 1]])), ([1, 0], 1)
    after = smcx.kalman_smoother(*start, np.eye(2), *sensor, series[4:], diffuse=True)
    for method in smcx.kalman_smoother, jax.jit(smcx.kalman_smoother):
        found = method(*start, shocks, *sensor, series).smoothed_covariances
        assert_allclose(found[4:], after.smoothed_covariances, atol=1e-6)


@pytest.mark.slow
def test_wide_numbers_give_the_same_fields():
    for seed in range(6):
        model = random_model(seed, 4, 2, gaps=seed % 3 / 3, rank=[None, 2][seed % 2])
        model, series = split(model, seed % 5)
        narrow, wide = (
            running.advance(running.begin(), 0, {"emissions": series})[1]
            for running in (engine.Filter(model), engine.Filter(model, is_wide=True))
        )
        for name, field in narrow.items():
            assert_allclose(wide[name], field, 1e-7, 1e-7, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("diffuse", [False, True])
def test_a_stream_of_two_precise_sensors_matches_one_pass(diffuse):
    model, series = (0, 1e6, 1, 1, [1, 1], 1e-14 * np.eye(2)), [[0, 1e-7], [1, 1], [2, 2 - 1e-7]]
    stream = smcx.kalman_stream(*model, diffuse=diffuse)
    found = [stream.update(row).log_evidence_increments[0] for row in series]
    expected = smcx.kalman_filter(*model, series, diffuse=diffuse).log_evidence_increments
    assert_allclose(found, expected, rtol=1e-7)


def test_a_slowly_determined_season_matches_least_squares():
    angles = 2 * np.pi / 365.25 * np.arange(1, 3)
    move = np.eye(5)
    for i, (c, s) in enumerate(zip(np.cos(angles), np.sin(angles), strict=True)):
        move[2 * i + 1 : 2 * i + 3, 2 * i + 1 : 2 * i + 3] = [[c, s], [-s, c]]
    series = np.random.default_rng(0).normal(size=150)
    model = plain_model(move, 1e-3 * np.eye(5), [[1, 1, 0, 1, 0]], 1, series)
    loglik, means, _ = by_joint_density(model, 5)
    expected = {"marginal_loglik": loglik, "smoothed_means": means}
    assert_agree(smcx.kalman_smoother(**model, diffuse=True), expected, 1e-7)


def test_plain_linear_calls_import_no_compiler():
    script = """if True:
        import sys, smcx
        result = smcx.kalman_smoother(0, 1, 1, 1, 1, 1, [1, 2], diffuse=True, gate=0.99)
        smcx.kalman_forecast(result, 1, 1, 1, 1, 2).observation_interval()
        smcx.kalman_stream(0, 1, 1, 1, 1, 1).update(1)
        assert not {"jax", "numba"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_likelihood_stores_no_covariances():
    eye = np.eye(3, dtype=np.float32)
    loglik = jax.jit(lambda y: smcx.kalman_filter(eye[0], eye, eye, eye, eye[0], 1, y)[0])
    assert "1234x3" not in loglik.lower(np.zeros(1234, np.float32)).as_text()


def test_a_compiled_smoother_is_one_callback():
    smoother = jax.jit(lambda y: smcx.kalman_smoother(0, 1, 1, 1, 1, 1, y))
    assert smoother.lower(np.zeros(5, np.float32)).as_text().count("custom_call") == 1
