"""Runs that are limited in calls or time, given leads, or watched."""

import math
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import sequince
from sequince import ArgumentError, Prior, ReliabilityWarning, ResultError
from sequince_ns import sample

BOX = {name: stats.uniform(-10, 20) for name in "ab"}


class Counted:
    def __init__(self, function):
        self.function, self.points = function, []

    def __call__(self, x):
        self.points += [row.tobytes() for row in np.atleast_2d(x)]
        return self.function(x)


def normal(x, mean=0.0, sd=1.0):
    return stats.norm.logpdf(x, mean, sd).sum(axis=-1)


def regression(ndim, seed):
    """Correlated coefficients in very different units, and the exact log evidence."""
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-4, 4, ndim)
    design = (rng.normal(size=(40, ndim)) + 2 * rng.normal(size=(40, 1))) / units
    y = design @ (units * rng.normal(size=ndim)) + 0.1 * rng.normal(size=40)
    covariance = (design * units**2) @ design.T + 0.01 * np.eye(40)
    prior = [stats.norm(0, unit) for unit in units]
    exact = stats.multivariate_normal(cov=covariance).logpdf(y)
    return lambda x: normal(x @ design.T, y, 0.1), prior, exact


def tone(x):
    times = np.random.default_rng(0).uniform(0, 100, 30)
    return normal(x[:, 1:] * np.sin(x[:, :1] * times), 3 * np.sin(2.2 * times))


@pytest.mark.parametrize(("calls", "ndim", "error"), [(2000, 10, 0.15), (5000, 10, 0.05)])
def test_a_small_budget_measures_a_smooth_peak(calls, ndim, error, assert_near):
    log_likelihood, prior, exact = regression(ndim, seed=calls)
    result = sample(log_likelihood, prior, seed=0, vectorized=True, max_calls=calls)
    assert_near(result, exact, error)
    assert result.effective_sample_size > calls / 8
    assert (result.search.num_searches, "no full search" in repr(result)) == (0, True)


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.floats(2.8, 4.7), st.sampled_from(["smooth", "rugged", "walled", "flat"]))
def test_a_budget_is_never_exceeded(digits, kind):
    functions = {
        "smooth": lambda x: normal(x, sd=1e-3),
        "rugged": tone,
        "walled": lambda x: np.where(np.abs(x).max(axis=1) < 3, normal(x), -np.inf),
        "flat": lambda x: np.zeros(len(x)),
    }
    counted, calls = Counted(functions[kind]), int(10**digits)
    result = sample(counted, BOX, seed=calls, vectorized=True, max_calls=calls)
    assert len(counted.points) == result.num_likelihood_calls <= calls


@pytest.mark.parametrize(
    "log_likelihood", [tone, lambda x: np.logaddexp(normal(x, -4, 0.5), normal(x, 5, 0.5))]
)
def test_a_small_budget_says_that_there_are_other_peaks(log_likelihood):
    with pytest.warns(ReliabilityWarning) as caught:
        sample(log_likelihood, BOX, seed=0, vectorized=True, max_calls=1500)
    assert any("too little search" in str(each.message) for each in caught)


def test_a_larger_budget_goes_on_to_a_search_and_repeats_no_work(tmp_path, assert_near):
    first, second = Counted(normal), Counted(normal)
    options = {"seed": 0, "vectorized": True, "checkpoint": tmp_path}
    small = sample(first, BOX, max_calls=1500, **options)
    large = sample(second, BOX, max_calls=30_000, **options)
    assert_near(large, -2 * math.log(20), 0.01)
    assert (small.search.num_searches, large.search.num_searches) == (0, 1)
    # Only the check that the likelihood is unchanged makes a call again.
    again = len(set(first.points) & set(second.points))
    assert again < 30
    assert large.num_likelihood_calls == len(first.points) + len(second.points) - again
    assert np.isin(small.posterior.log_likelihoods, large.posterior.log_likelihoods).all()
    with pytest.raises(ArgumentError, match="max_calls counts those too"):
        sample(normal, BOX, max_calls=1500, **options)


SPIKE = {"a": 7.0, "b": -6.0}


def with_a_spike(x):
    return np.logaddexp(normal(x), normal(x, list(SPIKE.values()), 1e-4))


