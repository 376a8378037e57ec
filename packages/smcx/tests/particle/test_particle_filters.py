import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince import ArgumentError, DensityError, MemoryLimitError, ReliabilityWarning

KEY = jr.key(0)
SERIES = np.array([1.0, 2, 3])


# The local level model in each coordinate. An input pushes the state, and the emission by half.
def push(input_t):
    return input_t[0] if input_t else 0


def initial(key, count, *input_t):
    return jr.normal(key, (count, 2))


def transition(key, state, *input_t):
    return state + push(input_t) + jr.normal(key, state.shape)


def log_transition(state, previous, *input_t):
    return norm.logpdf(state - previous - push(input_t)).sum()


def log_observation(emission, state, *input_t):
    return norm.logpdf(emission - state - push(input_t) / 2).sum()


def log_auxiliary(emission, state, *input_t):
    return norm.logpdf(emission - state - 1.5 * push(input_t), scale=1.6).sum()


def centre(state, emission, input_t):
    return 0.7 * (state + push(input_t)) + 0.3 * emission


def proposal(key, state, emission, *input_t):
    return centre(state, emission, input_t) + 1.2 * jr.normal(key, state.shape)


def log_proposal(emission, state, previous, *input_t):
    return norm.logpdf(state - centre(previous, emission, input_t), scale=1.2).sum()


MODELS = {
    smcx.bootstrap_filter: (initial, transition, log_observation),
    smcx.auxiliary_filter: (initial, transition, log_observation, log_auxiliary),
    smcx.guided_filter: (initial, proposal, log_proposal, log_transition, log_observation),
}
LEVEL = MODELS[smcx.bootstrap_filter]


def exact(emissions, inputs=None):
    eye, driven = np.eye(2), {}
    if inputs is not None:
        driven = {"transition_input_matrix": [1, 1], "observation_input_matrix": [0.5, 0.5]}
    return smcx.kalman_filter([0, 0], eye, eye, eye, eye, eye, emissions, inputs=inputs, **driven)


def is_unbiased(logliks, truth):
    ratios = np.exp(np.asarray(logliks, float) - truth)
    return abs(ratios.mean() - 1) < 4 * scipy.stats.sem(ratios) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [None, np.array([2.0, -1, 1.5])], ids=["free", "driven"])
@pytest.mark.parametrize("run", MODELS)
def test_likelihoods_are_unbiased_at_any_threshold_and_with_gaps(run, inputs):
    if inputs is not None:
        # These run for longer than they compile.
        jax.config.update("jax_disable_most_optimizations", False)

    def loglik(key, emissions, threshold):
        options = {"inputs": inputs, "resampling_threshold": threshold, "store_history": False}
        return run(key, *MODELS[run], emissions, 32, **options).marginal_loglik

    replicates, keys = jax.jit(jax.vmap(loglik, (0, None, None))), jr.split(KEY, 20_000)
    # Each filter takes three of the nine pairs with inputs, and all nine without.
    thresholds = np.roll([0.0, 0.5, 1.0], list(MODELS).index(run))
    for gap, own in zip((None, 0, 1), thresholds, strict=True):
        emissions = np.c_[SERIES, SERIES / 2]
        if gap is not None:
            emissions[gap] = np.nan
        truth = exact(emissions, inputs).marginal_loglik
        for threshold in thresholds if inputs is None else [own]:
            assert is_unbiased(replicates(keys, emissions, threshold), truth), (gap, threshold)
    if inputs is None:
        assert np.isnan(replicates(keys, emissions, np.float64(500))).all()


@pytest.mark.slow
def test_the_unbiasedness_test_rejects_a_dropped_correction():
    emissions, wrong = np.c_[SERIES, SERIES], lambda emission, *states: log_transition(*states)

    def loglik(key):
        model = initial, proposal, wrong, log_transition, log_observation
        return smcx.guided_filter(key, *model, emissions, 32).marginal_loglik

    assert not is_unbiased(
        jax.vmap(loglik)(jr.split(KEY, 20_000)), exact(emissions).marginal_loglik
    )


def test_summaries_match_the_kalman_filter_with_or_without_history():
    def summary(result):
        quantiles = smcx.weighted_quantile(result, [0.1, 0.5])
        return smcx.weighted_mean(result), smcx.weighted_variance(result), quantiles

    full = smcx.bootstrap_filter(KEY, *LEVEL, SERIES, 50_000)
    lean = smcx.bootstrap_filter(
        KEY, *LEVEL, SERIES, 50_000, store_history=False, summary_fn=summary
    )
    assert lean.filtered_particles.shape == (1, 50_000, 2)
    assert_array_equal(lean.ancestors[0], full.ancestors[-1])
    assert_allclose(lean.ess, full.ess, rtol=1e-5)
    truth = exact(np.c_[SERIES, SERIES])
    means, variances = truth.filtered_means, np.einsum("tii->ti", truth.filtered_covariances)
    quantiles = scipy.stats.norm.ppf([[0.1], [0.5]], means[:, None], np.sqrt(variances)[:, None])
    expected = means, variances, quantiles
    for kept, computed, value in zip(lean.summaries, summary(full), expected, strict=True):
        assert_allclose(kept, computed, atol=1e-3)
        assert_allclose(kept, value, atol=6 / math.sqrt(full.ess.min()))


