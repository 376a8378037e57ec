"""The draws that samplers make, against exact distributions."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.random import poisson
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import smcx
from sequince import ArgumentError
from sequince.arrays.xla import rejection
from smcx.tracing import keys

DTYPES = ["float64", pytest.param("float32", marks=pytest.mark.slow)]


def draws(sampler, count, *given):
    """From consecutive keys, as the particles of a filter have."""
    given = [jnp.asarray(part, float) for part in given]
    staged = keys.stage_sampler("sampler", sampler, *given)
    words = keys.for_particles(jnp.array([3, 4], jnp.uint32), count)
    found = jax.jit(
        jax.vmap(lambda words, *given: staged(words, *given), (0, *[None] * len(given)))
    )
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), found(words, *given))


def fits(values, law):
    """Whether each column has its law, by Kolmogorov's test with the jumps filled at random."""
    jumps = np.random.default_rng(0).random(values.shape)
    levels = jumps * law.cdf(values) + (1 - jumps) * law.cdf(values - 1)
    return stats.kstest(levels, "uniform").pvalue.min() > 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_binomial_and_poisson_draws_are_exact_and_independent(dtype):
    counts = np.array([1, 5, 762, 115, 116, 400, 10**4, 10**7, 10**7])
    chances = np.array([0.5, 0.9, 0.04, 0.5, 0.5, 0.7, 0.3, 2.0**-21, 0.25])
    means = np.array([0.01, 3, 79, 81, 1000, 10**6])

    def sampler(key, count, chance, mean):
        return jr.binomial(key, count, chance), poisson(jr.split(key)[0], mean)

    with jax.enable_x64(dtype == "float64"):
        binomials, poissons = draws(sampler, 20_000, counts, chances, means)
    assert fits(binomials, stats.binom(counts, chances))
    assert fits(poissons, stats.poisson(means))
    assert not fits(poissons + 1, stats.poisson(means))
    both = np.hstack([binomials, poissons])
    neighbours = np.hstack([both[::2], both[1::2]])
    assert_allclose(np.corrcoef(neighbours.T), np.eye(30), atol=4.5 / 100)


@pytest.mark.parametrize("mean", [81.0, 500.0, 1e5])
@pytest.mark.parametrize("chance", [0, 1e-3, 0.5])
@pytest.mark.slow
def test_the_envelope_of_the_rejection_sampler_covers_the_law(x64, mean, chance):
    """Over a grid of trials, each count is accepted in proportion to its probability."""
    first, second = np.meshgrid((np.arange(20_000) + 0.5) / 20_000, (np.arange(200) + 0.5) / 200)
    found = np.ravel(jax.jit(rejection._transformed_rejection)(first, second, mean, float(chance)))
    law = stats.binom(round(mean / chance), chance) if chance else stats.poisson(mean)
    places = law.ppf([0.001, 0.05, 0.3, 0.5, 0.8, 0.999])
    shares = [np.mean(found[~np.isnan(found)] <= place) for place in places]
    # The grid's cells are 1/200 high, and their errors average out over many counts.
    assert_allclose(shares, law.cdf(places), atol=5e-4)


