"""Uneven steps, gates and angles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince import ArgumentError

RNG = np.random.default_rng(0)
STEPS, POSITIONS = RNG.uniform(0.5, 2, 80), RNG.normal(size=80)
WILD = np.isin(np.arange(80), [9, 10, 31, 32, 79])
SPOILED, CLEANED = POSITIONS + 50 * WILD, np.where(WILD, np.nan, POSITIONS)
PRIOR, SENSOR, GATE = ([0, 0], np.eye(2)), ([1, 0], 1), 1 - 1e-6


def move(step):
    return np.array([[1, step[0]], [0, 1]])


def shocks(step):
    return 0.01 * step[0] * np.eye(2)


MOVES, SHOCKS = (np.array([f([step]) for step in STEPS[1:]]) for f in (move, shocks))


@pytest.fixture
def exact():
    return smcx.kalman_smoother(*PRIOR, MOVES, SHOCKS, *SENSOR, CLEANED)


def test_terms_as_functions_of_the_input_and_a_gate(exact):
    found = smcx.kalman_smoother(*PRIOR, move, shocks, *SENSOR, SPOILED, inputs=STEPS, gate=GATE)
    assert_array_equal(found.rejected, WILD)
    assert_array_equal(found.smoothed_means, exact.smoothed_means)
    assert (found.log_evidence, found.warnings) == (exact.log_evidence, ())
    ahead = smcx.kalman_forecast(found, move, shocks, *SENSOR, 1, inputs=[3.0])
    assert_allclose(ahead.state_means[0], move([3]) @ found.filtered_means[-1])


def test_a_linear_stream_takes_each_steps_terms(exact):
    by_function = smcx.kalman_stream(*PRIOR, move, shocks, *SENSOR, gate=GATE)
    assert_array_equal(by_function.extend(SPOILED[:40], STEPS[:40]).rejected, WILD[:40])
    by_keyword = smcx.kalman_stream(*PRIOR, np.eye(2), np.eye(2), *SENSOR, gate=GATE)
    for time, (position, step) in enumerate(zip(SPOILED, STEPS[:, None], strict=True)):
        terms = {"transition_matrix": move(step), "transition_covariance": shocks(step)}
        assert by_keyword.update(position, **terms).rejected[0] == WILD[time]
        if time >= 40:
            assert_array_equal(by_function.update(position, step)[3][0], exact.filtered_means[time])
    assert by_function.log_evidence == by_keyword.log_evidence == exact.log_evidence
    for terms, message in [
        ({"transition_covariance": -np.eye(2)}, "transition_covariance must be symmetric"),
        ({"transition_matrix": np.eye(3)}, r"transition_matrix must have shape \(2, 2\)"),
        ({"F": np.eye(2)}, "F is not a term"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            by_keyword.update(0.0, **terms)
    assert by_keyword.num_steps == 80
    assert not by_keyword.update(50.0, observation_covariance=50**2).rejected[0]


@pytest.mark.parametrize(
    "model",
    [
        (0, 1, 1, lambda step: step[0], 1, 1),
        (0, 1, lambda step: 1 / step, 1, 1, 1),
        (*PRIOR, move, shocks, [1, 0], lambda step: step[0]),
        (*PRIOR, move, shocks, lambda step: [1, step[0]], 1),
    ],
)
@pytest.mark.parametrize("first", [1, 2])
def test_functions_may_omit_axes_of_one_however_a_stream_is_fed(model, first):
    whole = smcx.kalman_filter(*model, POSITIONS, inputs=STEPS)
    stream = smcx.kalman_stream(*model)
    stream.extend(POSITIONS[:first], STEPS[:first])
    later = stream.extend(POSITIONS[first:], STEPS[first:])
    assert_array_equal(later.filtered_means, whole.filtered_means[first:])


@pytest.mark.slow
def test_a_nonlinear_stream_takes_a_function_that_returns_a_plain_variance():
    def variance(step):
        return step[0]

    whole = smcx.kalman_filter(0, 1, 1, variance, 1, variance, POSITIONS, inputs=STEPS)
    stream = smcx.unscented_kalman_stream(0, 1, *[lambda state, step: state, variance] * 2)
    stream.update(POSITIONS[0], STEPS[0])
    assert_allclose(stream.extend(POSITIONS[1:], STEPS[1:])[3], whole.filtered_means[1:])


def test_a_gate_has_its_probability_and_warns_of_a_lost_track():
    noise = np.random.default_rng(1).normal(size=(4000, 3))
    noise[::2, 1:] = np.nan
    found = smcx.kalman_filter(0, 0, 0, 0, np.zeros(3), np.eye(3), noise, gate=0.9)
    for rows in found.rejected[::2], found.rejected[1::2]:
        assert rows.mean() == pytest.approx(0.1, abs=4 * (0.09 / 2000) ** 0.5)
    lost = smcx.kalman_filter(0, 1, 1, 0.01, 1, 1, [0, 30, 30, None, 30, 30, 30], gate=0.99)
    assert "rejected 5 emissions in a row" in lost.warnings[0]
    with pytest.raises(ArgumentError, match="gate, the probability"):
        smcx.kalman_filter(0, 1, 1, 1, 1, 1, [1], gate=9.2)


def test_a_stream_warns_of_a_lost_track_across_updates_gaps_and_restarts(tmp_path):
    def make():
        return smcx.kalman_stream(0, 1, 1, 0.01, 1, 1, gate=0.99)

    stream = make()
    assert not any(stream.update(y).warnings for y in [0, 30, 30, 30, 30, 0, 30, 30, None, 30])
    stream.save(tmp_path / "saved")
    stream = make().restore(tmp_path / "saved")
    assert not stream.update(30).warnings
    assert "rejected 5 emissions in a row" in stream.update(30).warnings[0]
    assert "rejected 7 emissions in a row" in stream.extend([30, 30, 0]).warnings[0]
    assert not stream.update(30).warnings


def drift(state, step):
    return jnp.array([state[0] + step[0] * state[1], state[1]])


CURVED = drift, None, shocks, lambda state, step: state[0], None, 1


def test_an_extended_stream_finds_its_jacobians_and_gates(exact):
    stream = smcx.extended_kalman_stream(*PRIOR, *CURVED, gate=GATE)
    found = [stream.update(*row) for row in zip(SPOILED, STEPS, strict=True)]
    assert_array_equal([step.rejected[0] for step in found], WILD)
    assert_allclose([step.filtered_means[0] for step in found], exact.filtered_means, atol=1e-12)
    with pytest.raises(ArgumentError, match="transition_matrix is not a term"):
        stream.update(0.0, 1.0, transition_matrix=np.eye(2))


@pytest.mark.slow
def test_a_gate_under_grad(x64):
    def linear(scale, series, gate):
        return smcx.kalman_filter(*PRIOR, MOVES, scale * SHOCKS, *SENSOR, series, gate=gate)[0]

    def unscented(scale, series, gate):
        model = drift, lambda step: scale * shocks(step), CURVED[3], 1
        return smcx.unscented_kalman_filter(*PRIOR, *model, series, inputs=STEPS, gate=gate)[0]

    expected = (linear(1 + 1e-6, CLEANED, None) - linear(1 - 1e-6, CLEANED, None)) / 2e-6
    for loglik in linear, unscented:
        slope = jax.jit(jax.grad(loglik), static_argnums=2)(1.0, SPOILED, GATE)
        assert slope == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_heading_that_wraps():
    def wrap(angle):
        return smcx.angular_residual(angle, 0.0)

    headings = 2 + 0.1 * np.arange(40) + 0.1 * POSITIONS[:40]
    exact = smcx.kalman_smoother(2, 0.04, 1, 0.01, 1, 0.01, headings, transition_bias=0.1)
    model = 2, 0.04, lambda x: wrap(x + 0.1), 0.01, wrap, 0.01, np.angle(np.exp(1j * headings))
    both = dict.fromkeys(("residual_fn", "state_residual_fn"), smcx.angular_residual)
    found = smcx.unscented_kalman_smoother(*model, **both)
    assert found.log_evidence == pytest.approx(exact.log_evidence)
    assert_allclose(np.exp(1j * found.smoothed_means), np.exp(1j * exact.smoothed_means))
    with pytest.raises(ArgumentError, match=r"transition_mean_fn jumps.*pass a state_residual_fn"):
        smcx.unscented_kalman_filter(*model, residual_fn=smcx.angular_residual)
    # A sharp bend is no jump.
    assert np.isfinite(
        smcx.unscented_kalman_filter(0, 9, jnp.abs, 0.01, jnp.square, 0.01, [1, 1])[0]
    )
