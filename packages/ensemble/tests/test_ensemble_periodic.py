import numpy as np
import pytest
import scipy.special
import scipy.stats

import ensemble as en
from sequince import ArgumentError, CheckpointError

TURN = 2 * np.pi
short_runs = pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")


def von_mises(concentration):
    """An angle whose mode is on the seam, and a normal that follows its sine."""

    def density(x):
        assert ((x[:, 0] >= 0) & (x[:, 0] < TURN)).all()
        return concentration * np.cos(x[:, 0]) - 0.5 * (x[:, 1] - np.sin(x[:, 0])) ** 2

    return en.BatchedLogDensity.from_vectorized(density)


@pytest.mark.parametrize("concentration", [0.5, 4])
def test_every_move_keeps_a_density_on_the_circle(move, concentration):
    rng, moments = np.random.default_rng(0), []
    for seed in range(16):
        angles = rng.vonmises(0, concentration, 16)
        start = np.c_[angles, rng.normal(np.sin(angles))]
        density = von_mises(concentration)
        state = en.initialize(seed, density, start, move=move, periodic={0: (0, TURN)})
        angle, other = en.sample(state, 100).positions.T
        moments.append(np.mean([np.cos(angle), (other - np.sin(angle)) ** 2], axis=(1, 2)))
    exact = scipy.special.i1(concentration) / scipy.special.i0(concentration), 1
    assert (abs(np.mean(moments, axis=0) - exact) < 4 * scipy.stats.sem(moments)).all()


def test_a_narrow_mode_on_the_seam_mixes_as_well_as_one_in_the_middle(start):
    results = [
        en.run(density, 0.05 * start[:, :2], 1500, seed=0, names=["a", "b"], **options)
        for density, options in [
            (von_mises(400), {"periodic": {"a": (0, TURN)}}),
            (
                lambda x: (
                    400 * np.cos(x[:, 0]) * (abs(x[:, 0]) < 3)
                    - 0.5 * (x[:, 1] - np.sin(x[:, 0])) ** 2
                ),
                {"vectorized": True},
            ),
        ]
    ]
    seam, middle = (result.effective_sample_size[0] for result in results)
    assert seam > 0.7 * middle
    assert abs((results[0]["a"] < np.pi).mean() - 0.5) < 4 * 0.5 / np.sqrt(seam)


@short_runs
def test_periods_are_saved_and_hold_under_every_executor(start, tmp_path, assert_same):
    arguments, options = (von_mises(1), 9 * start[:, :2]), {"seed": 0, "periodic": {-2: (0, TURN)}}
    whole = en.run(*arguments, 60, **options)
    en.run(*arguments, 25, checkpoint=tmp_path, **options)
    assert_same(whole, en.run(*arguments, 60, checkpoint=tmp_path, **options))
    assert_same(en.sample(whole.state, 9), en.sample(en.load(tmp_path, arguments[0]), 9))
    with pytest.raises(CheckpointError, match="periodic"):
        en.run(*arguments, 70, seed=0, checkpoint=tmp_path)
    assert_same(whole, en.run(*arguments, 60, executor=en.KernelExecutor(), **options))


@pytest.mark.parametrize(
    "periodic",
    [
        [0],
        {"y": (0, 1)},
        {3: (0, 1)},
        {0: (1, 1)},
        {0: (0, np.inf)},
        {0: 5},
        {0: (0, 1), -3: (0, 1)},
    ],
)
def test_bad_ranges_are_refused(start, normal, periodic):
    with pytest.raises(ArgumentError, match="periodic"):
        en.run(normal, start, 10, seed=0, periodic=periodic)
