import math

import numpy as np
import pytest
import scipy.stats as st

from sequince import (
    ArgumentError,
    CheckpointError,
    DensityError,
    ParticleState,
    Prior,
    ReliabilityWarning,
    ResultError,
    make_standard_bayesian_smc,
)


def run(model, seed=0, size=200, **options):
    smc, _, metadata = make_standard_bayesian_smc(model.log_prior, model.log_likelihood, **options)
    return smc.run(model.state(size, seed), rng=seed, metadata=metadata)


def assert_near(result, exact, largest_error=0.15):
    assert abs(result.log_evidence() - exact) < 4 * result.log_evidence_error() < 4 * largest_error


def test_evidence_posterior_and_error_bar(model, assert_unbiased):
    results = [run(model, seed) for seed in range(60)]
    assert_unbiased([r.log_evidence() for r in results], model.log_evidence)
    scores = [(r.log_evidence() - model.log_evidence) / r.log_evidence_error() for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4
    means = [
        weights @ samples[:, 0] for samples, weights in (r.posterior_samples() for r in results)
    ]
    assert abs(np.mean(means) - model.posterior_mean) < 4 * st.sem(means)


@pytest.mark.slow
@pytest.mark.parametrize("resampling", ["systematic", "stratified", "multinomial", "residual"])
def test_a_fixed_schedule_and_kernel_are_unbiased_with_four_particles(
    model, assert_unbiased, resampling
):
    options = {
        "temperatures": [0, 0.2, 1],
        "resampling": resampling,
        "mutation": "random-walk",
        "mutation_kwargs": {"covariance": 0.3, "num_steps": 1},
    }
    estimates = [run(model, seed, 4, **options).log_evidence() for seed in range(1000)]
    assert_unbiased(estimates, model.log_evidence, precision=0.2)
    assert np.mean(estimates) < model.log_evidence - 0.3


def test_the_error_bar_grows_when_the_kernel_mixes_badly(model):
    options = {"temperatures": np.linspace(0, 1, 11) ** 2, "mutation": None}
    results = [run(model, seed, 1000, **options) for seed in range(80)]
    scores = [(r.log_evidence() - model.log_evidence) / r.log_evidence_error() for r in results]
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_each_step_keeps_the_target_ess(model):
    result = run(model, target_ess_ratio=0.9)
    assert result.history("ess")[:-1] == pytest.approx(
        [180] * (result.num_iterations - 1), rel=1e-3
    )
    assert result.history("temperature")[-1] == 1


@pytest.mark.parametrize("criterion", ["ess", "cess"])
def test_occasional_resampling(model, assert_unbiased, criterion):
    options = {
        "weighting_criterion": criterion,
        "resampling_ess_threshold": 0.5,
        "target_ess_ratio": 0.8,
    }
    results = [run(model, seed, **options) for seed in range(30)]
    assert_unbiased([r.log_evidence() for r in results], model.log_evidence, precision=0.15)
    for ess, resampled in zip(
        results[0].history("ess"), results[0].history("resampled"), strict=True
    ):
        assert resampled == (ess < 100)
    assert len(set(results[0].history("resampled"))) == 2


def test_starting_from_a_proposal(model):
    proposal = Prior([st.t(4, 1, 0.5)] * 2)
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior, model.log_likelihood, log_proposal=proposal, target_ess_ratio=0.9
    )
    result = smc.run(ParticleState(proposal.sample(1000, 0)), rng=0)
    assert_near(result, model.log_evidence, 0.03)
    assert result.num_iterations > 1
    assert result.state.log_prior == pytest.approx(model.log_prior(result.state.particles))


@pytest.mark.parametrize("as_prior_object", [False, True])
def test_a_cauchy_prior(as_prior_object):
    prior = Prior([st.cauchy()])
    log_prior = prior if as_prior_object else lambda x: st.cauchy.logpdf(x[:, 0])
    smc, _, _ = make_standard_bayesian_smc(log_prior, lambda x: st.norm.logpdf(2, x[:, 0], 0.5))
    assert_near(smc.run(ParticleState(prior.sample(2000, 0)), rng=0), -2.640688)


@pytest.mark.parametrize("mutation", ["random-walk", "adaptive", "minipcn"])
def test_a_von_mises_prior_keeps_the_particles_on_one_turn(mutation):
    prior = Prior([st.vonmises(0.5)])
    smc, _, _ = make_standard_bayesian_smc(prior, lambda x: -3 * np.cos(x[:, 0]), mutation=mutation)
    result = smc.run(ParticleState(prior.sample(2000, 0)), rng=0)
    assert np.abs(result.state.particles).max() <= np.pi
    assert_near(result, math.log(np.i0(2.5) / np.i0(0.5)), 0.05)


