import numpy as np
import pytest
import scipy.signal
import scipy.stats as st

from sequince.arrays import backend
from sequince.statistics.autocorrelation import summed_autocovariance


def test_the_asymptotic_variance_of_an_autoregression(xp):
    noise = np.random.default_rng(0).standard_normal((20, 50, 1101))
    series = scipy.signal.lfilter([1], [1, -0.5], noise)[..., 100:]
    estimates = backend.to_numpy(summed_autocovariance(xp.asarray(series)))
    assert abs(np.mean(estimates) - 4) < 4 * st.sem(estimates) < 0.2


@pytest.mark.parametrize("length", [2, 3, 10, 37, 200])
def test_it_is_geyers_monotone_sum(length):
    chains = np.random.default_rng(length).standard_normal((3, length)).cumsum(axis=1)
    lags = [(chains[:, k:] * chains[:, : length - k]).sum() / chains.size for k in range(length)]
    pairs = np.minimum.accumulate(np.add(lags[0:-1:2], lags[1::2]))
    assert summed_autocovariance(chains) == pytest.approx(2 * pairs.clip(0).sum() - lags[0])
