import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import ensemble as en
import sequince
from sequince import ArgumentError, CheckpointError, DensityError, ReliabilityWarning

short_runs = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
BOX = stats.uniform(-10, 20)


def two_modes(ndim, ratio):
    """A normalised likelihood, with 0.3 of its mass in a mode that is `ratio` times narrower."""

    def mode(x, mass, centre, width):
        squares = (((x - centre) / width) ** 2).sum(axis=-1)
        return np.log(mass) - ndim * np.log(width * np.sqrt(2 * np.pi)) - squares / 2

    return lambda x: np.logaddexp(mode(x, 0.3, 3, 0.5 / ratio), mode(x, 0.7, -3, 0.5))


def assert_evidence(result, exact):
    assert abs(result.log_evidence - exact) <= 4 * result.log_evidence_error + 1e-12 < 0.121


@pytest.mark.parametrize(("ndim", "ratio"), [(2, 10), pytest.param(10, 2, marks=pytest.mark.slow)])
def test_modes_of_unequal_width_get_their_masses(ndim, ratio):
    result = en.temper(two_modes(ndim, ratio), [BOX] * ndim, seed=7, vectorized=True)
    assert abs(np.mean(result["x0"] > 0) - 0.3) < 4 * np.sqrt(0.21 / 4000)
    assert_evidence(result, -ndim * np.log(20))
    assert result.round_trips >= 1000
    assert np.ptp(result.swap_rates) < 0.15


@pytest.mark.slow
@short_runs
def test_the_error_of_the_evidence_is_calibrated():
    scores = []
    for seed in range(20):
        result = en.temper(two_modes(2, 3), [BOX] * 2, seed=seed, vectorized=True, nsweeps=500)
        scores.append((result.log_evidence + 2 * np.log(20)) / result.log_evidence_error)
    assert abs(np.mean(scores)) < 4 / np.sqrt(20)
    assert 0.001 < stats.chi2(20).cdf(np.sum(np.square(scores))) < 0.999


@pytest.mark.slow
def test_a_likelihood_that_is_mostly_zero_with_a_discrete_parameter():
    def log_likelihood(x):
        return np.where(x[:, 0] > 8, x[:, 1] * np.log(2), -np.inf)

    result = en.temper(log_likelihood, {"a": BOX, "n": stats.poisson(1)}, seed=0, vectorized=True)
    # The posterior of n is Poisson with mean 2.
    assert_evidence(result, np.log(0.1) + 1)
    assert result["a"].min() > 8
    assert abs(result["n"].mean() - 2) < 4 * np.sqrt(2 / 4000)
    np.testing.assert_array_equal(result.log_likelihoods, result.positions[..., 1] * np.log(2))


@short_runs
def test_a_flat_likelihood_and_a_prior_transform():
    prior = sequince.Prior.from_transform(lambda u: 1e9 * u, 1, vectorized=True)
    result = en.temper(lambda x: 5.0, prior, seed=0, nsweeps=120)
    assert_evidence(result, 5)
    assert abs(result["x0"].mean() / 1e9 - 0.5) < 4 / np.sqrt(12 * result.effective_sample_size[0])


def test_too_few_round_trips_is_a_warning_that_is_saved(tmp_path):
    with pytest.warns(ReliabilityWarning) as caught:
        result = en.temper(two_modes(2, 1), [BOX] * 2, seed=0, vectorized=True, nsweeps=60)
    assert "Too few round trips" in str(caught[0].message)
    assert (caught[0].filename, result.sweep_count) == (__file__, 48)
    result.save(tmp_path / "result.h5")
    loaded = sequince.load(tmp_path / "result.h5")
    assert (loaded.log_evidence, loaded.warnings) == (result.log_evidence, result.warnings)


@short_runs
def test_pools_and_interruptions_change_no_bit(tmp_path, assert_same):
    density, calls = two_modes(2, 3), itertools.count()
    options = {"prior": [BOX] * 2, "seed": 1, "vectorized": True, "nsweeps": 240}

    def failing(x):
        if next(calls) % 350 == 349:
            raise KeyboardInterrupt
        return density(x)

    whole = en.temper(density, **options)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            en.temper(failing, checkpoint=tmp_path, **options)
    for resumed in en.temper(density, checkpoint=tmp_path, **options), sequince.load(tmp_path):
        assert_same(whole, resumed)
        assert (whole.log_evidence, whole.round_trips) == (
            resumed.log_evidence,
            resumed.round_trips,
        )
    for change, message in [
        ({"seed": 2}, "seed"),
        ({"prior": [BOX, stats.norm()]}, "prior has changed"),
        ({"log_likelihood": two_modes(2, 4)}, "log_likelihood has changed"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            en.temper(**{"log_likelihood": density, "checkpoint": tmp_path} | options | change)
    brief = options | {"nsweeps": 16}
    with ThreadPoolExecutor(2) as pool:
        assert_same(en.temper(density, **brief), en.temper(density, pool=pool, **brief))


@short_runs
def test_slow_calls_are_not_repeated_and_leave_no_journal(tmp_path):
    sizes, options = [], {"seed": 0, "vectorized": True, "nsweeps": 16, "checkpoint": tmp_path}

    def slow(x):
        sizes.append(len(x))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        time.sleep(2e-4 * len(x))
        return -(x[:, 0] ** 2)

    with pytest.raises(KeyboardInterrupt):
        en.temper(slow, [stats.norm()], **options)
    en.temper(slow, [stats.norm()], **options)
    assert sizes.count(sizes[0]) == 1
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(("value", "message"), [(np.nan, "nan"), (-np.inf, "Narrow the prior")])
def test_an_unusable_likelihood_is_an_error(value, message):
    with pytest.raises(DensityError, match=f"(?i){message}"):
        en.temper(lambda x: np.full(len(x), value), [BOX], seed=0, vectorized=True)


@pytest.mark.parametrize("option", [{"nwalkers": 3}, {"nsweeps": 5}, {"evidence_error": 0}])
def test_bad_options_are_refused(option):
    with pytest.raises(ArgumentError, match=next(iter(option)).removeprefix("n")):
        en.temper(np.sum, [BOX] * 2, seed=0, **option)