@pytest.mark.parametrize(
    ("start", "prior", "calls"),
    [
        ([7.0001, -6], BOX, None),
        (dict(reversed(SPIKE.items())), BOX, 4000),
        (pd.DataFrame([{"b": 0, "a": 1, "note": 5}, SPIKE | {"note": 5}]), BOX, 4000),
        (sequince.Samples([[-6.0, 7.0]], names=["b", "a"]), BOX, None),
        (
            [SPIKE],
            Prior.from_transform(lambda u: 20 * u - 10, 2, names=["a", "b"], vectorized=True),
            None,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The likelihood shows signs")
def test_a_start_leads_to_a_mode_that_no_search_finds(start, prior, calls, assert_near):
    result = sample(
        with_a_spike, prior, seed=0, vectorized=True, num_particles=50, start=start, max_calls=calls
    )
    assert_near(result, math.log(2 / 400), 0.04)


@pytest.mark.parametrize(
    ("floor", "calls"), [(-np.inf, 1000), (-np.inf, None), (-1e30, 30_000), (-100.0, None)]
)
def test_a_start_leads_into_a_support_that_no_draw_reaches(floor, calls, assert_near):
    def walled(x):
        return np.where(np.abs(x - 2).max(axis=1) < 1e-3, normal(x, 2, 1e-4), floor)

    result = sample(walled, BOX, seed=0, vectorized=True, start=[2.0001, 2], max_calls=calls)
    assert_near(result, -math.log(400), 0.04)


def test_a_start_that_the_budget_cannot_follow_waits_for_a_larger_one(tmp_path, assert_near):
    options = {"seed": 0, "vectorized": True, "checkpoint": tmp_path}
    sample(with_a_spike, BOX, max_calls=1000, **options)
    with pytest.warns(ReliabilityWarning, match="too few calls to climb from start"):
        sample(with_a_spike, BOX, max_calls=1000, start=SPIKE, **options)
    with pytest.warns(ReliabilityWarning, match="several peaks"):
        result = sample(with_a_spike, BOX, max_calls=5000, start=SPIKE, **options)
    assert_near(result, math.log(2 / 400), 0.04)


def noisy(x):
    """Its exponential is an unbiased estimate of a normal density."""
    rng = np.random.default_rng(noisy.calls)
    noisy.calls += 1
    return normal(x, 1, 0.3) + rng.normal(-0.125, 0.5, len(x))


@pytest.mark.filterwarnings("ignore:The likelihood shows signs")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("log_likelihood", "mass"),
    [
        (noisy, 1),
        (lambda x: normal(x[:, :1] + x[:, 1:], 3, 1e-3), 17),
        (lambda x: np.logaddexp(normal(x, [1, 5], 0.1), normal(x, [5, 1], 0.1)), 2),
    ],
    ids=["noise", "level ridge", "swapped labels"],
)
def test_a_small_budget_copes_with_an_awkward_peak(log_likelihood, mass, seed, assert_near):
    noisy.calls = 0
    result = sample(log_likelihood, BOX, seed=seed, vectorized=True, max_calls=4000)
    assert_near(result, math.log(mass / 400), 0.05)


@pytest.mark.parametrize("seed", range(8))
def test_parameters_that_the_data_ignore_cost_a_small_budget_little(seed):
    def peak(x):
        return -50 * np.sum((x[:, :2] - 0.3) ** 2, axis=1)

    result = sample(peak, [stats.uniform(-2, 4)] * 6, seed=seed, max_calls=2000, vectorized=True)
    assert abs(result.log_evidence - math.log(math.tau / 1600)) < 4 * result.log_evidence_error
    assert result.effective_sample_size > 300


def test_a_budget_is_not_lowered_to_leave_no_calls_for_the_evidence(tmp_path):
    def stop(progress):
        if progress.stage == "integrating":
            raise KeyboardInterrupt

    options = {"seed": 0, "vectorized": True, "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        sample(normal, BOX, max_calls=20_000, callback=stop, **options)
    made = sequince.load(tmp_path).num_likelihood_calls
    with pytest.raises(ArgumentError, match=f"Raise it to {made + 1000:,} "):
        sample(normal, BOX, max_calls=made + 1, **options)
    assert sample(normal, BOX, max_calls=made + 1000, **options).complete


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": [11, 0]}, "a = 11.0, which is outside its prior"),
        ({"start": {"a": 1}}, "no value for b"),
        ({"start": [[1, 2, 3]]}, "points of 2 parameters"),
        ({"start": [np.nan, 0]}, "finite points"),
        ({"max_calls": 100}, "With 2 parameters, max_calls"),
        ({"max_calls": 5000, "precision": None}, "max_calls needs a precision"),
        ({"max_seconds": 10}, "needs a checkpoint"),
    ],
)
def test_bad_limits_and_starts_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        sample(normal, BOX, seed=0, **options)


@pytest.mark.parametrize("calls", [None, 12_000])
def test_jobs_that_run_out_of_time_end_with_the_same_bits(tmp_path, calls, in_short_jobs):
    options = {"seed": 0, "vectorized": True, "num_particles": 100, "max_calls": calls}
    result = in_short_jobs(normal, BOX, checkpoint=tmp_path, **options)
    assert result.summary() == sample(normal, BOX, **options).summary()


def test_time_can_run_out_within_the_first_batch(tmp_path):
    def job():
        counted = Counted(lambda x: time.sleep(0.01) or -x @ x)
        with pytest.warns(ReliabilityWarning, match="partial result"):
            result = sample(counted, BOX, seed=0, max_seconds=0.01, checkpoint=tmp_path)
        assert not result.complete
        return result.num_likelihood_calls

    assert 0 < job() < job() < 100


def test_a_folder_and_a_callback_show_the_run_so_far(tmp_path):
    heard, loaded = [], []

    def look(progress):
        heard.append(progress)
        if progress.stage == "integrating" and not loaded:
            loaded.append(sequince.load(tmp_path))

    options = {"vectorized": True, "num_particles": 100, "checkpoint": tmp_path}
    result = sample(normal, BOX, seed=0, callback=look, **options)
    (partial,) = loaded
    assert (partial.complete, partial.names) == (False, ("a", "b"))
    assert "partial" in partial.warnings[0]
    assert np.abs(partial.draws(partial=True)).max() < 10
    with pytest.raises(ResultError, match="partial=True"):
        partial.table()
    assert list(dict.fromkeys(each.stage for each in heard)) == ["search 1", "integrating"]
    assert (heard[-1].done, heard[-1].log_evidence) == (
        result.num_likelihood_calls,
        result.log_evidence,
    )


def test_a_prior_follows_the_names_of_a_likelihood():
    def log_likelihood(x):
        return normal(x, [1, 5], 0.1)

    log_likelihood.names = ("low", "high")
    prior = {"high": stats.uniform(4, 2), "low": stats.uniform(0, 2)}
    result = sample(log_likelihood, prior, seed=0, max_calls=1000)
    assert result.names == ("low", "high")
    assert result.log_evidence == pytest.approx(-math.log(4), abs=4 * result.log_evidence_error)
    with pytest.raises(
        ArgumentError, match="are low, high, in that order; but the prior's are a, b"
    ):
        sample(log_likelihood, BOX, seed=0)
