"""Autocorrelation times by Sokal's window, which scripts for emcee expect.

`ensemble.autocorrelation_time` is the safer estimate, since it also sees walkers that stay apart.
"""

import sys
import warnings

import numpy as np
from numpy.typing import ArrayLike

from sequince.arrays.types import HostArray
from sequince.errors import ArgumentError, ReliabilityWarning, SequinceError

__all__ = ["AutocorrError", "function_1d", "integrated_time"]


class AutocorrError(SequinceError, RuntimeError):
    """The chain is too short for its autocorrelation times. `tau` holds the estimates."""

    def __init__(self, tau: HostArray, *message: object) -> None:
        Exception.__init__(self, *message)
        self.tau = tau


def function_1d(x: ArrayLike) -> HostArray:
    """The autocorrelation of a series of shape (n,), at lags 0 to n - 1."""
    if (series := np.atleast_1d(x)).ndim != 1:
        raise ArgumentError(f"x must have one axis; got shape {series.shape}.")
    return _autocorrelations(series)


def _autocorrelations(series: HostArray) -> HostArray:
    length = series.shape[-1]
    size = 1 << (2 * length - 1).bit_length()
    power = abs(np.fft.rfft(series - series.mean(axis=-1, keepdims=True), size)) ** 2
    covariances = np.fft.irfft(power)[..., :length]
    # A walker that never moved is perfectly correlated with itself.
    variances = covariances[..., :1]
    moved = (series != series[..., :1]).any(axis=-1, keepdims=True)
    return np.divide(covariances, variances, out=np.ones_like(covariances), where=moved)


def integrated_time(
    x: ArrayLike, c: float = 5, tol: float = 50, quiet: bool = False, has_walkers: bool = True
) -> HostArray:
    """The autocorrelation time of each coordinate, in steps.

    Args:
        x: Shape (step, walker, d), (step, walker) or (step,).
        c: The sum stops at the first lag that is `c` times the estimate so far.
        tol: How many autocorrelation times the chain must hold.
        quiet: A shorter chain gives a `ReliabilityWarning`, and not an `AutocorrError`.
        has_walkers: If False, two axes are (step, d).
    """
    chain = np.asarray(x, float)
    if not (1 <= chain.ndim <= 3 and chain.size):
        raise ArgumentError(f"x must have one to three axes, none empty; got shape {chain.shape}.")
    if chain.ndim < 3:
        chain = chain.reshape(len(chain), *((-1, 1) if has_walkers else (1, -1)))
    times = []
    for walkers in chain.T:
        sums = 2 * _autocorrelations(np.ascontiguousarray(walkers)).mean(axis=0).cumsum() - 1
        is_past = np.arange(len(sums)) >= c * sums
        times.append(sums[is_past.argmax() if is_past.any() else -1])
    tau = np.array(times)
    if tol * tau.max() > len(chain):
        doubt = (
            f"{len(chain)} steps hold fewer than {tol} autocorrelation times, so these estimates "
            f"are probably too low: {tau}. Make at least {int(tol * tau.max()) + 1} steps."
        )
        if not quiet:
            # Code that imported emcee itself, as lmfit does, catches emcee's class.
            theirs = getattr(sys.modules.get("emcee.autocorr"), "AutocorrError", AutocorrError)
            bases = tuple(dict.fromkeys([AutocorrError, theirs]))
            raise type("AutocorrError", bases, {})(tau, doubt)
        warnings.warn(doubt, ReliabilityWarning, stacklevel=2)
    return tau
