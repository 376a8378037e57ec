"""Error bars, `log_likelihood` and `iterated_filter`, against exact answers."""

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats

import sequince
import smcx
from sequince import ArgumentError, CollapseError, ReliabilityWarning
from smcx.parameters import profiles

LEVEL = lambda key, n: jr.normal(key, (n,)), lambda key, x: x + 0.3 * jr.normal(key), norm.logpdf


def jump(height):
    return np.repeat([0.0, height], 15)


def exact(series, rho=1.0, scale=0.3, level=0.0):
    mean, variance, total = 0, 1, 0
    for value in series - level:
        total -= ((value - mean) ** 2 / (variance + 1) + np.log(2 * np.pi * (variance + 1))) / 2
        gain = variance / (variance + 1)
        mean, variance = rho * (mean + gain * (value - mean)), rho**2 * gain + scale**2
    return total


def test_a_run_that_is_far_off_warns_and_a_sound_one_does_not():
    def runs(series):
        found = [
            smcx.bootstrap_filter(s, *LEVEL, series, 1024, store_history=False) for s in range(60)
        ]
        is_off = [
            abs(run.log_evidence - exact(series)) > 3 * run.log_evidence_error for run in found
        ]
        return np.array(is_off), np.array([bool(run.warnings) for run in found])

    most = stats.binom.isf(1e-2, 60, 1 / 20)
    is_off, is_warned = runs(jump(4))
    assert is_off.sum() > 2 * most
    assert np.sum(is_off & ~is_warned) <= most
    assert np.sum(np.logical_or(*runs(jump(1.5)))) <= most
    is_off, is_warned = runs(0.4 * np.arange(30))
    assert np.sum(is_off & ~is_warned) <= most < is_off.sum()


def test_log_likelihood_keeps_within_its_error_or_warns(tmp_path):
    found = [smcx.log_likelihood(seed, LEVEL, jump(1), 0.03) for seed in range(5)]
    scores = [(float(each) - exact(jump(1))) / each.log_evidence_error for each in found]
    assert np.sum(np.square(scores)) < stats.chi2.isf(1e-3, 5)
    assert max(each.log_evidence_error for each in found) <= 0.03
    with pytest.warns(ReliabilityWarning, match="1,024 particles still give"):
        doubtful = smcx.log_likelihood(0, LEVEL, jump(6), max_particles=1024)
    with pytest.warns(ReliabilityWarning, match="No filter .* at step 15"):
        assert float(smcx.log_likelihood(0, LEVEL, jump(1e200), max_particles=1024)) == -np.inf
    doubtful.save(tmp_path / "estimate.h5")
    assert repr(sequince.load(tmp_path / "estimate.h5")) == repr(doubtful)
    with pytest.raises(ArgumentError, match="model must hold the callbacks of bootstrap_filter"):
        smcx.log_likelihood(0, LEVEL[:2], jump(1))
    with pytest.raises(ArgumentError, match="precision"):
        smcx.log_likelihood(0, LEVEL, jump(1), 0)


@pytest.mark.parametrize("precision", [1e-7, 1e-300])
def test_a_precision_out_of_reach_is_refused_with_its_cost(precision):
    with pytest.raises(ArgumentError, match=r"e\+\d+ filters of 1,024 .* s, and max_time is 3600"):
        smcx.log_likelihood(0, LEVEL, jump(1), precision, max_particles=1024)


@pytest.mark.optimized
@pytest.mark.slow
def test_log_likelihood_grows_the_particles_for_a_jump():
    found = smcx.log_likelihood(0, LEVEL, jump(4))
    assert abs(float(found) + 45.5995) < 3 * found.log_evidence_error <= 0.3


def autoregression(params):
    return (
        LEVEL[0],
        lambda key, state: params["rho"] * state + params["scale"] * jr.normal(key),
        lambda emission, state: norm.logpdf(emission[0], params["level"] + state),
    )


