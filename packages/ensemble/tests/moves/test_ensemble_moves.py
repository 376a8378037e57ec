import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import ensemble as en
from ensemble.engine.kernels import proposals
from sequince import ArgumentError
from sequince.testing import KnownTarget, assert_invariant


def sweeps_of(move, target, dtype=float, nsweeps=6):
    def apply(points, seed):
        density = en.BatchedLogDensity.from_vectorized(target.log_density)
        state = en.initialize(seed, density, points.astype(dtype), move=move)
        return en.current_state(en.step(state, nsweeps)).positions

    return apply


# Each precision compiles a sweep of its own.
@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.slow), np.float64])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("ndim", [1, 5, 20])
def test_invariance(move, ndim, skewed, dtype):
    target = KnownTarget(ndim, skewed)
    assert_invariant(sweeps_of(move, target, dtype, 20 if ndim == 20 else 6), target, size=200)


@pytest.mark.parametrize("scale", [0.1, 100])
def test_variance_is_kept_in_any_units(move, scale):
    target = KnownTarget(5, scale=scale, correlation=0)
    assert_invariant(sweeps_of(move, target), target, size=200)


@pytest.mark.slow
@pytest.mark.parametrize("nwalkers", [9, 14])
def test_invariance_of_small_ensembles(move, nwalkers):
    # A walker that leaks into its own complement shows only when walkers are few.
    target = KnownTarget(2, skewed=True)
    assert_invariant(sweeps_of(move, target, nsweeps=60), target, size=nwalkers, replicates=500)


class NumPySnooker(en.CustomMove):
    def __init__(self, share):
        self.share = share

    def propose(self, rng, walkers, others):
        reference, first, second = (
            rng.choice(part, len(walkers)) for part in np.array_split(others, 3)
        )
        offset = walkers - reference
        growth = 1.7 * (offset * (first - second)).sum(axis=1) / (offset**2).sum(axis=1)
        terms = (walkers.shape[1] - 1) * np.log(np.abs(1 + growth))
        return walkers + growth[:, None] * offset, self.share * terms


def test_the_harness_rejects_half_the_hastings_term():
    target = KnownTarget(5, correlation=0)
    assert_invariant(sweeps_of(NumPySnooker(1), target), target, size=200)
    with pytest.raises(AssertionError, match="not invariant"):
        assert_invariant(sweeps_of(NumPySnooker(0.5), target), target, size=200)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_snooker_known_answer(unit):
    x, y, reference, first, second = np.array([[2, 0], [0, 0], [0, 0], [3, 6], [2, 1]]) * float(
        unit
    )
    assert proposals.snooker(x, y, reference, first, second, 1.7) == pytest.approx(np.log(1.85))
    np.testing.assert_allclose(y / unit, [3.7, 0])


@pytest.mark.parametrize("move", [en.StretchMove(), en.DEMove()])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), ndim=st.integers(1, 6))
def test_affine_equivariance(move, seed, ndim):
    rng = np.random.default_rng(seed)
    target = KnownTarget(ndim, skewed=True)
    matrix = np.linalg.qr(rng.normal(size=(ndim, ndim)))[0] * rng.uniform(0.1, 10, ndim)
    inverse, shift, start = np.linalg.inv(matrix), rng.normal(size=ndim), target.draw(15, seed)
    plain = en.sample(en.initialize(seed, target.log_density, start, move=move), 20)
    mapped = en.initialize(
        seed, lambda y: target.log_density((y - shift) @ inverse), start @ matrix + shift, move=move
    )
    chain = en.sample(mapped, 20)
    np.testing.assert_array_equal(chain.accepted, plain.accepted)
    np.testing.assert_allclose(chain.positions, plain.positions @ matrix + shift, atol=1e-8)


def first_group(move, start):
    """The first group's walkers, its complement, and the state after one sweep on a flat target."""
    batches = []

    def batch(values, positions):
        batches.append(positions.copy())
        values[:] = 0

    state = en.initialize(3, en.BatchedLogDensity(lambda x: 0, batch), start, move=move)
    now = en.snapshot(en.step(state))
    inside = np.isin(now.candidates[:, 0], batches[0][:, 0])
    return inside, start[~inside], now


