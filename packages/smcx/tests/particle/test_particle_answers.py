"""Smoothers, forecasts, gradients and error bars, against the Kalman filter."""

import math

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.signal
import scipy.stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import smcx
from sequince import ArgumentError, ConfigurationError, DensityError, ReliabilityWarning
from smcx.particle import feynman_kac

KEY = jr.key(0)
# Each coordinate drives the other, so that swapping the two states of a density would show.
MIXING = np.array([[0.8, 0.3], [-0.2, 0.6]], np.float32)
LENGTH, COUNT, RUNS = 20, 1000, 100
INPUTS = np.cos(np.arange(LENGTH + 2.0))
EMISSIONS = np.random.default_rng(0).normal(size=(LENGTH, 2)) + INPUTS[:LENGTH, None]
EMISSIONS[5] = np.nan
UNIT = np.ones(3, np.float32)


def callbacks(run, params=UNIT):
    gain, scale, noise = params

    def centre(previous, input_t):
        return gain * (MIXING @ previous) + input_t

    def initial(key, count, input_t):
        return scale * jr.normal(key, (count, 2))

    def transition(key, state, input_t):
        return centre(state, input_t) + scale * jr.normal(key, (2,))

    def log_transition(state, previous, input_t):
        return norm.logpdf(state, centre(previous, input_t), scale).sum()

    def log_observation(emission, state, input_t):
        return norm.logpdf(emission, state, noise).sum()

    def log_auxiliary(emission, previous, input_t):
        return norm.logpdf(emission, centre(previous, input_t), 1.7 * noise).sum()

    def proposal(key, previous, emission, input_t):
        return transition(key, previous, input_t) + 0.2 * (emission - input_t)

    def log_proposal(emission, state, previous, input_t):
        return log_transition(state - 0.2 * (emission - input_t), previous, input_t)

    return {
        smcx.bootstrap_filter: (initial, transition, log_observation),
        smcx.auxiliary_filter: (initial, transition, log_observation, log_auxiliary),
        smcx.guided_filter: (initial, proposal, log_proposal, log_transition, log_observation),
    }[run]


def filtered(key, run=smcx.bootstrap_filter, params=UNIT, count=COUNT, **options):
    return run(key, *callbacks(run, params), EMISSIONS, count, inputs=INPUTS[:LENGTH], **options)


def exact(params=UNIT, emissions=EMISSIONS):
    """The log density of the emissions, and the states' mean and covariance given them."""
    (gain, scale, noise), length = np.float64(params), len(emissions)
    mixing = np.eye(2 * length) - np.kron(np.eye(length, k=-1), gain * MIXING)
    effects = np.linalg.inv(mixing)
    mean = effects @ np.repeat(np.r_[0, INPUTS[1:length]], 2)
    covariance, seen = scale**2 * effects @ effects.T, ~np.isnan(emissions.ravel())
    joint = covariance[seen][:, seen] + noise**2 * np.eye(seen.sum())
    residual = emissions.ravel()[seen] - mean[seen]
    gains = np.linalg.solve(joint, covariance[seen]).T
    loglik = scipy.stats.multivariate_normal.logpdf(residual, cov=joint)
    return loglik, mean + gains @ residual, covariance - gains @ covariance[seen]


def agrees(replicates, truth, precision):
    replicates = np.asarray(replicates, float).reshape(len(replicates), -1)
    error = scipy.stats.sem(replicates)
    assert error.max() < precision
    return np.all(np.abs(replicates.mean(axis=0) - np.ravel(truth)) < 4 * error)


def replicate(function, runs=RUNS):
    return jax.jit(lambda keys: jax.lax.map(function, keys))(jr.split(KEY, runs))


