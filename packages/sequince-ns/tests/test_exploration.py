"""Exploring in few calls, and finding again the modes that this loses."""

import math

import numpy as np
import pytest
import scipy.stats as st

from sequince import Prior, read_checkpoint
from sequince.model.priors import log_standard_normal
from sequince.smc.targets import Posterior
from sequince_ns import exploration, sample
from sequince_ns.ground import Ground
from sequince_ns.proposal.coordinates import proposal_coordinates
from sequince_ns.search import replenishing

CUBE = [st.uniform()] * 3


def one_peak(x):
    return -0.5 * ((x - 0.3) ** 2).sum(axis=1) / 0.03**2 - 3 * math.log(0.03 * math.tau**0.5)


def two_peaks(x):
    """The second has the same mass, in a thousandth of the volume."""
    return np.logaddexp(one_peak(x), one_peak(0.3 + 10 * (x - 0.8)) + math.log(1000))


def test_a_level_costs_about_one_call_for_each_particle():
    result = sample(one_peak, CUBE, seed=0, vectorized=True, num_particles=400)
    assert result.smc_result.num_likelihood_calls < 400 * (8 + len(result.levels()))


@pytest.mark.parametrize("with_chains", [False, True])
def test_the_shells_are_unbiased_by_draws_and_by_chains(monkeypatch, with_chains):
    if with_chains:
        monkeypatch.setattr(replenishing, "_ENOUGH", 1e3)
        monkeypatch.setattr(replenishing, "_WORST_EFFICIENCY", 2)
    options = {"vectorized": True, "num_particles": 200, "max_refinement_calls": 2000}
    results = [sample(one_peak, CUBE, seed=seed, **options) for seed in range(12)]
    assert all(bool(r.smc_result.history("num_sweeps")) == with_chains for r in results)
    errors = [result.shell_log_evidence for result in results]
    assert abs(np.mean(errors)) < 4 * st.sem(errors) < 0.3
    assert all(result.mixed for result in results)


def test_a_level_at_which_no_draw_is_kept_falls_back_on_chains(monkeypatch, assert_near):
    monkeypatch.setattr(replenishing, "_thinned_draws", lambda *_: (np.empty((0, 3)), np.empty(0)))
    result = sample(one_peak, CUBE, seed=0, vectorized=True, num_particles=200)
    assert result.smc_result.history("num_sweeps")
    assert_near(result, 0, 0.011)


def test_draws_that_slight_the_outskirts_are_caught(monkeypatch, tmp_path, assert_near):
    draws = replenishing._thinned_draws

    def inner_half(proposal, log_floor, count, key):
        particles, log_weights = draws(proposal, log_floor, 2 * count, key)
        rows = np.argsort(np.linalg.norm(particles - particles.mean(axis=0), axis=1))[:count]
        return particles[rows], log_weights[rows]

    monkeypatch.setattr(replenishing, "_thinned_draws", inner_half)
    result = sample(one_peak, CUBE, seed=0, vectorized=True, num_particles=200, checkpoint=tmp_path)
    first = read_checkpoint(tmp_path).as_nested_sampling_result()
    assert first.insertion_score > 4.5
    assert not first.mixed
    assert result.mixed
    assert_near(result, 0, 0.011)


def test_a_mode_that_the_shells_lost_is_scouted(assert_near):
    results = [sample(two_peaks, CUBE, seed=seed, vectorized=True) for seed in range(4)]
    for result in results:
        assert_near(result, math.log(2), 0.011)
        samples, weights = result.posterior_samples()
        assert weights @ (samples[:, 0] > 0.6) == pytest.approx(0.5, abs=4 * 0.5 / 4000**0.5)
    assert any(result.levels()[-1].particles.max() < 0.6 for result in results)


def test_a_mode_that_never_stands_apart_is_found_as_a_bump(monkeypatch, assert_near):
    def near_peaks(x):
        broad, narrow = (
            st.norm.logpdf(x, [first] + [0.5] * 9, sd).sum(axis=1)
            for first, sd in ((0.3, 0.02), (0.7, 0.012))
        )
        return np.logaddexp(broad, narrow)

    monkeypatch.setattr(Ground, "outposts", lambda *_: [])
    results = [sample(near_peaks, [st.uniform()] * 10, seed=s, vectorized=True) for s in range(4)]
    for result in results:
        assert_near(result, math.log(2), 0.011)
    assert any(result.levels()[-1].particles[:, 0].max() < 0.5 for result in results)


def test_a_scout_finds_nothing_just_beyond_an_edge():
    positions = np.array([[1e-20, 0.5, 0.5], [-1e-20, 0.5, 0.5], [0.5, 1 + 1e-10, 0.5]])
    bijection = proposal_coordinates(Prior(CUBE), ()).for_scouting.fit(positions, None)
    ground = Ground(None, None, bijection, Posterior(log_standard_normal, one_peak), None)
    assert np.isfinite(ground.evaluate(positions)[1]).tolist() == [True, False, False]


def test_more_particles_than_the_limit_on_initial_draws(monkeypatch, assert_near):
    monkeypatch.setattr(exploration, "_MOST_INITIAL_DRAWS", 300)
    result = sample(one_peak, CUBE, seed=0, vectorized=True, num_particles=300, precision=None)
    assert_near(result, 0, 0.3)


def test_a_run_interrupted_at_any_stage_resumes_to_the_same_bits(tmp_path):
    options = {"seed": 0, "vectorized": True, "num_particles": 300}
    expected = sample(two_peaks, CUBE, **options)
    explored = expected.smc_result.num_likelihood_calls
    scouted = expected.num_likelihood_calls - explored - expected.refinement.num_likelihood_calls
    for folder, allowance in (("", explored - 1000), ("scouting", explored + scouted - 1)):
        path = tmp_path / f"in-{folder}"

        def fragile(x):
            nonlocal allowance
            if (allowance := allowance - len(x)) < 0:
                raise KeyboardInterrupt
            return two_peaks(x)

        with pytest.raises(KeyboardInterrupt):
            sample(fragile, CUBE, checkpoint=path, **options)
        assert not read_checkpoint(path / folder).complete
        resumed = sample(two_peaks, CUBE, checkpoint=path, **options)
        assert resumed.summary() == expected.summary()
        np.testing.assert_equal(resumed.posterior_samples(), expected.posterior_samples())


@pytest.mark.parametrize("ndim", [1, 2, 5])
def test_the_fewest_particles_allowed(assert_near, ndim):
    result = sample(
        lambda x: st.norm.logpdf(x, 0.5, 0.05).sum(axis=1),
        [st.uniform()] * ndim,
        seed=0,
        vectorized=True,
        num_particles=8 * (ndim + 1),
    )
    assert_near(result, 0, 0.011)
