import math

import numpy as np
import pytest
from scipy import integrate, stats

import sequince
from sequince import CheckpointError, DensityError, Prior
from sequince_ns import sample

GROUPS = 48
READINGS = np.random.default_rng(0).normal(0, 2, GROUPS)
PRIOR = [stats.halfnorm(0, 3), *[stats.norm()] * GROUPS]
QUICK = {"seed": 0, "vectorized": True, "precision": 0.03, "effective_samples": 500}


def effects(x):
    """Non-centred random effects, with unknown spread."""
    return -0.5 * ((READINGS - x[..., :1] * x[..., 1:]) ** 2 + math.log(2 * math.pi)).sum(axis=-1)


def slopes(x):
    misses = READINGS - x[:, :1] * x[:, 1:]
    return np.column_stack([(misses * x[:, 1:]).sum(axis=1), misses * x[:, :1]])


def exact():
    def given(spread):
        return PRIOR[0].pdf(spread) * np.prod(10 * stats.norm.pdf(READINGS, 0, np.hypot(1, spread)))

    return math.log(integrate.quad(given, 0, 8, epsabs=0)[0]) - GROUPS * math.log(10)


def test_a_gradient_takes_the_place_of_the_searches(assert_near):
    result = sample(effects, PRIOR, gradient=slopes, **QUICK)
    assert_near(result, exact(), 0.03)
    assert (result.search.num_searches, len(result.search.modes)) == (0, 1)
    assert result.posterior.log_likelihoods == pytest.approx(effects(result.posterior.samples))


@pytest.mark.slow
def test_jax_brings_its_own_gradient(assert_near):
    result = sample(sequince.vectorize_jax(effects), PRIOR, **QUICK)
    assert_near(result, exact(), 0.03)
    assert result.search.num_climbs > 0


def test_a_spread_of_either_sign_makes_two_modes(assert_near):
    result = sample(effects, [stats.norm(0, 3), *PRIOR[1:]], gradient=slopes, **QUICK)
    assert_near(result, exact(), 0.04)
    bar = 4 * 0.5 / math.sqrt(result.effective_sample_size)
    assert [mode.mass for mode in result.search.modes] == pytest.approx([0.5, 0.5], abs=bar)


def test_jobs_that_run_out_of_time_end_with_the_same_bits(tmp_path, in_short_jobs):
    options = QUICK | {"gradient": slopes, "blobs": True}

    def with_blob(x):
        return effects(x), x[:, 0] ** 2

    result = in_short_jobs(with_blob, PRIOR, checkpoint=tmp_path, **options)
    assert result.summary() == sample(with_blob, PRIOR, **options).summary()
    assert (result.posterior.blobs == result.posterior.samples[:, 0] ** 2).all()
    with pytest.raises(CheckpointError, match="Keep the gradient"):
        sample(with_blob, PRIOR, checkpoint=tmp_path, **options | {"gradient": None})


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
@pytest.mark.parametrize(
    ("calls", "gradient"), [(11_000, slopes), (30_000, slopes), (11_000, None)]
)
def test_a_budget_counts_the_calls_of_the_gradient(calls, gradient):
    seen = []

    def counted(x):
        seen.append(len(x))
        return effects(x)

    result = sample(counted, PRIOR, gradient=gradient, max_calls=calls, seed=0, vectorized=True)
    assert sum(seen) == result.num_likelihood_calls <= calls
    assert not gradient or abs(result.log_evidence - exact()) < 4 * result.log_evidence_error


def test_a_wrong_gradient_and_a_prior_with_none_are_refused():
    with pytest.raises(DensityError, match="not the gradient"):
        sample(effects, PRIOR, gradient=lambda x: -slopes(x), **QUICK)
    with pytest.raises(sequince.ArgumentError, match="continuous"):
        sample(effects, Prior.from_transform(lambda u: u, 49), gradient=slopes, **QUICK)
    with pytest.raises(sequince.ArgumentError, match="periodic"):
        sample(effects, [stats.uniform(), *PRIOR[1:]], gradient=slopes, periodic=[0], **QUICK)


@pytest.mark.slow
def test_without_a_gradient_the_light_shells_of_a_deep_search_are_thinned(assert_near):
    ndim, sd = 32, 0.1
    result = sample(
        lambda x: stats.norm.logpdf(x, 0, sd).sum(axis=1), [stats.norm()] * ndim, **QUICK
    )
    assert_near(result, ndim * stats.norm.logpdf(0, 0, math.hypot(1, sd)), 0.03)
    sizes = [len(level.particles) for level in result.levels()]
    assert max(sizes[1 : len(sizes) // 3]) <= 50 < min(sizes[-20:-5])
