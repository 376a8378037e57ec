"""The fitted proposals, and the coordinates that they are made in."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats as st

from sequince.model.priors import log_standard_normal
from sequince.model.transforms import IdentityTransform
from sequince_ns.proposal.coordinates import Straighten
from sequince_ns.proposal.fitting import fit_proposal
from sequince_ns.proposal.surrogate import Surrogate, fit_surrogate
from sequince_ns.proposal.warps import Warp, misfit

SIZE = 3000
EVENLY = np.full(SIZE, 1 / SIZE)


def fit(points, log_target, transform=None, start=None):
    transform = transform or IdentityTransform()
    return fit_proposal(transform, points, log_target, EVENLY, ess=SIZE, start=start, depth=5)


def bent(z):
    """A chain of parabolas, in an order that the columns do not show."""
    x = z * [0.1, 0.1, 1, 1]
    x[:, 0] += x[:, 2] ** 2
    x[:, 1] += 0.3 * x[:, 0] ** 2
    return x, 2 * math.log(0.1)


def funnel(z):
    x = z.copy()
    x[:, [0, 1, 3]] *= np.exp(z[:, [2]])
    return x + 5, 3 * z[:, 2].mean()


def skewed(z):
    x = np.expm1(0.3 * z) / 0.3
    return x, 0.3 * z.sum(axis=1).mean()


def long_tailed(z):
    return np.sinh(2 * z), np.log(2 * np.cosh(2 * z)).sum(axis=1).mean()


@pytest.mark.parametrize("shape", [bent, funnel, skewed, long_tailed])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e9])
def test_untangling_finds_most_of_what_there_is_to_gain(shape, unit):
    x, log_volume = shape(np.random.default_rng(0).standard_normal((SIZE, 4)))
    x, ideal = unit * x, log_volume + 4 * math.log(unit)
    bijection = Warp().fit(x, EVENLY)
    plain = misfit(IdentityTransform().fit(x, EVENLY), x, EVENLY)
    assert misfit(bijection, x, EVENLY) - ideal < 0.3 * (plain - ideal)

    mapped, log_volumes = bijection.forward(x[:20])
    back, log_volumes_back = bijection.inverse(mapped)
    assert back == pytest.approx(x[:20], abs=1e-9 * unit)
    assert log_volumes_back == pytest.approx(log_volumes)
    slopes = [
        (bijection.inverse(mapped + step)[0] - bijection.inverse(mapped - step)[0]) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    assert np.linalg.slogdet(np.stack(slopes, axis=1))[1] == pytest.approx(log_volumes, abs=1e-4)


@pytest.mark.parametrize("ndim", [1, 5, 30])
def test_an_ellipsoid_is_left_alone(ndim):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((SIZE, ndim)) @ rng.standard_normal((ndim, ndim))
    assert np.array_equal(Warp().fit(x, EVENLY).forward(x)[0], x)


@pytest.mark.parametrize("ndim", [3, 10])
def test_long_tails_from_a_shared_scale_are_left_alone(ndim):
    x = st.multivariate_t(np.zeros(ndim), df=6).rvs(SIZE, random_state=0)
    assert np.array_equal(Warp().fit(x, EVENLY).forward(x)[0], x)


@pytest.mark.parametrize("ndim", [1, 3, 12])
def test_the_proposals_density_is_that_of_its_draws(ndim):
    def log_target(x):
        return np.logaddexp(log_standard_normal(x), log_standard_normal(x - 3)) - math.log(2)

    rng = np.random.default_rng(0)
    points = rng.standard_normal((SIZE, ndim)) + 3 * rng.integers(2, size=(SIZE, 1))
    proposal, _ = fit(points, log_target(points))
    draws, log_masses = proposal.draw(40_000, rng)
    ratios = np.exp(log_masses + log_target(draws) - log_standard_normal(draws))
    assert abs(ratios.mean() - 1) < 4 * st.sem(ratios) < 0.02
    assert proposal.log_masses(draws) == pytest.approx(log_masses)


@pytest.mark.parametrize("is_compensated", [True, False])
def test_a_wrong_surrogate_leaves_the_weights_unbiased(is_compensated):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((SIZE, 3))
    proposal, _ = fit(points, log_standard_normal(points))
    draws, log_masses = replace(proposal, surrogate=Surrogate(lambda x: x[0], 0.0)).draw(
        40_000, rng
    )
    assert np.mean(draws[:, 0] < 0) < 0.3
    masses = np.exp(log_masses if is_compensated else proposal.log_masses(draws))
    below = np.append(masses * (draws[:, 0] < 0), np.zeros(40_000 - len(draws)))
    assert (abs(below.mean() - 0.5) < 4 * st.sem(below) < 0.03) == is_compensated


@pytest.mark.parametrize("unit", [1e-12, 1, 1e9])
def test_a_surrogate_tells_the_inside_of_an_ellipsoid_from_the_outside(unit):
    rng = np.random.default_rng(0)
    shape = rng.standard_normal((20, 20))
    known, new = (rng.standard_normal((size, 20)) for size in (1000, 4000))
    heights, new_heights = (-((z - 0.1) ** 2 @ np.linspace(0.5, 2, 20)) for z in (known, new))
    particles = unit * (known @ shape + 100)
    surrogate = fit_surrogate(
        IdentityTransform().fit(particles, None), particles, unit * heights, 500
    )
    is_doubted = surrogate.log_chances(unit * (new @ shape + 100).T) < 0
    is_inside = new_heights > np.median(heights)
    assert is_doubted[is_inside].mean() < 0.02
    assert is_doubted[~is_inside].mean() > 0.8


def test_components_come_and_go_with_the_modes():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((SIZE, 2))
    grid = 0.02 * noise + rng.integers(3, size=(SIZE, 2))
    proposal, clusters = fit(grid, log_standard_normal(noise))
    assert len(np.unique(proposal.mixture.means.round(), axis=0)) == 9
    for _ in range(len(proposal.mixture.weights)):
        proposal, clusters = fit(1 + noise, log_standard_normal(noise), start=clusters)
    assert len(proposal.mixture.weights) < 9
    assert len(fit(noise, log_standard_normal(noise))[0].mixture.weights) == 1


def test_a_few_far_points_get_draws_of_their_own():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((SIZE, 6))
    points = 0.1 * noise
    points[:4, 0] += 1
    draws, _ = fit(points, log_standard_normal(noise))[0].draw(2000, rng)
    assert np.mean(np.abs(draws[:, 0] - 1) < 0.3) > 0.02


def test_only_columns_clear_of_the_edges_are_straightened():
    z = np.random.default_rng(0).normal([0.5, 0], [0.3, 1], (500, 2))
    forward, inverse = Straighten((0, 1)).fit(z, np.full(500, 0.002))
    straight, log_volume = forward(z)
    assert np.corrcoef(straight[:, 0], st.norm.cdf(z[:, 0]))[0, 1] == pytest.approx(1)
    assert np.array_equal(straight[:, 1], z[:, 1])
    assert inverse(straight)[0] == pytest.approx(z)
    slopes = (inverse(straight + 1e-6)[0] - inverse(straight - 1e-6)[0]) / 2e-6
    assert np.log(slopes).sum(axis=1) == pytest.approx(log_volume, abs=1e-6)
    assert inverse(np.array([[9.0, 0.0]]))[1] == -math.inf


@pytest.mark.parametrize(("ndim", "is_straightened"), [(2, True), (8, False)])
def test_slack_allows_a_few_edges(ndim, is_straightened):
    z = np.random.default_rng(0).standard_normal((SIZE, ndim))
    straight, _ = Straighten(tuple(range(ndim)), slack=0.5).fit(z, EVENLY).forward(z)
    assert np.array_equal(straight, z) != is_straightened