@pytest.mark.parametrize(
    ("change", "exact"),
    [
        (lambda x, value: 0 * value, 0.0),
        (lambda x, value: np.where(x[:, 1] > x[:, 0], -np.inf, value), -6.6846),
        (lambda x, value: np.where(x[:, 1] > x[:, 0], -1e300, value), -6.6846),
        (lambda x, value: value - 1e9, -1e9 - 5.9915),
    ],
)
def test_awkward_likelihoods(change, exact):
    prior = Prior([st.uniform(-10, 20)] * 2)
    smc, _, _ = make_standard_bayesian_smc(
        prior, lambda x: change(x, -0.5 * (x * x).sum(axis=1) - math.log(2 * math.pi))
    )
    result = smc.run(ParticleState(prior.sample(2000, 1)), rng=1)
    assert abs(result.log_evidence() - exact) <= 4 * result.log_evidence_error() + 1e-12 < 0.4


def test_a_suspended_run_does_not_pass_for_the_posterior(model):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, model.log_likelihood)
    result = smc.run(model.state(), rng=0, num_steps=1)
    assert result.log_normalizing_constant() < 0
    with pytest.raises(ResultError, match="short of the posterior"):
        result.log_evidence()


def test_impossible_starts_are_errors(model):
    smc, _, _ = make_standard_bayesian_smc(Prior([st.uniform()] * 2), model.log_likelihood)
    with pytest.raises(ArgumentError, match="zero density"):
        smc.run(model.state(), rng=0)
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, lambda x: np.full(len(x), -np.inf))
    with pytest.raises(DensityError, match="No draw had finite likelihood"):
        smc.run(model.state(), rng=0)


@pytest.mark.parametrize("temperatures", [[], [0], [0.5, 0.2], [0.5, 2], [np.nan]])
def test_bad_temperatures_are_refused(model, temperatures):
    with pytest.raises(ArgumentError, match="temperatures"):
        run(model, temperatures=temperatures)


@pytest.mark.parametrize("zero", [-np.inf, -1e300])
@pytest.mark.parametrize("num_inside", [1, 2, 5])
@pytest.mark.filterwarnings("ignore:The effective sample size fell")
def test_a_few_particles_of_finite_likelihood_recover(zero, num_inside):
    def log_likelihood(x):
        return np.where((x < 0.06).all(axis=1), st.norm.logpdf(x, 0.03, 0.003).sum(axis=1), zero)

    prior = Prior([st.uniform()] * 2)
    smc, _, _ = make_standard_bayesian_smc(prior, log_likelihood)
    draws = prior.sample(1000, 0)
    draws[:, 0] = np.maximum(draws[:, 0], 0.06)
    draws[:num_inside] = 0.06 * prior.sample(num_inside, 1)
    result = smc.run(ParticleState(draws), rng=0)
    assert_near(result, 0.0, largest_error=1.1)
    if zero == -np.inf:
        # Given how many draws hit the support, the rest has the usual error of about 0.07.
        assert result.log_evidence() == pytest.approx(math.log(num_inside / 3.6), abs=4 * 0.07)
    assert result.state.particles.std(axis=0) == pytest.approx([0.003] * 2, rel=0.2)


def test_a_ladder_that_collapses_the_weights_is_reported(model):
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior, lambda x: 1e4 * model.log_likelihood(x), temperatures=np.cumsum([0.1] * 10)
    )
    with pytest.warns(ReliabilityWarning, match="sample size fell"):
        result = smc.run(model.state(), rng=0)
    assert result.history("temperature")[-1] == 1


def test_float32_resolves_a_narrow_peak_in_a_wide_prior():
    prior = Prior([st.uniform(-1e6, 3e6)] * 2)
    smc, _, _ = make_standard_bayesian_smc(
        prior, lambda x: st.norm.logpdf(x, 0.03, 0.01).sum(axis=1)
    )
    result = smc.run(ParticleState(prior.sample(1000, 0).astype(np.float32)), rng=0)
    assert_near(result, -2 * math.log(3e6), 0.25)


def test_a_likelihood_too_large_for_float32_is_reported(model):
    smc, _, _ = make_standard_bayesian_smc(model.log_prior, lambda x: model.log_likelihood(x) - 1e7)
    with pytest.warns(ReliabilityWarning, match="float32 has steps"):
        smc.run(ParticleState(model.state().particles.astype(np.float32)), rng=0)


@pytest.mark.parametrize("other", [None, Prior([st.norm(0, 2)] * 2)])
def test_a_changed_proposal_cannot_resume(model, other):
    def pipeline(proposal):
        return make_standard_bayesian_smc(
            model.log_prior, model.log_likelihood, log_proposal=proposal
        )[0]

    proposal = Prior([st.norm(0, 3)] * 2)
    first = pipeline(proposal).run(ParticleState(proposal.sample(100, 0)), rng=0, num_steps=1)
    assert pipeline(proposal).run(runtime=first).complete
    with pytest.raises(CheckpointError, match="proposal"):
        pipeline(other).run(runtime=first)


@pytest.mark.torch
def test_torch_parameters_leave_no_graph(model):
    import torch

    centre = torch.nn.Parameter(torch.ones(2))
    smc, _, _ = make_standard_bayesian_smc(
        model.log_prior, lambda x: model.log_likelihood(x - centre + 1)
    )
    result = smc.run(model.state(xp=torch), rng=0)
    assert not result.context.log_normalizer.requires_grad
    assert_near(result, model.log_evidence)
