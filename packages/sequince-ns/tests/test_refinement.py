import numpy as np
import pytest
import scipy.stats as st

from sequince import ArgumentError, ReliabilityWarning, read_checkpoint
from sequince_ns import front_door, sample
from sequince_ns.integration.rounds import pareto_tail_index
from sequince_ns.scouting import Mode

BOX = [st.uniform(-10, 20)] * 2
QUICK = {"vectorized": True, "num_particles": 200}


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
        assert 0.98 * 9000 <= result.refinement.num_likelihood_calls <= 9000
    else:
        assert result.log_evidence_error <= goal.get("precision", 0.01)
        assert result.effective_sample_size >= goal.get("effective_samples", 4000)


@pytest.mark.parametrize("budget", [1000, 1600])
def test_a_small_budget_is_kept_and_not_wasted(model, assert_near, budget):
    result = sample(model.log_likelihood, BOX, seed=0, max_refinement_calls=budget, **QUICK)
    assert budget / 3 < result.effective_sample_size < result.refinement.num_likelihood_calls
    assert result.refinement.num_likelihood_calls <= budget
    assert_near(result, model.log_evidence, 0.03)


def test_a_mode_that_raised_the_doubt_is_not_forgotten(model, monkeypatch):
    def log_likelihood(x):
        spike = model.log_likelihood(1e3 * (x - 5)) + np.log(1e6 * 100)
        return np.logaddexp(model.log_likelihood(x), spike)

    # Only the first refinement is led to the spike, and with no idea of its mass.
    points = np.random.default_rng(0).normal(5, 1e-3, (50, 2))
    normal = st.norm.ppf(BOX[0].cdf(points))
    found = iter([[Mode(normal, np.full(50, 0.02), log_likelihood(points), -20.0)], []])
    monkeypatch.setattr(front_door, "modes_found", lambda context: next(found))
    with pytest.warns(ReliabilityWarning, match="they disagree"):
        result = sample(log_likelihood, BOX, seed=0, precision=0.03, **QUICK)
    exact = model.log_evidence + np.log(101)
    assert abs(result.log_evidence - exact) < result.log_evidence_error + 4 * 0.03


def test_the_shell_estimate_stays_available(model):
    refined = sample(model.log_likelihood, BOX, seed=0, **QUICK)
    assert refined.shell_log_evidence == refined.levels()[-1].log_evidence != refined.log_evidence
    plain = sample(model.log_likelihood, BOX, seed=0, precision=None, **QUICK)
    assert (plain.refinement, plain.tail_index, plain.mixed) == (None, None, True)
    assert plain.log_evidence == plain.shell_log_evidence


@pytest.mark.parametrize("num_spoiled", [1, 2])
def test_doubt_means_exploring_again_and_then_a_warning(model, monkeypatch, num_spoiled):
    offsets = iter([3.0] * num_spoiled + [0.0])
    offset, start = 0.0, front_door.starting_pool
    explore = front_door.exploration

    def spoil(*arguments):
        nonlocal offset
        offset = next(offsets)
        return start(*arguments)

    def mend(*arguments, **options):
        nonlocal offset
        offset = 0.0
        return explore(*arguments, **options)

    monkeypatch.setattr(front_door, "starting_pool", spoil)
    monkeypatch.setattr(front_door, "exploration", mend)
    calls = []

    def run():
        return sample(
            lambda x: calls.append(len(x)) or model.log_likelihood(x) + offset, BOX, seed=0, **QUICK
        )

    if num_spoiled == 1:
        result = run()
        assert abs(result.log_evidence - model.log_evidence) < 4 * result.log_evidence_error <= 0.04
    else:
        with pytest.warns(ReliabilityWarning, match="they disagree"):
            result = run()
        assert result.log_evidence == result.shell_log_evidence
        assert result.log_evidence_error == pytest.approx(
            3, abs=4 * result.shell_log_evidence_error
        )
    assert result.smc_result.state.num_particles == 800
    assert result.num_likelihood_calls == sum(calls)


def test_an_interrupted_refinement_resumes_and_a_new_goal_reuses_the_exploration(model, tmp_path):
    options = {"seed": 0, "precision": 0.004, **QUICK}
    expected = sample(model.log_likelihood, BOX, **options)
    allowance = expected.num_likelihood_calls - 100

    def fragile(x):
        nonlocal allowance
        if (allowance := allowance - len(x)) < 0:
            raise KeyboardInterrupt
        return model.log_likelihood(x)

    with pytest.raises(KeyboardInterrupt):
        sample(fragile, BOX, checkpoint=tmp_path, **options)
    (stage,) = tmp_path.glob("refinement-*")
    assert read_checkpoint(stage).num_iterations == expected.refinement.num_iterations - 1
    resumed = sample(model.log_likelihood, BOX, checkpoint=tmp_path, **options)
    assert resumed.summary() == expected.summary()
    np.testing.assert_equal(resumed.posterior_samples(), expected.posterior_samples())
    allowance = expected.refinement.num_likelihood_calls
    assert sample(fragile, BOX, checkpoint=tmp_path, **options | {"precision": 0.01}).complete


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
