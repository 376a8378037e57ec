from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.initialization import Initialization
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import smcx

from .kalman_models import assert_agree, by_joint_density, plain_model, random_model

seeds = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def by_statsmodels(model, diffuse=None):
    (length, count), size = model["emissions"].shape, len(model["initial_mean"])
    system = KalmanSmoother(count, size, tolerance=0)
    system.bind(np.ascontiguousarray(model["emissions"]))

    def over_time(term):
        padded = np.concatenate([term, term[-1:]])[:length]
        return np.asfortranarray(np.moveaxis(padded, 0, -1))

    for theirs, ours in [
        ("transition", "transition_matrix"),
        ("state_cov", "transition_covariance"),
        ("design", "observation_matrix"),
        ("obs_cov", "observation_covariance"),
    ]:
        system[theirs] = over_time(model[ours]) if model[ours].ndim == 3 else model[ours]
    system["selection"] = np.eye(size)
    for theirs, stage, start in ("state", "transition", 1), ("obs", "observation", 0):
        if "inputs" in model:
            effect = model[f"{stage}_input_matrix"] @ model["inputs"][start:, :, None]
            system[f"{theirs}_intercept"] = over_time(model[f"{stage}_bias"] + effect[..., 0])
    start, free = Initialization(size), diffuse or 0
    if free:
        start.set((0, free), "diffuse")
    if free < size:
        known = model["initial_covariance"][free:, free:]
        start.set((free, size), "known", model["initial_mean"][free:], stationary_cov=known)
    system.initialize(start)
    found = system.smooth()
    fields = {"marginal_loglik": found.llf_obs.sum(), "log_evidence_increments": found.llf_obs}
    is_gap = np.isnan(model["emissions"])
    fields["standardized_innovations"] = np.full(is_gap.shape, np.nan)
    fields["standardized_innovations"][~is_gap] = found.standardized_forecasts_error.T[~is_gap]
    for stage in ("predicted", "filtered", "smoothed"):
        fields[f"{stage}_means"] = getattr(found, f"{stage}_state").T[:length]
        fields[f"{stage}_covariances"] = getattr(found, f"{stage}_state_cov").T[:length]
    return fields


def by_least_squares(model, free):
    loglik, means, joint = by_joint_density(model, free)
    return loglik, means, np.einsum("titj->tij", joint.reshape(*means.shape, *means.shape))


@pytest.mark.parametrize("varying", [False, True])
@seeds
@given(seed=st.integers(0, 10**6), gaps=st.sampled_from([0, 0.3, 0.8]))
def test_random_models_agree_with_statsmodels(varying, seed, gaps):
    model = random_model(seed, varying=varying, gaps=gaps)
    assert_agree(smcx.kalman_smoother(**model), by_statsmodels(model))


@seeds
@given(seed=st.integers(0, 10**6))
def test_singular_covariances_agree_with_statsmodels(seed):
    model = random_model(seed, rank=2) | {"observation_covariance": np.array([[1, 2], [2, 4.0]])}
    assert_agree(smcx.kalman_smoother(**model), by_statsmodels(model))


@pytest.mark.parametrize(("size", "count"), [(16, 16), (20, 3), (2, 20)])
@pytest.mark.slow
def test_large_models_that_settle_between_gaps(size, count):
    model = random_model(0, size, count, 400, gaps=0)
    model["emissions"][[150, 151, 399], 0] = np.nan
    assert_agree(smcx.kalman_smoother(**model), by_statsmodels(model))


