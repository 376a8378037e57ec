"""Forecasts, stationary starts, paths, streams and the parallel filter."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince import ArgumentError, MemoryLimitError, ReliabilityWarning
from smcx.gaussian.scan import time_parallel
from smcx.gaussian.scan.terms import prepare

from .kalman_models import assert_agree, by_joint_density, plain_model, random_model

LEVEL = (0, 1, 1, 1, 1, 1)
KEY = jax.random.key(0)


def test_the_local_level_forecast():
    forecast = smcx.kalman_forecast(smcx.kalman_filter(*LEVEL, [1, 2, 3]), *LEVEL[2:], 2)
    assert_allclose(forecast.observation_means[:, 0], 31 / 13)
    assert_allclose(forecast.observation_covariances[:, 0, 0], [34 / 13, 47 / 13])
    lower, upper = forecast.state_interval()
    assert_allclose((upper - lower)[:, 0] / 2, 1.959963985 * np.sqrt([21 / 13, 34 / 13]))
    assert_allclose(upper + lower, 62 / 13)
    with pytest.raises(ArgumentError, match="level"):
        forecast.observation_interval(95)
    assert len(repr(forecast).splitlines()) == 5


def test_a_forecast_of_many_sensors_is_checked():
    past = smcx.kalman_filter(*LEVEL, [1, 2, 3])
    with pytest.raises(MemoryLimitError, match="1,000 emissions"):
        smcx.kalman_forecast(past, 1, 1, np.ones(1000), np.eye(1000), 10**6)
    # These could pass for one sensor that varies over the two steps.
    with pytest.raises(ArgumentError, match="observation_covariance must have shape"):
        smcx.kalman_forecast(
            past._replace(standardized_innovations=np.ones((3, 2))), 1, 1, [1, 1], [1, 2], 2
        )


def test_a_stream_counts_an_impossible_step_from_its_start():
    stream = smcx.kalman_stream(0, 1, 1, 0, 1, 0)
    stream.extend([1, 1, 1])
    with pytest.warns(ReliabilityWarning, match="step 4"):
        stream.extend([1, 2])


@pytest.mark.slow
def test_a_forecast_with_inputs_and_varying_terms_is_the_filter_over_gaps():
    model = random_model(0, varying=True)
    model["emissions"][25:] = np.nan
    whole = smcx.kalman_smoother(**model)
    past = whole._replace(
        filtered_means=whole.filtered_means[:25],
        filtered_covariances=whole.filtered_covariances[:25],
    )
    future = {name: model[name][-5:] for name in model if name.startswith(("tr", "obs", "inp"))}
    forecast = smcx.kalman_forecast(past, num_steps=5, **future)
    assert_allclose(forecast.state_means, whole.predicted_means[25:])
    assert_allclose(forecast.state_covariances, whole.predicted_covariances[25:])
    design, inputs = future["observation_matrix"], future["inputs"][..., None]
    means = design @ forecast.state_means[..., None] + future["observation_input_matrix"] @ inputs
    assert_allclose(forecast.observation_means, means[..., 0] + future["observation_bias"])
    covariances = design @ forecast.state_covariances @ design.mT + future["observation_covariance"]
    assert_allclose(forecast.observation_covariances, covariances)
    with pytest.raises(ArgumentError, match=r"inputs must have shape \(4,\)"):
        smcx.kalman_forecast(past, num_steps=4, **future)
    unknown = past._replace(filtered_covariances=np.inf * past.filtered_covariances)
    with pytest.raises(ArgumentError, match="do not determine diffuse states"):
        smcx.kalman_forecast(unknown, num_steps=5, **future)


@pytest.mark.slow
def test_a_harmonic_that_is_never_seen_changes_neither_the_likelihood_nor_the_forecast():
    half_turn = [[np.cos(np.pi), np.sin(np.pi)], [-np.sin(np.pi), np.cos(np.pi)]]
    series, found = np.random.default_rng(0).normal(size=30), []
    for transition in (half_turn, [[-1]]):
        identity = np.eye(len(transition))
        model = transition, identity, identity[0], 1
        result = smcx.kalman_filter(0 * identity[0], identity, *model, series, diffuse=True)
        forecast = smcx.kalman_forecast(result, *model, 3)
        found.append([result.marginal_loglik, *np.ravel(forecast.observation_interval())])
        if len(identity) == 2:
            seen = smcx.kalman_forecast(result, transition, identity, [1, 1], 1, 3)
            assert np.isinf(seen.observation_interval()).all()
    assert_allclose(*found)


def test_a_stationary_start_in_any_units_and_beside_a_trend():
    model, units = random_model(1), np.array([1e-9, 1, 1e9])
    move, noise, bias = (model[f"transition_{part}"] for part in ("matrix", "covariance", "bias"))
    move *= 0.9999 / 0.9
    scales = np.outer(units, units)
    mean, covariance = smcx.stationary_start(
        move * np.outer(units, 1 / units), noise * scales, transition_bias=bias * units
    )
    assert_allclose(mean / units, np.linalg.solve(np.eye(3) - move, bias))
    assert_allclose(covariance / scales, scipy.linalg.solve_discrete_lyapunov(move, noise))
    move = np.array([[1, 1, 0], [0, 0.5, 0], [0, 0, 0]])
    _, covariance = smcx.stationary_start(move, np.eye(3), diffuse=[True, False, False])
    assert_allclose(covariance, np.diag([0, 4 / 3, 1]))
    with pytest.raises(ArgumentError, match="marked diffuse too"):
        smcx.stationary_start(move, np.eye(3), diffuse=[True, True, False][::-1])
    for angle in np.linspace(0, 3, 20):
        turn = scipy.linalg.expm(angle * np.array([[0, 1, 0], [-1, 0, 0], [0, 0, -1]]))
        with pytest.raises(ArgumentError, match="eigenvalue of size 1,"):
            smcx.stationary_start(turn, np.eye(3))
    with pytest.raises(ArgumentError, match="transition_covariance must be symmetric"):
        smcx.stationary_start(move / 2, -np.eye(3))


@pytest.mark.slow
@pytest.mark.parametrize("free", [0, 1])
def test_paths_have_the_joint_posterior(free):
    model, count = random_model(2, length=8, rank=2), 20_000
    model["initial_mean"][:free] = 0
    result = smcx.kalman_smoother(**model, diffuse=np.arange(3) < free, key=KEY, num_paths=count)
    _, means, joint = by_joint_density(model, free)
    draws = (result.paths - means[:, None]).swapaxes(0, 1).reshape(count, -1)
    deviations = np.sqrt(np.diag(joint))
    assert np.abs(draws.mean(axis=0) / deviations).max() < 4 / count**0.5
    errors = np.hypot(joint, np.outer(deviations, deviations)) / count**0.5
    assert np.abs((draws.T @ draws / count - joint) / errors).max() < 4.5
    # Draws with the right marginals alone must fail.
    shuffled = np.random.default_rng(0).permuted(draws, axis=0)
    assert np.abs((shuffled.T @ shuffled / count - joint) / errors).max() > 20
    with pytest.raises(ArgumentError, match="num_paths needs a key"):
        smcx.kalman_smoother(**model, num_paths=3)


def assert_streams(make, whole, data, ends, folder):
    """Feed the pieces, passing through a checkpoint file between them."""
    stream, pieces = make(), []
    for start, stop in pairwise([0, *ends]):
        if stop == start + 1:
            pieces.append(stream.update(*(rows[start] for rows in data)))
        else:
            pieces.append(stream.extend(*(rows[start:stop] for rows in data)))
        stream.save(folder / str(stop))
        stream = make().restore(folder / str(stop))
    for name in pieces[0]._fields[1:7]:
        joined = np.concatenate([getattr(piece, name) for piece in pieces])
        assert_array_equal(joined, getattr(whole, name), err_msg=name)
    assert stream.marginal_loglik == whole.marginal_loglik
    return stream


@pytest.mark.rounding
@pytest.mark.parametrize(
    ("varying", "diffuse", "dtype"),
    [
        (False, False, np.float64),
        pytest.param(True, True, np.float64, marks=pytest.mark.slow),
        pytest.param(False, True, np.float32, marks=pytest.mark.slow),
    ],
)
def test_a_stream_has_the_bits_of_one_pass(tmp_path, varying, diffuse, dtype):
    model = random_model(3, length=120, varying=varying, gaps=0)
    model = {name: term.astype(dtype) for name, term in model.items()} | {"diffuse": diffuse}
    model["emissions"][[1, 90], 0] = np.nan
    whole = smcx.kalman_filter(**model)
    data = model.pop("emissions"), model.pop("inputs")
    ends = [1, 2, 40, 79, 80, 81, 120]
    stream = assert_streams(lambda: smcx.kalman_stream(**model), whole, data, ends, tmp_path)
    message = "ends at step 119" if varying else "emissions must be finite"
    with pytest.raises(ArgumentError, match=message):
        stream.update([np.inf, 0], [0, 0])
    assert stream.num_steps == 120


@pytest.mark.rounding
@pytest.mark.slow
@pytest.mark.parametrize("method", ["extended", "unscented"])
def test_a_nonlinear_stream_has_the_bits_of_one_pass(tmp_path, method):
    functions = [lambda x, u: jnp.sin(x[::-1]) + u[0], lambda x, u: x[:1] * x[1] - u]
    move, look = ([f, jax.jacfwd(f)][: 1 + (method == "extended")] for f in functions)
    model = [1, 2], np.eye(2), *move, np.eye(2) / 10, *look, np.linspace(1, 2, 10)
    data = np.random.default_rng(4).normal(size=(2, 10))
    whole = getattr(smcx, f"{method}_kalman_filter")(*model, data[0], inputs=data[1])
    make = getattr(smcx, f"{method}_kalman_stream")
    assert_streams(lambda: make(*model), whole, data, [1, 4, 5, 6, 10], tmp_path)


@pytest.mark.slow
def test_the_parallel_smoother_agrees_with_the_sequential_one():
    models = [
        random_model(seed, length=70, varying=True, gaps=gaps, rank=rank)
        for seed, (gaps, rank) in enumerate([(0, None), (0.3, None), (0.9, None), (0.3, 2)])
    ]
    # Given the state before, this one's first sensor is certain, which the scan cannot express.
    certain = {name: 0 * models[0][name] for name in models[0] if name.endswith("n_covariance")}
    certain["transition_covariance"][:, 2, 2] = certain["observation_covariance"][:, 1, 1] = 1
    certain["observation_matrix"] = models[0]["observation_matrix"] * [[1, 1, 0], [1, 1, 1]]
    for model in [*models, models[0] | certain]:
        expected = smcx.kalman_smoother(**model)._asdict()
        del expected["paths"], expected["rejected"]
        assert_agree(smcx.kalman_smoother(**model, parallel=True), expected)
    with pytest.raises(ArgumentError, match="proper prior"):
        smcx.kalman_filter(**models[0], parallel=True, diffuse=True)


@pytest.mark.slow
def test_the_parallel_scan_needs_no_fallback_on_a_regular_model(x64):
    @jax.jit
    def count_disagreements(terms):
        prior, model = prepare(terms)[1:]
        return (~time_parallel.scan_updates(prior, model, frozenset())[1]).sum()

    series = np.random.default_rng(5).normal(size=1000)
    series[::7] = np.nan
    for noise, variance in (np.diag([0.1, 1e-4]), 1), (np.outer([1, 0.5], [1, 0.5]), 0):
        model = plain_model([[1, 1], [0, 0.9]], noise, [[1, 0]], variance, series, 1e6 * np.eye(2))
        assert count_disagreements(model) == 0
