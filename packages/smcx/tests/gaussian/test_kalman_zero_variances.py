"""One-sided derivatives where a covariance is singular."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg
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


def by_joint_density(prior, shock, noise):
    """The sum of the smoothed moments, from one regression of all states on all emissions."""
    times = np.eye(len(SERIES))
    sums = np.linalg.inv(np.eye(3 * len(times)) - np.kron(np.eye(len(times), k=-1), MOVE))
    states = sums @ scipy.linalg.block_diag(prior, *[shock] * (len(times) - 1)) @ sums.T
    cross = states @ np.kron(times, LOOK).T
    gain = cross @ np.linalg.inv(np.kron(times, LOOK) @ cross + noise * times)
    return (gain @ SERIES).sum() + ((states - gain @ cross.T) * np.kron(times, NONE + 1)).sum()


def exact_slopes(*covariances, total=by_textbook):
    """By a complex step, which has no error of truncation or cancellation."""
    return [total(*raised(1e-30j * by, *covariances)).imag / 1e-30 for by in np.eye(3)]


def slopes_of(method, *forms, **options):
    def total(by, *covariances):
        prior, shock, noise = raised(by, *covariances)
        move, look = (
            [form(matrix) for form in forms] if forms else [matrix] for matrix in (MOVE, LOOK)
        )
        found = method(np.zeros(3), prior, *move, shock, *look, noise, SERIES, **options)
        fields = [found.marginal_loglik, found.filtered_means, found.filtered_covariances]
        return sum(field.sum() for field in [*fields, *found[7:]] if field is not None)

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
    ],
    ids=["linear", "parallel"],
)
def test_a_filter_has_exact_slopes(slopes):
    # Without shocks, a prior of low rank leaves variances that are rounding alone.
    roots = np.random.default_rng(0).normal(size=(10, 3, 2))
    for case in (REGULAR, *SINGULAR, *((root @ root.T, NONE, 1.0) for root in roots)):
        assert_allclose(slopes(*case), exact_slopes(*case), rtol=1e-8)


def test_curvature_at_entries_that_are_exactly_zero():
    def loglik(links):
        move = 0.5 * np.eye(2) + links[0] * np.eye(2, k=1)
        shock = np.eye(2) + links[1] * np.eye(2)[::-1]
        model = [0, 0], np.eye(2), move, shock, [1, 0], 1
        return smcx.kalman_filter(*model, SERIES).marginal_loglik

    curvature = jax.jit(jax.hessian(loglik))(np.zeros(2))
    for step in 1e-4 * np.array([[1, 0], [0, 1], [1, 1]]):
        change = loglik(step) + loglik(-step) - 2 * loglik(0 * step)
        assert_allclose(step @ curvature @ step, change, atol=1e-12)


@pytest.mark.parametrize(
    "slopes",
    [
        slopes_of(smcx.kalman_smoother),
        slopes_of(smcx.extended_kalman_smoother, function, jacobian),
    ],
    ids=["linear", "extended"],
)
def test_a_smoother_has_exact_slopes(slopes):
    for case in (REGULAR, *SINGULAR):
        exact = np.add(exact_slopes(*case), exact_slopes(*case, total=by_joint_density))
        assert_allclose(slopes(*case), exact, rtol=1e-8)


def test_sigma_points_have_no_slope_where_a_singular_state_could_gain_rank():
    slopes = slopes_of(smcx.unscented_kalman_filter, function)
    for case, is_lost in zip(SINGULAR, [(0, 0, 1), (1, 1, 0), (0, 1, 1), (1, 1, 1)], strict=True):
        assert_allclose(slopes(*case), np.where(is_lost, np.nan, exact_slopes(*case)), rtol=1e-8)
    for case in (REGULAR, (FULL, LINE, 1.0)):
        assert_allclose(slopes(*case), exact_slopes(*case), rtol=1e-8)


def test_drawn_paths_have_no_slope_by_a_singular_covariance():
    slopes = slopes_of(smcx.kalman_smoother, key=jax.random.key(0))
    assert np.isnan(slopes(FULL, LINE, 1.0)).tolist() == [False, True, False]