@pytest.mark.slow
def test_certain_and_invalid_draws_are_those_of_jax(x64):
    counts, chances = (
        [0, 7, 7, 7.9, -1, np.nan, 5, 5, 5, np.inf],
        [0.3, 0, 1, 1, 0.5, 0.5, -1, 2, np.nan, 0.7],
    )
    means = [0, -1, np.nan]

    def sampler(key, count, chance, mean):
        return jr.binomial(key, count, chance), jr.poisson(key, mean), jr.gamma(key, mean[:1])

    given = [np.array(part, float) for part in (counts, chances, means)]
    for ours, theirs in zip(draws(sampler, 2, *given), sampler(jr.key(0), *given), strict=True):
        assert_array_equal(ours[0], theirs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_gamma_draws_and_their_derivatives(dtype):
    shapes = np.array([0.01, 0.3, 1, 2.5, 10**4])

    def sampler(key, shape):
        return jr.loggamma(key, shape)

    with jax.enable_x64(dtype == "float64"):
        logs, given = draws(sampler, 50_000, shapes), jnp.asarray(shapes[1:4])
        staged = keys.stage_sampler("sampler", sampler, given)
        words = keys.for_particles(jnp.array([3, 4], jnp.uint32), 5000)
        slopes = jax.jit(jax.vmap(jax.grad(lambda a, w: staged(w, a).sum()), (None, 0)))(
            given, words
        )
    assert stats.kstest(stats.loggamma.cdf(logs, shapes), "uniform").pvalue.min() > 1e-5
    errors = np.mean(np.array(slopes), axis=0) - special.polygamma(1, shapes[1:4])
    assert np.all(abs(errors) < 4 * stats.sem(np.array(slopes)))


def test_the_fast_draws_are_in_use_and_leave_jax_as_it_was():
    def sampler(key, state):
        counts = jr.binomial(key, 5, state), jr.poisson(key, state), poisson(key, state)
        return *counts, jr.multinomial(key, 5, jnp.ones(2) / 2), jr.gamma(jr.split(key)[0], state)

    before = jr.binomial, jr.poisson, poisson
    staged = keys.stage_sampler("sampler", sampler, np.float32(0.5))
    text = str(jax.make_jaxpr(staged)(keys.WORDS, np.float32(0.5)))
    assert "random_count" in text
    assert "random_log_gamma" in text
    assert not any(name in text for name in ("while", "random_gamma", "random_split", "key<fry>"))
    with pytest.raises(ValueError, match="float dtype"):
        keys.stage_sampler(
            "sampler", lambda key, n: jr.binomial(key, n, 0.5, dtype=int), keys.WORDS
        )
    assert (jr.binomial, jr.poisson, poisson) == before


@pytest.mark.slow
def test_euler_multinomial_and_negative_binomial_draws(x64):
    def sampler(key, count, rates):
        first, second = jr.split(key)
        return smcx.euler_multinomial(first, count, rates, 0.5), smcx.negative_binomial(
            second, count, 0.7
        )

    counts, rates = np.array([20, 1000]), np.array([[1, 0, 2], [0.1, 3, 0.2]])
    flows, spread = draws(sampler, 20_000, counts, rates)
    leaving = -np.expm1(-0.5 * rates.sum(axis=1, keepdims=True))
    assert fits(flows, stats.binom(counts[:, None], leaving * rates / rates.sum(axis=1)[:, None]))
    assert fits(flows.sum(axis=2), stats.binom(counts, leaving[:, 0]))
    assert fits(spread, stats.nbinom(0.7, 0.7 / (0.7 + counts)))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "mean"), [("float32", 1e10), ("float64", 1e20)])
def test_negative_binomial_draws_pass_the_largest_integer(dtype, mean):
    with jax.enable_x64(dtype == "float64"):
        spread, poissons = draws(smcx.negative_binomial, 5000, mean, [3, np.inf]).T
    assert stats.kstest(spread, stats.gamma(3, scale=mean / 3).cdf).pvalue > 1e-5
    assert stats.kstest(poissons, stats.norm(mean, mean**0.5).cdf).pvalue > 1e-5


def test_rates_of_another_shape_are_refused():
    with pytest.raises(ArgumentError, match=r"rates must.*\(3,\).*got shape \(2,\)"):
        smcx.euler_multinomial(jr.key(0), [1, 2, 3], [1, 2], 0.1)


def test_a_start_before_the_first_emission_takes_one_step_with_the_first_input():
    def move(key, state, input_t):
        return 2 * state + input_t[0]

    initial = smcx.start_before(lambda key, count, input_t: jnp.ones(count), move)
    assert smcx.simulate(0, initial, move, move, 2, inputs=[1, 10])[0].tolist() == [3, 16]
    run = smcx.bootstrap_filter(0, initial, move, lambda *_: 0.0, [0], 1, inputs=[1])
    assert run.filtered_particles.tolist() == [[3]]
