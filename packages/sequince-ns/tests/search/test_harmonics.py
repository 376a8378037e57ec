"""Finding a signal's period from a peak at a multiple or a fraction of it."""

import math

import numpy as np
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as strategy
from scipy import special

from sequince import BatchEvaluator, Prior
from sequince_ns import sample
from sequince_ns.likelihood import Likelihood
from sequince_ns.search.harmonics import harmonics

# From the parameter to the period, and back.
FORMS = {
    "period": (np.positive, np.positive),
    "frequency": (np.reciprocal, np.reciprocal),
    "ln": (np.exp, np.log),
    "log10": (lambda x: 10**x, np.log10),
}


class Eclipses:
    """Regular dips of a known shape, over 60 days. The parameters give a period and a phase."""

    def __init__(self, period, phase, form="period", width=0.1):
        rng = np.random.default_rng(0)
        self.times, self.width = rng.uniform(0, 60, 600), width
        self.to_period, self.from_period = FORMS[form]
        self.truth = np.array([self.from_period(period), phase])
        self.data = self.dips(self.truth[None])[0] + rng.normal(size=len(self.times))
        low, high = sorted(self.from_period(np.array([0.5, 20.0])))
        self.prior = [st.uniform(low, high - low), st.uniform()]

    def dips(self, x):
        periods = self.to_period(x[:, :1])
        turns = self.times / periods - x[:, 1:]
        return -3 * np.maximum(1 - ((turns - turns.round()) * periods / self.width) ** 2, 0)

    def __call__(self, x):
        return -0.5 * ((self.data - self.dips(x)) ** 2).sum(axis=1)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(
    strategy.sampled_from(sorted(FORMS)),
    strategy.sampled_from([1 / 3, 1 / 2, 2, 3]),
    strategy.floats(2, 4),
    strategy.floats(0.1, 0.9),
)
def test_the_best_lead_from_a_harmonic_is_at_the_true_period(form, ratio, period, phase):
    signal = Eclipses(period, phase, form)
    likelihood = Likelihood(BatchEvaluator(signal, vectorized=True), Prior(signal.prior))
    harmonic = signal.from_period(ratio * period), phase / ratio % 1 or 0.001
    peak = special.ndtri([prior.cdf(x) for prior, x in zip(signal.prior, harmonic, strict=True)])
    leads = harmonics(likelihood, peak, 0.0, np.random.default_rng(0))
    best = likelihood.parameters(leads.points[:1])[0]
    # Over the 60 days, the dips drift by under a tenth of their half-width.
    assert signal.to_period(best[0]) == pytest.approx(period, rel=signal.width / 600)
    assert best[1] == pytest.approx(phase, abs=1 / 64)


def test_a_smooth_likelihood_has_no_harmonics():
    evaluator = BatchEvaluator(lambda x: -(x**2).sum(axis=1), vectorized=True)
    likelihood = Likelihood(evaluator, Prior([st.norm()] * 2))
    assert harmonics(likelihood, np.ones(2), 0.0, np.random.default_rng(0)).size == 0


@pytest.mark.slow
def test_searches_that_meet_harmonics_soon_agree_on_the_period(assert_near):
    signal = Eclipses(4.321, 0.4, width=0.06)
    result = sample(signal, signal.prior, seed=0, vectorized=True)
    # The next peaks are tens of nats lower, so a grid around this one gives the evidence.
    # One that is twice as wide agrees with it to 1e-6.
    sides = np.array([0.016, 0.06])
    grid = signal.truth + sides * (np.indices((200, 200)).reshape(2, -1).T - 99.5) / 200
    box = sides.prod() / (20 - 0.5)
    assert_near(result, special.logsumexp(signal(grid)) + math.log(box / len(grid)), 0.011)
    # Without these leads, about one search in three reaches the period.
    assert result.search.modes[0].num_searches > result.search.num_searches / 2
