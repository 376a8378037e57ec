"""Non-centred hierarchies with precise data, whose posteriors are thin curved ridges."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import integrate, special, stats

from sequince import Prior
from sequince.model.evaluation import BatchEvaluator
from sequince_ns import sample
from sequince_ns.integration import bending
from sequince_ns.likelihood import Likelihood
from sequince_ns.proposal.bends import Bend, fit_bend
from sequince_ns.proposal.ridges import follow_ridge
from sequince_ns.proposal.warps import misfit, ridge_inputs
from sequince_ns.search.climbing import climb

SPREAD = stats.halfnorm(0, 3)


@dataclass
class Groups:
    """Each reading is `mean + spread * z`, and a little noise."""

    count: int
    noise: float
    seed: int = 0

    def __post_init__(self):
        self.readings = np.random.default_rng(self.seed).normal(1, 1.5, self.count)
        self.prior = [stats.norm(0, 3), SPREAD, *[stats.norm()] * self.count]

    def misses(self, x):
        return (self.readings - x[:, :1] - x[:, 1:2] * x[:, 2:]) / self.noise

    def __call__(self, x):
        return -0.5 * (self.misses(x) ** 2 + math.log(2 * math.pi * self.noise**2)).sum(axis=1)

    def slopes(self, x):
        pulls = self.misses(x) / self.noise
        return np.column_stack([pulls.sum(axis=1), np.vecdot(pulls, x[:, 2:]), pulls * x[:, 1:2]])

    @property
    def exact(self):
        def given(spread):
            covariance = 9 + (spread**2 + self.noise**2) * np.eye(self.count)
            return SPREAD.pdf(spread) * stats.multivariate_normal(cov=covariance).pdf(self.readings)

        return math.log(integrate.quad(given, 0.05, 20, epsabs=0, points=[1, 2])[0])


def any_bend(rng):
    count, size = rng.integers(1, 4, 2)
    powers = np.array([p for p in itertools.product(range(3), repeat=count) if sum(p) < 3])
    lowers = np.tril(0.1 * rng.standard_normal((len(powers), size, size)), -1)
    lowers[0] += np.eye(size)
    return Bend(
        rng.permutation(count + size) < count,
        rng.standard_normal(count),
        np.tril(rng.random((count, count))) + np.eye(count),
        powers,
        rng.standard_normal((len(powers), size)),
        0.05 * rng.standard_normal((len(powers), size)),
        lowers,
        rng.uniform(-0.8, 0.8, count),
    )


def jacobians(function, points, step=1e-6):
    moves = step * np.eye(points.shape[1])
    columns = [function(points + move)[0] - function(points - move)[0] for move in moves]
    return np.stack(columns, axis=2) / (2 * step)


@pytest.mark.parametrize("seed", range(8))
def test_any_bend_is_a_bijection_with_the_volume_and_slopes_that_it_states(seed):
    rng = np.random.default_rng(seed)
    bend = any_bend(rng)
    # Some of these lie beyond the reach of the polynomials.
    straight = 3 * rng.standard_normal((30, len(bend.is_driver)))
    points, log_volumes, _ = bend.bent(straight)
    assert bend.straightened(points)[0] == pytest.approx(straight)
    assert bend.straightened(points)[1] == pytest.approx(log_volumes)
    measured = np.linalg.slogdet(jacobians(bend.bent, straight))[1]
    assert measured == pytest.approx(log_volumes, abs=1e-5)

    density = bend.of_straight(lambda x: (np.sin(x).sum(axis=1), np.cos(x)))
    slopes = jacobians(lambda x: (density(x)[0][:, None],), straight)[:, 0]
    assert density(straight)[1] == pytest.approx(slopes, rel=1e-4, abs=1e-4)


def test_a_parabola_makes_a_ridge_only_if_another_column_shifts_it():
    z, evenly = np.random.default_rng(0).standard_normal((3000, 4)), np.full(3000, 1 / 3000)
    product = z * [1, 1, 0.01, 1] + np.outer((z[:, 0] + z[:, 1]) * z[:, 1], [0, 0, 1, 0])
    parabola = z * [1, 1, 0.01, 1] + np.outer(z[:, 0] ** 2, [0, 0, 1, 0])
    assert sorted(ridge_inputs(product, evenly)) == [0, 1]
    assert ridge_inputs(parabola, evenly) == ridge_inputs(z, evenly) == []

    bijection = follow_ridge(product, evenly, 1).bijection
    assert misfit(bijection, product, evenly) == pytest.approx(
        math.log(0.01), abs=4 * (2 / 3000) ** 0.5
    )
    straight, log_volumes = bijection.forward(product)
    assert bijection.inverse(straight)[0] == pytest.approx(product)
    measured = np.linalg.slogdet(jacobians(bijection.inverse, straight))[1]
    assert measured == pytest.approx(log_volumes, abs=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        Groups(3, 0.001, seed=1),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (Groups(3, 0.001, seed=4), Groups(6, 0.01), Groups(8, 0.1))
        ),
    ],
    ids=repr,
)
def test_the_ends_of_the_ridge_count(model, assert_near):
    result = sample(model, model.prior, seed=0, vectorized=True)
    assert_near(result, model.exact, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_so_they_do_in_single_precision(seed, assert_near):
    model = Groups(5, 0.03, seed=3)

    def rounded(x):
        return (model(x) - 1000).astype(np.float32)

    result = sample(rounded, model.prior, seed=seed, vectorized=True)
    assert_near(result, model.exact - 1000, 0.01)
    # Without a bend, under a third of the draws are effective.
    assert result.log_evidence_error < 0.006


@pytest.mark.slow
def test_a_bend_calls_no_further_out_in_the_prior_than_the_draws_go():
    counts = np.array([1950, 1420, 1800, 560, 1700])

    def log_likelihood(x):
        assert np.abs(x[:, 2:]).max() < 9
        odds = x[:, :1] + x[:, 1:2] * x[:, 2:]
        return (counts * odds - 2000 * np.logaddexp(0, odds)).sum(axis=1)

    prior = [stats.norm(0, 3), stats.halfcauchy(), *[stats.norm()] * 5]
    assert not sample(log_likelihood, prior, seed=0, vectorized=True).warnings


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_bend_that_overflows_is_dropped(monkeypatch):
    model, wild = Groups(3, 0.03), []

    def fit_wildly(*arguments):
        wild.append(fit_bend(*arguments))
        return replace(wild[-1], log_scales=1e4 * wild[-1].log_scales)

    options = {"seed": 0, "vectorized": True}
    monkeypatch.setattr(bending, "fit_bend", fit_wildly)
    result = sample(model, model.prior, **options)
    assert wild
    monkeypatch.setattr(bending, "fit_bend", lambda *arguments: fit_bend(*arguments) and None)
    assert result.summary() == sample(model, model.prior, **options).summary()


def test_a_climb_beside_a_thin_ridge_does_not_leap_far_out_in_the_prior():
    model = Groups(5, 0.005)
    furthest = []

    def log_likelihood(x):
        furthest.append(np.abs(x).max())
        return model(np.column_stack([3 * x[:, 0], np.exp(x[:, 1]), x[:, 2:]]))

    likelihood = Likelihood(
        BatchEvaluator(log_likelihood, vectorized=True), Prior([stats.norm()] * 7)
    )
    rng = np.random.default_rng(0)
    assert climb(likelihood, likelihood.at(rng.standard_normal((40, 7))), 40, rng)
    # It may still walk there, if that is uphill.
    assert np.diff(np.maximum.accumulate(np.maximum(furthest, 7))).max() < 2


def test_so_they_do_with_gradients(assert_near):
    model = Groups(50, 0.01)
    result = sample(model, model.prior, gradient=model.slopes, seed=0, vectorized=True)
    assert_near(result, model.exact, 0.01)
    assert len(result.search.modes) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "width"), [(1, 0.1), (0.05, 0.01)])
def test_a_narrow_peak_that_stands_on_the_ridge_keeps_its_own_fit(noise, width, assert_near):
    model = Groups(48, noise)
    shares, means, widths = np.array([0.7, 0.3]), np.array([0, 1.5]), np.array([1, width])

    def terms(x):
        return np.log(shares) + stats.norm.logpdf(x[:, 50:, None], means, widths).sum(axis=1)

    def log_likelihood(x):
        mixture = special.logsumexp(terms(x), axis=1)
        return model(x[:, :50]) + mixture - stats.norm.logpdf(x[:, 50:], 0, 3).sum(axis=1)

    def slopes(x):
        pulls = (means - x[:, 50:, None]) / widths**2
        mixture = np.vecdot(pulls, special.softmax(terms(x), axis=1)[:, None])
        return np.hstack([model.slopes(x[:, :50]), mixture + x[:, 50:] / 9])

    prior = [*model.prior, *[stats.norm(0, 3)] * 4]
    start = np.r_[1, 1.5, (model.readings - 1) / 1.5, [1.5] * 4]
    result = sample(log_likelihood, prior, gradient=slopes, start=start, seed=0, vectorized=True)
    assert_near(result, model.exact, 0.01)
    masses = [mode.mass for mode in result.search.modes]
    assert masses == pytest.approx(shares, abs=4 * (0.21 / result.effective_sample_size) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_bend_is_saved(tmp_path, in_short_jobs, has_gradient):
    model = Groups(45 if has_gradient else 5, 0.05)
    options = {"seed": 0, "vectorized": True, "gradient": model.slopes if has_gradient else None}
    resumed = in_short_jobs(model, model.prior, checkpoint=tmp_path, **options)
    assert resumed.summary() == sample(model, model.prior, **options).summary()


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
@pytest.mark.slow
@pytest.mark.parametrize("calls", [60_000, 150_000])
def test_a_bend_keeps_within_a_budget(calls):
    model = Groups(5, 0.05)
    result = sample(model, model.prior, seed=0, vectorized=True, max_calls=calls)
    assert result.num_likelihood_calls <= calls
    assert result.warnings or abs(result.log_evidence - model.exact) < 4 * result.log_evidence_error
