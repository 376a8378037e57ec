"""Large offsets, dated data and JAX's settings, in pmmh, smc2, temper and fit."""

import math

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_array_equal
from scipy import stats

import smcx
from sequince import ArgumentError

EPOCH = 2460000
READINGS = EPOCH + 0.3 + 0.01 * np.random.default_rng(0).normal(size=20)


def exact(variance):
    """log Z, and the posterior's mean and deviation, if each reading has this variance."""
    offsets, precision = READINGS - EPOCH, 1 + 20 / variance
    log_evidence = stats.multivariate_normal.logpdf(offsets, cov=1 + variance * np.eye(20))
    return log_evidence, EPOCH + offsets.sum() / variance / precision, precision**-0.5


def assert_posterior(values, mean, deviation, effective_size):
    assert abs(values.mean() - mean) < 4 * deviation / math.sqrt(effective_size)
    assert values.std() == pytest.approx(deviation, rel=4 / math.sqrt(2 * effective_size))


def temper(readings, dtype=float):
    return smcx.temper(
        0,
        lambda key, count: EPOCH + jr.normal(key, (count,), dtype),
        lambda x: norm.logpdf(x[0], EPOCH),
        lambda x: norm.logpdf(readings, x[0], 0.01).sum(),
        2000,
    )


@pytest.mark.slow
def test_temper_resolves_a_julian_date():
    with jax.disable_jit():
        result = temper(READINGS)
    log_evidence, *moments = exact(0.01**2)
    assert abs(result.log_evidence - log_evidence) < 4 * result.log_evidence_error < 0.4
    assert_posterior(result["x0"], *moments, 1000)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
def test_temper_refuses_what_float32_has_rounded_away():
    with pytest.raises(ArgumentError, match="float32 cannot resolve"):
        temper(jnp.asarray(READINGS))
    with jax.enable_x64(True), pytest.raises(ArgumentError, match="float32 cannot resolve"):
        temper(READINGS.astype(np.float32), np.float32)


def sample(sampler, emissions, centre=EPOCH, noise=0.01, **options):
    def model(level):
        return (
            lambda key, count, *_: noise * jr.normal(key, (count,)),
            lambda key, state, *_: noise * jr.normal(key),
            lambda y, state, *shift: norm.logpdf(y[0], level + state + sum(shift), noise),
        )

    start = centre if sampler is smcx.pmmh else lambda key, n: centre + jr.normal(key, (n,))
    arguments = model, lambda level: norm.logpdf(level, centre), start, emissions, 500
    return sampler(0, *arguments, num_particles=64, **options)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_the_particle_samplers_resolve_a_julian_date(sampler):
    with jax.disable_jit():
        result = sample(sampler, READINGS)
    log_evidence, *moments = exact(2 * 0.01**2)
    assert_posterior(result["x"], *moments, result.ess if sampler is smcx.pmmh else 200)
    if sampler is smcx.smc2:
        assert abs(result.log_evidence - log_evidence) < 4 * result.log_evidence_error < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_float32_data_are_used_only_where_they_resolve_the_noise(sampler):
    with pytest.raises(ArgumentError, match="float32 cannot resolve"):
        sample(sampler, READINGS.astype(np.float32))
    result = sample(sampler, (READINGS - EPOCH).astype(np.float32), 0)
    assert result.final_states.dtype == np.float32
    _, mean, deviation = exact(2 * 0.01**2)
    assert_posterior(result["x"], mean - EPOCH, deviation, 200)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_dated_and_masked_data_give_what_a_clean_array_does(sampler):
    rng, days = np.random.default_rng(1), pd.date_range("2024-01-01", periods=20)
    shifts, is_lost = rng.normal(size=20), np.isin(np.arange(20), [3, 4, 11])
    clean = np.where(is_lost, np.nan, READINGS + shifts)
    expected = sample(sampler, clean, inputs=shifts).params
    dated = pd.Series(clean, days).dropna().sample(frac=1, random_state=0)
    assert_array_equal(
        sample(sampler, dated, inputs=pd.Series(shifts, days)[::-1]).params, expected
    )
    rows = list(np.ma.masked_array(np.nan_to_num(clean), is_lost)[:, None])
    assert_array_equal(sample(sampler, rows, inputs=shifts).params, expected)


def test_fit_refuses_what_float32_has_rounded_away():
    def fit(readings):
        return smcx.fit(lambda level: norm.logpdf(readings, level, 0.01).sum(), readings[0])

    with jax.disable_jit():
        assert fit(READINGS).params == pytest.approx(READINGS.mean(), abs=1e-6)
    with pytest.raises(ArgumentError, match="float32 cannot resolve"):
        fit(jnp.asarray(READINGS))
    assert fit(jnp.asarray(READINGS - EPOCH)).params == pytest.approx(READINGS.mean() - EPOCH)


@pytest.mark.slow
def test_a_fitted_function_gives_the_same_value_afterwards():
    rng, months = np.random.default_rng(0), np.arange(120)
    series = np.sin(2 * np.pi * months / 12) + rng.normal(0, 0.1, 120).cumsum() / 5
    series += rng.normal(0, 0.1, 120)

    def log_likelihood(params):
        angles = 2 * jnp.pi * jnp.arange(1, 7, dtype=float) / 12
        turns = [[[jnp.cos(a), jnp.sin(a)], [-jnp.sin(a), jnp.cos(a)]] for a in angles]
        transition = jax.scipy.linalg.block_diag(*map(jnp.array, turns))
        model = transition, params[0] * np.eye(12), np.tile([1.0, 0], 6), params[1]
        start = np.zeros(12), np.zeros((12, 12))
        return smcx.kalman_filter(*start, *model, series, diffuse=True).marginal_loglik

    found = smcx.fit(log_likelihood, np.array([0.01, 0.01]))
    assert log_likelihood(found.params) == pytest.approx(found.log_likelihood, abs=1e-3)
