import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import ensemble as en
import sequince
from ensemble.evaluation.executors import make_evaluator
from ensemble.tempering.likelihood import Likelihood
from ensemble.tempering.mixtures import Mixtures
from ensemble.tempering.peaks import Peaks
from ensemble.tempering.rounds import Planner, Sweeper
from sequince import ArgumentError, CheckpointError, DensityError, ReliabilityWarning
from sequince.kernels import backend_for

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


@pytest.mark.parametrize(
    ("ndim", "ratio"), [(2, 30), (5, 10), pytest.param(10, 4, marks=pytest.mark.slow)]
)
def test_modes_of_unequal_width_get_their_masses(ndim, ratio):
    result = en.temper(two_modes(ndim, ratio), [BOX] * ndim, seed=7, vectorized=True)
    assert abs(np.mean(result["x0"] > 0) - 0.3) < 4 * np.sqrt(0.21 / 4000)
    assert_evidence(result, -ndim * np.log(20))
    assert result.round_trips >= 500
    assert np.ptp(result.swap_rates) < 0.2


@pytest.mark.slow
def test_the_error_of_the_evidence_is_calibrated():
    scores = []
    for seed in range(20):
        result = en.temper(two_modes(3, 2), [BOX] * 3, seed=seed, vectorized=True, search_draws=99)
        scores.append((result.log_evidence + 3 * np.log(20)) / result.log_evidence_error)
    assert abs(np.mean(scores)) < 4 / np.sqrt(20)
    assert 0.001 < stats.chi2(20).cdf(np.sum(np.square(scores))) < 0.999


@pytest.mark.parametrize(("jump_share", "wrong"), [(0.0, False), (0.5, False), (0.9, True)])
def test_sweeps_keep_every_rung_exact_under_a_poor_mixture(jump_share, wrong, monkeypatch):
    rng, betas, size = np.random.default_rng(0), np.array([0, 0.3, 1]), 4000
    density = en.BatchedLogDensity.from_vectorized(lambda x: -2 * ((x - 1) ** 2).sum(axis=1))
    evaluator = make_evaluator(en.SerialExecutor(), density, False, 1, float)
    evaluate = Likelihood(evaluator, sequince.Prior([stats.norm()] * 3), backend_for(None))
    precisions = 1 + 4 * betas[:, None, None]
    points = 1 - 1 / precisions + rng.normal(size=(3, size, 3)) / np.sqrt(precisions)
    roots = rng.normal(size=(3, 2, 3, 6)) / 4
    mixtures = Mixtures(np.array([[0.8, 0.2]] * 3), rng.random((3, 2, 3)), roots @ roots.mT)
    if wrong:
        weights, *rest = mixtures.for_kernels()
        monkeypatch.setattr(Mixtures, "for_kernels", lambda _: (weights[:, ::-1], *rest))
    plan = betas, np.full(3, jump_share), Peaks.none(3), mixtures
    planner = Planner(en.Philox(0), evaluate, size, 0, 16)
    current = planner._round(16, 0, plan, points, np.array([*map(evaluate, points)]))
    sweeper = Sweeper(planner.rng, evaluate, current)
    for _ in range(16):
        sweeper.sweep()
    assert (current.walkers.positions != points).mean() > 0.95
    scores = (current.walkers.positions - 1 + 1 / precisions) * np.sqrt(precisions)
    errors = np.r_[scores.mean(axis=1), (np.square(scores).mean(axis=1) - 1) / 2**0.5]
    assert (abs(errors).max() < 4 / np.sqrt(size)) != wrong


@pytest.mark.slow
def test_a_curved_posterior_in_any_units():
    def banana(x):
        return stats.norm.logpdf(x[:, 1] * 1e-9 - (x[:, 0] - 1e6) ** 2, 0, 0.1)

    prior = [stats.norm(1e6, 1), stats.uniform(-5e9, 50e9)]
    result = en.temper(banana, prior, seed=0, vectorized=True)
    assert_evidence(result, -np.log(50))
    assert abs(np.mean(abs(result["x0"] - 1e6) > 1.96) - 0.05) < 4 * np.sqrt(0.05 * 0.95 / 4000)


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
    result = en.temper(lambda x: 5.0, prior, seed=0, nsweeps=120, search_draws=0)
    assert_evidence(result, 5)
    assert abs(result["x0"].mean() / 1e9 - 0.5) < 4 / np.sqrt(12 * result.effective_sample_size[0])


def test_too_few_round_trips_is_a_warning_that_is_saved(tmp_path):
    with pytest.warns(ReliabilityWarning) as caught:
        result = en.temper(two_modes(2, 1), [BOX] * 2, seed=0, vectorized=True, nsweeps=60)
    assert "Too few round trips" in str(caught[0].message)
    assert (caught[0].filename, result.sweep_count) == (__file__, 48)
    result.save(tmp_path / "result.h5")
    assert sequince.load(tmp_path / "result.h5").summary() == result.summary()


