"""One-sided derivatives where a covariance is singular."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import smcx

from .kalman_models import random_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]

MODEL = random_model(0, count=1, length=20, gaps=0)
MOVE, LOOK = MODEL["transition_matrix"], MODEL["observation_matrix"][0]
SERIES, DENSE = MODEL["emissions"][:, 0], MODEL["transition_covariance"]
FULL, NONE, LINE = np.eye(3), np.zeros((3, 3)), np.outer([1, 0.6, -0.3], [1, 0.6, -0.3])
REGULAR = FULL, FULL, 1.0
SINGULAR = [(FULL, FULL, 0.0), (NONE, NONE, 1.0), (FULL, LINE, 0.0), (LINE, LINE, 0.0)]


def raised(by, prior, shock, noise):
    return prior + by[0] * DENSE, shock + by[1] * DENSE, noise + by[2]


def by_textbook(covariance, shock, noise):
    mean, total = np.zeros(3), 0
    for value in SERIES:
        variance, error = LOOK @ covariance @ LOOK + noise, value - LOOK @ mean
        gain = covariance @ LOOK / variance
        mean, covariance = mean + gain * error, covariance - np.outer(gain, gain) * variance
        total += mean.sum() + covariance.sum() - (np.log(variance) + error**2 / variance) / 2
        mean, covariance = MOVE @ mean, MOVE @ covariance @ MOVE.T + shock
    return total


def exact_slopes(*covariances):
    """By a complex step, which has no error of truncation or cancellation."""
    return [by_textbook(*raised(1e-30j * by, *covariances)).imag / 1e-30 for by in np.eye(3)]


def slopes_of(method, *forms, **options):
    def total(by, *covariances):
        prior, shock, noise = raised(by, *covariances)
        move, look = (
            [form(matrix) for form in forms] if forms else [matrix] for matrix in (MOVE, LOOK)
        )
        found = method(np.zeros(3), prior, *move, shock, *look, noise, SERIES, **options)
        return found.marginal_loglik + found.filtered_means.sum() + found.filtered_covariances.sum()

    return partial(jax.jit(jax.grad(total)), np.zeros(3))


def function(matrix):
    return lambda state: matrix @ state


def jacobian(matrix):
    return lambda state: matrix


@pytest.mark.parametrize(
    "slopes",
    [
        slopes_of(smcx.kalman_filter),
        slopes_of(smcx.kalman_filter, parallel=True),
        slopes_of(smcx.extended_kalman_filter, function, jacobian),
    ],
    ids=["linear", "parallel", "extended"],
)
def test_a_filter_has_exact_slopes(slopes):
    for case in (REGULAR, *SINGULAR):
        assert_allclose(slopes(*case), exact_slopes(*case), rtol=1e-8)


@pytest.mark.parametrize("method", [smcx.kalman_filter, smcx.kalman_smoother])
def test_curvature_at_entries_that_are_exactly_zero(method):
    def loglik(links):
        move = 0.5 * np.eye(2) + links[0] * np.eye(2, k=1)
        shock = np.eye(2) + links[1] * np.eye(2)[::-1]
        return method([0, 0], np.eye(2), move, shock, [1, 0], 1, SERIES).marginal_loglik

    curvature = jax.jit(jax.hessian(loglik))(np.zeros(2))
    for step in 1e-4 * np.array([[1, 0], [0, 1], [1, 1]]):
        change = loglik(step) + loglik(-step) - 2 * loglik(0 * step)
        assert_allclose(step @ curvature @ step, change, atol=1e-12)


@pytest.mark.parametrize(
    "slopes",
    [
        slopes_of(smcx.kalman_smoother),
        slopes_of(smcx.extended_kalman_smoother, function, jacobian),
        slopes_of(smcx.unscented_kalman_filter, function),
    ],
    ids=["smoother", "extended smoother", "unscented"],
)
def test_a_slope_that_would_be_wrong_is_nan(slopes):
    assert np.isnan(slopes(FULL, FULL, 0.0)[2])
    assert np.isnan(slopes(NONE, NONE, 1.0)[:2]).all()
    assert_allclose(slopes(*REGULAR), exact_slopes(*REGULAR), rtol=1e-8)
