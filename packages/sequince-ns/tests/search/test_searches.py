"""Searching smooth and rugged likelihoods, and finding again the modes that a search loses."""

import math

import numpy as np
import pytest
import scipy.stats as st
from scipy import special

from sequince import DensityError, ReliabilityWarning
from sequince_ns import sample, tuning

CUBE = [st.uniform()] * 3


def peak(x, centre, sd):
    return (-0.5 * ((x - centre) / sd) ** 2 - math.log(sd * math.tau**0.5)).sum(axis=-1)


def one_peak(x):
    return peak(x, 0.3, 0.03)


class Tone:
    """A frequency among some `2 * span` that the data tell apart, and two amplitudes."""

    prior = (st.uniform(0, 2), st.norm(), st.norm())

    def __init__(self, amplitude, span=1000):
        rng = np.random.default_rng(3)
        self.times = rng.uniform(-span / 2, span / 2, 40)
        self.data = amplitude * np.cos(math.tau * 1.234 * self.times) + rng.normal(size=40)

    def basis(self, frequencies):
        angles = math.tau * np.outer(frequencies, self.times)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def __call__(self, x):
        return -0.5 * ((self.data - (x[:, None, 1:] @ self.basis(x[:, 0]))[:, 0]) ** 2).sum(axis=1)

    @property
    def log_evidence(self):
        design = self.basis(np.arange(0.5, 40_000) / 20_000)
        precision, seen = np.eye(2) + design @ design.mT, design @ self.data
        explained = (seen * np.linalg.solve(precision, seen[..., None])[..., 0]).sum(axis=1)
        terms = 0.5 * (explained - self.data @ self.data - np.linalg.slogdet(precision)[1])
        return special.logsumexp(terms) - math.log(len(terms))


def test_a_period_is_found_by_several_searches(assert_near):
    tone = Tone(2.0)
    result = sample(tone, tone.prior, seed=0, vectorized=True)
    assert_near(result, tone.log_evidence, 0.011)
    best = result.search.modes[0]
    assert result.search.is_rugged
    assert best.peak[0] == pytest.approx(1.234, abs=1e-3)
    assert best.mass > 0.99
    assert tuning.AGREEING_SEARCHES <= best.num_searches <= result.search.num_searches
    assert f"{best.peak[0]:.6g}" in str(result.search)
    assert not result.mixed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("amplitude", "span"),
    [(0.0, 50), (1.0, 1000), pytest.param(0.0, 1000, marks=pytest.mark.calibration)],
)
def test_a_tone_that_is_lost_in_the_noise(assert_near, amplitude, span):
    tone = Tone(amplitude, span)
    result = sample(tone, tone.prior, seed=0, vectorized=True, num_particles=400)
    assert_near(result, tone.log_evidence, 0.011)


@pytest.mark.slow
def test_fringes_within_a_small_part_of_the_prior(assert_near):
    """Other data confine the frequency to a thousandth of its prior, which still has 400 peaks."""
    tone = Tone(2.0)

    def log_likelihood(x):
        return tone(x) - 0.5 * ((x[:, 0] - 1.2) / 0.1) ** 2

    prior = [st.uniform(0, 1000), *tone.prior[1:]]
    result = sample(log_likelihood, prior, seed=0, vectorized=True)
    assert_near(result, tone.log_evidence - math.log(500) - 0.5 * 0.34**2, 0.011)
    assert result.search.is_rugged
    assert result.num_likelihood_calls < 1_000_000


def test_searches_that_run_out_before_they_agree_are_reported(monkeypatch):
    tone = Tone(2.0)
    monkeypatch.setattr(tuning, "MOST_SEARCHES", 1)
    with pytest.warns(ReliabilityWarning, match="only one of them found"):
        sample(tone, tone.prior, seed=0, vectorized=True, precision=0.1)


def test_a_million_unrelated_peaks_are_not_passed_off_as_known(monkeypatch):
    heights = np.random.default_rng(0).normal(0, 6, 10**6)

    def comb(x):
        cells, places = np.divmod(x[:, 0] * 10**6, 1)
        return heights[cells.astype(int)] - 200 * (places - 0.5) ** 2

    monkeypatch.setattr(tuning, "MOST_SEARCHES", 3)
    options = {"seed": 0, "vectorized": True, "num_particles": 100, "max_refinement_calls": 20_000}
    with pytest.warns(ReliabilityWarning):
        sample(comb, [st.uniform()], **options)


def test_one_search_serves_a_smooth_peak_in_about_one_call_for_each_particle():
    result = sample(one_peak, CUBE, seed=0, num_particles=400)
    assert (result.search.num_searches, len(result.search.modes)) == (1, 1)
    assert not result.search.is_rugged
    assert result.search.smallest_basin == pytest.approx(3 / 3200, rel=0.01)
    assert result.smc_result.num_likelihood_calls < 400 * (8 + len(result.levels()))


@pytest.mark.slow
def test_the_shells_of_a_smooth_search_are_unbiased():
    options = {"vectorized": True, "num_particles": 200, "max_refinement_calls": 2000}
    results = [sample(one_peak, CUBE, seed=seed, **options) for seed in range(12)]
    errors = [result.shell_log_evidence for result in results]
    assert abs(np.mean(errors)) < 4 * st.sem(errors) < 0.3
    assert all(result.mixed for result in results)