LOG_TRANSITION = callbacks(smcx.guided_filter)[3]
FILTERS = [
    smcx.bootstrap_filter,
    pytest.param(smcx.auxiliary_filter, marks=pytest.mark.slow),
    pytest.param(smcx.guided_filter, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def posterior():
    return filtered(KEY)


@pytest.mark.slow
def test_the_dense_oracle_is_the_kalman_smoother():
    eye, driven = np.eye(2), {"transition_input_matrix": [1, 1], "inputs": INPUTS[:LENGTH]}
    kalman = smcx.kalman_smoother(
        [0, 0], eye, np.float64(MIXING), eye, eye, eye, EMISSIONS, **driven
    )
    assert_allclose(kalman.marginal_loglik, exact()[0])
    assert_allclose(np.ravel(kalman.smoothed_means), exact()[1])


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("run", FILTERS)
def test_smoothers_and_the_error_bar_match_the_exact_answer(run):
    _, mean, covariance = exact()

    def moments(smoothed):
        paths = smoothed.smoothed_particles - mean.reshape(-1, 1, 2).astype(np.float32)
        lagged = paths * jnp.roll(paths, -1, axis=0)
        return jnp.stack([smcx.weighted_mean(smoothed, v) for v in (paths, paths**2, lagged)])

    def estimates(key):
        result = filtered(key, run, count=4000)
        drawn = smcx.backward_smoother(key, result, LOG_TRANSITION, inputs=INPUTS[:LENGTH])
        loglik = result.marginal_loglik, result.marginal_loglik_variance
        return moments(smcx.ancestral_smoother(result)), moments(drawn), *loglik

    traced, drawn, logliks, variances = map(np.asarray, replicate(estimates))
    truth = [0 * mean, np.diag(covariance), np.diag(np.roll(covariance, -2, axis=1))]
    assert agrees(traced, truth, 0.02)
    assert agrees(drawn, truth, 0.01)
    assert drawn[:, 0, 0].var(axis=0).sum() < traced[:, 0, 0].var(axis=0).sum() / 4
    assert variances.mean() == pytest.approx(logliks.var(), rel=4 * math.sqrt(2 / RUNS))


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "options"),
    [
        (smcx.bootstrap_filter, {}),
        (smcx.bootstrap_filter, {"resampling_fn": "multinomial", "resampling_threshold": 1.0}),
        (smcx.auxiliary_filter, {"resampling_threshold": 1.0}),
    ],
)
def test_the_error_bar_is_calibrated(run, options):
    def estimates(key):
        result = filtered(key, run, store_history=False, **options)
        return result.marginal_loglik, result.marginal_loglik_variance

    logliks, variances = map(np.asarray, replicate(estimates, 1500))
    assert variances.mean() == pytest.approx(logliks.var(), rel=4 * math.sqrt(2 / 1500))


@pytest.mark.slow
def test_the_error_bar_of_a_few_particles_keeps_growing():
    """The states are independent and every step resamples, so each adds the same variance."""
    model = (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: jr.normal(key),
        lambda emission, state: 0.3 * state,
    )
    result = smcx.bootstrap_filter(KEY, *model, np.zeros(5000), 40, resampling_threshold=1.0)
    # A first-order figure is off by a few parts in N.
    truth = 5000 * math.expm1(0.3**2) / 40
    assert result.marginal_loglik_variance == pytest.approx(truth, rel=4 / 40)


@pytest.mark.slow
def test_the_error_bar_holds_when_the_ess_falls_to_a_handful():
    """A first-order estimate is about half the truth here."""
    model = (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: 0.9 * state + jr.normal(key),
        lambda emission, state: -0.5 * ((emission[0] - state) / 0.7) ** 2,
    )
    rng = np.random.default_rng(1)
    series = scipy.signal.lfilter([1], [1, -0.9], rng.normal(size=60)) + rng.normal(0, 0.7, 60)

    def estimates(key):
        result = smcx.bootstrap_filter(key, *model, series, 32, store_history=False)
        return result.marginal_loglik, result.marginal_loglik_variance

    logliks, variances = map(np.asarray, replicate(estimates, 400))
    assert variances.mean() == pytest.approx(logliks.var(), rel=4 * math.sqrt(2 / 400))


def test_a_filter_shares_no_draw_with_the_simulation_of_its_seed():
    def initial(key, count):
        return jr.normal(key, (count,))

    def move(key, state):
        return jr.normal(key)

    truth = np.array(smcx.simulate(0, initial, move, move, 3))
    result = smcx.bootstrap_filter(0, initial, move, lambda y, x: 0.0, truth[1], 4)
    assert np.abs(np.subtract.outer(truth, np.array(result.filtered_particles))).min() > 1e-5


