import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from sequince import random
from sequince.arrays import backend
from sequince.statistics.resamplers import RESAMPLERS

each_scheme = pytest.mark.parametrize("scheme", RESAMPLERS)


@each_scheme
def test_mean_counts_are_the_weights(scheme):
    key, weights = np.random.default_rng(0), np.array([0.1, 0.2, 0.3, 0.4])
    counts = [np.bincount(RESAMPLERS[scheme](key, weights, 4)[0], minlength=4) for _ in range(2000)]
    assert np.all(np.abs(np.mean(counts, axis=0) - 4 * weights) < 4 * scipy.stats.sem(counts))


@each_scheme
@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([0, 0, 1e-30, 1e-7, 0.1, 1, 7]), min_size=1, max_size=40).filter(any),
    st.integers(1, 60),
    st.sampled_from([np.float32, np.float64]),
)
def test_indices_are_sorted_and_have_weight(scheme, weights, size, dtype):
    weights = np.array(weights, dtype)
    indices, _ = RESAMPLERS[scheme](np.random.default_rng(size), weights, size)
    assert indices.shape == (size,)
    assert np.all(weights[indices] > 0)
    assert np.all(np.diff(indices) >= 0)
    if scheme == "systematic":
        counts = np.bincount(indices, minlength=len(weights))
        assert np.all(np.abs(counts - size * weights / weights.sum()) < 1 + 1e-5)


@each_scheme
def test_every_library_gets_the_right_shares_in_float32(scheme, xp):
    pattern, size = np.array([0, 1, 0, 3], np.float32), 100_000
    weights = xp.asarray(np.tile(pattern, size // 4))
    key = random.key_for_iteration(random.start_stream(0, weights), 0, weights)
    indices = backend.to_numpy(RESAMPLERS[scheme](key, weights, size)[0])
    assert set(indices % 4) == {1, 3}
    for share, expected in (((indices % 4 == 1).mean(), 0.25), ((indices < size // 2).mean(), 0.5)):
        assert abs(share - expected) < 4 * np.sqrt(expected * (1 - expected) / size)
