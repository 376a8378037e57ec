"""Derivatives taken outside a `vmap`, as when one parameter is fitted to many series."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import smcx

# As many series as times, so that swapping the two axes would raise no error.
SERIES = np.array([[1.0, 2.0], [-3.0, 0.5]])


def test_gradient_of_a_batch_is_each_series_own(x64):
    def loglik(shocks, series):
        return smcx.kalman_filter(0, 1, 1, shocks, 1, 1, series, diffuse=True).marginal_loglik

    shocks, weights = np.array([0.5, 2.0]), np.array([1.0, 10.0])
    found = jax.jit(jax.grad(lambda shocks: jax.vmap(loglik)(shocks, SERIES) @ weights))(shocks)
    # Only the second emission depends on the shock, and it is normal given the first.
    variance, residual = shocks + 2, SERIES[:, 1] - SERIES[:, 0]
    assert_allclose(found, weights * (residual**2 / variance - 1) / (2 * variance), rtol=1e-10)