def test_a_batch_of_runs_too_large_for_memory_is_refused():
    keys = jax.eval_shape(lambda: jr.split(KEY, (10**4, 10**5)))
    with pytest.raises(MemoryError, match=r"batch of 100,000 in a batch of 10,000.*GiB"):
        jax.eval_shape(jax.vmap(jax.vmap(lambda key: filtered(key, count=2))), keys)


@pytest.mark.slow
def test_the_derivative_of_a_batch_is_the_sum_of_its_scores():
    def loglik(params, key):
        return filtered(key, params=params, count=50, store_history=False).marginal_loglik

    keys, params = jr.split(KEY, 3), jnp.asarray(UNIT, float)
    together = jax.grad(lambda params: jax.vmap(loglik, (None, 0))(params, keys).sum())(params)
    apart = jax.vmap(jax.grad(loglik), (None, 0))(params, keys)
    assert_allclose(together, apart.sum(axis=0), rtol=1e-3)


def score_agrees(run, **options):
    steps = 1e-3 * np.eye(3)
    truth = [(exact(UNIT + step)[0] - exact(UNIT - step)[0]) / 2e-3 for step in steps]
    slope = jax.value_and_grad(
        lambda params, key: (
            filtered(key, run, params, store_history=False, **options).marginal_loglik
        )
    )
    logliks, scores = map(np.asarray, replicate(lambda key: slope(jnp.asarray(UNIT), key), 300))
    # The derivative of the likelihood itself is unbiased at any number of particles.
    weighted = np.exp(logliks - exact()[0])[:, None] * (scores - truth)
    return agrees(weighted, np.zeros(3), 0.15) and agrees(scores, truth, 0.15)


@pytest.mark.optimized
@pytest.mark.parametrize("run", FILTERS)
def test_the_gradient_is_the_score(run):
    assert score_agrees(run)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_score_test_rejects_a_gradient_that_ignores_resampling(monkeypatch):
    monkeypatch.setattr(feynman_kac, "derivative_only", jnp.zeros_like)
    # Another resampler keeps this variant out of the other tests' executables.
    assert not score_agrees(smcx.bootstrap_filter, resampling_fn="residual")


def switching(stay):
    """A hidden coin that keeps its side with this probability, seen through noise."""

    def log_transition(state, previous):
        return jnp.log(jnp.where(state == previous, stay, 1 - stay))

    return (
        lambda key, count: jr.bernoulli(key, 0.5, (count,)),
        lambda key, state, *emission: state == jr.bernoulli(key, stay),
        lambda emission, *states: log_transition(*states),
        log_transition,
        lambda emission, state: norm.logpdf(emission[0], jnp.where(state, 1.0, -1.0)),
    )


@pytest.mark.optimized
@pytest.mark.slow
def test_a_guided_filter_differentiates_discrete_states():
    series = np.array([1.0, 1.5, -1, -2, 0.3, 1, 2, -1])

    def forward(stay):
        chances, moves = np.full(2, 0.5), np.where(np.eye(2), stay, 1 - stay)
        for value in series:
            chances = (chances * scipy.stats.norm.pdf(value, [-1, 1])) @ moves
        return math.log(chances.sum())

    slope = jax.grad(lambda p, key: smcx.guided_filter(key, *switching(p), series, COUNT)[0])
    scores = replicate(lambda key: slope(0.8, key))
    assert agrees(scores, (forward(0.8001) - forward(0.7999)) / 2e-4, 0.05)


@pytest.mark.optimized
@pytest.mark.slow
def test_backward_sampling_of_integer_states_and_a_density_that_is_not_the_filters():
    moves = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]])
    series, log_moves = np.array([0, np.nan, 1.2, 2.5, 2, 0]), jnp.log(moves)
    model = (
        lambda key, count: {"regime": jr.randint(key, (count,), 0, 3)},
        lambda key, state: {"regime": jr.categorical(key, log_moves[state["regime"]])},
        lambda emission, state: norm.logpdf(emission[0], state["regime"].astype(float)),
    )

    def log_transition(state, previous):
        return log_moves[previous["regime"], state["regime"]]

    def means(key):
        result = smcx.bootstrap_filter(key, *model, series, 4000)
        return smcx.weighted_mean(smcx.backward_smoother(key, result, log_transition))["regime"]

    paths = np.indices([3] * 6).reshape(6, -1)
    fits = np.nanprod(scipy.stats.norm.pdf(series[:, None], paths), axis=0)
    chances = fits * moves[paths[:-1], paths[1:]].prod(axis=0)
    assert agrees(replicate(means), paths @ chances / chances.sum(), 0.005)
    result = smcx.bootstrap_filter(KEY, *model, series, 4000)
    with pytest.raises(DensityError, match=r"moves that the filter made.*\(state, previous\)"):
        smcx.backward_smoother(KEY, result, lambda old, new: log_transition(new, old))


