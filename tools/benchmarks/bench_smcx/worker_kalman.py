"""Kalman filters and smoothers, returning means, covariances and the likelihood."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from bench_smcx.timing import best_time, serve

BATCH = 1000


def make_model(size: int, length: int, variant: str) -> list[Any]:
    """m0, P0, F, Q, H, R and y. The state is stable and dense, unless it is "seasonal"."""
    rng, count = np.random.default_rng(size), 100 if variant == "sensors" else max(size // 2, 1)
    transition = rng.normal(size=(size, size))
    transition *= 0.95 / np.abs(np.linalg.eigvals(transition)).max()
    shocks, errors = rng.normal(size=(size, size)), rng.normal(size=(count, count))
    noise = shocks @ shocks.T / size + 0.1 * np.eye(size)
    design, error = rng.normal(size=(count, size)), errors @ errors.T / count + np.eye(count)
    if variant == "seasonal":
        season = np.vstack([-np.ones(size - 2), np.eye(size - 3, size - 2)])
        transition = scipy.linalg.block_diag([[1, 1], [0, 1]], season)
        noise = np.diag([0.1, 1e-4, 1e-3] + [1e-9] * (size - 3))
        design, error, count = np.eye(1, size) + np.eye(1, size, 2), np.eye(1), 1
    emissions = rng.normal(size=(*[BATCH] * (variant == "vmap"), length, count))
    if variant in ("gaps", "sensors"):
        emissions[rng.random(emissions.shape) < 0.1] = np.nan
    if variant == "varying":
        design = design + 0.1 * rng.normal(size=(length, count, size))
        transition = transition * rng.uniform(0.9, 1, (length - 1, 1, 1))
    model = np.zeros(size), np.eye(size), transition, noise, design, error, emissions
    return [term.astype(np.float32 if variant == "float32" else float) for term in model]


def with_statsmodels(model: list[Any], smooth: bool) -> Any:
    from statsmodels.tsa.statespace import kalman_smoother

    mean, prior, transition, noise, design, error, emissions = model
    if transition.ndim == 3:
        transition = np.moveaxis(np.concatenate([transition, transition[:1]]), 0, -1)
        design = np.moveaxis(design, 0, -1)

    def build(series):
        system = kalman_smoother.KalmanSmoother(len(error), len(mean))
        system.bind(series.copy())
        system["transition"], system["state_cov"] = transition, noise
        system["selection"] = np.eye(len(mean), dtype=mean.dtype)
        system["design"], system["obs_cov"] = design, error
        system.initialize_known(mean, prior)
        system.smoother_output = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
        return system

    systems = [build(series) for series in (emissions if emissions.ndim == 3 else [emissions])]
    return lambda: [(system.smooth() if smooth else system.filter()).llf for system in systems]


def by_smcx(smooth: bool, *model: Any) -> Any:
    import smcx

    result = (smcx.kalman_smoother if smooth else smcx.kalman_filter)(*model)
    if smooth:
        return result.marginal_loglik, result.smoothed_means, result.smoothed_covariances
    return result.marginal_loglik, result.filtered_means, result.filtered_covariances


def by_dynamax(smooth: bool, *model: Any) -> Any:
    from dynamax.linear_gaussian_ssm import inference

    mean, prior, transition, *others, emissions = model
    if transition.ndim == 3:
        transition = jnp.concatenate([transition, transition[:1]])
    params = inference.make_lgssm_params(mean, prior, transition, *others)
    if smooth:
        result = inference.lgssm_smoother(params, emissions)
        return result.marginal_loglik, result.smoothed_means, result.smoothed_covariances
    result = inference.lgssm_filter(params, emissions)
    return result.marginal_loglik, result.filtered_means, result.filtered_covariances


def by_cuthbert(smooth: bool, *model: Any) -> Any:
    import cuthbert
    from cuthbert.gaussian import kalman

    mean, prior, transition, noise, design, error, emissions = model
    prior, noise, error = map(jnp.linalg.cholesky, (prior, noise, error))

    def dynamics(time):
        # cuthbert moves the state once before the first emission.
        matrix = transition if transition.ndim == 2 else transition[time - 1]
        return jnp.where(time > 0, matrix, jnp.eye(len(mean))), 0 * mean, noise * (time > 0)

    def observation(time):
        matrix = design if design.ndim == 2 else design[time]
        return matrix, jnp.zeros(len(error)), error, emissions[time]

    method = kalman.build_filter(mean, prior, dynamics, observation)
    filtered = cuthbert.filter(method, jnp.arange(len(emissions)), method.init_prepare())
    states = cuthbert.smoother(kalman.build_smoother(dynamics), filtered) if smooth else filtered
    return filtered.log_normalizing_constant[-1], states.mean, states.chol_cov


def nonlinear(library: str, task: str, *model: Any) -> Any:
    """The extended or unscented filter, on the model with a bend in each stage."""
    mean, prior, transition, noise, design, error, emissions = model

    def move(state):
        return transition @ state + 0.1 * jnp.sin(state)

    def look(state):
        return design @ state + 0.1 * jnp.tanh(design @ state)

    if library == "smcx":
        import smcx

        moves, looks = ([f, jax.jacfwd(f)] if task == "extended" else [f] for f in (move, look))
        method = getattr(smcx, f"{task}_kalman_filter")
        result = method(mean, prior, *moves, noise, *looks, error, emissions)
    else:
        from dynamax import nonlinear_gaussian_ssm as peer

        options = [peer.UKFHyperParams(1.0, 2.0, 0.0)] if task == "unscented" else []
        params = peer.ParamsNLGSSM(mean, prior, move, noise, look, error)
        result = getattr(peer, f"{task}_kalman_filter")(params, emissions, *options)
    return result.marginal_loglik, result.filtered_means, result.filtered_covariances


def measure(library: str, size: int, length: int, variant: str, task: str) -> Any:
    jax.config.update("jax_enable_x64", variant != "float32")
    model = make_model(size, length, variant)
    if library == "statsmodels":
        run = with_statsmodels(model, task == "smoother")
    else:
        call = linear = partial(globals()[f"by_{library}"], task == "smoother")
        if task == "gradient":
            call = jax.value_and_grad(lambda *model: linear(*model)[0], (2, 3, 4, 5))
        elif task in ("extended", "unscented"):
            call = partial(nonlinear, library, task)
        call = jax.vmap(call, (None,) * 6 + (0,)) if variant == "vmap" else call
        arrays = jax.device_put(model)
        call = jax.jit(call).lower(*arrays).compile()

        def run():
            return jax.block_until_ready(call(*arrays))[0]

    first, warm, loglik = best_time(run, 0.05)
    return {"first": first, "warm": warm, "loglik": float(np.ravel(loglik)[0])}


if __name__ == "__main__":
    serve(measure)
