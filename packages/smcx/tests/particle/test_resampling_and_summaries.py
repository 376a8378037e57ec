import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import smcx
from sequince import ArgumentError

KEYS = jr.split(jr.key(0), 20_000)
schemes = pytest.mark.parametrize(
    "resample", [smcx.systematic, smcx.stratified, smcx.multinomial, smcx.residual]
)


@schemes
def test_mean_counts(resample):
    draws = jax.vmap(lambda key: resample(key, [0.1, 0.2, 0.3, 0.4], 4))(KEYS)
    counts = (np.array(draws)[..., None] == np.arange(4)).sum(axis=1)
    assert (abs(counts.mean(axis=0) - [0.4, 0.8, 1.2, 1.6]) < 4 * scipy.stats.sem(counts)).all()


@schemes
def test_the_host_draws_the_same_distribution(resample):
    rng, weights = np.random.default_rng(0), np.array([0, 0.1, 0.2, 0, 0.3, 0.4, 0])
    draws = np.array([resample(rng, weights, 4) for _ in range(5000)])
    counts = (draws[..., None] == np.arange(7)).sum(axis=1)
    assert (np.diff(draws) >= 0).all()
    assert (abs(counts.mean(axis=0) - 4 * weights) <= 4 * scipy.stats.sem(counts)).all()
    by_jax = jax.vmap(lambda key: resample(key, [0.1, 0.2, 0.3, 0.4], 4))(KEYS)
    squares = [((np.array(by_jax) == 2).sum(axis=1) - 1.2) ** 2, (counts[:, 4] - 1.2) ** 2]
    assert scipy.stats.ttest_ind(*squares).pvalue > 1e-4


@schemes
def test_a_key_gives_the_same_indices_plainly_and_under_jit(resample):
    key, weights = jr.key(0), np.random.default_rng(0).dirichlet(np.ones(40))
    assert_array_equal(
        resample(key, weights, 30), jax.jit(resample, static_argnums=2)(key, weights, 30)
    )


@schemes
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e308), min_size=1).filter(any), st.integers(1, 50))
def test_the_host_picks_only_what_has_weight(resample, weights, count):
    indices = resample(0, weights, count)
    assert indices.shape == (count,)
    assert np.array(weights)[indices].all()


@pytest.mark.rounding
@schemes
@pytest.mark.slow
def test_float32_never_picks_a_zero_weight(resample):
    rng = np.random.default_rng(0)
    weights = np.float32(rng.random(10**6) * (rng.random(10**6) < 0.5))
    weights[:9] = weights[-9:] = 0
    indices = np.array(resample(jr.key(1), weights, 10**6))
    assert indices.min() >= 0
    assert weights[indices].all()
    halves = np.mean(indices < 500_000), weights[:500_000].sum() / weights.sum()
    assert halves[0] == pytest.approx(halves[1], abs=4 * 0.5 / 1000)


@pytest.mark.parametrize("weights", [[-1, -2], [0, 0], [1, np.nan], [[1, 2]], []])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ArgumentError, match="weights must"):
        smcx.systematic(jr.key(0), weights, 2)


def test_weight_arithmetic():
    log_weights = np.log([1, 3]) - 50
    assert_allclose(smcx.normalize(log_weights), [0.25, 0.75], rtol=1e-5)
    assert smcx.log_normalize(log_weights)[1] == pytest.approx(np.log(4) - 50)
    assert smcx.ess([0, 0, -np.inf]) == 2
    assert smcx.systematic(0, [0, 1e-300], 2).tolist() == [1, 1]


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6))
def test_summaries_match_numpy(seed):
    rng = np.random.default_rng(seed)
    weights, values = rng.random(20), np.float32(rng.normal(size=(20, 2, 3)))
    weights[:3], levels = 0, [0, 0.3, 0.9, 1]
    cloud = {"x": np.concatenate([np.full((3, 2, 3), np.nan), values[3:]]), "n": np.arange(20)}
    record = smcx.ParticleFilterRecord(cloud, jnp.log(weights), None, None)
    mean = np.average(values, 0, weights)
    assert_allclose(smcx.weighted_mean(record)["x"], mean, atol=1e-5)
    assert_allclose(smcx.weighted_mean(record)["n"], np.average(cloud["n"], 0, weights), rtol=1e-5)
    assert_allclose(
        smcx.weighted_variance(record)["x"], np.average((values - mean) ** 2, 0, weights), atol=1e-5
    )
    quantiles = np.quantile(values[3:], levels, 0, weights=weights[3:], method="inverted_cdf")
    assert_array_equal(smcx.weighted_quantile(record, levels)["x"], quantiles)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False), min_size=1))
def test_quantiles_of_equal_weights_are_order_statistics(values):
    """With ties, infinities, and levels that fall exactly on a step."""
    values = np.resize(np.float32(values), 20)
    record = smcx.ParticleFilterRecord(values, np.zeros(20, np.float32), None, None)
    assert_array_equal(smcx.weighted_quantile(record, np.arange(1, 21) / 20), np.sort(values))


def test_quantiles_of_many_close_values(x64):
    rng = np.random.default_rng(0)
    values, weights = 1e9 + rng.normal(size=(2, 50_000)), rng.dirichlet(np.ones(50_000), 2)
    record, levels = smcx.ParticleFilterRecord(values, np.log(weights), None, None), [1e-3, 0.5]
    expected = np.quantile(values, levels, 1, weights=weights, method="inverted_cdf")
    assert_array_equal(smcx.weighted_quantile(record, levels), expected.T)


def test_bad_summaries_are_refused():
    record = smcx.ParticleFilterRecord(np.zeros(3), np.zeros(3), None, None)
    with pytest.raises(ArgumentError, match="q must"):
        smcx.weighted_quantile(record, 95)
    with pytest.raises(ArgumentError, match=r"values.*\(3,\).*\(2,\)"):
        smcx.weighted_mean(record, np.zeros(2))
    with pytest.raises(ArgumentError, match="result must"):
        smcx.weighted_mean(np.zeros(3))


def test_large_log_weights_keep_their_differences():
    log_weights = np.log([1, 3]) - 1e9
    assert_allclose(smcx.normalize(log_weights), [0.25, 0.75], rtol=1e-6)
    assert smcx.ess(log_weights) == pytest.approx(1.6)
    assert_allclose(smcx.log_normalize([[-1e3, -1e3], [5, -np.inf]])[1], [np.log(2) - 1e3, 5])