def slope_through(move):
    def loglik(value):
        model = lambda k, n: jnp.ones(n), lambda k, x: move(k, x, value), lambda y, x: -x * value
        return smcx.bootstrap_filter(KEY, *model, [0.0, 0.0], 4).marginal_loglik

    return jax.eval_shape(jax.grad(loglik), 0.5)


def in_a_loop(key, state, value):
    def turn(held, key):
        return (held[1], value), jnp.where(jr.uniform(key) < held[0], 1.0, 0.0)

    return jax.lax.scan(turn, (jnp.float32(0), jnp.float32(0)), jr.split(key, 3))[1].sum()


@pytest.mark.parametrize(
    "move",
    [
        lambda key, state, p: jnp.where(jr.bernoulli(key, p), state, 0),
        lambda key, state, p: jr.categorical(key, jnp.array([p, 1.0])).astype(float),
        lambda key, state, p: jr.poisson(key, p).astype(float),
        lambda key, state, p: smcx.euler_multinomial(key, 10, p, 0.1),
        lambda key, state, p: jnp.round(p * jr.normal(key)),
        in_a_loop,
    ],
)
def test_a_gradient_through_a_discrete_choice_is_refused(move):
    with pytest.raises(ConfigurationError, match=r"transition_sampler.*guided_filter"):
        slope_through(move)


@pytest.mark.slow
def test_fixed_odds_and_continuous_samplers_are_differentiated():
    def move(key, state, p):
        jump = jnp.where(jr.bernoulli(key, 0.1), p, 0) + jr.truncated_normal(key, -p, p)
        return jnp.maximum(jump + jr.gamma(key, p) + jr.t(key, 4 + p) + jr.beta(key, p, p), state)

    assert slope_through(move).shape == ()


def test_a_gradient_through_a_custom_kernels_resampling_is_refused():
    def loglik(value):
        def record(ancestors):
            weights = smcx.log_normalize(value * jnp.arange(4.0))
            return weights[0], smcx.ParticleFilterRecord(
                ancestors, weights[0], ancestors, weights[1]
            )

        def step(log_weights, time, emission, key):
            return record(smcx.systematic(key, jnp.exp(log_weights), 4))

        return smcx.run_particle_filter(KEY, lambda *_: record(jnp.arange(4)), step, [0, 0])[0]

    with pytest.raises(ConfigurationError, match=r"step makes a discrete.*stop_gradient"):
        jax.eval_shape(jax.grad(loglik), 0.5)


@pytest.mark.slow
def test_forecasts_match_the_exact_answer():
    def estimates(key):
        forecast = smcx.particle_forecast(
            *(key, filtered(key, store_history=False), callbacks(smcx.bootstrap_filter)[1]),
            *(lambda key, state, input_t: {"y": state + jr.normal(key, (2,))}, 2),
            inputs=INPUTS[LENGTH:],
        )
        ends = forecast.state_interval(0.8), [end["y"] for end in forecast.observation_interval()]
        return jnp.stack(
            [forecast.state_means, forecast.observation_means["y"], *ends[0], *ends[1]]
        )

    _, mean, covariance = exact(emissions=np.r_[EMISSIONS, np.full((2, 2), np.nan)])
    mean, variance = mean[-4:], np.diag(covariance)[-4:]
    states = scipy.stats.norm.interval(0.8, mean, np.sqrt(variance))
    emissions = scipy.stats.norm.interval(0.95, mean, np.sqrt(variance + 1))
    assert agrees(replicate(estimates, 50), [mean, mean, *states, *emissions], 0.04)


