"""PMMH and SMC², against the Kalman likelihood on a grid."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import signal, special, stats

import smcx
from sequince import (
    ArgumentError,
    CollapseError,
    ConfigurationError,
    DensityError,
    MemoryLimitError,
    ReliabilityWarning,
)
from smcx.parameters.pmmh import effective_sizes

NOISE = 0.7
START = {"rho": 0, "log_scale": [1]}


def series(length):
    shocks, errors = np.random.default_rng(0).normal(size=(2, length))
    values = signal.lfilter([0.6], [1, -0.8], shocks) + NOISE * errors
    values[3] = np.nan
    return values


SHORT = series(12)


def transition(key, state, params):
    return params["rho"] * state + jnp.exp(params["log_scale"][0]) * jr.normal(key)


def model(params):
    return (
        lambda key, count: jr.normal(key, (count,)),
        lambda key, state: transition(key, state, params),
        lambda emission, state: norm.logpdf(emission[0], state, NOISE),
    )


def log_prior(params):
    return jnp.where(jnp.abs(params["rho"]) < 1, -math.log(2), -jnp.inf) + norm.logpdf(
        params["log_scale"][0]
    )


def prior(key, count):
    first, second = jr.split(key)
    return {
        "rho": jr.uniform(first, (count,), minval=-1),
        "log_scale": jr.normal(second, (count, 1)),
    }


def exact(emissions):
    """log Z, and the moments that `moments` estimates."""
    rho, log_scale = np.meshgrid(np.linspace(-1, 1, 201)[1::2], np.arange(-6, 4, 0.04))
    mean, variance, log_joint = 0, 1, stats.norm.logpdf(log_scale) - math.log(2)
    for value in emissions:
        if not np.isnan(value):
            log_joint = log_joint + stats.norm.logpdf(value, mean, np.sqrt(variance + NOISE**2))
            gain = variance / (variance + NOISE**2)
            mean, variance = mean + gain * (value - mean), variance * (1 - gain)
        mean, variance = rho * mean, rho**2 * variance + np.exp(2 * log_scale)
    terms = rho, log_scale, rho**2, log_scale**2, mean, mean**2 + variance
    shares = special.softmax(log_joint)
    return special.logsumexp(log_joint) + math.log(0.02 * 0.04), [np.sum(shares * t) for t in terms]


def moments(result, seed):
    """Of each parameter, and of the next state."""
    rho, log_scale = np.asarray(result.particles["rho"]), np.ravel(result.particles["log_scale"])
    shares = special.softmax(np.asarray(result.log_weights))
    ahead = np.asarray(smcx.particle_forecast(seed, result, transition, transition, 1).states)
    return [
        *np.array([rho, log_scale, rho**2, log_scale**2]) @ shares,
        ahead.mean(),
        np.mean(ahead**2),
    ]


def agrees(replicates, truth, precision):
    error = stats.sem(replicates)
    assert np.all(error < precision)
    # The error of a few replicates is itself uncertain.
    reach = stats.t.isf(1e-4, len(replicates) - 1)
    return np.all(np.abs(np.mean(replicates, axis=0) - truth) < reach * error)


def test_smc2_gives_the_exact_posterior_and_evidence():
    emissions, seeds = SHORT, range(12)
    log_evidence, truth = exact(emissions)
    results = [
        smcx.smc2(s, model, log_prior, prior, emissions, 500, num_particles=16) for s in seeds
    ]
    assert agrees(list(map(moments, results, seeds)), truth, 0.04)
    assert agrees([math.exp(result.marginal_loglik - log_evidence) for result in results], 1, 0.04)
    assert results[0].log_evidence_increments[3] == pytest.approx(0, abs=1e-14)
    assert results[0].params["log_scale"].shape == (500, 1)
    samples = results[0].as_samples()
    assert samples.names == ("log_scale[0]", "rho")
    assert samples.weights @ samples.values[:, 1] == pytest.approx(moments(results[0], 0)[0], 1e-5)


def test_pmmh_gives_the_exact_posterior():
    emissions = SHORT
    result = smcx.pmmh(0, model, log_prior, START, emissions, 800, num_chains=12, num_particles=16)
    fields = "params", "log_likelihoods", "final_states"
    chains = [
        dataclasses.replace(
            result,
            **{
                f: jax.tree.map(lambda a, i=i: np.asarray(a)[i, None], getattr(result, f))
                for f in fields
            },
        )
        for i in range(12)
    ]
    found = np.array(list(map(moments, chains, range(12))))
    assert agrees(found, exact(emissions)[1], 0.04)
    assert smcx.weighted_mean(result)["rho"] == pytest.approx(found[:, 0].mean(), abs=1e-4)
    assert_allclose(result.as_samples().values[..., 1].mean(axis=0), found[:, 0], atol=1e-4)
    assert result.table().splitlines()[2].split()[::6] == ["rho", f"{result.ess['rho']:.0f}"]


@pytest.mark.optimized
@pytest.mark.slow
def test_the_error_bar_of_the_evidence_is_calibrated():
    emissions = SHORT
    results = [
        smcx.smc2(seed, model, log_prior, prior, emissions, 500, num_particles=16)
        for seed in range(100)
    ]
    errors = np.array([result.marginal_loglik for result in results]) - exact(emissions)[0]
    claimed = np.mean([result.marginal_loglik_variance for result in results])
    assert np.mean(errors**2) == pytest.approx(claimed, rel=4 * math.sqrt(2 / 100))


def test_effective_sizes_of_known_chains():
    chains = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(4, 20_001)))
    apart, stuck = chains + 50 * np.c_[:4], np.ones_like(chains)
    sizes = effective_sizes(np.stack([chains, apart, stuck], axis=2))
    assert sizes[0] == pytest.approx(80_000 / 19, rel=0.15)
    assert sizes[1] < 5
    assert sizes[2] == 0


def noisy(log_likelihood, deviation):
    """A one-step model, each of whose particles has an unbiased weight with this log deviation."""

    def model_fn(params):
        def log_observation(emission, state):
            return log_likelihood(params) + deviation * state - deviation**2 / 2

        return lambda key, count: jr.normal(key, (count,)), lambda key, x: x, log_observation

    return model_fn


@pytest.mark.optimized
@pytest.mark.slow
def test_pmmh_tunes_itself_to_any_units_from_a_poor_start():
    units = np.array([1e-4, 1, 1e4, 1], np.float32)
    correlation = 0.98 ** np.abs(np.subtract.outer(range(4), range(4)))
    precision = np.linalg.inv(correlation).astype(np.float32)

    def log_likelihood(params):
        return -0.5 * (params / units - 30) @ precision @ (params / units - 30)

    result = smcx.pmmh(0, noisy(log_likelihood, 2.0), lambda p: 0.0, np.zeros(4), [0], 2000)
    draws, error = np.asarray(result.particles) / units, 4 / math.sqrt(result.ess.min())
    assert result.ess.min() > 400
    assert_allclose(draws.mean(axis=0), 30, atol=error)
    assert_allclose(np.cov(draws.T), correlation, atol=error * math.sqrt(2))


@pytest.mark.optimized
@pytest.mark.slow
def test_smc2_tempers_an_emission_that_would_leave_one_particle():
    """Two modes, of weights 1 : 3, that are each a thousandth of the prior's width."""

    def log_likelihood(params):
        modes = [norm.logpdf(params, centre, 1e-3).sum() for centre in (-1.0, 1.0)]
        return jnp.logaddexp(modes[0], modes[1] + math.log(3))

    arguments = noisy(log_likelihood, 1.0), lambda p: norm.logpdf(p).sum()
    results = [
        smcx.smc2(seed, *arguments, lambda k, n: jr.normal(k, (n, 2)), [0], num_particles=8)
        for seed in range(8)
    ]
    truth = math.log(4) + 2 * stats.norm.logpdf(1)
    assert agrees([math.exp(result.marginal_loglik - truth) for result in results], 1, 0.1)
    shares = [smcx.weighted_mean(result, result.params[:, 0] > 0) for result in results]
    assert agrees(shares, 0.75, 0.04)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_the_particles_grow_to_match_the_noise_or_a_warning_says_so(sampler):
    start, count = (0.5, 1000) if sampler is smcx.pmmh else (lambda k, n: jr.normal(k, (n,)), 150)

    # The weights are so uneven that 128 particles are too few for 30 emissions.
    def renewing(params):
        initial, _, density = noisy(lambda p: norm.logpdf(1.0, p) / 30, 2.0)(params)
        return initial, lambda key, state: jr.normal(key), density

    arguments = 0, renewing, norm.logpdf, start, np.zeros(30), count
    result = sampler(*arguments)
    assert result.num_particles > 128
    assert result.loglik_variance < 2.5
    assert smcx.weighted_mean(result) == pytest.approx(0.5, abs=4 * math.sqrt(0.5 / 100))
    with pytest.warns(ReliabilityWarning) as caught:
        result = sampler(*arguments, num_particles=32)
    assert result.warnings == tuple(str(each.message) for each in caught)
    assert re.search(r"variance of.*32 particles", result.warnings[0])


