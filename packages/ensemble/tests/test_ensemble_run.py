import time

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import ensemble as en
import sequince
from sequince import ArgumentError, DensityError, ReliabilityWarning
from sequince.testing import KnownTarget

short_runs = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")


def assert_mean(estimates, exact, precision):
    errors = scipy.stats.sem(estimates)
    assert (np.abs(np.mean(estimates, axis=0) - exact) < 4 * errors).all()
    assert (4 * errors < precision).all()


def ball(seed, nwalkers, centre, radius=1e-8):
    return centre + radius * np.random.default_rng(seed).normal(size=(nwalkers, len(centre)))


def test_coordinates_on_wildly_different_scales(normal):
    scales, moments = np.array([1e-15, 1, 1e9]), []
    for seed in range(16):
        start = ball(seed, 24, np.zeros(3), scales)
        result = en.run(lambda x: normal(x / scales), start, 600, seed=seed, vectorized=True)
        moments.append(((result.samples() / scales) ** 2).mean(axis=0))
    assert_mean(moments, 1, 0.05)


def test_half_normal_with_walkers_that_start_outside():
    def density(x):
        return np.where(x[:, 0] > 0, -0.5 * x[:, 0] ** 2, -np.inf)

    results = [
        en.run(density, ball(s, 16, [0], 1), 800, seed=s, vectorized=True) for s in range(16)
    ]
    assert all(result.accepted[-100:].any(axis=0).all() for result in results)
    assert all(result.samples().min() > 0 for result in results)
    assert_mean([result.samples().mean() for result in results], 0.7979, 0.02)


@pytest.mark.parametrize("outside", [-np.inf, -1e300])
def test_walkers_far_outside_a_box_are_brought_in(outside):
    def density(x):
        return np.where((np.abs(x) < 1).all(axis=1), 0, outside), 2 * x

    moments = []
    for seed in range(12):
        start = ball(seed, 25, np.zeros(4), 100)
        start[3] = 0.9
        result = en.run(density, start, 2500, seed=seed, vectorized=True, blobs=True)
        assert np.abs(result.positions).max() < 1
        np.testing.assert_array_equal(result.blobs, 2 * result.positions)
        moments.append(np.mean(result.samples() ** 2))
    assert_mean(moments, 1 / 3, 0.01)


@pytest.mark.parametrize("move", [None, en.StretchMove()])
@pytest.mark.parametrize("outside", [-np.inf, -1e300])
def test_a_start_wholly_outside_the_support_is_refused(start, normal, tmp_path, outside, move):
    calls, options = [], {"seed": 0, "move": move, "checkpoint": tmp_path}
    with pytest.raises(DensityError, match="at all 21 walkers"):
        en.run(lambda x: calls.append(time.sleep(1e-3)) or outside, start, 1000, **options)
    assert len(calls) == 21
    with pytest.warns(ReliabilityWarning, match="too short"):
        en.run(normal, start, 5, **options)


@short_runs
def test_the_result_has_what_every_result_has(start, normal, tmp_path):
    result = en.run(normal, start, 60, seed=np.random.default_rng(0), names=["a", "b", "c"])
    assert result.warnings == result.problems == en.diagnose(result).warnings != ()
    assert result.draws(7).shape == (7, 3)
    assert not np.array_equal(result.draws(7), result.draws(7))
    result.save(tmp_path / "result.h5")
    loaded = sequince.load(tmp_path / "result.h5")
    assert (loaded.names, loaded.warnings) == (result.names, result.warnings)
    assert (loaded.summary(), loaded.state) == (result.summary(), None)
    np.testing.assert_array_equal(loaded.samples(discard=0), result.samples(discard=0))
    np.testing.assert_array_equal(loaded["b"], result["b"])
    chain = en.sample(result.state, 10)
    assert chain.names == ("x0", "x1", "x2")
    assert "too short" in chain.warnings[0]


def test_a_warning_points_at_the_caller(start, normal):
    with pytest.warns(ReliabilityWarning) as caught:
        en.run(normal, start, 5, seed=0)
    assert caught[0].filename == __file__


