from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import smcx
from sequince import ArgumentError

from .kalman_models import random_model


def extended(*arguments, task="filter", **options):
    *start, move, noise, look, error, last = arguments
    model = move, jax.jacfwd(move), noise, look, jax.jacfwd(look), error
    return getattr(smcx, f"extended_kalman_{task}")(*start, *model, last, **options)


def unscented(*arguments, task="filter", **options):
    return getattr(smcx, f"unscented_kalman_{task}")(*arguments, **options)


both = pytest.mark.parametrize("run", [extended, unscented])


def same(state):
    return state


def swing(state):
    return jnp.array([0.9 * state[0] + 0.4 * jnp.sin(state[1]), 0.8 * state[1]])


def bend(state):
    return jnp.array([state[0] + 0.3 * state[1] ** 2])


CURVED = [0.1, 0.5], [[1, 0.3], [0.3, 2]], swing, 0.1 * np.eye(2), bend, 0.3, [0.2, -0.1, 0.4]


@both
def test_local_level(run):
    result = run(0, 1, same, 1, same, 1, [1, 2, 3])
    assert result.marginal_loglik == pytest.approx(-5.231597971, abs=1e-9)
    assert_allclose(result.filtered_means[:, 0], [1 / 2, 7 / 5, 31 / 13], rtol=1e-13)
    assert_allclose(run(0, 4 / 3, same, 1, same, 0, [1, 2, 3]).filtered_means[:, 0], [1, 2, 3])


@both
def test_a_linear_model_with_inputs_gaps_and_singular_varying_noise(run):
    rng = np.random.default_rng(0)
    move, look, inputs = rng.normal(size=(3, 3)) / 2, rng.normal(size=(2, 3)), rng.normal(size=9)
    shocks, errors = rng.normal(size=(8, 3, 1)), rng.normal(size=(9, 2, 2))
    prior, noise, error = np.diag([1.0, 0, 2]), shocks @ shocks.mT, errors @ errors.mT
    emissions = rng.normal(size=(9, 2))
    emissions[2] = emissions[4, 0] = np.nan
    result = run(
        *(np.ones(3), prior, lambda x, u: move @ x + u[0], noise),
        *(lambda x, u: look @ x - u[0], error, emissions),
        inputs=inputs,
        task="smoother",
    )
    exact = smcx.kalman_smoother(
        *(np.ones(3), prior, move, noise, look, error, emissions),
        transition_input_matrix=np.ones(3),
        observation_input_matrix=-np.ones(2),
        inputs=inputs,
    )
    for found, expected in zip(result[:9], exact[:9], strict=True):
        assert_allclose(found, expected, atol=1e-10)


def assert_follows_textbook(run, transform, **options):
    mean, covariance, move, noise, look, error, emissions = CURVED
    mean, covariance, history = np.array(mean), np.array(covariance), []
    for time, emission in enumerate(emissions):
        if time:
            ahead, spread, cross = transform(move, mean, covariance)
            history.append((mean, covariance, ahead, spread + noise, cross))
            mean, covariance = ahead, spread + noise
        expected, variance, cross = transform(look, mean, covariance)
        gain = cross / (variance + error)
        mean, covariance = mean + gain @ (emission - expected), covariance - gain @ cross.T
    result = run(*CURVED, task="smoother", **options)
    assert_allclose(result.filtered_means[-1], mean, rtol=1e-10)
    assert_allclose(result.filtered_covariances[-1], covariance, rtol=1e-10)
    ahead, spread, _ = transform(move, mean, covariance)
    expected, variance, _ = transform(look, ahead, spread + noise)
    found = run(result, *CURVED[2:6], 2, task="forecast", **options)
    for ours, theirs in zip(
        found, (ahead, spread + noise, expected, variance + error), strict=True
    ):
        assert_allclose(ours[0], theirs, rtol=1e-10)
    for filtered, spread, ahead, predicted, cross in reversed(history):
        gain = cross @ np.linalg.inv(predicted)
        mean = filtered + gain @ (mean - ahead)
        covariance = spread + gain @ (covariance - predicted) @ gain.T
    assert_allclose(result.smoothed_means[0], mean, rtol=1e-10)
    assert_allclose(result.smoothed_covariances[0], covariance, rtol=1e-10)