@pytest.mark.slow
def test_a_guided_filter_with_inputs_in_float64(x64):
    def guided(params):
        def log_transition(state, previous, input_t):
            return norm.logpdf(state, params * input_t[0])

        return (
            lambda key, count, input_t: params * input_t[0] + jr.normal(key, (count,)),
            lambda key, previous, emission, input_t: emission[0] + jr.normal(key),
            lambda emission, state, previous, input_t: norm.logpdf(state, emission[0]),
            log_transition,
            lambda emission, state, input_t: norm.logpdf(emission[0], state),
        )

    inputs, emissions = np.array([1.0, -2, 3]), np.array([1.0, -1, 2])
    result = smcx.smc2(
        *(0, guided, norm.logpdf, lambda key, n: jr.normal(key, (n,)), emissions),
        inputs=inputs,
        filter_fn=smcx.guided_filter,
    )
    truth = stats.multivariate_normal.logpdf(
        emissions, cov=2 * np.eye(3) + np.outer(inputs, inputs)
    )
    assert (
        abs(result.marginal_loglik - truth) < 4 * math.sqrt(result.marginal_loglik_variance) < 0.3
    )
    assert result.params.dtype == np.float64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_fn": lambda p: model(p)[:2]}, "callbacks of bootstrap_filter.*log_observation_fn"),
        ({"model_fn": lambda p: (*model(p)[:2], None)}, "log_observation_fn must be callable"),
        ({"filter_fn": smcx.liu_west_filter}, "filter_fn must be"),
        ({"initial_params": START | {"rho": 2}}, "log_prior_fn is -inf at.*'rho': 2"),
        ({"initial_params": START | {"rho": np.nan}}, "initial_params must hold finite"),
        ({"initial_params": START | {"rho": "high"}}, "initial_params"),
        ({"num_particles": 0}, "num_particles"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"model_fn": model, "log_prior_fn": log_prior, "initial_params": START}
    with pytest.raises(ArgumentError, match=message):
        smcx.pmmh(0, emissions=SHORT, num_chains=12, **arguments | {"num_particles": 16} | change)


