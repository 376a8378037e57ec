import math

import numpy as np
import pytest
import scipy.stats as st

from sequince import ArgumentError, ReliabilityWarning, ResultError
from sequince_ns import bayes_factor, combine, sample

PRIOR = {"mass": st.norm(1e6, 10), "spin": st.norm(0, 10)}


def fit(seed, offset=0.0):
    def log_likelihood(x):
        return st.norm.logpdf(x, [1e6, 0]).sum(axis=1) + offset

    return sample(log_likelihood, PRIOR, seed=seed, vectorized=True, num_particles=200)


@pytest.fixture(scope="module")
def runs():
    return [fit(seed) for seed in range(10)]


def test_information_gain(runs):
    gains = [run.information_gain for run in runs]
    exact = math.log(101) + 1 / 101 - 1
    assert abs(np.mean(gains) - exact) < 4 * st.sem(gains) < 0.05


def test_draws_have_equal_weight_and_no_order(runs):
    draws = runs[0].draws(seed=0)
    assert len(draws) == int(runs[0].effective_sample_size)
    assert st.kstest(draws[:300, 1], st.norm(0, math.sqrt(100 / 101)).cdf).pvalue > 1e-3
    assert np.array_equal(draws, runs[0].draws(seed=0))
    assert not np.array_equal(runs[0].draws(9, seed=1), runs[0].draws(9, seed=2))


def test_the_table_has_names_and_enough_digits(runs):
    header, mass, spin = (line.split() for line in runs[0].table().splitlines())
    assert (header[0], mass[0], spin[0]) == ("mean", "mass", "spin")
    expected = 1e6 + np.array([0, -1.95, 0, 1.95])
    assert np.array([mass[1], *mass[3:]], float) == pytest.approx(expected, abs=0.25)


def test_a_bayes_factor_and_its_error(runs):
    factor = bayes_factor(fit(99, offset=2.0), runs[0])
    assert abs(factor.log_bayes_factor - 2) < 4 * factor.error < 0.06


def test_combining_runs_shrinks_the_error(runs):
    combined = combine(runs)
    exact = 2 * st.norm.logpdf(0, scale=math.sqrt(101))
    assert abs(combined.log_evidence - exact) < 4 * combined.log_evidence_error
    assert combined.log_evidence_error < runs[0].log_evidence_error / 2
    assert combined.posterior_samples()[1].sum() == pytest.approx(1)
    assert combined.effective_sample_size > 8 * min(run.effective_sample_size for run in runs)
    assert combined.names == ("mass", "spin")


def test_runs_that_disagree_widen_the_error(runs):
    with pytest.warns(ReliabilityWarning, match="differ"):
        assert combine([runs[0], fit(99, offset=1.0)]).log_evidence_error > 0.4


def test_what_cannot_be_combined(runs, model):
    with pytest.raises(ArgumentError, match="identical"):
        combine([runs[0], runs[0]])
    with pytest.raises(ArgumentError, match="same parameters"):
        combine([runs[0], model.run()])
    with pytest.raises(ResultError, match="suspended"):
        bayes_factor(runs[0], model.run(num_steps=2))
