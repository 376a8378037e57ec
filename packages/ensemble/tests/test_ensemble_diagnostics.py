from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal
import scipy.stats

import ensemble as en
from sequince import ArgumentError


def autoregression(seed, shape):
    noise = np.random.default_rng(seed).normal(size=(shape[0] + 200, *shape[1:]))
    return scipy.signal.lfilter([1], [1, -0.9], noise, axis=0)[200:]


@pytest.mark.parametrize("shape", [(200_000,), (10_000, 32), (1000, 300)])
def test_autocorrelation_time_of_an_autoregression(shape):
    times = [en.autocorrelation_time(autoregression(seed, shape)) for seed in range(12)]
    assert abs(np.mean(times) - 19) < 4 * scipy.stats.sem(times) < 1.5


def test_autocorrelation_time_ignores_units_and_is_never_nan():
    series = autoregression(0, (5000, 8, 1))
    times = en.autocorrelation_time(series * [1, 1e-200, 1e200, 1, 0] + [0, 0, 0, 1e8, 0.1])
    np.testing.assert_allclose(times, [times[0]] * 4 + [np.inf], rtol=1e-5)
    with pytest.raises(ArgumentError, match="finite"):
        en.autocorrelation_time([1, np.nan, 2, 3])


def test_many_coordinates_each_get_their_own_time():
    chain = autoregression(0, (300, 4, 35))
    each = [en.autocorrelation_time(chain[..., axis]) for axis in range(35)]
    np.testing.assert_allclose(en.autocorrelation_time(chain), each)


def test_walkers_in_separate_modes_are_not_trusted():
    chain = np.random.default_rng(0).normal(size=(2000, 8, 2))
    assert not en.diagnose(chain).problems
    chain[:, :4, 1] += 5
    assert "separate modes" in en.diagnose(chain).problems[0]


@pytest.mark.parametrize("walker", [0, 1, 302, 499])
def test_one_trapped_walker_among_many_is_seen(walker):
    chain = np.random.default_rng(0).normal(size=(400, 500, 2)) * [1e6, 1]
    assert not en.diagnose(chain).problems
    chain[:, walker, 1] += 60
    assert "separate modes" in en.diagnose(chain).problems[0]


def test_a_log_density_that_mixes_slowly_is_reported_and_a_flat_one_is_not():
    positions = np.random.default_rng(0).normal(size=(400, 16, 2))
    slow, flat = (
        en.diagnose(SimpleNamespace(positions=positions, logdensities=values))
        for values in (autoregression(0, (400, 16)), np.zeros((400, 16)))
    )
    assert "too short" in slow.problems[0]
    assert not flat.problems
