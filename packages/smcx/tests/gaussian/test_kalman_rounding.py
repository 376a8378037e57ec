"""Models on which a plain dense update would lose its digits."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import smcx

from .kalman_models import assert_agree, by_joint_density, random_model

SIZE, COUNT = 4, 2


def plain(seed, **options):
    return dict(list(random_model(seed, SIZE, COUNT, **options).items())[:7])


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 10**6), rank=st.sampled_from([None, 2, 1]))
def test_regular_and_singular_models_match_the_joint_density(seed, rank):
    model = plain(seed, rank=rank)
    result, (loglik, means, joint) = smcx.kalman_smoother(**model), by_joint_density(model)
    covariances = np.einsum("titj->tij", joint.reshape(2 * means.shape))
    assert result.marginal_loglik == pytest.approx(loglik, rel=1e-7)
    assert_agree(result, {"smoothed_means": means, "smoothed_covariances": covariances}, 1e-6)


def test_a_vague_prior_loses_no_digits():
    # A dense update alone has no digit left of the first variances.
    model = plain(0, gaps=0)
    result = smcx.kalman_smoother(**model | {"initial_covariance": 1e18 * np.eye(SIZE)})
    _, means, joint = by_joint_density(model, SIZE)
    assert_allclose(result.smoothed_means, means, atol=1e-6)
    assert_allclose(result.smoothed_covariances[0], joint[:SIZE, :SIZE], atol=1e-6)


@pytest.mark.rounding
@pytest.mark.slow
def test_a_stream_has_the_bits_of_one_pass():
    model = plain(1, length=200, gaps=0.01)
    whole, series = smcx.kalman_filter(**model), model.pop("emissions")
    stream = smcx.kalman_stream(**model)
    pieces = [stream.extend(rows).filtered_means for rows in np.split(series, 25)]
    assert_array_equal(np.concatenate(pieces), whole.filtered_means)


@pytest.mark.rounding
@pytest.mark.slow
@pytest.mark.parametrize("task", ["filter", "smoother"])
def test_sigma_points_are_exact_for_a_linear_model(task):
    for rank in (None, 2):
        model = plain(2, rank=rank)
        mean, prior, move, shocks, look, errors, series = model.values()
        result = getattr(smcx, f"unscented_kalman_{task}")(
            mean, prior, lambda x, m=move: m @ x, shocks, lambda x, m=look: m @ x, errors, series
        )
        expected = smcx.kalman_smoother(**model)._asdict()
        assert_agree(
            result, {name: expected[name] for name in result._fields[:9] if name != "rejected"}
        )


@pytest.mark.rounding
def test_float32_rounding_does_not_build_up_in_states_that_hardly_change():
    # Constants, seen so faintly that a step changes their variance by less than dense rounding.
    prior, length = np.kron(np.eye(2), [[1, 0.98], [0.98, 1]]), 20_000
    look, errors = np.kron(np.eye(2), [[1, -1]]), 2e4 * np.eye(COUNT)
    model = np.zeros(SIZE), prior, np.eye(SIZE), 0 * prior, look, errors, np.zeros((length, COUNT))
    found = smcx.kalman_filter(*map(np.float32, model)).filtered_covariances[-1]
    variance = 1 / (1 / (look @ prior @ look.T)[0, 0] + length / errors[0, 0])
    # One rounding at each step, where the dense update was off by the whole change of 4%.
    assert_allclose(np.diag(look @ found @ look.T), variance, rtol=2 * length * 2.0**-23)


@pytest.mark.rounding
@pytest.mark.slow
def test_gradients_beside_precise_sensors_hold_in_any_units():
    move = np.array([[-3, 9, -19, 30], [-17, -34, -102, -63], [89, 51, 39, -2], [36, 26, 40, -104]])
    look = np.array([[0.33, 0, 0.75, 0], [0.34, -0.017, 0.77, 0.002], [0, 0, -0.25, 0]])
    move, errors = move / 100, np.array([1e-16, 1e-11, 1e-14])

    def log_likelihood(scale, series, units):
        noise, scaled = jax.numpy.diag(units**2), scale * move * units[:, None] / units[None]
        model = np.zeros(SIZE), noise, scaled, noise, look / units[None], np.diag(errors)
        return smcx.kalman_filter(*model, series).marginal_loglik

    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(log_likelihood))
        for rng in map(np.random.default_rng, range(200)):
            states = rng.normal(size=(16, SIZE))
            for time in range(1, len(states)):
                states[time] += move @ states[time - 1]
            series = states @ look.T + errors**0.5 * rng.normal(size=(16, 3))
            series[rng.random(series.shape) < 0.3] = np.nan
            units = 10 ** rng.uniform(-8, 8, SIZE)
            values = [float(both(1 + 1e-3 * k, series, units)[0]) for k in (-2, -1, 1, 2)]
            expected = np.dot(values, [1, -8, 8, -1]) / 12e-3
            slope = float(both(1.0, series, units)[1])
            assert slope == pytest.approx(expected, rel=1e-6, abs=1e-6)
