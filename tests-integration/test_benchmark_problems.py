"""Bias and calibration under default settings, over 20 seeds of each benchmark problem."""

import numpy as np
import pytest
import scipy.stats
from problems import HARDER_PROBLEMS, PROBLEMS

import sequince
import sequince_ns

pytestmark = pytest.mark.slow
SEEDS = range(20)


def front_door(problem, seed):
    prior = [scipy.stats.uniform(problem.low, problem.high - problem.low)] * problem.ndim
    result = sequince_ns.sample(problem.log_likelihood, prior, seed=seed, vectorized=True)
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
        (front_door, list(PROBLEMS)),
        (pipeline, list(PROBLEMS)),
        (tempering, ["gaussian-10", "gaussian-30"]),
        (front_door, ["funnel-10", "rosenbrock-10"]),
    ],
)
def test_no_detectable_bias_and_honest_error_bars(method, names):
    scores = []
    for name in names:
        problem = (PROBLEMS | HARDER_PROBLEMS)[name]()
        estimates, bars = np.array([method(problem, seed) for seed in SEEDS]).T
        errors = estimates - problem.log_evidence
        scores.append(errors / bars)
        print(
            f"{method.__name__} {name}: bias {errors.mean():+.3f} ± {scipy.stats.sem(errors):.3f}, "
            f"rms error / bar {np.sqrt(np.mean(scores[-1] ** 2)):.2f}"
        )
        assert abs(errors.mean()) < 0.1 + 2 * scipy.stats.sem(errors), name
    assert 0.7 < np.sqrt(np.mean(np.square(scores))) < 1.4