@pytest.mark.slow
def test_a_forecast_may_share_the_seed_of_its_filter():
    def walk(key, state):
        return state + jr.normal(key)

    count, model = 10_000, (lambda key, n: jnp.zeros(n), walk, lambda emission, state: 0.0)
    forecast = smcx.particle_forecast(
        0, smcx.bootstrap_filter(0, *model, [0, 0], count), walk, walk, 1
    )
    assert forecast.observations.var() == pytest.approx(3, rel=4 * math.sqrt(2 / count))


@pytest.mark.slow
def test_a_batch_of_forecasts_keeps_its_axes_and_the_mean_has_the_right_derivative():
    def forecast(key, noise=1.0):
        params, move = jnp.array([1, 1, noise]), callbacks(smcx.bootstrap_filter)[1]
        result = filtered(key, params=params, store_history=False)
        return smcx.particle_forecast(key, result, move, move, 2, inputs=INPUTS[LENGTH:])

    batch, slopes = replicate(lambda key: jax.jvp(lambda n: forecast(key, n), (1.0,), (1.0,)))
    assert_allclose(batch.state_interval()[0], np.quantile(batch.states, 0.025, axis=2), atol=0.3)
    ahead, steps = np.r_[EMISSIONS, np.full((2, 2), np.nan)], ([1, 1, 1.001], [1, 1, 0.999])
    above, below = (exact(params, ahead)[1][-4:] for params in steps)
    assert agrees(slopes.state_means, (above - below) / 0.002, 0.03)


@pytest.mark.slow
def test_smoothers_name_what_is_wrong(posterior):
    with pytest.raises(ArgumentError, match="store_history=True"):
        smcx.ancestral_smoother(posterior._replace(ancestors=posterior.ancestors[-1:]))
    with pytest.raises(ArgumentError, match=r"one run.*vmap"):
        smcx.ancestral_smoother(jax.tree.map(lambda leaf: np.asarray(leaf)[None], posterior))
    with pytest.raises(ArgumentError, match="got str"):
        smcx.particle_forecast(KEY, "posterior", None, None, 1)
    with pytest.raises(DensityError, match="into step 3"):
        smcx.backward_smoother(
            KEY,
            posterior,
            lambda x, _, t: jnp.log(jnp.abs(t[0] - 3) - 0.5),
            1,
            inputs=np.arange(LENGTH),
        )


@pytest.mark.slow
def test_a_diagnosis_finds_an_outlier_a_collapse_and_lost_ancestors(posterior):
    def diagnose(value):
        emissions = np.where(np.arange(LENGTH)[:, None] == 12, value, EMISSIONS)
        model = callbacks(smcx.bootstrap_filter)
        return smcx.diagnose(
            smcx.bootstrap_filter(KEY, *model, emissions, COUNT, inputs=INPUTS[:LENGTH])
        )

    healthy, paths = smcx.diagnose(posterior), smcx.ancestral_smoother(posterior).smoothed_particles
    assert healthy.warnings == []
    assert healthy.num_ancestors.tolist() == [
        len(np.unique(row, axis=0)) for row in np.array(paths)
    ]
    outlier = diagnose(30.0)
    assert (outlier.min_ess_step, outlier.collapse_step) == (12, -1)
    assert f"The ESS fell to {outlier.min_ess:.1f} at step 12" in str(outlier)
    assert "backward_smoother" in str(outlier)
    with pytest.warns(ReliabilityWarning, match="step 12"):
        assert "zero at step 12" in diagnose(1e200).warnings[0]


def test_results_print_briefly_also_when_traced_or_batched():
    posterior = jax.tree.map(lambda a: np.ones(a.shape) / 3, jax.eval_shape(filtered, KEY))
    printed = [repr(posterior), repr(jax.tree.map(lambda a: np.stack([a] * 5), posterior))]
    jax.eval_shape(lambda traced: printed.append(repr(traced)), posterior)
    assert f"{posterior.marginal_loglik:.7g}" in printed[0]
    for text, batch in zip(printed, ("", "5, ", ""), strict=True):
        assert f"[{batch}20, 1000, 2]" in text
        assert len(text) < 500