def test_a_nan_met_on_the_way_in_is_an_error(start):
    start[0] = 1000
    with pytest.raises(DensityError, match="nan for walker 0"):
        en.run(lambda x: 0 if x[0] < 10 else np.nan if x[0] < 999 else -np.inf, start, 9, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nwalkers", "centre"),
    [(48, [4.0] * 10), (32, [30, -30] * 5), (64, [30, -30] * 5), (64, [3000, -3000] * 5)],
)
def test_recovery_from_a_tiny_ball_off_the_mode(nwalkers, centre):
    target, moments = KnownTarget(10, correlation=0.95), []
    whiten = np.linalg.inv(target.mixing).T
    for seed in range(10):
        start = ball(seed, nwalkers, centre)
        result = en.run(
            lambda x: -0.5 * ((x @ whiten) ** 2).sum(1), start, 3000, seed=seed, vectorized=True
        )
        assert 0 < result.burn_in < 1500
        assert (result.move_indices[1500:] == 0).mean() > 0.6
        moments.append(np.mean((result.samples() @ whiten) ** 2))
    assert_mean(moments, 1, 0.03)


def test_a_fit_with_unknown_noise_leaves_no_walker_behind():
    # From a poor guess the walkers first raise the noise, and then must all come down a funnel.
    design = np.c_[np.linspace(0, 10, 50), np.ones(50)]
    data = design @ [3, 1000] + np.random.default_rng(0).normal(0, 0.1, 50)
    best, (residual,), *_ = np.linalg.lstsq(design, data, rcond=None)

    def density(x):
        squares = ((x[:, :2] @ design.T - data) ** 2).sum(axis=1)
        return -0.5 * squares * np.exp(-2 * x[:, 2]) - 50 * x[:, 2]

    moments = []
    for seed in range(12):
        result = en.run(density, ball(seed, 32, [1, 1, 0]), 1500, seed=seed, vectorized=True)
        moments.append([result["x0"].mean(), result["x1"].mean(), np.exp(2 * result["x2"]).mean()])
    assert_mean(moments, [*best, residual / 46], [1e-3, 1e-3, 1e-4])


@short_runs
def test_a_wide_mode_of_low_density_keeps_its_walkers(normal):
    def density(x):
        return np.logaddexp(normal(x / 1e-4) + 5 * np.log(1e4), normal(x - 50))

    start = np.r_[ball(0, 40, [0] * 5, 1e-4), ball(1, 24, [50] * 5, 1)]
    result = en.run(density, start, 300, seed=0, vectorized=True)
    assert (result.positions[-1, :, 0] > 25).sum() == 24


@pytest.mark.slow
@short_runs
@pytest.mark.parametrize("name", ["banana", "heavy tails"])
def test_curved_and_heavy_tailed_targets(normal, name):
    def straighten(x):
        return np.c_[x[:, 0] / 10, x[:, 1] + 0.03 * (x[:, 0] ** 2 - 100)]

    density, inner, exact = {
        "banana": (lambda x: normal(straighten(x)), straighten, scipy.stats.norm),
        "heavy tails": (lambda x: -2 * np.log1p(x * x / 3).sum(1), np.asarray, scipy.stats.t(3)),
    }[name]
    tails = []
    for seed in range(12):
        result = en.run(density, ball(seed, 32, [1, 1]), 3000, seed=seed, vectorized=True)
        tails.append((np.abs(inner(result.samples())) > exact.isf(0.05)).mean(axis=0))
    assert_mean(tails, 0.1, 0.025)


@short_runs
@pytest.mark.parametrize("ndim", [1, 2, 3, 8, 40])
def test_the_default_move_needs_only_twice_as_many_walkers_as_dimensions(normal, ndim):
    start = ball(0, max(2 * ndim, 4), np.zeros(ndim), 1)
    assert (en.run(normal, start, 200, seed=0, vectorized=True).acceptance_rates > 0.05).all()


@short_runs
@pytest.mark.parametrize("thin", [1, 3, 50])
def test_from_a_good_start_run_is_sample_with_the_default_move(start, normal, assert_same, thin):
    state = en.initialize(4, normal, start, move=en.default_move(21, 3))
    result = en.run(normal, start, 203, seed=4, thin=thin)
    assert_same(result, en.sample(state, 203, thin=thin))
    assert_same(en.snapshot(result.state), en.snapshot(state))