def test_too_many_chains_are_refused():
    with pytest.raises(MemoryLimitError, match="100,000,000,000 filters"):
        smcx.pmmh(0, model, log_prior, START, SHORT, num_chains=10**11, num_particles=16)


def test_failures_of_smc2_name_their_cause():
    def run(prior=prior, emissions=SHORT):
        return smcx.smc2(0, model, log_prior, prior, emissions, 500, num_particles=16)

    with pytest.raises(CollapseError, match="step 7"):
        run(emissions=np.where(np.arange(12) == 7, 1e200, 0))
    with pytest.raises(ConfigurationError, match="cannot run under jit"):
        jax.jit(run)()
    with pytest.raises(ArgumentError, match="same distribution"):
        run(lambda key, count: {"rho": jnp.full(count, 2.0), "log_scale": jnp.ones((count, 1))})


@pytest.mark.slow
def test_smc2_warns_when_an_emission_rules_out_nearly_everything():
    allowed = noisy(lambda params: jnp.where(params > 2.5, 0, -jnp.inf), 0.0)
    with pytest.warns(ReliabilityWarning, match="Step 0 ruled out all but"):
        smcx.smc2(0, allowed, norm.logpdf, lambda key, count: jr.normal(key, (count,)), [0])


def test_smc2_refuses_a_parameter_that_never_varies():
    def fixed(key, count):
        return prior(key, count) | {"log_scale": jnp.ones((count, 1))}

    with pytest.raises(ArgumentError, match=r"never varies log_scale\[0\]"):
        smcx.smc2(0, model, log_prior, fixed, SHORT, 500, num_particles=16)


