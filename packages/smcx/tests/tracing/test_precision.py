import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince import ArgumentError

LEVEL, SD = 5.4e6, 0.05
RNG = np.random.default_rng(0)
WALK = LEVEL + SD * (RNG.normal(size=200).cumsum() + RNG.normal(size=200))
MATRICES = SD**2, 1, SD**2, 1, SD**2
REFUSED = "float32 cannot resolve"


def walk(start=LEVEL):
    return (
        lambda key, count: start + SD * jr.normal(key, (count,)),
        lambda key, state: state + SD * jr.normal(key),
        lambda emission, state: norm.logpdf(emission[0], state, SD),
    )


def test_a_plain_call_resolves_small_noise_on_a_large_offset_and_so_does_all_that_follows():
    exact = smcx.kalman_smoother(LEVEL, *MATRICES, WALK)
    run = smcx.bootstrap_filter(0, *walk(), WALK, 2000)
    assert abs(run.log_evidence - exact.log_evidence) < 4 * run.log_evidence_error < 3
    assert not jax.enable_x64.value
    assert_allclose(smcx.weighted_mean(run), exact.filtered_means[:, 0], atol=SD / 3, rtol=0)
    variance = exact.filtered_covariances[-1, 0, 0]
    assert smcx.weighted_variance(run).mean() == pytest.approx(variance, rel=0.05)
    forecast = smcx.particle_forecast(0, run, walk()[1], walk()[1], 1)
    width = np.subtract(*forecast.state_interval(0.6827)[::-1])
    assert width == pytest.approx(2 * (variance + SD**2) ** 0.5, rel=0.1)


@pytest.mark.slow
def test_smoothers_streams_and_simulations_keep_float64():
    exact = smcx.kalman_smoother(LEVEL, *MATRICES, WALK).smoothed_means[:, 0]
    run = smcx.bootstrap_stream(0, *walk(), 2000).extend(WALK)
    paths = smcx.backward_smoother(0, run, lambda state, old: norm.logpdf(state, old, SD))
    assert_allclose(smcx.weighted_mean(paths), exact, atol=SD / 2, rtol=0)
    assert smcx.ancestral_smoother(run).smoothed_particles.dtype == np.float64
    states, _ = smcx.simulate(0, *walk()[:2], walk()[1], 2000)
    assert np.diff(states).std() == pytest.approx(SD, rel=4 / 4000**0.5)


def test_float32_that_hides_the_noise_is_refused_by_the_kalman_filter():
    def loglik(series):
        return smcx.kalman_filter(LEVEL, *MATRICES, series).marginal_loglik

    with pytest.raises(ArgumentError, match=REFUSED):
        loglik(WALK.astype(np.float32))
    assert np.isnan(jax.jit(loglik)(WALK))
    with pytest.raises(ArgumentError, match=f"{REFUSED}.*initial_mean"):
        smcx.kalman_filter(jnp.array([LEVEL + 0.2]), *MATRICES, WALK)
    exact = smcx.kalman_filter(LEVEL, SD**2, jnp.eye(1), *MATRICES[2:], WALK)
    assert exact.marginal_loglik == loglik(WALK)


@pytest.mark.rounding
@pytest.mark.slow
def test_float32_that_hides_the_noise_is_refused_by_particle_filters():
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *walk(), WALK.astype(np.float32), 100)
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_stream(0, *walk(), 100).extend(WALK.astype(np.float32))
    assert np.isnan(jax.jit(lambda y: smcx.bootstrap_filter(0, *walk(), y, 100)[0])(WALK))
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *walk(jnp.asarray(LEVEL + 0.2)), WALK, 100)


@pytest.mark.rounding
@pytest.mark.slow
def test_a_large_cloud_whose_rounding_is_checked_on_a_sample_is_right_or_refused():
    # The check takes every third particle, and three does not divide their number.
    count, series = 5000, (WALK[:20] - LEVEL).astype(np.float32)
    run = smcx.bootstrap_filter(0, *walk(0.0), series, count)
    exact = smcx.kalman_filter(0, *MATRICES, series).log_evidence
    assert abs(run.log_evidence - exact) < 4 * run.log_evidence_error < 1
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *walk(), WALK[:20].astype(np.float32), count)
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *walk(jnp.asarray(LEVEL + 0.2)), WALK[:20], count)