@short_runs
def test_executors_and_interruptions_change_no_bit(tmp_path, assert_same):
    density, calls = two_modes(2, 3), itertools.count()
    options = {"prior": [BOX] * 2, "seed": 1, "vectorized": True, "search_draws": 1000}

    def failing(x):
        if next(calls) % 250 == 249:
            raise KeyboardInterrupt
        return density(x)

    whole = en.temper(density, **options)
    en.temper(density, checkpoint=tmp_path, nsweeps=60, **options)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            en.temper(failing, checkpoint=tmp_path, **options)
    assert not sequince.load(tmp_path).complete
    heard = []
    resumed = en.temper(density, checkpoint=tmp_path, callback=heard.append, **options)
    assert (heard[-1].done, heard[-1].log_evidence) == (whole.sweep_count, whole.log_evidence)
    for again in resumed, sequince.load(tmp_path):
        assert_same(whole, again)
        assert (whole.summary(), again.complete) == (again.summary(), True)
        assert again.num_likelihood_calls == whole.num_likelihood_calls > 1000
    for change, message in [
        ({"seed": 2}, "seed"),
        ({"prior": [BOX, stats.norm()]}, "prior has changed"),
        ({"log_likelihood": two_modes(2, 4)}, "log_likelihood has changed"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            en.temper(**{"log_likelihood": density, "checkpoint": tmp_path} | options | change)
    brief = options | {"nsweeps": 16, "nwalkers": 5}
    serial = en.temper(density, **brief)
    assert_same(serial, en.temper(density, executor=en.KernelExecutor(), **brief))
    brief["vectorized"] = False
    assert_same(serial, en.temper(density, executor=en.ThreadedExecutor(2), **brief))
    with ThreadPoolExecutor(2) as pool:
        assert_same(serial, en.temper(density, pool=pool, **brief))


@short_runs
def test_blobs_follow_their_walkers_through_swaps_and_files(tmp_path):
    def log_likelihood(x):
        return (-x @ x, np.outer(x, [1, 2, 3])) if x[0] > 1 else -np.inf

    options = {"seed": 0, "blobs": True, "search_draws": 99, "checkpoint": tmp_path, "nwalkers": 8}
    for nsweeps in 16, 48:
        result = en.temper(log_likelihood, [stats.norm()] * 2, nsweeps=nsweeps, **options)
    for each in result, sequince.load(tmp_path):
        np.testing.assert_array_equal(each.blobs, result.positions[..., None] * [1, 2, 3])


@short_runs
def test_a_folder_with_one_mixture_for_all_rungs_opens_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format2"), tmp_path / "run")
    saved = sequince.load(folder)
    assert (saved.round_trips, saved.sweep_count, saved.positions.shape) == (20, 48, (32, 8, 1))
    assert saved.positions.sum() == pytest.approx(241.27861026841921)
    assert saved.log_evidence == pytest.approx(-1.73318989382705)
    options = {"seed": 0, "vectorized": True, "nwalkers": 8, "effective_samples": 500}
    result = en.temper(
        lambda x: -8 * (x[:, 0] - 1) ** 2, {"a": stats.norm()}, checkpoint=folder, **options
    )
    assert_evidence(result, -8 / 17 - np.log(17) / 2)


@short_runs
def test_slow_calls_are_not_repeated_and_leave_no_journal(tmp_path):
    sizes, options = [], {"seed": 0, "vectorized": True, "nsweeps": 16, "checkpoint": tmp_path}
    options |= {"search_draws": 0, "nwalkers": 4}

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


def test_too_many_walkers_are_refused_before_any_call():
    with pytest.raises(sequince.MemoryLimitError, match="walkers"):
        en.temper(pytest.fail, [BOX], seed=0, nwalkers=10**12)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "nan"), (-np.inf, "Narrow the prior")])
def test_an_unusable_likelihood_is_an_error(value, message):
    with pytest.raises(DensityError, match=f"(?i){message}"):
        en.temper(lambda x: np.full(len(x), value), [BOX], seed=0, vectorized=True)


@pytest.mark.parametrize(
    "option", [{"nwalkers": 3}, {"nsweeps": 5}, {"evidence_error": 0}, {"search_draws": -1}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ArgumentError, match=next(iter(option)).removeprefix("n")):
        en.temper(np.sum, [BOX] * 2, seed=0, **option)


def test_a_likelihoods_own_names_decide_which_parameter_is_which():
    def likelihood(x):
        return -50 * (x[:, 0] - 1) ** 2

    likelihood.names = "known", "free"
    prior = {"free": stats.uniform(5, 1), "known": stats.norm()}
    options = {"seed": 0, "vectorized": True}
    result = en.temper(likelihood, prior, effective_samples=100, search_draws=0, **options)
    errors = result.samples().std(axis=0) / np.sqrt(result.effective_sample_size)
    assert result.names == likelihood.names
    assert (abs(result.samples().mean(axis=0) - [100 / 101, 5.5]) < 4 * errors).all()
    with pytest.raises(ArgumentError, match="known, free, in that order"):
        en.run(likelihood, result.positions[-1], 10, names=prior, **options)