@pytest.mark.parametrize("shrinkage", [0, 0.5, 1, None])
def test_gaussian_fit_and_hastings_term_match_scipy(shrinkage):
    start = KnownTarget(3).draw(601, 0) + 1e6
    inside, others, now = first_group(en.GaussianReplacementMove(shrinkage=shrinkage), start)
    covariance = np.cov(others.T)
    if shrinkage is None:
        covariance *= 1 + 3 / len(others)
    else:
        covariance += shrinkage * (np.trace(covariance) / 3 * np.eye(3) - covariance)
    fit = scipy.stats.multivariate_normal(others.mean(axis=0), covariance)
    expected = np.minimum(fit.pdf(start) / fit.pdf(now.candidates), 1)
    np.testing.assert_allclose(now.acceptance_probabilities[inside], expected[inside], rtol=1e-6)


def test_crank_nicolson_hastings_term_is_a_ratio_of_student_densities():
    start = KnownTarget(3).draw(41, 0)
    inside, others, now = first_group(en.CrankNicolsonMove(degrees_of_freedom=3), start)
    fit = scipy.stats.multivariate_t(others.mean(axis=0), np.cov(others.T), df=3)
    expected = np.minimum(fit.pdf(start) / fit.pdf(now.candidates), 1)
    np.testing.assert_allclose(now.acceptance_probabilities[inside], expected[inside])


@pytest.mark.parametrize("gamma0", [None, 0.3])
def test_de_adds_a_difference_of_two_distinct_companions(start, gamma0):
    inside, others, now = first_group(en.DEMove(gamma0=gamma0, sigma=0), start)
    differences = (others[:, None] - others)[~np.eye(len(others), dtype=bool)]
    for jump in (now.candidates - start)[inside] / (gamma0 or 2.38 / 6**0.5):
        assert np.abs(differences - jump).sum(axis=1).min() < 1e-12


