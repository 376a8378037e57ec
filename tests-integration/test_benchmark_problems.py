"""Bias and calibration under default settings, over 20 seeds of each benchmark problem."""

import numpy as np
import pytest
import scipy.stats
from bench_ns.worker_evidence import call_sample
from problems import ALL_PROBLEMS, PROBLEMS, REAL_DATA_PROBLEMS, two_modes

import sequince

pytestmark = pytest.mark.slow
SEEDS = range(20)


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


@pytest.mark.parametrize(
    ("method", "names"),
    [
        (pipeline, list(PROBLEMS)),
        (tempering, ["gaussian-10", "gaussian-30"]),
        (shells_alone, ["funnel-10"]),
    ],
)
def test_no_detectable_bias_and_honest_error_bars(method, names):
    scores = []
    for name in names:
        problem = ALL_PROBLEMS[name]()
        estimates, bars = np.array([method(problem, seed) for seed in SEEDS]).T
        errors = estimates - problem.log_evidence
        scores.append(errors / bars)
        print(
            f"{method.__name__} {name}: bias {errors.mean():+.3f} ± {scipy.stats.sem(errors):.3f}, "
            f"rms error / bar {np.sqrt(np.mean(scores[-1] ** 2)):.2f}"
        )
        assert abs(errors.mean()) < 0.1 + 2 * scipy.stats.sem(errors), name
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4


@pytest.mark.parametrize(
    "names",
    [["gaussian-30"], ["rosenbrock-10"], [name for name in PROBLEMS if name != "gaussian-30"]],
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
        assert abs(bias[0]) < 0.1 + 2 * scipy.stats.sem(errors[:, 0]), name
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
    [*REAL_DATA_PROBLEMS, "spike-and-slab", "funnel-10", "cauchy-10", "shells-30", "gaussian-50"],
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
