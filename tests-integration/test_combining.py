"""Members used together, each time against an exact answer."""

import math
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import ensemble
import sequince_gpu
import sequince_ns
import smcx
from sequince import (
    ArgumentError,
    ParticleState,
    Posterior,
    Prior,
    SequentialMonteCarlo,
    make_nested_sampling_smc,
    make_standard_bayesian_smc,
    vectorize_jax,
)
from sequince.steps import UseTarget
from sequince.steps.mutation.ensemble import EnsembleMutation
from sequince.testing import KnownTarget, assert_invariant

# A linear regression with a standard normal prior on its two slopes and its intercept.
NOISE = 0.5
INPUTS = np.random.default_rng(0).normal(size=(12, 2))
DESIGN = np.column_stack([INPUTS, np.ones(12)])
OUTPUTS = DESIGN @ [1, -0.5, 0.3] + NOISE * np.random.default_rng(1).normal(size=12)
PRIOR = Prior([stats.norm()] * 3)
LOG_EVIDENCE = stats.multivariate_normal.logpdf(
    OUTPUTS, cov=DESIGN @ DESIGN.T + NOISE**2 * np.eye(12)
)
COVARIANCE = np.linalg.inv(np.eye(3) + DESIGN.T @ DESIGN / NOISE**2)
MOMENTS = COVARIANCE @ DESIGN.T @ OUTPUTS / NOISE**2, np.sqrt(np.diag(COVARIANCE))
LOG_SCALE = 12 * math.log(NOISE * math.sqrt(2 * math.pi))


def log_likelihood(x):
    """Of one point or a batch, in NumPy or JAX."""
    return -0.5 * (((OUTPUTS - x @ DESIGN.T) / NOISE) ** 2).sum(axis=-1) - LOG_SCALE


def assert_both_samplers_find(log_evidence, moments, likelihood, prior, log_posterior):
    nested = sequince_ns.sample(likelihood, prior, seed=0, vectorized=True)
    assert abs(nested.log_evidence - log_evidence) < 4 * nested.log_evidence_error <= 0.04
    chain = ensemble.run(log_posterior, prior.sample(32, rng=0), 1000, seed=0, vectorized=True)
    means, spreads = moments
    for result in nested, chain:
        samples, errors = result.as_samples().pooled(), 4 / np.sqrt(result.effective_sample_size)
        scores = (samples.values - means) / spreads
        squares = np.average(scores**2, axis=0, weights=samples.weights)
        assert (np.abs(np.average(scores, axis=0, weights=samples.weights)) < errors).all()
        assert (np.abs(squares - 1) < errors * np.std(scores**2, axis=0).clip(max=2)).all()
        assert np.max(errors) < 0.15


def sweeps_of(move, known):
    target = Posterior(known.log_density, lambda x: 0 * x[:, 0])
    smc = SequentialMonteCarlo([UseTarget(target), EnsembleMutation(move, num_steps=5)])
    return lambda x, seed: smc.run(ParticleState(x), rng=seed, num_steps=1).state.particles


@pytest.mark.slow
@pytest.mark.parametrize(
    "move",
    [
        ensemble.StretchMove(),
        ensemble.DEMove(),
        ensemble.DESnookerMove(),
        ensemble.GaussianReplacementMove(),
        ensemble.CrankNicolsonMove(),
    ],
    ids=lambda move: type(move).__name__,
)
def test_each_move_as_a_mutation_keeps_its_target(move):
    known = KnownTarget(5, skewed=True)
    assert_invariant(sweeps_of(move, known), known, size=401)


@pytest.mark.slow
def test_that_test_rejects_half_a_hastings_term():
    class Halved:
        def propose(self, rng, walkers, others):
            proposals, terms = ensemble.StretchMove().propose(rng, walkers, others)
            return proposals, terms / 2

    known = KnownTarget(5, skewed=True)
    with pytest.raises(AssertionError, match="not invariant"):
        assert_invariant(sweeps_of(Halved(), known), known)


def test_a_proposal_that_is_not_finite_is_a_rejection():
    class Broken:
        def propose(self, rng, walkers, others):
            return np.where(walkers > 0, np.nan, walkers + 0.1), np.inf * walkers[:, 0]

    known = KnownTarget(2)
    points = known.draw(100, 0)
    assert sorted(sweeps_of(Broken(), known)(points, 0)[:, 0]) == sorted(points[:, 0])
    with pytest.raises(ArgumentError, match=r"such as ensemble.DEMove\(\)"):
        make_standard_bayesian_smc(PRIOR, log_likelihood, mutation=ensemble.DEMove)


