"""Maximum likelihood with standard errors, on real series, from statsmodels' starting values."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import statsmodels.api as sm
from bench_smcx.timing import best_time, serve


def peer_model(name: str) -> Any:
    if name == "Nile":
        flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
        return sm.tsa.UnobservedComponents(flow, "llevel", use_exact_diffuse=True)
    if name == "sunspots":
        counts = sm.datasets.sunspots.load_pandas().data["SUNACTIVITY"].to_numpy()
        return sm.tsa.SARIMAX(counts, np.ones(len(counts)), order=(2, 0, 1))
    period = 4 if name == "quarterly CO2" else 12
    monthly = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
    series = monthly[:: 12 // period]
    return sm.tsa.UnobservedComponents(series, "lltrend", seasonal=period, use_exact_diffuse=True)


def by_smcx(peer: Any) -> Any:
    import smcx

    series, size, start = peer.endog, peer.k_states, np.array(peer.start_params)

    def arma(params):
        mean, first, second, average, variance = params
        transition, shock = [[first, 1], [second, 0]], jnp.array([1, average])
        noise = variance * jnp.outer(shock, shock)
        model = *smcx.stationary_start(transition, noise), transition, noise, [1, 0], 0
        return smcx.kalman_filter(*model, series, observation_bias=mean).marginal_loglik

    transition, design = np.eye(1), np.eye(1)
    if size > 2:
        season = np.vstack([-np.ones(size - 2), np.eye(size - 3, size - 2)])
        transition = scipy.linalg.block_diag([[1, 1], [0, 1]], season)
        design = np.eye(1, size) + np.eye(1, size, 2)

    def structural(params):
        noise = jnp.diag(jnp.pad(params[1:], (0, size + 1 - len(params))))
        model = np.zeros(size), np.zeros((size, size)), transition, noise, design, params[0]
        return smcx.kalman_filter(*model, series, diffuse=True).marginal_loglik

    function = arma if isinstance(peer, sm.tsa.SARIMAX) else structural
    return lambda: smcx.fit(function, start).log_likelihood


def measure(library: str, name: str) -> Any:
    # At its default tolerances statsmodels stops short of the Nile's maximum.
    peer, options = peer_model(name), {"factr": 1e4, "pgtol": 1e-8, "maxiter": 500}
    warnings.filterwarnings("ignore", module="statsmodels")
    run = by_smcx(peer) if library == "smcx" else lambda: peer.fit(disp=0, **options).llf
    first, warm, loglik = best_time(run, 0.3)
    return {"first": first, "warm": warm, "loglik": float(loglik), "size": peer.k_states}


if __name__ == "__main__":
    serve(measure)
