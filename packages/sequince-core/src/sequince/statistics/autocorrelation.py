"""Geyer's (1992) initial monotone sum, from which autocorrelation times of chains follow."""

from sequince.arrays import backend
from sequince.arrays.types import AnyArray


def summed_autocovariance(deviations: AnyArray) -> AnyArray:
    """The variance times the autocorrelation time, shape (...), from (..., chain, step).

    Pass deviations from the mean of all the chains, so that chains which stay apart raise the sum.
    It takes the lags in pairs, and stops where noise first turns a pair negative.
    """
    xp, length = backend.namespace(deviations), deviations.shape[-1]
    size = 1 << (2 * length - 1).bit_length()
    spectrum = xp.fft.rfft(deviations, n=size)
    power = xp.mean(xp.real(spectrum) ** 2 + xp.imag(spectrum) ** 2, axis=-2)
    covariances = xp.fft.irfft(xp.astype(power, spectrum.dtype), n=size) / length
    pairs = covariances[..., 0 : length - 1 : 2] + covariances[..., 1:length:2]
    # A running minimum, by doubling, since the array API has none.
    for shift in (1 << bit for bit in range(max(length // 2 - 1, 0).bit_length())):
        pairs = xp.minimum(pairs, xp.concat([pairs[..., :shift], pairs[..., :-shift]], axis=-1))
    return 2 * xp.sum(xp.clip(pairs, 0.0, None), axis=-1) - covariances[..., 0]
