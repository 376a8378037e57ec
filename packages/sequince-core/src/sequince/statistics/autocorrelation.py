"""Geyer's (1992) initial monotone sum, from which autocorrelation times of chains follow."""

import numpy as np

from sequince.arrays.backend import Array


def summed_autocovariance(deviations: Array) -> Array:
    """The variance times the autocorrelation time, for each row of (coordinate, chain, step).

    Pass NumPy deviations from the mean of all the chains, so that chains which stay apart raise the
    sum. It takes the lags in pairs, and stops where noise first turns a pair negative.
    """
    length = deviations.shape[2]
    size = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(deviations, size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariances = np.fft.irfft(power, size) / length
    pairs = covariances[:, 0 : length - 1 : 2] + covariances[:, 1:length:2]
    return 2 * np.maximum(np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1) - covariances[:, 0]