def test_pytree_states_follow_their_ancestors_when_the_criterion_says():
    def start(key, count):
        return {"level": initial(key, count), "label": jnp.arange(count)}

    def move(key, state):
        return state | {"level": transition(key, state["level"])}

    result = smcx.bootstrap_filter(
        *(KEY, start, move, lambda y, state: log_observation(y, state["level"]), np.ones(7), 50),
        resampling_threshold=lambda log_weights, ess, time: time % 3 == 0,
        resampling_fn=smcx.multinomial,
    )
    labels, ancestors = np.array(result.filtered_particles["label"]), np.array(result.ancestors)
    assert np.flatnonzero((ancestors != np.arange(50)).any(axis=1)).tolist() == [3, 6]
    assert_array_equal(labels[1:], np.take_along_axis(labels[:-1], ancestors[1:], axis=1))
    assert_allclose(result.ess, smcx.ess(result.filtered_log_weights), rtol=1e-5)


@pytest.mark.slow
def test_the_criterion_sees_first_stage_weights_and_the_numeric_rule_is_strict():
    def ancestors(look_ahead, threshold):
        model = lambda key, n: jnp.arange(4.0), lambda key, x: x, lambda y, x: 0.0, look_ahead
        options = {
            "resampling_threshold": threshold,
            "resampling_fn": lambda k, w, n: jnp.full(n, w.argmax()),
        }
        return smcx.auxiliary_filter(KEY, *model, [0, 0], 4, **options).ancestors[1].tolist()

    def last_two(emission, state):
        return jnp.where(state < 2, -jnp.inf, 0)

    assert ancestors(last_two, lambda weights, ess, t: (ess == 2) & (weights[0] < -9)) == [2] * 4
    assert ancestors(last_two, 0.5) == [0, 1, 2, 3]
    assert ancestors(lambda y, x: -jnp.inf, lambda *_: True) == [0, 1, 2, 3]


def test_data_in_any_form_gives_the_same_bits():
    clean = smcx.bootstrap_filter(KEY, *LEVEL, np.array([[1.0], [2], [3]]), 100)
    for series in ([1, 2, 3], pd.Series([1, 2, 3]), pd.DataFrame({"y": SERIES}), jnp.arange(1, 4)):
        result = smcx.bootstrap_filter(jr.PRNGKey(0), *LEVEL, series, 1e2)
        assert_array_equal(result.filtered_particles, clean.filtered_particles)
    gappy = smcx.bootstrap_filter(3, *LEVEL, [1, None, 3], 100)
    assert gappy.log_evidence_increments[1] == 0
    assert gappy.collapse_step == -1
    assert smcx.bootstrap_filter(KEY, *LEVEL, [1], 1).ess.tolist() == [1]


def test_whole_numbers_neither_overflow_nor_fail_as_indices():
    def loglik(density, series):
        return smcx.bootstrap_filter(KEY, initial, transition, density, series, 2).marginal_loglik

    assert loglik(lambda y, x: -(y[0] ** 2) / 1e10, [100_000]) == pytest.approx(-1)
    assert loglik(lambda y, x: jnp.log(jnp.array([0.2, 0.8]))[y[0]], [1]) == pytest.approx(
        math.log(0.8)
    )


def test_a_collapse_names_its_step():
    def uniform(emission, state):
        return jnp.where(jnp.abs(emission[0] - state[0]) < 1, math.log(0.5), -jnp.inf)

    with pytest.warns(ReliabilityWarning, match="step 1"):
        result = smcx.bootstrap_filter(KEY, initial, transition, uniform, [0, 100, 0], 100)
    assert (result.marginal_loglik, result.collapse_step, result.ess[1]) == (-np.inf, 1, 0)
    assert not any(np.isnan(field).any() for field in jax.tree.leaves(result))