def by_pipeline(factory, move, seed):
    smc, _, metadata = factory(PRIOR, log_likelihood, mutation=move)
    result = smc.run(ParticleState(PRIOR.sample(1000, rng=seed)), rng=seed, metadata=metadata)
    if factory is make_nested_sampling_smc:
        return result.as_nested_sampling_result().log_evidence
    return result.log_evidence()


def by_temper(move, seed, **options):
    draw, log_prior = lambda key, n: jax.random.normal(key, (n, 3)), lambda x: -0.5 * x @ x
    return smcx.temper(seed, draw, log_prior, log_likelihood, 1000, mutation=move, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimate",
    [
        lambda move, seed: by_pipeline(make_nested_sampling_smc, move, seed),
        lambda move, seed: by_pipeline(make_standard_bayesian_smc, move, seed),
        lambda move, seed: by_temper(move, seed).marginal_loglik,
    ],
    ids=["nested sampling", "tempering", "smcx.temper"],
)
def test_an_ensemble_move_gives_the_evidence(estimate):
    move = ensemble.default_move(1000, 3)
    ratios = np.exp([float(estimate(move, seed)) - LOG_EVIDENCE for seed in range(12)])
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.2


def test_temper_makes_as_many_sweeps_of_a_move_as_it_is_told():
    sizes = []

    class Counted:
        def propose(self, rng, walkers, others):
            sizes.append(len(walkers))
            return walkers + 0.2 * rng.normal(size=walkers.shape), 0.0

    result = by_temper(Counted(), 0, num_mcmc_steps=3)
    assert sum(sizes) == 3 * 1000 * len(result.temperatures)


@pytest.mark.slow
def test_a_kalman_likelihood_in_both_samplers_matches_quadrature():
    flow = np.loadtxt(Path(__file__).parents[1] / "docs/examples/nile.csv", delimiter=",")[:, 1]
    prior = Prior({"drift": stats.uniform(0, 150), "noise": stats.uniform(50, 150)})

    @vectorize_jax
    def kalman(x):
        return smcx.kalman_filter(1000, 300**2, 1, x[0] ** 2, 1, x[1] ** 2, flow).marginal_loglik

    # The oracle is the scalar recursion in NumPy, on a grid of midpoints.
    grid = np.stack(np.meshgrid(np.arange(0.5, 150), np.arange(50.5, 200)), axis=-1).reshape(-1, 2)
    mean, variance, total = 1000.0, 300.0**2, 0.0
    for value in flow:
        spread = variance + grid[:, 1] ** 2
        total += stats.norm.logpdf(value, mean, np.sqrt(spread))
        mean += variance / spread * (value - mean)
        variance = variance * grid[:, 1] ** 2 / spread + grid[:, 0] ** 2
    shares = special.softmax(total)
    moments = shares @ grid, np.sqrt(shares @ (grid - shares @ grid) ** 2)
    log_evidence = special.logsumexp(total) - np.log(len(grid))
    assert_both_samplers_find(log_evidence, moments, kalman, prior, lambda x: prior(x) + kalman(x))


@pytest.mark.slow
def test_an_equinox_model_in_both_samplers():
    with jax.enable_x64(True):
        _, rebuild = ravel_pytree(eqx.nn.Linear(2, "scalar", key=jax.random.key(0)))

    @vectorize_jax
    def network(x):
        return jax.scipy.stats.norm.logpdf(OUTPUTS, jax.vmap(rebuild(x))(INPUTS), NOISE).sum()

    assert_both_samplers_find(
        LOG_EVIDENCE, MOMENTS, network, PRIOR, lambda x: PRIOR(x) + network(x)
    )


def regression(x):
    return -0.5 * np.sum(((OUTPUTS - DESIGN @ x) / NOISE) ** 2) - LOG_SCALE


def regression_posterior(x):
    return regression(x) - 0.5 * np.sum(x**2)


@pytest.mark.slow
def test_a_translated_density_in_both_samplers():
    likelihood, posterior = map(sequince_gpu.batched, (regression, regression_posterior))
    assert_both_samplers_find(LOG_EVIDENCE, MOMENTS, likelihood, PRIOR, posterior)


def test_a_jax_density_is_traced_twice_and_keeps_float64():
    traces = []

    @vectorize_jax
    def density(x):
        traces.append(x.dtype)
        return jnp.sum(x) + 1e9

    for size in 1, 16, 17, 255, 256, 700:
        points = np.random.default_rng(size).normal(size=(size, 2))
        assert density(points) - 1e9 == pytest.approx(points.sum(axis=1), abs=1e-6)
    assert traces in ([np.float64], [np.float64] * 2)