@pytest.mark.rounding
@pytest.mark.slow
def test_large_counts_are_right_or_refused():
    counts = np.random.default_rng(1).poisson(1e6, 100)
    model = (
        lambda key, count: np.log(1e6) + 1e-3 * jr.normal(key, (count,)),
        lambda key, state: np.log(1e6) + 1e-3 * jr.normal(key),
        lambda emission, state: poisson.logpmf(emission[0], jnp.exp(state)),
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    chances = scipy.stats.poisson.pmf(counts[:, None], 1e6 * np.exp(1e-3 * nodes))
    run = smcx.bootstrap_filter(0, *model, counts, 2000)
    exact = np.log(chances @ weights / weights.sum()).sum()
    assert abs(run.log_evidence - exact) < 4 * run.log_evidence_error < 2
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *model, counts.astype(np.float32), 2000)


@pytest.mark.rounding
@pytest.mark.slow
def test_an_epidemic_conserves_its_population_or_is_refused():
    def spread(key, state):
        return state + jnp.array([-1.0, 1.0]) * jnp.round(5 * jr.uniform(key))

    start = jnp.array([49e6, 8])
    model = lambda key, n: jnp.tile(start, (n, 1)), spread, lambda y, x: norm.logpdf(y[0], x[1], 9)
    cases = 8 + 2.5 * np.arange(20)
    run = smcx.bootstrap_filter(0, *model, cases, 100)
    assert_array_equal(run.filtered_particles.sum(axis=-1), 49e6 + 8)
    with pytest.raises(ArgumentError, match=REFUSED):
        smcx.bootstrap_filter(0, *model, cases.astype(np.float32), 100)


@pytest.mark.rounding
@pytest.mark.slow
def test_float32_is_not_refused_for_a_reading_on_a_limit_or_a_far_outlier():
    def censored(emission, state):
        seen = norm.logpdf(emission[0], state)
        return jnp.where(emission[0] <= 0.3, norm.logcdf(0.3, state), seen)

    series = np.float32([0.3, 0.3, 1e5, 0.7, 0.3])
    assert np.isfinite(smcx.bootstrap_filter(0, *walk(0.0)[:2], censored, series, 50).log_evidence)


def test_callbacks_may_close_over_narrow_arrays_that_do_not_matter():
    rate, counts = jnp.asarray(0.9), jnp.zeros(3, int)
    model = (
        lambda key, count: (jnp.full(count, rate), counts),
        lambda key, state: (rate * state[0] + 0 * jr.normal(key), state[1] + jr.poisson(key, 1.0)),
        lambda emission, state: norm.logpdf(emission[0], state[0]),
    )
    run = smcx.bootstrap_filter(0, *model, [0.0, 0.0], 3)
    assert run.marginal_loglik == pytest.approx(scipy.stats.norm.logpdf([0.9, 0.81]).sum())


@pytest.mark.slow
def test_a_season_built_with_jax_is_one_model_inside_fit_and_after_it():
    series = np.sin(np.arange(60) * np.pi / 6) + np.random.default_rng(2).normal(0, 0.1, 60)

    def loglik(noise):
        angles = jnp.arange(1.0, 7) * jnp.pi / 6
        turns = [
            jnp.array([[c, s], [-s, c]])
            for c, s in zip(jnp.cos(angles), jnp.sin(angles), strict=True)
        ]
        model = jax.scipy.linalg.block_diag(*turns), 1e-4 * np.eye(12), [1, 0] * 6, noise
        return smcx.kalman_filter(np.zeros(12), np.eye(12), *model, series, diffuse=True)[0]

    found = smcx.fit(loglik, 0.02)
    assert loglik(found.params) == pytest.approx(found.log_likelihood, abs=1e-3)


@pytest.mark.rounding
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tiny", "small"), [("float32", 1e-4, 0.1), (float, 1e-8, 1e-4)])
def test_a_tiny_alpha_is_right_or_refused(dtype, tiny, small):
    series = np.array([5.2, 6.1, 4.9], dtype)

    def loglik(alpha):
        model = 5, 1, lambda x: 0.9 * x, 1, lambda x: 1.1 * x, 1
        return smcx.unscented_kalman_filter(*model, series, alpha=alpha).marginal_loglik

    assert_allclose(loglik(small), smcx.kalman_filter(5, 1, 0.9, 1, 1.1, 1, series)[0], rtol=1e-4)
    with pytest.raises(ArgumentError, match="small alpha"):
        loglik(tiny)
    assert np.isnan(jax.jit(loglik)(tiny))


def test_a_linear_filter_is_not_told_about_alpha():
    positions = np.full(3, 5.4e6, np.float32)
    with pytest.raises(ArgumentError, match=r"subtract the data's offset\.$"):
        smcx.kalman_filter(5.4e6, 0.0025, 1, 0.0025, 1, 0.0025, positions)
