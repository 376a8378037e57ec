"""Awkward inputs with known answers, through the front door and through the pipeline."""

import math
import threading

import numpy as np
import pytest
import scipy.stats as st

import sequince_ns
from sequince import ArgumentError, DensityError, ParticleState, Prior, make_nested_sampling_smc

BOX, UNIT_SQUARE = [st.uniform(-10, 20)] * 2, [st.uniform()] * 2
BOXED_NORMAL = -5.9915


def normal(x):
    return -0.5 * (x * x).sum(axis=-1) - x.shape[-1] / 2 * math.log(2 * math.pi)


@pytest.fixture(params=["front door", "prior object", "bare log_prior"])
def solve(request):
    def solve(log_likelihood, distributions, size=2000):
        if request.param == "front door":
            return sequince_ns.sample(
                log_likelihood, distributions, seed=0, vectorized=True, num_particles=size
            )
        prior = Prior(distributions)
        log_prior = prior if request.param == "prior object" else prior.__call__
        smc, _, metadata = make_nested_sampling_smc(log_prior, log_likelihood)
        result = smc.run(ParticleState(prior.sample(size, 0)), rng=0, metadata=metadata)
        return result.as_nested_sampling_result()

    return solve


@pytest.mark.filterwarnings("ignore:log_likelihood was 0 at all")
def test_a_constant_likelihood_returns_the_prior(solve):
    result = solve(lambda x: np.zeros(len(x)), BOX)
    samples, weights = result.posterior_samples()
    assert result.log_evidence == pytest.approx(0, abs=1e-12)
    assert result.log_evidence_error == pytest.approx(0, abs=1e-7)
    assert weights == pytest.approx(1 / len(weights))
    assert st.kstest(samples[:, 0], BOX[0].cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("log_likelihood", "prior", "exact"),
    [
        (lambda x: math.log(10) * ((x * x).sum(axis=1) < 1), [st.uniform(-3, 6)] * 2, 0.5796),
        (lambda x: np.where(x[:, 1] > x[:, 0], -1e300, normal(x)), BOX, -6.6846),
        (lambda x: np.where(x[:, 1] > x[:, 0], -np.inf, normal(x)), BOX, -6.6846),
        (lambda x: np.where(x[:, 1] > x[:, 0], np.finfo(float).min, normal(x)), BOX, -6.6846),
        (normal, [st.uniform(-1, 2)], -1.0749),
        (lambda x: math.log(4) + np.log(x[:, 0]) + np.log(x[:, 1]), UNIT_SQUARE, 0.0),
        (lambda x: normal(np.maximum(np.abs(x), 9)) - normal(np.full(2, 9)), BOX, -0.18647),
    ],
    ids=["disc", "-1e300", "-inf", "lowest float", "cut off", "unguarded logs", "flat top"],
)
def test_plateaus_and_edges(solve, assert_near, log_likelihood, prior, exact):
    assert_near(solve(log_likelihood, prior), exact)


def needle(x):
    return np.where((x < 0.01).all(axis=1), 0, -np.inf)


@pytest.mark.parametrize("zero", [-np.inf, -1e300, -1e10, -100])
def test_the_front_door_finds_a_tiny_region_of_support(assert_near, zero):
    result = sequince_ns.sample(
        lambda x: np.maximum(needle(x), zero), UNIT_SQUARE, seed=0, vectorized=True
    )
    assert_near(result, -9.2103, 0.02)


@pytest.mark.parametrize("zero", [-np.inf, -1e300, -1e10])
def test_no_finite_likelihood_is_an_error(solve, zero):
    with pytest.raises(DensityError, match="No draw had finite likelihood"):
        solve(lambda x: np.maximum(needle(1e4 * x), zero), UNIT_SQUARE)


def test_a_huge_offset_changes_nothing_else(solve, assert_near):
    plain, shifted = solve(normal, BOX), solve(lambda x: normal(x) - 1e9, BOX)
    assert_near(shifted, -1e9 + BOXED_NORMAL)
    assert shifted.posterior_samples()[1].sum() == pytest.approx(1, abs=1e-12)
    assert shifted.log_evidence_error == pytest.approx(plain.log_evidence_error, rel=0.1)


@pytest.mark.parametrize("periodic", [["t"], [0], ()])
def test_a_mode_across_the_ends_of_an_angle(assert_near, periodic):
    prior = {"t": st.uniform(0, 2 * math.pi)}
    result = sequince_ns.sample(
        lambda x: 50 * np.cos(x[:, 0]), prior, seed=0, vectorized=True, periodic=periodic
    )
    assert_near(result, 47.1276)
    samples, weights = result.posterior_samples()
    assert samples.min() >= 0
    assert samples.max() <= 2 * math.pi
    assert abs(weights @ (samples[:, 0] < math.pi) - 0.5) < 4 * 0.5 * math.sqrt(weights @ weights)


def test_nan_is_an_error_that_shows_the_point(solve):
    with pytest.raises(DensityError, match=r"returned nan at \[9\.\d+, -?\d"):
        solve(lambda x: np.where(x[:, 0] > 9, np.nan, normal(x)), BOX)


@pytest.mark.parametrize("of_one_point", [lambda x: -0.5 * np.sum(x**2), lambda x: -(x[0] ** 2)])
def test_a_per_point_likelihood_is_not_taken_for_a_batched_one(solve, of_one_point):
    with pytest.raises(DensityError, match="vectorized=False"):
        solve(of_one_point, BOX)


def test_default_arguments_are_left_alone(solve, assert_near):
    def log_likelihood(x, sigma=1.0):
        assert sigma == 1.0
        return normal(x / sigma)

    assert_near(solve(log_likelihood, BOX), BOXED_NORMAL)


def test_a_likelihood_that_holds_a_lock_resumes(tmp_path):
    class Locked:
        def __init__(self, allowed_calls):
            self.lock, self.allowed_calls = threading.Lock(), allowed_calls

        def __call__(self, x):
            with self.lock:
                self.allowed_calls -= 1
                if self.allowed_calls < 0:
                    raise KeyboardInterrupt
                return normal(x)

    options = {"seed": 0, "num_particles": 100}
    with pytest.raises(KeyboardInterrupt):
        sequince_ns.sample(Locked(1200), BOX, checkpoint=tmp_path, **options)
    expected = sequince_ns.sample(normal, BOX, **options)
    allowance = Locked(expected.num_likelihood_calls - 800)
    resumed = sequince_ns.sample(allowance, BOX, checkpoint=tmp_path, **options)
    assert resumed.summary() == expected.summary()


def test_five_particles_are_refused_before_any_call(solve):
    with pytest.raises(ArgumentError, match="at least 24"):
        solve(pytest.fail, BOX, size=5)
