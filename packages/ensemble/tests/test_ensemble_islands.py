import numpy as np
import pytest
import scipy.stats

import ensemble as en
from sequince import ReliabilityWarning


def two_regions(ndim, depth, width, count, seed=0, distance=300):
    """A standard normal, and a second one whose peak is `depth` lower, with `count` walkers."""
    centre = distance * max(width, 1) * np.ones(ndim)

    def density(x):
        second = -depth - 0.5 * (((x - centre) / width) ** 2).sum(axis=1)
        return np.logaddexp(-0.5 * (x * x).sum(axis=1), second)

    start = np.random.default_rng(seed).normal(size=(40, ndim))
    start[:count] = centre + 0.1 * min(width, 1) * start[:count]
    return density, start


@pytest.mark.parametrize(
    ("ndim", "depth", "width", "count", "distance"),
    [
        (10, 40, 1, 6, 30),
        (10, 40, 0.3, 1, 300),
        (3, 25, 1, 28, 300),
        (5, 40, 10, 6, 300),
        # As high as the bulk, but so narrow that it has e⁻²⁵ of its mass.
        (2, 2, 1e-5, 6, 13),
    ],
)
def test_walkers_on_an_island_without_mass_are_fetched(ndim, depth, width, count, distance):
    density, start = two_regions(ndim, depth, width, count, distance=distance)
    result = en.run(density, start, 2500, seed=0, vectorized=True)
    assert result.positions[99].max() > 12
    assert result.burn_in > result.last_fetch >= 100
    assert result.warnings == ()
    assert result["x0"].max() < 7
    assert abs(result["x0"].var() - 1) < 4 * np.sqrt(2 / result.effective_sample_size[0])


@pytest.mark.parametrize("count", [1, 6])
def test_a_spike_that_holds_half_of_the_mass_keeps_its_walkers(count):
    density, start = two_regions(5, 5 * np.log(1e-5), 1e-5, count, distance=13)
    with pytest.warns(ReliabilityWarning, match="temper"):
        result = en.run(density, start, 600, seed=0, vectorized=True)
    assert "split between separate modes" in result.warnings[0]
    assert (result.positions[-1, :, 0] > 12).sum() == count


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
def test_slow_walkers_on_one_slope_cost_no_survey(normal):
    sizes, start = [], np.random.default_rng(0).normal(size=(120, 60))
    start[:100] *= 1e-3
    en.run(lambda x: sizes.append(len(x)) or normal(x), start, 300, seed=0, vectorized=True)
    assert sum(sizes) < 1.05 * 120 * 300


@pytest.mark.parametrize(("ndim", "depth", "width"), [(2, 0, 1), (5, 0, 1), (10, 40, np.exp(4))])
def test_modes_of_equal_mass_keep_their_walkers_and_are_reported(ndim, depth, width):
    density, start = two_regions(ndim, depth, width, 14, distance=100)
    with pytest.warns(ReliabilityWarning, match="split between separate modes"):
        result = en.run(density, start, 4000, seed=0, vectorized=True)
    assert not any("too short" in warning for warning in result.warnings)
    assert 8 < (result.positions[-1, :, 0] > 50).sum() < 32


@pytest.mark.filterwarnings("ignore::sequince.ReliabilityWarning")
def test_a_run_resumes_across_a_survey(tmp_path, assert_same):
    density, start = two_regions(5, 40, 0.5, 6)
    options = {"seed": 0, "vectorized": True}
    early = en.run(density, start, 100, checkpoint=tmp_path, **options)
    resumed = en.run(density, start, 300, checkpoint=tmp_path, **options)
    assert early.positions[-1].max() > 20 > resumed.positions[-1].max()
    assert_same(resumed, en.run(density, start, 300, **options))


@pytest.mark.parametrize("nsweeps", [200, 600])
def test_a_slow_chain_on_one_mode_is_not_called_split(normal, nsweeps):
    for seed in range(6):
        start = scipy.stats.norm.rvs(size=(24, 12), random_state=seed)
        with pytest.warns(ReliabilityWarning, match="too short"):
            en.run(normal, start, nsweeps, seed=seed, vectorized=True, move=en.StretchMove())