def sample_one(sampler, log_likelihood, width, seed=0):
    """One parameter, whose prior is N(0, width²)."""
    start = 1.0 if sampler is smcx.pmmh else (lambda key, count: width * jr.normal(key, (count,)))
    arguments = noisy(log_likelihood, 0.0), lambda p: norm.logpdf(p, 0, width), start, [0]
    return sampler(seed, *arguments, num_particles=1)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_overflow_far_from_the_posterior_is_harmless(sampler):
    def log_likelihood(params):
        return norm.logpdf(1.0, 0, jnp.exp(160 * params)) * 10

    with jax.enable_x64(True):
        assert np.isnan(log_likelihood(-2.5))
    results = [sample_one(sampler, log_likelihood, 1.0, seed) for seed in range(8)]
    grid = np.arange(-0.025, 0.025, 1e-5)
    joint = stats.norm.pdf(grid) * stats.norm.pdf(1, 0, np.exp(160 * grid)) ** 10 * 1e-5
    assert agrees([smcx.weighted_mean(each) for each in results], joint @ grid / joint.sum(), 1e-4)
    if sampler is smcx.smc2:
        assert agrees([np.exp(each.marginal_loglik) / joint.sum() for each in results], 1, 0.05)
        with pytest.warns(ReliabilityWarning, match=r"NaN for [34].% of the prior's draws"):
            sample_one(sampler, log_likelihood, 10.0)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [smcx.pmmh, smcx.smc2])
def test_a_nan_within_reach_of_the_posterior_shows_its_parameters(sampler):
    with pytest.raises(DensityError, match=r"model was NaN or \+inf at params = -"):
        sample_one(sampler, jnp.sqrt, 1.0)
    with pytest.raises(DensityError, match="model was NaN"):
        sample_one(sampler, lambda params: params * jnp.nan, 1.0)


@pytest.mark.slow
def test_a_nan_from_the_prior_shows_its_parameters():
    with pytest.raises(DensityError, match=r"log_prior_fn was NaN.*\{'scale': -"):
        smcx.pmmh(0, noisy(lambda p: 0.0, 0.0), lambda p: jnp.log(p["scale"]), {"scale": -1}, [0])


@pytest.mark.slow
def test_pmmh_leaves_a_start_with_zero_likelihood():
    result = sample_one(smcx.pmmh, lambda p: jnp.where(abs(p - 6) < 1, 0, -jnp.inf), 10.0)
    truth = stats.truncnorm(0.5, 0.7, scale=10)
    assert abs(smcx.weighted_mean(result) - truth.mean()) < 4 * truth.std() / math.sqrt(result.ess)


@pytest.mark.optimized
@pytest.mark.slow
def test_the_evidence_keeps_within_its_error_bar_with_many_parameters():
    emissions, seeds = np.random.default_rng(0).normal(1, 0.3, size=(4, 25)), range(8)

    def model_fn(params):
        return (
            lambda key, count: jr.normal(key, (count,)),
            lambda key, state: jr.normal(key),
            lambda emission, state: norm.logpdf(emission, params, 0.3).sum() + state - 0.5,
        )

    arguments = model_fn, lambda p: norm.logpdf(p).sum(), lambda key, n: jr.normal(key, (n, 25))
    results = [smcx.smc2(seed, *arguments, emissions, num_particles=8) for seed in seeds]
    truth = stats.multivariate_normal.logpdf(emissions.T, cov=1 + 0.09 * np.eye(4)).sum()
    scores = [(r.marginal_loglik - truth) ** 2 / r.marginal_loglik_variance for r in results]
    assert sum(scores) < stats.chi2.isf(1e-3, len(seeds))
