"""Samplers put together from single steps, each checked against an exact evidence."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats as st

from sequince import (
    ArgumentError,
    CheckpointError,
    ConfigurationError,
    DensityError,
    MemoryLimitError,
    ParticleState,
    Posterior,
    ReliabilityWarning,
    SequentialMonteCarlo,
    SequentialPosterior,
    TemperedPosterior,
    random,
)
from sequince.arrays import backend
from sequince.jax import compile_functional_iteration
from sequince.model.priors import log_standard_normal
from sequince.steps import (
    AdaptGaussianProposal,
    AdaptiveMutation,
    AdaptiveTempering,
    AppendCoordinates,
    DataTempering,
    FixedTempering,
    Propagate,
    RandomWalk,
    Resample,
    StopIf,
    UseTarget,
    WasteFree,
)

SERIES = np.array([0.3, 1.2, -0.4, 0.9, 1.5])


def normal_draws(size, seed, xp=np):
    return ParticleState(xp.asarray(np.random.default_rng([seed, 3]).standard_normal(size)))


def log_normal(residuals):
    return -0.5 * residuals**2 - 0.5 * math.log(2 * math.pi)


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def replicate(request):
    """Runs a pipeline from standard normal particles, once for each seed."""

    def replicate(steps, shape, seeds, **options):
        smc = SequentialMonteCarlo(steps)
        if request.param == "eager":
            return [smc.run(normal_draws(shape, s), rng=s, **options) for s in range(seeds)]
        jnp = request.getfixturevalue("jnp")
        first = options.get("observations", [None])[0]
        iteration = compile_functional_iteration(
            smc, normal_draws(shape, 0, jnp), 0, observation=first
        )
        return [
            smc.run_functional(
                normal_draws(shape, s, jnp), random_state=s, iteration=iteration, **options
            )[0]
            for s in range(seeds)
        ]

    return replicate


def mean_model(observations):
    return SequentialPosterior(log_standard_normal, lambda x, y: log_normal(y - x), observations)


def test_data_tempering(replicate, assert_unbiased):
    steps = [
        DataTempering(mean_model(SERIES), 2, ess_ratio=None),
        Resample(),
        RandomWalk(0.5, num_steps=2),
    ]
    results = replicate(steps, 200, 30)
    exact = st.multivariate_normal(cov=np.eye(5) + 1).logpdf(SERIES)
    assert_unbiased([result.log_evidence() for result in results], exact)
    assert results[0].history("num_observed") == [2, 4, 5]
    state = results[0].state
    assert np.allclose(state.log_likelihood, log_normal(SERIES - state.particles).sum(axis=1))


def test_data_tempering_takes_gaps_and_pandas():
    def evidence(observations):
        smc = SequentialMonteCarlo(
            [DataTempering(mean_model(observations)), Resample(), AdaptiveMutation()]
        )
        return smc.run(normal_draws(100, 0), rng=0).log_evidence()

    assert evidence(pd.Series([1, None, 2], dtype="Int64")) == evidence(np.array([1.0, 2.0]))


def test_a_particle_filter_from_propagate(replicate, assert_unbiased):
    def kernel(x, context, key):
        noise, key = random.normal(key, x.shape, x)
        return x + noise, log_normal(context.observation - (x + noise)[:, 0]), key

    results = replicate(
        [Propagate(kernel), Resample(ess_threshold=0.5)], 300, 30, observations=SERIES
    )
    times = np.arange(1, 6)
    exact = st.multivariate_normal(cov=1 + np.minimum.outer(times, times) + np.eye(5)).logpdf(
        SERIES
    )
    assert_unbiased([result.log_evidence() for result in results], exact)


def test_an_importance_move_through_the_target(model, replicate, assert_unbiased):
    def kernel(x, context, key):
        noise, key = random.normal(key, x.shape, x)
        y = 0.8 + 0.6 * noise
        backward = log_standard_normal((x - 0.8) / 0.4) - 2 * math.log(0.4)
        return y, backward - (log_standard_normal(noise) - 2 * math.log(0.6)), key

    target = TemperedPosterior(model.log_prior, model.log_likelihood)
    steps = [FixedTempering(target, [1]), Propagate(kernel, through_target=True)]
    results = replicate(steps, (500, 2), 30)
    assert_unbiased([result.log_evidence() for result in results], model.log_evidence)


def test_appending_coordinates_keeps_the_evidence(assert_unbiased):
    def sampler(x, context, key):
        noise, key = random.normal(key, (len(x),), x)
        return 0.5 + noise, log_normal(noise), key

    # The first coordinate is unobserved, so that the initial particles are exact.
    target = Posterior(log_standard_normal, lambda x: log_normal(1 - x[:, 1:]).sum(axis=1))
    smc = SequentialMonteCarlo(
        [
            UseTarget(target),
            AppendCoordinates(sampler),
            Resample(),
            AdaptiveMutation(num_steps=2),
            StopIf(lambda state, context: state.ndim == 4),
        ]
    )
    results = [smc.run(normal_draws(200, seed), rng=seed) for seed in range(20)]
    assert results[0].history("ndim") == [2, 3, 4]
    assert_unbiased([r.log_evidence() for r in results], 3 * st.norm.logpdf(1, scale=math.sqrt(2)))


def test_waste_free_evidence_and_its_single_run_variance(model, replicate, assert_unbiased):
    steps = [
        AdaptiveTempering(TemperedPosterior(model.log_prior, model.log_likelihood)),
        AdaptGaussianProposal(),
        WasteFree(RandomWalk("adapted", num_steps=1), chain_length=40),
    ]
    results = replicate(steps, (2000, 2), 50)
    assert_unbiased([result.log_evidence() for result in results], model.log_evidence)
    scores = [(r.log_evidence() - model.log_evidence) / r.log_evidence_error() for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4
    assert results[0].num_likelihood_calls == 2000 + 1950 * results[0].num_iterations


def test_chains_must_divide_the_population(model):
    smc = SequentialMonteCarlo([WasteFree(RandomWalk(1.0), chain_length=7)])
    with pytest.raises(ArgumentError, match="multiple"):
        smc.run(model.state(), rng=0)


@pytest.mark.parametrize("size", [60, 700])
def test_resampling_can_change_the_population_when_eager(model, assert_unbiased, size):
    target = TemperedPosterior(model.log_prior, model.log_likelihood)
    smc = SequentialMonteCarlo(
        [AdaptiveTempering(target), Resample(num_particles=size), AdaptiveMutation()]
    )
    results = [smc.run(model.state(200, seed), rng=seed) for seed in range(20)]
    assert backend.to_numpy(results[0].state.particles).shape == (size, 2)
    assert_unbiased(
        [result.log_evidence() for result in results], model.log_evidence, precision=0.2
    )
    with pytest.raises(ConfigurationError, match="cannot change the population"):
        smc.run_functional(model.state(), random_state=0)


def test_an_impossible_population_is_refused_with_its_size(model):
    with pytest.raises(MemoryLimitError, match="GiB"):
        SequentialMonteCarlo([Resample(num_particles=10**12)]).run(model.state(), rng=0)


def test_a_mutation_without_a_target_says_what_to_add(model):
    with pytest.raises(ConfigurationError, match="UseTarget"):
        SequentialMonteCarlo([RandomWalk(1.0)]).run(model.state(), rng=0)


def test_a_very_informative_observation_is_tempered_in(replicate):
    data = 0.5 + 0.001 * SERIES
    target = SequentialPosterior(
        log_standard_normal, lambda x, y: log_normal((y - x) / 0.001) + math.log(1000), data
    )
    steps = [DataTempering(target, 2), Resample(), RandomWalk()]
    exact = st.multivariate_normal(cov=1e-6 * np.eye(5) + 1).logpdf(data)
    for result in replicate(steps, 1000, 3):
        assert abs(result.log_evidence() - exact) < 4 * result.log_evidence_error() < 0.6
        assert result.history("num_observed").count(0) > 3


def test_a_finished_run_takes_more_data_but_not_other_data():
    def pipeline(rows):
        return SequentialMonteCarlo([DataTempering(mean_model(rows)), Resample(), RandomWalk()])

    first = pipeline(SERIES[:3]).run(normal_draws(100, 0), rng=0)
    whole = pipeline(SERIES).run(normal_draws(100, 0), rng=0)
    assert pipeline(SERIES).run(runtime=first).log_evidence() == whole.log_evidence()
    for rows in (SERIES[:2], SERIES + 1):
        with pytest.raises(CheckpointError):
            pipeline(rows).run(runtime=first)


def test_waste_free_fits_its_mutation_to_the_chains_and_keeps_its_warning(model, replicate):
    steps = [
        FixedTempering(TemperedPosterior(model.log_prior, model.log_likelihood), [0.3, 1]),
        WasteFree(AdaptiveMutation(max_steps=1, correlation=1e-6), chain_length=5),
    ]
    with pytest.warns(ReliabilityWarning, match="max_steps"):
        (result,) = replicate(steps, (1000, 2), 1)
    assert abs(result.log_evidence() - model.log_evidence) < 4 * result.log_evidence_error() < 0.4


def test_two_targets_are_refused(model):
    steps = [UseTarget(Posterior(model.log_prior, model.log_likelihood)) for _ in range(2)]
    with pytest.raises(ConfigurationError, match="one target"):
        SequentialMonteCarlo(steps).run(model.state(), rng=0)


def test_a_row_with_a_gap_that_spoils_its_term_is_named():
    def log_likelihood(x, rows):
        return log_normal(rows[:, 0] - x)

    def run(rows):
        target = SequentialPosterior(lambda x: log_normal(x[:, 0]), log_likelihood, rows)
        return SequentialMonteCarlo([DataTempering(target, 2)]).run(normal_draws(100, 0), rng=0)

    assert run([[1, np.nan], [0, 2]]).log_evidence() == run([[1, 3], [0, 2]]).log_evidence()
    with pytest.raises(DensityError, match=r"the row \[nan, 2.0\]"):
        run([[1, 3], [np.nan, 2]])