def test_the_extended_filter_follows_the_textbook(x64):
    def transform(function, mean, covariance):
        jacobian = np.array(jax.jacfwd(function)(mean))
        return np.array(function(mean)), jacobian @ covariance @ jacobian.T, covariance @ jacobian.T

    assert_follows_textbook(extended, transform)


@pytest.mark.parametrize(("alpha", "beta", "kappa"), [(1, 2, 0), (0.1, 2, 1), (1, 0, 1)])
def test_the_unscented_filter_follows_the_textbook(x64, alpha, beta, kappa):
    def transform(function, mean, covariance):
        scale = alpha**2 * (2 + kappa)
        root = np.linalg.cholesky(scale * covariance).T
        offsets = np.vstack([np.zeros(2), root, -root])
        weights = np.array([1 - 2 / scale, *[0.5 / scale] * 4])
        values = np.array([function(mean + offset) for offset in offsets])
        centre = weights @ values
        weights[0] += 1 - alpha**2 + beta
        spread = values - centre
        return centre, spread.T * weights @ spread, offsets.T * weights @ spread

    assert_follows_textbook(unscented, transform, alpha=alpha, beta=beta, kappa=kappa)


@pytest.mark.parametrize(
    ("run", "tolerance"), [(extended, 1e-5), (smcx.unscented_kalman_filter, 5e-3)]
)
def test_a_bearing_across_the_branch_cut(run, tolerance):
    def bearing(state):
        return jnp.arctan2(state[1], state[0])

    model = [-10, 0.1], np.eye(2), same, np.eye(2), bearing, 1e-4, [np.arctan2(-0.1, -10)]
    result = run(*model, residual_fn=smcx.angular_residual)
    assert_allclose(result.filtered_means[0], [-10.00198, -0.09801], atol=tolerance)


@both
@pytest.mark.slow
def test_gradients_through_closures_under_vmap(x64, run):
    def loglik(scale):
        mean, prior, _, noise, look, error, emissions = CURVED
        model = mean, prior, lambda x: scale * swing(x), noise, look, scale * error, emissions
        return run(*model).marginal_loglik

    points = np.array([1 - 1e-6, 1, 1 + 1e-6])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(loglik)))(points)
    assert slopes[1] == pytest.approx(float(values[2] - values[0]) / 2e-6, rel=1e-6)


@both
def test_bad_callbacks_are_named(run):
    with pytest.raises(ArgumentError, match=r"observation_mean_fn.*\(1,\); got shape \(2,\)"):
        run(*CURVED[:4], same, *CURVED[5:])
    with pytest.raises(ArgumentError, match="broke down at step 1"):
        run(0, 1, lambda x: jnp.log(x - 9), 1, same, 1, [1, np.nan, 3])


def test_a_transposed_jacobian_and_a_bad_rule_are_refused():
    jacobians = jax.jacfwd(swing), lambda x: jax.jacfwd(bend)(x).T
    with pytest.raises(
        ArgumentError, match=r"observation_jacobian_fn.*\(1, 2\); got shape \(2, 1\)"
    ):
        smcx.extended_kalman_filter(
            *CURVED[:3], jacobians[0], *CURVED[3:5], jacobians[1], *CURVED[5:]
        )
    with pytest.raises(ArgumentError, match="kappa"):
        smcx.unscented_kalman_filter(*CURVED, kappa=-2)


@both
@pytest.mark.slow
def test_many_states_that_are_regular_vague_or_singular(run, x64):
    for rank, prior in (None, 1), (None, 1e12), (3, 1):
        mean, start, move, shocks, look, errors, series = list(
            random_model(0, 8, 4, rank=rank).values()
        )[:7]
        functions = partial(jnp.matmul, move), shocks, partial(jnp.matmul, look), errors
        found = run(mean, prior * start, *functions, series, task="smoother")
        exact = smcx.kalman_smoother(mean, prior * start, move, shocks, look, errors, series)
        for name in ("marginal_loglik", "smoothed_means", "smoothed_covariances"):
            assert_allclose(getattr(found, name), getattr(exact, name), 1e-6, 1e-6, err_msg=name)
