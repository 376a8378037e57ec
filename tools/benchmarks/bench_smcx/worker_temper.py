"""Tempering from N(0, I) to a likelihood that observes each coordinate as 1, with sd 0.1."""

import math
import time
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from bench_smcx.timing import serve
from jax.scipy.stats import norm


def log_prior(position):
    return norm.logpdf(position).sum()


def log_likelihood(position):
    return norm.logpdf(1.0, position, 0.1).sum()


def with_smcx(size: int, count: int, steps: int | None) -> Any:
    import smcx

    def initial(key, count):
        return jr.normal(key, (count, size))

    options = {} if steps is None else {"num_mcmc_steps": steps}
    return lambda key: (
        smcx.temper(key, initial, log_prior, log_likelihood, count, **options).marginal_loglik
    )


def with_blackjax(size: int, count: int, steps: int | None) -> Any:
    import blackjax
    from blackjax.mcmc import random_walk
    from blackjax.smc import resampling

    @jax.jit
    def stage(key, state):
        root = 2.38 / math.sqrt(size) * jnp.linalg.cholesky(jnp.cov(state.particles.T))

        def step(key, chain, density):
            return random_walk.build_additive_step()(key, chain, density, random_walk.normal(root))

        options = {} if steps is None else {"num_mcmc_steps": steps}
        method = blackjax.adaptive_tempered_smc(
            log_prior,
            log_likelihood,
            step,
            random_walk.init,
            {},
            resampling.systematic,
            0.5,
            **options,
        )
        state, info = method.step(key, state)
        return state, info.log_likelihood_increment

    def run(key):
        state, total = blackjax.adaptive_tempered_smc.init(jr.normal(key, (count, size))), 0.0
        while state.tempering_param < 1:
            key = jr.fold_in(key, 1)
            state, increment = stage(key, state)
            total += increment
        return total

    return run


def measure(library: str, size: int, count: int, steps: int | None, seeds: int) -> Any:
    jax.config.update("jax_enable_x64", True)
    run = globals()[f"with_{library}"](size, count, steps)
    exact, errors, times = -size / 2 * (math.log(2 * math.pi * 1.01) + 1 / 1.01), [], []
    for seed in range(seeds):
        start = time.perf_counter()
        errors.append(float(run(jr.key(seed))) - exact)
        times.append(time.perf_counter() - start)
    return {"first": times[0], "warm": np.median(times[1:]), "mse": np.mean(np.square(errors))}


if __name__ == "__main__":
    serve(measure)