@seeds
@given(seed=st.integers(0, 10**6), free=st.sampled_from([2, 3]))
def test_diffuse_states_match_generalised_least_squares(seed, free):
    model = random_model(seed)
    model["initial_mean"][:free] = 0
    result = smcx.kalman_smoother(**model, diffuse=np.arange(3) < free)
    loglik, means, covariances = by_least_squares(model, free)
    assert result.marginal_loglik == pytest.approx(loglik, abs=1e-7)
    assert_allclose(result.smoothed_means, means, rtol=1e-6, atol=1e-7)
    assert_allclose(result.smoothed_covariances, covariances, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_a_diffuse_seasonal_model_agrees_with_statsmodels():
    season = np.vstack([-np.ones(11), np.eye(10, 11)])
    transition = scipy.linalg.block_diag([[1, 1], [0, 1]], season)
    series = np.random.default_rng(0).normal(size=80).cumsum()
    series[[2, 5, 14, 40]] = np.nan
    noise, design = np.diag([1, 0.01, 0.1] + [0] * 10), [[1, 0, 1] + [0] * 10]
    model = plain_model(transition, noise, design, 0.5, series)
    result, expected = smcx.kalman_smoother(**model, diffuse=True), by_statsmodels(model, 13)
    for name in ("log_evidence_increments", "smoothed_means", "smoothed_covariances"):
        assert_allclose(getattr(result, name), expected[name], atol=1e-8, err_msg=name)
    is_spent = np.isnan(result.standardized_innovations)
    assert is_spent.sum() == 13 + 4
    assert_allclose(
        result.standardized_innovations[27:], expected["standardized_innovations"][27:], atol=1e-8
    )
    is_known = np.isfinite(np.einsum("tii->ti", result.filtered_covariances))
    assert_allclose(
        result.filtered_means[is_known], expected["filtered_means"][is_known], atol=1e-8
    )
    assert np.isinf(result.filtered_covariances[12]).any()
    assert np.isfinite(result.filtered_covariances[26:]).all()


@pytest.mark.slow
@seeds
@given(seed=st.integers(0, 10**6), rank=st.sampled_from([None, 1, 2]))
def test_a_filter_that_merges_its_diffuse_states_agrees_with_one_that_does_not(seed, rank):
    model = random_model(seed, gaps=0.5, rank=rank)
    model["transition_covariance"] = random_model(seed, rank=rank and 2)["transition_covariance"]
    expected = smcx.kalman_smoother(**model, diffuse=True)._asdict()
    result = smcx.kalman_filter(**model, diffuse=True)
    assert_agree(result, {name: expected[name] for name in result._fields[:7]})


def test_the_smoother_is_stable_on_a_moving_average():
    # Its filtered variance decays to zero, and the usual backward gain multiplies errors by 2.
    series, shock = np.random.default_rng(1).normal(size=100), np.array([1, 0.5])
    model = plain_model([[0.3, 1], [0, 0]], np.outer(shock, shock), [[1, 0]], 0, series)
    assert_agree(smcx.kalman_smoother(**model), by_statsmodels(model), 1e-11)


@pytest.mark.parametrize("unit", [1e-14, 1e-6, 1, 1e6, 1e14])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_diffuse_regression_in_any_units(unit, dtype):
    rng = np.random.default_rng(2)
    design, series = np.c_[np.ones(30), rng.normal(size=(30, 2))], rng.normal(size=30)
    model = plain_model(np.eye(3), np.zeros((3, 3)), (design * [1, unit, 1])[:, None], 1, series)
    result = smcx.kalman_smoother(**{k: v.astype(dtype) for k, v in model.items()}, diffuse=True)
    slopes, (squares,), *_ = np.linalg.lstsq(design, series)
    loglik = -0.5 * (30 * np.log(2 * np.pi) + np.linalg.slogdet(design.T @ design)[1] + squares)
    tolerance = 1000 * np.finfo(dtype).eps
    assert_allclose(result.smoothed_means[0] * dtype([1, unit, 1]), slopes, atol=tolerance)
    assert_allclose(result.marginal_loglik, loglik - np.log(unit), rtol=tolerance)


def assert_exact_when_diffuse(model, dtype=np.float64, units=1.0):
    """Smooth with each state in its `units`, and compare with least squares in units of one."""
    x = units * np.ones(len(model["initial_mean"]))
    scaled = model | {
        "transition_matrix": model["transition_matrix"] * np.outer(x, 1 / x),
        "transition_covariance": model["transition_covariance"] * np.outer(x, x),
        "observation_matrix": model["observation_matrix"] / x,
    }
    result = smcx.kalman_smoother(**{k: v.astype(dtype) for k, v in scaled.items()}, diffuse=True)
    loglik, means, covariances = by_least_squares(model, len(x))
    check = partial(
        assert_allclose, rtol=3000 * np.finfo(dtype).eps, atol=3000 * np.finfo(dtype).eps
    )
    check(result.marginal_loglik - np.log(x).sum(), loglik)
    check(np.asarray(result.smoothed_means) / x, means)
    check(np.asarray(result.filtered_means[-1]) / x, means[-1])
    check(np.asarray(result.smoothed_covariances) / np.outer(x, x), covariances)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("shape", ["bump", "jump"])
def test_a_diffuse_regressor_that_starts_near_zero(dtype, noise, shape):
    times, series = np.arange(30), np.random.default_rng(2).normal(size=30)
    late = np.exp(-((times - 20) ** 2) / 8) if shape == "bump" else np.where(times < 15, 1e-17, 1)
    design = np.c_[np.ones(30), late, times / 10][:, None]
    assert_exact_when_diffuse(plain_model(np.eye(3), noise * np.eye(3), design, 1, series), dtype)


@pytest.mark.parametrize(("dtype", "ratio"), [(np.float64, 1e40), (np.float32, 1e8)])
@seeds
@given(seed=st.integers(0, 10**6))
def test_diffuse_states_in_any_units_through_a_fixed_model(dtype, ratio, seed):
    rng = np.random.default_rng(seed)
    trend = [[1, 1, 0], [0, 1, 0], [0, 0, -0.8]]
    model = plain_model(trend, np.diag([0.1, 0, 1]), [[1, 0, 1]], 1, rng.normal(size=30))
    assert_exact_when_diffuse(model, dtype, ratio ** rng.uniform(-1, 1, 3))


@pytest.mark.parametrize(
    ("transition", "shock", "variance"),
    [
        ([[3, 1, 0], [0, 2, 1], [0, 0, -2]], [0, 0, 0], 1),
        ([[0.3, 1, 0], [0, 0, 1], [0, 0, 0]], [1, 5, 6], 0),
    ],
    ids=["explosive without noise", "a moving average that cannot be inverted"],
)
def test_a_diffuse_model_that_is_unstable_given_its_start(transition, shock, variance):
    series = np.random.default_rng(2).normal(size=30)
    model = plain_model(transition, np.outer(shock, shock), [[1, 0, 0]], variance, series)
    result, expected = smcx.kalman_filter(**model, diffuse=True), by_statsmodels(model, 3)
    for name in ("log_evidence_increments", "filtered_means", "filtered_covariances"):
        assert_allclose(getattr(result, name)[3:], expected[name][3:], atol=1e-9, err_msg=name)


def test_a_diffuse_direction_is_lost_by_cancelling_but_not_by_decaying():
    series = np.random.default_rng(2).normal(size=30)
    for variance in (0, 1e-9, 1):
        model = plain_model(
            np.outer([1, 0, 0], [0, 0.3, 0.7]), np.eye(3), [[1, 0, 0]], variance, series
        )
        result = smcx.kalman_filter(**model, diffuse=True)
        assert np.isfinite(result.predicted_covariances[2:]).all()
    model = plain_model(np.eye(3) / 10, np.eye(3), [[1, 0, 0]], 1, series)
    last = smcx.kalman_filter(**model, diffuse=True).filtered_covariances[-1]
    assert np.isinf(np.diag(last)).tolist() == [False, True, True]


def test_a_diffuse_start_far_from_zero_is_forgotten_without_loss():
    series = 1e6 + np.random.default_rng(2).normal(size=30)
    model = plain_model(np.eye(3, k=1), np.eye(3), [[1, 0, 0]], 1, series)
    result, expected = smcx.kalman_smoother(**model, diffuse=True), by_statsmodels(model, 3)
    for name in ("log_evidence_increments", "smoothed_means", "smoothed_covariances"):
        assert_allclose(getattr(result, name), expected[name], rtol=1e-10, atol=1e-10, err_msg=name)


def test_a_direction_that_is_never_observed_stays_diffuse():
    series = np.random.default_rng(3).normal(size=100)
    model = plain_model(np.eye(2), np.eye(2), np.tile([[[0.6, 0.8]]], (100, 1, 1)), 1, series)
    result = smcx.kalman_smoother(**model, diffuse=True)
    single = smcx.kalman_filter(0, 0, 1, 1, 1, 1, series, diffuse=True)
    assert result.marginal_loglik == pytest.approx(single.marginal_loglik, abs=1e-9)
    assert (result.smoothed_covariances == np.inf * np.array([[1, -1], [-1, 1]])).all()


@seeds
@given(seed=st.integers(0, 10**6))
def test_each_coordinate_may_have_its_own_units(seed):
    model, rng = random_model(seed), np.random.default_rng(seed)
    x, y = 10.0 ** rng.uniform(-12, 12, 3), 10.0 ** rng.uniform(-12, 12, 2)
    factors = [x, np.outer(x, x), np.outer(x, 1 / x), np.outer(x, x), np.outer(y, 1 / x)]
    factors += [np.outer(y, y), y, x, y, x[:, None], y[:, None], 1]
    scaled = {name: model[name] * factor for name, factor in zip(model, factors, strict=True)}
    before, after = smcx.kalman_smoother(**model), smcx.kalman_smoother(**scaled)
    assert_allclose(after.smoothed_means / x, before.smoothed_means, atol=1e-10)
    assert_allclose(
        after.smoothed_covariances / factors[1], before.smoothed_covariances, atol=1e-10
    )


@pytest.mark.parametrize(
    ("smooth", "diffuse"),
    [
        (False, False),
        pytest.param(False, True, marks=pytest.mark.slow),
        pytest.param(True, True, marks=pytest.mark.slow),
    ],
)
def test_gradients_match_finite_differences(x64, smooth, diffuse):
    model = random_model(4, length=12)
    # Entries that are exactly zero, and a singular covariance, must keep their derivatives.
    model["transition_matrix"] = np.tril(model["transition_matrix"])
    model["observation_matrix"][:, 0] = 0
    model["transition_covariance"], model["initial_covariance"] = np.eye(3, 2), np.eye(3)

    def objective(terms):
        squared = {name: root @ root.T for name, root in terms.items() if "covariance" in name}
        method = smcx.kalman_smoother if smooth else smcx.kalman_filter
        result = method(**terms | squared, diffuse=diffuse)
        if smooth:
            moments = result.smoothed_means, result.smoothed_covariances
        else:
            moments = result.filtered_means[-1], result.filtered_covariances[-1]
        return result.marginal_loglik + moments[0].sum() + moments[1].sum()

    gradient = jax.jit(jax.grad(objective))(model)
    for name, term in model.items():
        direction = 1e-6 * np.random.default_rng(5).normal(size=term.shape)
        change = objective(model | {name: term + direction}) - objective(
            model | {name: term - direction}
        )
        assert np.vdot(gradient[name], direction) == pytest.approx(
            float(change) / 2, rel=1e-5, abs=1e-12
        ), name


@pytest.mark.slow
def test_derivatives_do_not_stop_at_a_steady_covariance(x64):
    series = np.random.default_rng(6).normal(size=100)

    def loglik(noise):
        return smcx.kalman_filter(0, (1 + 5**0.5) / 2, 1, noise, 1, 1, series).marginal_loglik

    low, middle, high = (float(loglik(1 + step)) for step in (-1e-4, 0, 1e-4))
    slope, curvature = jax.jit(jax.value_and_grad(jax.grad(loglik)))(1.0)
    assert slope == pytest.approx((high - low) / 2e-4, rel=1e-6)
    assert curvature == pytest.approx((high - 2 * middle + low) / 1e-8, rel=1e-4)


def test_float32_gradients_in_tiny_units():
    def loglik(scale, unit):
        variance, series = unit**2, unit * jnp.array([1.0, 2, 3])
        return smcx.kalman_filter(
            0, variance, 1, scale * variance, 1, variance, series
        ).marginal_loglik

    slope = jax.jit(jax.grad(loglik))
    assert slope(1.0, 1e-12) == pytest.approx(float(slope(1.0, 1.0)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "dtype", "variance"),
    [(smcx.kalman_filter, np.float64, 1e16), (smcx.kalman_smoother, np.float32, 1e6)],
)
def test_gradients_with_a_vague_prior(x64, method, dtype, variance):
    series = 5 + 0.1 * np.arange(50) + np.random.default_rng(0).normal(0, 0.1, 50)

    def objective(params):
        damping, *shocks, noise = params
        prior = np.zeros(4, params.dtype), np.diag([variance] * 4).astype(params.dtype)
        move = [[1, 1, 0, 0], [0, damping, 0, 0], [0, 0, -1, -1], [0, 0, 1, 0]]
        model = move, jnp.diag(jnp.array(2 * shocks)), [1, 0, 1, 0], noise
        found = method(*prior, *model, series.astype(params.dtype))
        if method is smcx.kalman_filter:
            return found.marginal_loglik
        return found.smoothed_means[0].sum() + found.smoothed_covariances[0].sum()

    params = np.array([0.99, 1e-4, 1e-6, 0.01])
    steps = 1e-5 * np.diag(params)
    exact = [(objective(params + s) - objective(params - s)) / (2 * s.sum()) for s in steps]
    assert_allclose(jax.jit(jax.grad(objective))(dtype(params)), exact, rtol=1e-4)


def test_vmap_over_series_with_equal_and_unequal_gaps(x64):
    model = random_model(7)
    batched = jax.jit(jax.vmap(lambda y: smcx.kalman_smoother(**model | {"emissions": y})))
    for other in (2 * model["emissions"], random_model(8)["emissions"]):
        results = batched(np.stack([model["emissions"], other]))
        second = jax.tree.map(lambda field: field[1], results)
        assert_agree(second, by_statsmodels(model | {"emissions": other}))


def test_vmap_over_models_keeps_a_bad_one_apart(x64):
    loglik = jax.vmap(lambda r: smcx.kalman_filter(0, 1, 1, 1, 1, r, [1, 2, 3]).marginal_loglik)
    assert_allclose(loglik(np.array([1, -0.1])), [-5.231597971, np.nan])