@pytest.mark.slow
def test_levels_at_which_draws_fail_fall_back_on_chains(assert_near):
    def star(x):
        return -np.log1p(x * x).sum(axis=1)

    result = sample(star, [st.uniform(-100, 200)] * 10, seed=0, vectorized=True)
    assert result.smc_result.history("num_sweeps")
    assert_near(result, 10 * math.log(math.atan(100) / 100), 0.011)


def test_a_narrow_mode_to_which_no_slope_leads(assert_near):
    def log_likelihood(x):
        return np.logaddexp(peak(x, 0.4, 0.05), peak(x, 0.65, 0.001))

    results = [sample(log_likelihood, CUBE[:2], seed=s, vectorized=True) for s in range(4)]
    for result in results:
        assert_near(result, math.log(2), 0.011)
        assert [mode.mass for mode in result.search.modes] == pytest.approx([0.5, 0.5], abs=0.03)
    assert any(result.levels()[-1].particles.max() < 0.6 for result in results)


@pytest.mark.slow
def test_a_mode_that_never_stands_apart_is_found_as_a_bump(assert_near):
    def near_peaks(x):
        return np.logaddexp(peak(x, [0.3] + [0.5] * 9, 0.02), peak(x, [0.7] + [0.5] * 9, 0.012))

    results = [sample(near_peaks, [st.uniform()] * 10, seed=s, vectorized=True) for s in range(3)]
    for result in results:
        assert_near(result, math.log(2), 0.011)
    assert any(result.levels()[-1].particles[:, 0].max() < 0.5 for result in results)


@pytest.mark.slow
def test_every_order_of_the_labels_is_counted(assert_near):
    """Five peaks along one line, each with a place and a height: 120 copies of one mode."""
    places, heights = np.linspace(0.1, 0.9, 5), np.array([0.3, 0.7, 0.4, 0.6, 0.5])

    def log_likelihood(x):
        order = np.argsort(x[:, :5], axis=1)
        pairs = ((x[:, :5], places), (x[:, 5:], heights))
        return sum(peak(np.take_along_axis(part, order, 1), at, 0.01) for part, at in pairs)

    result = sample(log_likelihood, [st.uniform()] * 10, seed=0, vectorized=True)
    assert_near(result, math.log(120), 0.011)
    assert result.search.num_labellings == 120
    samples, weights = result.posterior_samples()
    assert weights @ samples[:, :5] == pytest.approx(0.5, abs=4 * 0.3 / 4000**0.5)


def test_a_model_that_is_undefined_where_two_parameters_are_equal(assert_near):
    def log_likelihood(x):
        first, second = x.T
        return (first - second) / (first - second) - 1 + peak(x, [0.3, 0.6], 0.05)

    assert_near(sample(log_likelihood, CUBE[:2], seed=0, vectorized=True), 0, 0.011)


@pytest.mark.slow
def test_a_mode_that_turns_up_after_the_rough_rounds(assert_near):
    def log_likelihood(x):
        calls.append(len(x))
        shows = sum(calls) > 80_000
        return np.logaddexp(one_peak(x), peak(x, 0.33, 0.003) if shows else -np.inf)

    calls = []
    options = {"seed": 0, "vectorized": True, "num_particles": 200, "precision": 0.001}
    assert_near(sample(log_likelihood, CUBE, **options), math.log(2), 0.0011)


def test_a_constant_likelihood_is_a_finding():
    def fractions(x):
        return np.where(x.sum(axis=1) < 1, np.log(x).sum(axis=1), -100.0)

    with pytest.warns(ReliabilityWarning, match="was -100 at all 200,000 draws"):
        sample(fractions, [st.uniform()] * 12, seed=0, vectorized=True)


@pytest.mark.parametrize("precision", [0.01, None])
def test_a_noisy_likelihood_is_stopped_with_the_cause(precision):
    rng = np.random.default_rng(0)
    with pytest.raises(DensityError, match=r"noisy.*about [2-4]"):
        sample(
            lambda x: one_peak(x) + rng.normal(0, 3, len(x)),
            CUBE,
            seed=0,
            vectorized=True,
            precision=precision,
        )


def test_a_little_noise_gives_the_evidence_of_the_mean_likelihood(assert_near):
    rng, sizes = np.random.default_rng(0), []

    def noisy(x):
        sizes.append(len(x))
        return one_peak(x) + rng.normal(-0.5 * 0.5**2, 0.5, len(x))

    result = sample(noisy, CUBE, seed=0, vectorized=True, num_particles=200)
    assert_near(result, 0, 0.011)
    assert result.num_likelihood_calls == sum(sizes)


@pytest.mark.parametrize("ndim", [1, 2, 5])
def test_the_fewest_particles_allowed(assert_near, ndim):
    options = {"seed": 0, "vectorized": True, "num_particles": 8 * (ndim + 1)}
    assert_near(sample(lambda x: peak(x, 0.5, 0.05), [st.uniform()] * ndim, **options), 0, 0.011)
