"""Bias and calibration under default settings, over 20 seeds of each benchmark problem."""

import numpy as np
import pytest
import scipy.stats
from bench_ns.generated import generate, outlying_modes
from bench_ns.worker_evidence import call_sample
from problems import ALL_PROBLEMS, PROBLEMS, REAL_DATA_PROBLEMS, two_modes

import sequince
import sequince_ns

pytestmark = pytest.mark.slow
SEEDS = range(20)


def study(*values):
    """A case that takes minutes. Each has a smaller one beside it, which CI runs."""
    return pytest.param(*values, marks=pytest.mark.calibration)


def shells_alone(problem, seed):
    result = call_sample(problem, seed, precision=None)
    return result.log_evidence, result.log_evidence_error


def pipeline(problem, seed):
    smc, _, _ = sequince.make_nested_sampling_smc(problem.log_prior, problem.log_likelihood)
    state = sequince.ParticleState(problem.draw(seed, 1000))
    result = smc.run(state, rng=seed).as_nested_sampling_result()
    return result.log_evidence, result.log_evidence_error


def tempering(problem, seed):
    smc, _, _ = sequince.make_standard_bayesian_smc(problem.log_prior, problem.log_likelihood)
    result = smc.run(sequince.ParticleState(problem.draw(seed, 2000)), rng=seed)
    return result.log_evidence(), result.log_evidence_error()


def replicate(method, names):
    """The errors and the error bars, each of shape (problem, seed)."""
    problems = [ALL_PROBLEMS[name]() for name in names]
    estimates, bars = np.moveaxis([[method(p, seed) for seed in SEEDS] for p in problems], -1, 0)
    return estimates - [[problem.log_evidence] for problem in problems], bars


def is_biased(errors, bars):
    """Whether the estimates of Z are off, on one problem or a little on all of them."""
    # The log of an unbiased estimate is low by half its variance.
    scores = (errors + bars**2 / 2) / bars
    alone = np.abs(scores.mean(axis=1)) > 4 * scipy.stats.sem(scores, axis=1)
    return alone.any() or abs(scores.mean()) > 4 * scipy.stats.sem(scores, axis=None)


def assert_calibrated(errors, bars):
    assert 0.7 < np.sqrt(np.mean((errors / bars) ** 2)) < 1.4


@pytest.mark.parametrize(
    ("method", "names"),
    [
        (pipeline, [name for name in PROBLEMS if name != "gaussian-30"]),
        (tempering, ["gaussian-10"]),
        study(tempering, ["gaussian-10", "gaussian-30"]),
    ],
)
def test_no_bias_of_a_tenth_of_a_nat_and_honest_error_bars(method, names):
    errors, bars = replicate(method, names)
    assert not is_biased(errors, bars)
    assert is_biased(errors + 0.1, bars)
    assert is_biased(errors - 0.1, bars)
    assert_calibrated(errors, bars)


@pytest.mark.parametrize(
    ("method", "name"),
    [(pipeline, "gaussian-30"), (tempering, "gaussian-30"), (shells_alone, "funnel-10")],
)
def test_a_deep_run_is_within_its_error_bar(method, name):
    problem = ALL_PROBLEMS[name]()
    estimate, bar = method(problem, 0)
    assert abs(estimate - problem.log_evidence) < 4 * bar < 2


@pytest.mark.parametrize(
    ("method", "name"), [study(pipeline, "gaussian-30"), study(shells_alone, "funnel-10")]
)
def test_the_error_bars_of_deep_runs_cover_their_errors(method, name):
    # Twenty seeds cannot tell a bias of 0.2 from none here, so only the bars are tested.
    assert_calibrated(*replicate(method, [name]))


@pytest.mark.parametrize(
    "names",
    [
        study(["gaussian-30"]),
        ["rosenbrock-10"],
        [name for name in PROBLEMS if name != "gaussian-30"],
    ],
)
def test_the_front_door_and_its_shells(names):
    scores = []
    for name in names:
        problem = ALL_PROBLEMS[name]()
        results = [call_sample(problem, seed) for seed in SEEDS]
        estimates = np.array([(r.shell_log_evidence, r.log_evidence) for r in results])
        bars = np.array([(r.shell_log_evidence_error, r.log_evidence_error) for r in results])
        errors = estimates - problem.log_evidence
        scores.append(errors / bars)
        bias, rms = errors.mean(axis=0), np.sqrt(np.mean(errors**2, axis=0))
        calls = np.mean([result.num_likelihood_calls for result in results])
        print(
            f"{name}, shells and refined: bias {bias.round(3)}, rms {rms.round(3)}, "
            f"rms error / bar {np.sqrt(np.mean(scores[-1] ** 2, axis=0)).round(2)}, "
            f"calls {calls:.0f}"
        )
        assert abs(bias[1]) < 0.01, name
        assert rms[1] <= 0.02, name
        for samples, weights in (
            result.posterior_samples() for result in results if problem.mode_of
        ):
            masses = np.bincount(problem.mode_of(samples), weights, len(problem.mode_masses))
            assert masses == pytest.approx(problem.mode_masses, abs=0.03), name
    rms_scores = np.sqrt(np.mean(np.square(np.concatenate(scores)), axis=0))
    assert np.all((rms_scores > 0.7) & (rms_scores < 1.4))


@pytest.mark.parametrize(
    "name",
    [
        *REAL_DATA_PROBLEMS,
        *("spike-and-slab", "funnel-10", "cauchy-10", "shells-30", "gaussian-30"),
        study("gaussian-50"),
    ],
)
def test_the_front_door_on_other_problems(name):
    problem = ALL_PROBLEMS[name]()
    result = call_sample(problem, 0)
    print(name, result, result.log_evidence - problem.log_evidence)
    assert abs(result.log_evidence - problem.log_evidence) < 4 * result.log_evidence_error <= 0.08


def test_a_narrow_mode_beside_a_broad_one_is_kept():
    problem = two_modes(4, 1.0, (0.03, 0.006))
    for result in (call_sample(problem, seed) for seed in SEEDS):
        assert abs(result.log_evidence - np.log(2)) < 4 * result.log_evidence_error <= 0.04


def test_generated_problems_of_every_family():
    scores = []
    for seed in range(100, 124):
        problem = generate(seed)
        result = sequince_ns.sample(problem.batch, problem.prior, seed=seed, vectorized=True)
        scores.append((result.log_evidence - problem.log_evidence) / result.log_evidence_error)
    assert np.abs(scores).max() < 4
    assert_calibrated(np.array(scores), 1)


@pytest.mark.parametrize("seed", range(4))
def test_modes_far_out_in_the_prior_are_kept(seed):
    problem = outlying_modes(np.random.default_rng(seed))
    result = sequince_ns.sample(problem.batch, problem.prior, seed=seed, vectorized=True)
    assert abs(result.log_evidence - problem.log_evidence) < 4 * result.log_evidence_error <= 0.05
