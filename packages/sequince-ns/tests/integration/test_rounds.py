import warnings

import numpy as np
import pytest
import scipy.stats as st

from sequince import ArgumentError, BatchEvaluator, Prior, ReliabilityWarning
from sequince.model.transforms import Bijection, IdentityTransform, Transform
from sequince_ns import sample, tuning
from sequince_ns.integration.parts import Part, Proposal
from sequince_ns.integration.rounds import Rounds, pareto_tail_index
from sequince_ns.likelihood import Likelihood, Weighted

BOX = [st.uniform(-10, 20)] * 2
QUICK = {"vectorized": True, "num_particles": 200}


@pytest.mark.slow
def test_the_error_bar_is_calibrated_and_the_posterior_right(model):
    results = [sample(model.log_likelihood, BOX, seed=seed, **QUICK) for seed in range(40)]
    errors = np.array([result.log_evidence for result in results]) - model.log_evidence
    bars = np.array([result.log_evidence_error for result in results])
    assert bars.max() <= 0.01
    assert abs(errors.mean()) < 4 * st.sem(errors)
    assert 0.7 < np.sqrt(np.mean((errors / bars) ** 2)) < 1.4
    variances = [w @ x[:, 0] ** 2 for x, w in (result.posterior_samples() for result in results)]
    assert abs(np.mean(variances) - 1) < 4 * st.sem(variances) < 0.02


@pytest.mark.parametrize(
    "goal",
    [
        {"precision": 0.002},
        {"effective_samples": 20_000},
        {"precision": 1e-5, "max_refinement_calls": 9000},
    ],
)
def test_it_runs_until_its_goal_or_its_budget(model, assert_near, goal):
    result = sample(model.log_likelihood, BOX, seed=0, **QUICK, **goal)
    assert_near(result, model.log_evidence, 0.01)
    if "max_refinement_calls" in goal:
        assert 0.98 * 9000 <= len(result.posterior.samples) <= 9000
    else:
        assert result.log_evidence_error <= goal.get("precision", 0.01)
        assert result.effective_sample_size >= goal.get("effective_samples", 4000)


@pytest.mark.parametrize("budget", [1000, 1600])
def test_a_small_budget_is_kept_and_not_wasted(model, assert_near, budget):
    result = sample(model.log_likelihood, BOX, seed=0, max_refinement_calls=budget, **QUICK)
    assert budget / 3 < result.effective_sample_size < len(result.posterior.samples) <= budget
    assert_near(result, model.log_evidence, 0.03)


def test_a_run_that_gives_up_with_hardly_any_effective_draws_says_so():
    def speckled(x):
        """No fit can find its support, and the weights are too even to have a heavy tail."""
        return np.where(x[:, 0] * 1e9 % 1 < 0.005, 0.0, -np.inf)

    options = {"vectorized": True, "num_particles": 50, "max_refinement_calls": 20_000}
    with pytest.warns(ReliabilityWarning, match="has not learnt.*Raise max_refinement_calls"):
        result = sample(speckled, [st.uniform()], seed=0, **options)
    assert abs(result.log_evidence - np.log(0.005)) < 4 * result.log_evidence_error


def test_the_shell_estimate_stays_available(model):
    refined = sample(model.log_likelihood, BOX, seed=0, **QUICK)
    assert refined.shell_log_evidence == refined.levels()[-1].log_evidence != refined.log_evidence
    plain = sample(model.log_likelihood, BOX, seed=0, precision=None, **QUICK)
    assert (plain.search, plain.tail_index, plain.mixed) == (None, None, True)
    assert plain.log_evidence == plain.shell_log_evidence


@pytest.mark.parametrize("offset", [3.0, -3.0])
def test_rounds_above_the_shells_win_and_rounds_below_them_are_doubted(model, monkeypatch, offset):
    monkeypatch.setattr(tuning, "MOST_SEARCHES", 2)
    expected = sample(model.log_likelihood, BOX, seed=0, num_particles=200)
    first_draw, shift = expected.posterior.samples[0], 0.0

    def shifted(x):
        nonlocal shift
        shift = offset if np.array_equal(x, first_draw) else shift
        return model.log_likelihood(x) + shift

    with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
        result = sample(shifted, BOX, seed=0, num_particles=200)
    assert result.log_evidence == pytest.approx(model.log_evidence + offset, abs=0.04)
    if offset > 0:
        assert (result.warnings, result.search.num_searches) == ((), 1)
    else:
        assert (result.warnings, result.search.num_searches) == ((result.doubt,), 2)
        assert result.log_evidence_error == pytest.approx(
            3, abs=4 * result.shell_log_evidence_error
        )


@pytest.mark.slow
def test_the_error_bar_holds_on_a_thin_ridge():
    def log_likelihood(x):
        return st.norm.logpdf(x[:, 0] * x[:, 1], 0.03, 0.03 * 0.03)

    exact = np.log(st.norm(0.03, 0.0009).expect(lambda p: -np.log(p), lb=0.02, ub=0.04))
    results = [
        sample(log_likelihood, [st.uniform()] * 2, seed=s, vectorized=True) for s in range(20)
    ]
    scores = [(result.log_evidence - exact) / result.log_evidence_error for result in results]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.5


class Slipping(Transform):
    """A warp that has run out of digits: its inverse lands many widths from where it should."""

    def fit(self, particles, weights):
        return Bijection(lambda x: (x, np.zeros(len(x))), lambda y: (y + 0.1, np.zeros(len(y))))


def test_a_part_that_cannot_find_its_own_draws_does_not_spoil_the_evidence():
    rng, prior = np.random.default_rng(0), Prior([st.uniform()] * 3)
    likelihood = Likelihood(BatchEvaluator(lambda x: 0 * x[:, 0], vectorized=True), prior)
    parts = []
    for width, transform in ((1, IdentityTransform()), (1e-14, Slipping())):
        found = likelihood.at(width * rng.standard_normal((500, 3)))
        parts.append(Part.of(Weighted(found, np.full(500, 0.002), 0.0), 0, transform, rng))
    rounds, _ = Rounds().extended(Proposal(np.arange(3)[None], tuple(parts)), likelihood, 8000, rng)
    assert abs(rounds.log_evidence) < 4 * rounds.error < 0.1


@pytest.mark.parametrize("shape", [-0.5, 0.3, 1.0])
def test_the_tail_index_of_pareto_draws(shape):
    draws = st.genpareto(shape).rvs((40, 1000), random_state=0)
    estimates = [pareto_tail_index(np.sort(row)) for row in draws]
    assert abs(np.mean(estimates) - shape) < 4 * st.sem(estimates) < 0.05


def test_weights_that_span_all_of_floating_point_have_a_heavy_tail():
    assert pareto_tail_index(np.repeat([0, 1e-320, 1], [1, 20, 1])) == np.inf


@pytest.mark.parametrize("name", ["precision", "effective_samples", "max_refinement_calls"])
def test_bad_goals_are_refused_before_any_call(name):
    with pytest.raises(ArgumentError, match=name):
        sample(pytest.fail, BOX, seed=0, **{name: 0})