@pytest.mark.slow
def test_a_particle_with_no_weight_may_leave_the_domain():
    def density(emission, state):
        return jnp.where(state < 0, -jnp.inf, jnp.log(state))

    model = lambda key, count: jnp.array([-1.0, 4, 4, 4]), lambda key, x: jnp.sqrt(x), density
    plain = smcx.bootstrap_filter(KEY, *model, [0, 0, 0], 4)
    ahead = smcx.auxiliary_filter(KEY, *model, density, [0, 0, 0], 4)
    for result in (plain, ahead):
        assert result.marginal_loglik == pytest.approx(math.log(0.75 * 4 * 2 * 2**0.5))
        assert_allclose(smcx.weighted_mean(result), [4, 2, 2**0.5], rtol=1e-6)


def test_a_partial_row_reaches_the_callback():
    def filling(filler):
        return lambda y, x: -jnp.where(jnp.isnan(y), np.array([filler]), y).sum()

    emissions, summed = [[1, 1], [np.nan, 2]], filling(0.0)
    with pytest.raises(DensityError, match=r"step 1.*\[nan, 2.0\]"):
        smcx.bootstrap_filter(KEY, *LEVEL[:2], filling(np.nan), emissions, 10)
    result = smcx.bootstrap_filter(KEY, *LEVEL[:2], summed, emissions, 10)
    assert result.marginal_loglik == pytest.approx(-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resampling_threshold": 500}, "resampling_threshold.*fraction.*500"),
        (
            {"resampling_threshold": lambda w, ess, t: ess},
            "resampling_threshold must return a Boolean",
        ),
        ({"resampling_fn": lambda key, w, n: w}, "resampling_fn must return integers"),
        ({"resampling_fn": "best"}, "resampling_fn must be one of"),
        ({"num_particles": 0}, "num_particles"),
        ({"key": jr.split(KEY)}, "key must be one JAX key"),
        ({"inputs": [1, 2]}, r"inputs.*\(3,\).*got shape \(2,\)"),
        ({"initial_sampler": lambda key, n: jnp.zeros(2)}, r"initial_sampler.*\(10, ...\).*\(2,\)"),
        ({"initial_sampler": lambda key, n: {}}, "initial_sampler must return arrays"),
        ({"transition_sampler": lambda key, x: x[:1]}, r"transition_sampler.*\(2,\).*\(1,\)"),
        ({"transition_sampler": lambda key, x: {"x": x}}, r"transition_sampler.*got \{x: "),
        ({"transition_sampler": lambda key, x: x > 0}, "transition_sampler.*float64.*bool"),
        ({"transition_sampler": None}, "transition_sampler must be callable"),
        ({"log_observation_fn": lambda y, x: x}, r"log_observation_fn.*shape \(\).*\(2,\)"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = "key initial_sampler transition_sampler log_observation_fn emissions num_particles"
    arguments = dict(zip(names.split(), (KEY, *LEVEL, SERIES, 10), strict=True))
    with pytest.raises(ArgumentError, match=message):
        smcx.bootstrap_filter(**arguments | change)


@pytest.mark.slow
def test_memory_without_history_grows_only_by_scalars():
    def footprint(length):
        run = jax.jit(lambda y: smcx.bootstrap_filter(KEY, *LEVEL, y, 10_000, store_history=False))
        usage = run.lower(np.zeros(length)).compile().memory_analysis()
        return usage.temp_size_in_bytes + usage.output_size_in_bytes

    assert footprint(10_100) - footprint(100) < 64 * 10_000


def test_a_run_too_large_for_memory_is_refused():
    with pytest.raises(MemoryLimitError, match=r"GiB.*store_history=False"):
        smcx.bootstrap_filter(KEY, *LEVEL, np.zeros(10**6), 10**7)


def test_simulate_aligns_inputs_like_the_filters():
    def emit(key, state, input_t):
        return state + input_t / 2 + jr.normal(key, state.shape)

    def draw(key):
        return smcx.simulate(key, initial, transition, emit, 3, inputs=[2, -1, 4])

    states, emissions = map(np.array, jax.vmap(draw)(jr.split(KEY, 10_000)))
    shocks = np.diff(states, axis=1, prepend=0) - np.c_[[0, -1, 4]]
    noise = np.hstack([shocks, emissions - states - np.c_[[1, -0.5, 2]]]).reshape(10_000, 12)
    assert_allclose(noise.mean(axis=0), 0, atol=4 / 100)
    assert_allclose(np.cov(noise.T), np.eye(12), atol=4 * math.sqrt(2) / 100)


class Carry(NamedTuple):
    particles: jax.Array
    log_weights: jax.Array


def weigh(particles, ancestors, emission, input_t):
    scores = jax.vmap(lambda state: log_observation(emission, state, *input_t))(particles)
    log_weights, total = smcx.log_normalize(scores)
    record = smcx.ParticleFilterRecord(particles, log_weights, ancestors, total - math.log(32))
    return Carry(particles, log_weights), record


def initialize(time, emission, *rest):
    return weigh(initial(rest[-1], 32), jnp.arange(32), emission, rest[:-1])


def step(carry, time, emission, *rest):
    resample_key, move_key = jr.split(rest[-1])
    ancestors = smcx.stratified(resample_key, smcx.normalize(carry.log_weights), 32)
    move = jax.vmap(lambda key, state: transition(key, state, *rest[:-1]))
    return weigh(
        move(jr.split(move_key, 32), carry.particles[ancestors]), ancestors, emission, rest[:-1]
    )


@pytest.mark.parametrize("inputs", [pytest.param(None, marks=pytest.mark.slow), [2, -1, 1.5]])
def test_a_custom_kernel_is_unbiased(inputs):
    emissions = np.c_[SERIES, SERIES / 2]
    run = jax.vmap(
        lambda key: smcx.run_particle_filter(key, initialize, step, emissions, inputs=inputs)
    )
    assert is_unbiased(
        run(jr.split(KEY, 20_000)).marginal_loglik, exact(emissions, inputs).marginal_loglik
    )


def test_a_custom_kernel_gets_each_time_and_is_checked():
    def clock(time):
        return (), smcx.ParticleFilterRecord(jnp.zeros(1), jnp.zeros(1), jnp.zeros(1, int), time)

    result = smcx.run_particle_filter(
        KEY, lambda t, *_: clock(t), lambda c, t, *_: clock(t), SERIES
    )
    assert result.log_evidence_increments.tolist() == [0, 1, 2]
    with pytest.raises(ArgumentError, match=r"initialize must return \(carry, Particle"):
        smcx.run_particle_filter(KEY, lambda *given: initialize(*given)[1], step, SERIES)
    with pytest.raises(ArgumentError, match="step must keep the structure"):
        smcx.run_particle_filter(KEY, initialize, lambda *given: (0.0, step(*given)[1]), SERIES)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("driven", [False, True])
def test_liu_west_recovers_two_parameters(driven):
    """x[t] = x[t-1] / 2 + params + noise, so the exact posterior is a Kalman filter's."""
    truth, inputs = jnp.array([1.0, -0.5]), np.sin(np.arange(100.0)) if driven else None

    def move(key, state, params, *input_t):
        return transition(key, state / 2 + params, *input_t)

    _, emissions = smcx.simulate(
        *(KEY, initial, lambda key, x, *u: move(key, x, truth, *u)),
        *(lambda key, x, *u: x + push(u) / 2 + jr.normal(key, (2,)), 100),
        inputs=inputs,
    )
    result = smcx.liu_west_filter(
        *(jr.key(1), initial, move, lambda y, x, params, *u: log_observation(y, x, *u)),
        *(
            lambda y, x, params, *u: log_auxiliary(y, x / 2 + params, *u),
            initial,
            emissions,
            10_000,
        ),
        inputs=inputs,
    )
    effects = {"transition_input_matrix": [1, 1, 0, 0], "observation_input_matrix": [0.5, 0.5]}
    joint = smcx.kalman_filter(
        *(np.zeros(4), np.eye(4), np.kron([[0.5, 1], [0, 1]], np.eye(2)), np.diag([1, 1, 0, 0])),
        *(np.eye(2, 4), np.eye(2), emissions),
        **effects | {"inputs": inputs} if driven else {},
    )
    deviation = math.sqrt(joint.filtered_covariances[-1, 2, 2])
    mean = smcx.weighted_mean(result, result.filtered_params)[-1]
    assert_allclose(mean, joint.filtered_means[-1, 2:], atol=deviation)
    assert_allclose(mean, truth, atol=4 * deviation)
    spread = np.sqrt(smcx.weighted_variance(result, result.filtered_params)[-1])
    assert_allclose(spread, deviation, rtol=0.3)


def test_a_liu_west_state_may_start_from_the_parameters():
    result = smcx.liu_west_filter(
        *(KEY, None, lambda key, x, params: x, lambda *_: 0.0, lambda *_: 0.0),
        *(lambda key, n: jr.normal(key, (n,)), [0], 20),
        param_initial_state_sampler=lambda key, n, params: 2 * params,
    )
    assert_array_equal(result.filtered_particles, 2 * result.filtered_params)


def test_only_the_series_that_must_stay_whole_does():
    def start(key, count, input_0):
        return jnp.zeros(count, int)

    def move(key, state, input_t):
        return state + input_t[0]

    def density(emission, state, input_t):
        return jnp.take(jnp.array([-1.0, -2, -4]), input_t[0]) - emission[0] ** 2 / 2.5e9

    result = smcx.bootstrap_filter(0, start, move, density, [50_000] * 2, 4, inputs=[1, 2])
    assert result.marginal_loglik == pytest.approx(-8)
    assert result.filtered_particles[-1].tolist() == [2] * 4