def test_names_and_summary(start, normal):
    frame = pd.DataFrame(start, columns=["mass", "1e3", 7])
    result = en.run(normal, frame, 600, seed=0, vectorized=True)
    assert result.names == ("mass", "1e3", "7")
    np.testing.assert_array_equal(result["1e3"], result.samples()[:, 1])
    assert result.samples(discard=100).shape == (500 * 21, 3)
    assert [line.split()[0] for line in result.summary().splitlines()[2:5]] == list(result.names)
    with pytest.raises(ArgumentError, match="below the 600 recorded sweeps"):
        result.samples(discard=600)
    for names in ["a", "b"], ["a", "b", "a"], "abc":
        with pytest.raises(ArgumentError, match="3 distinct names"):
            en.run(normal, start, 10, seed=0, names=names)


def test_the_effective_sample_size_predicts_the_error_of_the_mean(normal):
    scores = []
    for seed in range(40):
        result = en.run(normal, ball(seed, 16, np.zeros(3), 1), 800, seed=seed, vectorized=True)
        scores.extend(result.samples().mean(axis=0) ** 2 * result.effective_sample_size)
    assert_mean(scores, 1, 0.7)


@pytest.mark.parametrize("nsweeps", [1, 2, 9, 100])
def test_a_short_run_warns(start, normal, nsweeps):
    with pytest.warns(ReliabilityWarning, match="too short"):
        result = en.run(normal, start, nsweeps, seed=0, move=en.StretchMove())
    assert "too short" in result.summary()


def test_a_run_that_is_still_on_its_way_warns():
    target = KnownTarget(10, correlation=0.95)
    start = ball(0, 64, 30 * (-1.0) ** np.arange(10))
    with pytest.warns(ReliabilityWarning, match="too short"):
        result = en.run(target.log_density, start, 150, seed=0, vectorized=True)
    # It ended on DE alone, and the state goes on with the whole mixture.
    assert set(result.move_indices[-25:]) == {1}
    assert set(en.sample(result.state, 100).move_indices) == {0, 1, 2}


@pytest.mark.parametrize("nsweeps", [1500, 8000])
def test_an_improper_density_is_reported(start, nsweeps):
    with pytest.warns(ReliabilityWarning) as caught:
        result = en.run(lambda x: -(x[:, 0] ** 2), start, nsweeps, seed=0, vectorized=True)
    assert all(warning.category is ReliabilityWarning for warning in caught)
    assert "[1, 2]. The density may be improper" in result.problems[0]
    assert not result.effective_sample_size[1:].any()


@pytest.mark.parametrize(
    ("dtype", "centre", "scale"),
    [pytest.param(np.float32, 1e4, 0.1, marks=pytest.mark.slow), (float, 2459000.5, 1e-4)],
)
def test_a_narrow_density_far_from_zero_keeps_its_digits(start, normal, dtype, centre, scale):
    initial = (centre + scale * start).astype(dtype)
    result = en.run(lambda x: normal((x - centre) / scale), initial, 3000, seed=0, vectorized=True)
    printed = [float(line.split()[1]) for line in result.summary().splitlines()[2:5]]
    errors = scale / np.sqrt(result.effective_sample_size)
    assert (np.abs(result.samples().mean(axis=0) - centre) < 4 * errors).all()
    np.testing.assert_allclose(printed, result.samples().mean(axis=0), 0, scale / 100)
    assert result.positions.dtype == dtype


@pytest.mark.parametrize(("nwalkers", "ndim"), [(120, 60), (300, 60)])
def test_in_many_dimensions_the_fitted_move_goes_farther_than_de(normal, nwalkers, ndim):
    start, density = ball(0, nwalkers, [0] * ndim, 1), en.BatchedLogDensity.from_vectorized(normal)
    fitted, differential = (
        np.mean(np.diff(en.sample(state, 100).positions, axis=0) ** 2)
        for move in en.default_move(nwalkers, ndim, adaptive=False).moves[:2]
        for state in [en.initialize(0, density, start, move=move)]
    )
    assert fitted / differential == pytest.approx(0.75 * nwalkers / ndim, rel=0.2)


def test_a_stuck_walker_is_named(start, normal):
    start[4] = 50
    with pytest.warns(ReliabilityWarning) as caught:
        result = en.run(lambda x: 9.0 if x[0] == 50 else normal(x), start, 400, seed=0)
    assert any("stuck (IDs [4])" in str(warning.message) for warning in caught)
    assert result.stuck_walkers.tolist() == [4]
    assert np.isfinite(result.autocorrelation_time).all()
