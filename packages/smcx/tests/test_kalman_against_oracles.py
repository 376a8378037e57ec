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
from sequince import ReliabilityWarning

seeds = settings(max_examples=15, derandomize=True, deadline=None, database=None)


def random_model(seed, size=3, count=2, length=30, *, varying=False, gaps=0.2, rank=None):
    rng = np.random.default_rng(seed)
    moves, looks = ((length - 1,), (length,)) if varying else ((), ())

    def covariance(*shape):
        root = rng.normal(size=shape)
        return root @ root.mT

    transition = rng.normal(size=(*moves, size, size))
    emissions = rng.normal(size=(length, count))
    return {
        "initial_mean": rng.normal(size=size),
        "initial_covariance": covariance(size, rank or size + 1),
        "transition_matrix": 0.9 * transition / np.abs(np.linalg.eigvals(transition)).max(),
        "transition_covariance": covariance(*moves, size, rank or size + 1),
        "observation_matrix": rng.normal(size=(*looks, count, size)),
        "observation_covariance": covariance(*looks, count, rank or count + 1),
        "emissions": np.where(rng.random(emissions.shape) < gaps, np.nan, emissions),
        "transition_bias": rng.normal(size=(*moves, size)),
        "observation_bias": rng.normal(size=(*looks, count)),
        "transition_input_matrix": rng.normal(size=(*moves, size, 2)),
        "observation_input_matrix": rng.normal(size=(*looks, count, 2)),
        "inputs": rng.normal(size=(length, 2)),
    }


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
    for stage in ("predicted", "filtered", "smoothed"):
        fields[f"{stage}_means"] = getattr(found, f"{stage}_state").T[:length]
        fields[f"{stage}_covariances"] = getattr(found, f"{stage}_state_cov").T[:length]
    return fields


def assert_agree(result, expected, tolerance=1e-8):
    for name, value in result._asdict().items():
        assert_allclose(value, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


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
@given(seed=st.integers(0, 10**6), free=st.integers(1, 3))
def test_diffuse_states_match_generalised_least_squares(seed, free):
    model = random_model(seed)
    model["initial_mean"][:free] = 0
    result = smcx.kalman_smoother(**model, diffuse=np.arange(3) < free)
    loglik, means, covariances = by_joint_density(model, free)
    assert result.marginal_loglik == pytest.approx(loglik, abs=1e-7)
    assert_allclose(result.smoothed_means, means, rtol=1e-6, atol=1e-7)
    assert_allclose(result.smoothed_covariances, covariances, rtol=1e-6, atol=1e-7)


def by_joint_density(model, free=0):
    """Condition all the states at once, with a flat prior on the `free` first initial ones."""
    (length, _), size = model["emissions"].shape, len(model["initial_mean"])
    steps = np.eye(length * size) - np.kron(np.eye(length, k=-1), model["transition_matrix"])
    to_states, design = np.linalg.inv(steps), np.kron(np.eye(length), model["observation_matrix"])
    drift, residuals = np.zeros((length, size)), model["emissions"].copy()
    if "inputs" in model:
        drift += model["transition_bias"] + model["inputs"] @ model["transition_input_matrix"].T
        residuals -= model["observation_bias"]
        residuals -= model["inputs"] @ model["observation_input_matrix"].T
    drift[0] = model["initial_mean"]
    shocks = scipy.linalg.block_diag(
        model["initial_covariance"], *[model["transition_covariance"]] * (length - 1)
    )
    shocks[:free] = shocks[:, :free] = 0
    mean, prior = to_states @ drift.ravel(), to_states @ shocks @ to_states.T
    seen = ~np.isnan(residuals.ravel())
    design, noise = design[seen], np.kron(np.eye(length), model["observation_covariance"])
    precision = np.linalg.inv(design @ prior @ design.T + noise[seen][:, seen])
    gain, regressors = prior @ design.T @ precision, design @ to_states[:, :free]
    information = regressors.T @ precision @ regressors
    errors = residuals.ravel()[seen] - design @ mean
    estimate = np.linalg.solve(information, regressors.T @ precision @ errors)
    errors, leverage = errors - regressors @ estimate, to_states[:, :free] - gain @ regressors
    joint = prior - gain @ design @ prior + leverage @ np.linalg.solve(information, leverage.T)
    determinants = np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
    return (
        -0.5 * (seen.sum() * np.log(2 * np.pi) + determinants + errors @ precision @ errors),
        (mean + to_states[:, :free] @ estimate + gain @ errors).reshape(length, size),
        np.einsum("titj->tij", joint.reshape(length, size, length, size)),
    )


def plain_model(transition, noise, design, variance, emissions, prior=None):
    size = len(transition)
    return {
        "initial_mean": np.zeros(size),
        "initial_covariance": np.eye(size) if prior is None else prior,
        "transition_matrix": np.array(transition, float),
        "transition_covariance": np.array(noise, float),
        "observation_matrix": np.array(design, float),
        "observation_covariance": np.array([[variance]], float),
        "emissions": emissions[:, None],
    }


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
    is_known = np.isfinite(np.einsum("tii->ti", result.filtered_covariances))
    assert_allclose(
        result.filtered_means[is_known], expected["filtered_means"][is_known], atol=1e-8
    )
    assert np.isinf(result.filtered_covariances[12]).any()
    assert np.isfinite(result.filtered_covariances[26:]).all()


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


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_diffuse_regressor_that_starts_near_zero(dtype):
    design = np.c_[np.ones(30), np.exp(-((np.arange(30) - 20) ** 2) / 8), np.arange(30)]
    series = np.random.default_rng(2).normal(size=30)
    model = plain_model(np.eye(3), np.zeros((3, 3)), design[:, None], 1, series)
    result = smcx.kalman_smoother(**{k: v.astype(dtype) for k, v in model.items()}, diffuse=True)
    slopes = np.tile(np.linalg.lstsq(design, series)[0], (30, 1))
    assert_allclose(result.smoothed_means, slopes, atol=1000 * np.finfo(dtype).eps)
    covariances = np.tile(np.linalg.inv(design.T @ design), (30, 1, 1))
    assert_allclose(result.smoothed_covariances, covariances, atol=1000 * np.finfo(dtype).eps)
    with pytest.warns(ReliabilityWarning, match="state 1 starts so near zero"):
        smcx.kalman_smoother(**model | {"transition_covariance": np.eye(3)}, diffuse=True)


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


@pytest.mark.parametrize("diffuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_match_finite_differences(x64, diffuse):
    model = random_model(4, length=12)
    # Entries that are exactly zero, and a singular covariance, must keep their derivatives.
    model["transition_matrix"] = np.triu(model["transition_matrix"])
    model["transition_covariance"], model["initial_covariance"] = np.eye(3, 2), np.eye(3)

    def objective(terms):
        squared = {name: root @ root.T for name, root in terms.items() if "covariance" in name}
        result = smcx.kalman_smoother(**terms | squared, diffuse=diffuse)
        return (
            result.marginal_loglik + result.smoothed_means.sum() + result.smoothed_covariances.sum()
        )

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