@pytest.mark.optimized
@pytest.mark.slow
def test_iterated_filtering_reaches_the_kalman_maximum_and_its_intervals(tmp_path):
    shocks, errors = np.random.default_rng(1).normal(size=(2, 80))
    series = 1e6 + signal.lfilter([1], [1, -0.7], shocks) + errors

    def best(rho=None):
        def loss(x):
            return -exact(series, x[0] if rho is None else rho, x[1], 1e6 + x[2])

        return -optimize.minimize(loss, [0.5, 1, 0], method="Nelder-Mead", tol=1e-4).fun

    start, options = {"rho": 0, "scale": 10, "level": 9e5}, {"bounds": {"scale": (0, None)}}
    found = smcx.iterated_filter(0, autoregression, start, series, profile="rho", **options)
    # A draw from the posterior would be 1.5 below the maximum.
    assert exact(series, **found.params) > best() - 0.25
    assert (
        abs(found.log_likelihood - exact(series, **found.params)) < 4 * found.log_likelihood_error
    )
    drops = [best() - best(end) for end in found.intervals["rho"]]
    assert_allclose(drops, profiles.CUTOFF, atol=0.25 + 4 * found.log_likelihood_error)
    found.save(tmp_path / "fit.h5")
    assert repr(sequince.load(tmp_path / "fit.h5")) == repr(found)
    assert found.run_curves().panels["rho"].shape == found.history.shape[:2]
    with pytest.raises(CollapseError, match="Start nearer to the data"):
        smcx.iterated_filter(
            0, autoregression, start, np.full(80, 1e200), starts=1, num_particles=1024
        )


@pytest.mark.optimized
@pytest.mark.slow
def test_a_parameter_of_the_initial_state_and_one_that_does_nothing():
    def model(params):
        return lambda key, n: params["first"] + LEVEL[0](key, n), *LEVEL[1:]

    with pytest.warns(ReliabilityWarning, match="never settled in idle\\."):
        found = smcx.iterated_filter(0, model, {"first": 0, "idle": 1}, np.full(10, 5.0))
    # Its standard error is 1.1.
    assert found["first"] == pytest.approx(5, abs=0.3)


@pytest.mark.optimized
@pytest.mark.slow
def test_a_plateau_does_not_draw_the_search_off_a_low_peak():
    def model(params):
        share = -jnp.expm1(-params["rate"])
        return *LEVEL[:2], lambda emission, state: norm.logpdf(emission[0], share, 1)

    # The peak is at a share of 0.5, and 1.25 above the plateau of a share of 1.
    options = {"bounds": {"rate": (0, None)}, "profile": True, "starts": 1, "num_particles": 1024}
    with pytest.warns(ReliabilityWarning, match="never settled in rate"):
        found = smcx.iterated_filter(0, model, {"rate": 1}, np.full(10, 0.5), **options)
    assert 10 * (np.exp(-found["rate"]) - 0.5) ** 2 / 2 < 0.25
    assert found.intervals["rate"] == (0, np.inf)


@pytest.mark.parametrize("scale", [0.05, 1, 20])
def test_a_profile_finds_its_interval_from_any_guess_of_the_scale(scale):
    def interval(height, bounds=(-np.inf, np.inf)):
        return profiles.interval(profiles.explore(height, (0, 0), scale, bounds), 0, bounds)

    assert_allclose(interval(lambda x: -x * x / 2), [-1.96, 1.96], atol=0.03)
    assert_allclose(interval(lambda x: -x * x / 2, (-1, np.inf)), [-1, 1.96], atol=0.03)
    assert interval(lambda x: 0.0) == (-np.inf, np.inf)


@pytest.mark.parametrize("scale", [0.3, 0.7, 2])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("floor", [0, 1e-40])
def test_the_interval_of_a_rate_stops_short_of_the_cliff_at_zero(scale, count, floor):
    def height(rate):
        return stats.poisson.logpmf(count, rate + floor) - stats.poisson.logpmf(count, count)

    rows = profiles.explore(height, (count, 0), scale * count**0.5, (0, np.inf))
    # That is a level between 93.8% and 96.0%.
    assert_allclose(height(np.array(profiles.interval(rows, 0, (0, np.inf)))), -1.92, atol=0.18)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"rho": (1, 2)}}, "bounds of rho.*holds its start"),
        ({"bounds": {"phi": (0, 1)}}, "A name in bounds"),
        ({"bounds": [(0, 1)]}, "bounds must map names"),
        ({"bounds": {"rho": ("0", 1)}}, "bounds must map names"),
        ({"profile": "phi"}, "profile must be one of"),
        ({"starts": [{"rho": 0}]}, "Each of starts"),
        ({"starts": 0}, "starts"),
        ({"profile": 1}, "profile must be one of"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        smcx.iterated_filter(0, autoregression, {"rho": 0, "scale": 1, "level": 0}, [0], **options)
