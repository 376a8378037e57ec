import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from sequince import ArgumentError, ParticleState, weights

log_weights = st.lists(st.floats(-700, 700) | st.just(-np.inf), min_size=1, max_size=30)


@settings(derandomize=True, deadline=None, database=None)
@given(log_weights.filter(lambda values: max(values) > -np.inf))
def test_normalising_agrees_with_scipy(values):
    normalised, total = weights.log_normalize(np.array(values))
    assert total == pytest.approx(scipy.special.logsumexp(values), abs=1e-12)
    assert np.exp(normalised) == pytest.approx(scipy.special.softmax(values))
    assert 1 - 1e-12 <= weights.ess(np.array(values)) <= len(values) + 1e-9


def test_a_huge_offset_costs_no_digits():
    normalised, _ = weights.log_normalize(np.array([-1e15, -1e15 + 1]))
    assert np.exp(normalised).sum() == pytest.approx(1, abs=1e-15)


def test_zero_weights_give_minus_infinity_and_no_nan(xp):
    normalised, total = weights.log_normalize(xp.asarray([-np.inf, -np.inf]))
    assert float(total) == -np.inf
    assert float(normalised[0]) == pytest.approx(np.log(0.5))


@pytest.mark.parametrize("others", [0.0, -np.inf, np.nan])
def test_one_nan_among_thousands_of_weights_is_never_hidden(xp, others):
    values = xp.asarray(np.where(np.arange(5000) == 7, np.nan, others))
    assert np.isnan(float(weights.logsumexp(values)))
    with pytest.raises(ArgumentError, match="the largest is nan"):
        ParticleState(xp.zeros((5000, 1)), log_weights=values)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(0, 99), st.floats(1, 250), st.floats(0.1, 0.95), st.booleans())
def test_the_next_temperature_keeps_the_asked_ess(seed, log10_scale, ratio, conditional):
    rng = np.random.default_rng(seed)
    log_ratios = -(10**log10_scale) * rng.chisquare(3, 300)
    before = weights.normalize(0.3 * rng.standard_normal(300))
    step = weights.temperature_increment(
        np.log(before), log_ratios, np.float64(1), ratio, conditional=conditional
    )
    factors = np.exp(step * (log_ratios - log_ratios.max()))
    second = before if conditional else before**2 / (before @ before)
    assert (before @ factors) ** 2 / (second @ factors**2) == pytest.approx(ratio, rel=1e-3)


@pytest.mark.parametrize("log_ratios", [[0.0, 0.0, 0.0], [0.0, 0.01, -np.inf]])
def test_an_easy_step_goes_to_the_limit(log_ratios):
    step = weights.temperature_increment(
        np.zeros(3), np.array(log_ratios), np.float64(0.3), 0.7, conditional=False
    )
    assert step == 0.3