def test_stretch_factor_has_its_distribution():
    start = np.random.default_rng(0).normal(size=(1000, 2))
    inside, others, now = first_group(en.StretchMove(scale=3), start)
    factors = []
    for x, y in zip(start[inside], now.candidates[inside], strict=True):
        ratios = (y - others) / (x - others)
        factors.append(ratios[np.abs(np.diff(ratios)).argmin(), 0])
    assert scipy.stats.kstest((np.sqrt(3 * np.array(factors)) - 1) / 2, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("executor", [en.SerialExecutor(), en.KernelExecutor()])
@pytest.mark.parametrize(
    "move", [en.DESnookerMove(), en.GaussianReplacementMove(), en.CrankNicolsonMove()]
)
def test_degenerate_proposals_are_rejected_without_a_call(start, move, executor):
    density = en.BatchedLogDensity(lambda x: 0.0, lambda *_: pytest.fail("called"))
    state = en.initialize(0, density, start, move=move, executor=executor)
    now = en.current_state(en.step(en.synchronize(state, np.ones_like(start), np.zeros(21)), 3))
    assert (now.positions == 1).all()
    assert (now.candidates == 1).all()
    assert not now.acceptance_probabilities.any()
    assert (now.candidate_logdensities == 0).all()


@pytest.mark.parametrize("executor", [en.SerialExecutor(), en.KernelExecutor()])
def test_a_finite_candidate_has_its_own_density(start, normal, executor):
    class Irreversible(en.CustomMove):
        def propose(self, rng, walkers, others):
            return walkers + 1, np.where(walkers[:, 0] > 1, -np.inf, 0)

    copies, density = start[np.arange(21) % 3], en.BatchedLogDensity.from_vectorized(normal)
    for move in en.DESnookerMove(), Irreversible():
        state = en.initialize(0, density, start, move=move, executor=executor)
        now = en.snapshot(en.step(en.synchronize(state, copies, normal(copies))))
        assert 0 < (now.acceptance_probabilities == 0).sum() < 21
        np.testing.assert_array_equal(now.candidate_logdensities, normal(now.candidates))


def test_a_singular_fit_rejects_the_group(start, normal):
    state = en.initialize(0, normal, start, move=en.GaussianReplacementMove(shrinkage=0))
    start[:, 2] = start[:, 0]
    assert not en.sample(en.synchronize(state, start, normal(start)), 20).accepted.any()


def test_overflowing_proposals_never_reach_the_density(start):
    def density(x):
        assert np.isfinite(x).all()
        return 0.0

    state = en.initialize(0, density, start * 5e307, move=en.DEMove(gamma0=2))
    chain = en.sample(state, 5)
    assert np.isfinite(chain.positions).all()
    assert 0 < chain.accepted.mean() < 1


def test_the_hastings_term_survives_a_huge_offset(start):
    chains = [en.sample(en.initialize(0, lambda x, c=c: c, start), 5) for c in (0.0, -1e18)]
    np.testing.assert_array_equal(chains[0].positions, chains[1].positions)


def test_mixture_schedules(start, normal):
    moves = [en.StretchMove(), en.DESnookerMove(), en.DEMove(), en.DESnookerMove()]

    def indices(weights, nsweeps, **options):
        mixture = en.MoveMixture(moves, weights, **options)
        return en.sample(en.initialize(0, normal, start, move=mixture), nsweeps).move_indices

    assert indices([2.0, 0, 1, 0], 7, schedule="cycle").tolist() == [0, 0, 2, 0, 0, 2, 0]
    drawn = indices([3, 0, 1, 0], 1000)
    assert set(drawn) == {0, 2}
    assert scipy.stats.binomtest((drawn == 0).sum(), 1000, 0.75).pvalue > 1e-3
    for weights in [0.75, 0, 0.25, 0], [1.5e308, 0, 0.5e308, 0]:
        np.testing.assert_array_equal(indices(weights, 50), drawn[:50])


@pytest.mark.parametrize(
    ("move", "ndim", "needed"),
    [
        (en.StretchMove(), 1, 2),
        (en.StretchMove(), 4, 8),
        (en.DEMove(), 1, 4),
        (en.DESnookerMove(), 1, 4),
        (en.DESnookerMove(), 3, 6),
        (en.GaussianReplacementMove(), 3, 6),
        (en.GaussianReplacementMove(shrinkage=0), 3, 8),
        (en.CrankNicolsonMove(), 3, 8),
        (en.MoveMixture([en.StretchMove(), en.DEMove()], [1, 1]), 1, 4),
    ],
)
def test_least_number_of_walkers(normal, move, ndim, needed):
    start = np.random.default_rng(0).normal(size=(needed, ndim))
    assert en.sample(en.initialize(0, normal, start, move=move), 200).accepted.any(axis=0).all()
    with pytest.raises(ArgumentError, match=f"at least {needed} walkers|rank 0"):
        en.initialize(0, normal, start[1:], move=move)


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (en.StretchMove, "scale", [1, 0.5]),
        (en.DEMove, "gamma0", [0, -1]),
        (en.DEMove, "sigma", [-1e-9]),
        (en.DESnookerMove, "scale", [0]),
        (en.GaussianReplacementMove, "shrinkage", [-0.1, 1.1]),
        (en.CrankNicolsonMove, "step", [0, 1.1]),
        (en.CrankNicolsonMove, "degrees_of_freedom", [0.5]),
        (en.CrankNicolsonMove, "num_groups", [1, 2.5]),
    ],
)
def test_bad_settings(kind, name, values):
    for value in [*values, np.nan, np.inf, "2"]:
        with pytest.raises(ArgumentError, match=name):
            kind(**{name: value})


@pytest.mark.parametrize(
    ("weights", "schedule"),
    [
        *((weights, "random") for weights in ([1], [0, 0], [-1, 2], [np.inf, 1], [np.nan, 1])),
        ([0.5, 1], "cycle"),
        ([1, 1], "adaptive"),
    ],
)
def test_bad_mixtures(weights, schedule):
    with pytest.raises(ArgumentError, match=r"weight|schedule"):
        en.MoveMixture([en.StretchMove(), en.DEMove()], weights, schedule=schedule)


@pytest.mark.parametrize("result", [lambda x: x, lambda x: (x[0], 0), lambda x: (x, [0, 0])])
def test_a_custom_move_that_returns_the_wrong_thing(start, normal, result):
    class Wrong(en.CustomMove):
        def propose(self, rng, walkers, others):
            return result(walkers)

    with pytest.raises(ArgumentError, match=r"Wrong\.propose must return"):
        en.step(en.initialize(0, normal, start, move=Wrong()))
