"""The moves that tune themselves: adaptive Crank-Nicolson, and Hamiltonian."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ensemble as en
from ensemble.engine.hamiltonian import Hamiltonian
from sequince import ArgumentError, DensityError, vectorize_jax

vectorized = en.BatchedLogDensity.from_vectorized
BOTH = en.MoveMixture([en.AdaptiveCrankNicolsonMove(), en.HamiltonianMove()], [1, 1])


class LogGammas:
    """A linear image of the logs of Gamma(3) variates: skewed, correlated, in units up to 10⁸."""

    def __init__(self, ndim):
        lags = abs(np.subtract.outer(range(ndim), range(ndim)))
        self.colour = np.linalg.cholesky(0.9**lags).T * np.logspace(-4, 4, ndim)
        self.whiten = np.linalg.inv(self.colour)

    def density(self, x):
        return (3 * (z := x @ self.whiten) - np.exp(z)).sum(axis=-1)

    def gradient(self, x):
        return (3 - np.exp(x @ self.whiten)) @ self.whiten.T

    def draw(self, size):
        return (
            np.log(np.random.default_rng(0).gamma(3, size=(size, len(self.colour)))) @ self.colour
        )

    def assert_sampled(self, positions):
        gammas = np.exp(positions @ self.whiten)
        assert_means([gammas.mean(axis=2), ((gammas - 3) ** 2).mean(axis=2)], [3, 3], 0.05)


def assert_means(series, exact, largest_error):
    values = np.stack(series, axis=-1)
    errors = values.std(axis=(0, 1)) * np.sqrt(en.autocorrelation_time(values) / series[0].size)
    assert (abs(values.mean(axis=(0, 1)) - exact) < 4 * errors).all(), "biased"
    assert errors.max() < largest_error


def chain_of(target, move, nwalkers, nsweeps):
    gradient = None if isinstance(move, en.AdaptiveCrankNicolsonMove) else target.gradient
    density = vectorized(target.density)
    state = en.initialize(0, density, target.draw(nwalkers), move=move, gradient=gradient)
    return en.sample(state, nsweeps).positions


@pytest.mark.parametrize(
    ("move", "nsweeps"), [(BOTH.moves[0], 2000), (BOTH.moves[1], 400), (BOTH, 700)]
)
@pytest.mark.parametrize(("ndim", "nwalkers"), [(5, 21), (20, 41)])
def test_the_target_is_kept_while_a_move_adapts(move, nsweeps, ndim, nwalkers):
    target = LogGammas(ndim)
    target.assert_sampled(chain_of(target, move, nwalkers, nsweeps))


def test_the_same_check_rejects_half_the_kinetic_energy(monkeypatch):
    def halved(*arguments, leapfrog=Hamiltonian._leapfrog):
        ends, terms, errors = leapfrog(*arguments)
        return ends, terms / 2, errors

    monkeypatch.setattr(Hamiltonian, "_leapfrog", halved)
    target = LogGammas(5)
    with pytest.raises(AssertionError, match="biased"):
        target.assert_sampled(chain_of(target, en.HamiltonianMove(), 21, 400))


def test_the_history_makes_draws_nearly_independent_with_two_walkers_a_dimension(normal):
    start = np.random.default_rng(0).normal(size=(60, 30))
    result = en.run(normal, start, 1500, seed=0, vectorized=True)
    # DE's is about 3.3 d.
    assert result.autocorrelation_time.mean() < 15
    assert_means([result.logdensities[750:]], [-15], 0.1)


def test_with_a_good_fit_a_trajectory_takes_long_steps(normal):
    start = np.random.default_rng(0).normal(size=(60, 30))
    result = en.run(normal, start, 500, seed=0, vectorized=True, gradient=np.negative)
    # Plain leapfrog's error in the energy has variance d h⁴ / 32, which holds its step near 0.8.
    assert result.state.proposers[-1].learned["step"] > 1.1
    assert_means([result.logdensities[100:]], [-15], 0.1)


def test_trajectories_respect_a_boundary_and_a_period():
    def density(x):
        assert 0 <= x[1] < 2 * np.pi
        return 2 * np.cos(x[1]) - x[0] if x[0] > 0 else -np.inf

    def gradient(x):
        assert x[0] > 0
        return [-1, -2 * np.sin(x[1])]

    start = np.random.default_rng(0).uniform(0, 1, (16, 2))
    options = {"move": en.HamiltonianMove(), "periodic": {1: (0, 2 * np.pi)}}
    chain = en.sample(en.initialize(0, density, start, gradient=gradient, **options), 500)
    # The second is I₁(2) / I₀(2).
    assert_means([chain.positions[50:, :, 0], np.cos(chain.positions[50:, :, 1])], [1, 0.6978], 0.1)


def test_trajectories_are_affine_equivariant(start, normal):
    matrix = LogGammas(3).colour
    inverse, move = np.linalg.inv(matrix), en.HamiltonianMove()
    plain = en.initialize(0, normal, start, move=move, gradient=np.negative)
    options = {"move": move, "gradient": lambda y: -y @ inverse @ inverse.T}
    mapped = en.initialize(0, lambda y: normal(y @ inverse), start @ matrix, **options)
    first, second = en.sample(plain, 10), en.sample(mapped, 10)
    np.testing.assert_allclose(second.positions @ inverse, first.positions, atol=1e-7)


def test_executors_storage_order_and_saving_leave_the_chain_alone(start, normal, tmp_path):
    def begin(order=slice(None), executor=None):
        options = {"move": BOTH, "gradient": np.negative, "walker_ids": np.arange(21)[order]}
        return en.initialize(0, vectorized(normal), start[order], executor=executor, **options)

    expected, shuffle = en.sample(begin(), 60).positions, np.random.default_rng(0).permutation(21)
    with ThreadPoolExecutor(2) as pool:
        for executor, nsweeps in (en.KernelExecutor(), 60), (en.PoolExecutor(pool), 5):
            found = en.sample(begin(shuffle, executor), nsweeps).positions
            np.testing.assert_array_equal(found, expected[:nsweeps, shuffle])
    en.save(state := en.step(begin(), 25), tmp_path)
    for resumed in copy.deepcopy(state), en.load(tmp_path, normal, gradient=np.negative):
        np.testing.assert_array_equal(en.sample(resumed, 35).positions, expected[25:])
    with pytest.raises(ArgumentError, match="needs gradient="):
        en.load(tmp_path, normal)


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
def test_run_takes_a_gradient_from_the_user_or_from_jax_and_resumes(normal, tmp_path):
    pytest.importorskip("jax")
    start = np.random.default_rng(0).normal(size=(20, 10))
    for name, density, gradient in (
        ("own", normal, np.negative),
        ("jax", vectorize_jax(normal), None),
    ):
        options = {"seed": 0, "gradient": gradient, "vectorized": True}
        whole = en.run(density, start, 40, **options)
        assert isinstance(whole.state.mixture.moves[-1], en.HamiltonianMove)
        en.run(density, start, 15, checkpoint=tmp_path / name, **options)
        resumed = en.run(density, start, 40, checkpoint=tmp_path / name, **options)
        np.testing.assert_array_equal(resumed.positions, whole.positions)


def test_what_cannot_work_is_refused(start, normal):
    with pytest.raises(DensityError, match="not the gradient of logdensity"):
        en.run(normal, start, 10, seed=0, gradient=lambda x: x)
    with pytest.raises(ArgumentError, match="Only HamiltonianMove uses gradient"):
        en.initialize(0, normal, start, gradient=np.negative)
    with pytest.raises(ArgumentError, match="no periodic"):
        en.initialize(0, normal, start, move=BOTH.moves[0], periodic={0: (-9, 9)})
