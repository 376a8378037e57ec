"""A bootstrap filter on independent stochastic volatilities, resampling below half the ESS."""

import math
from typing import Any

import numpy as np
from bench_smcx.timing import best_time, serve

RHO, SIGMA = 0.95, 0.3
STATIONARY = SIGMA / math.sqrt(1 - RHO**2)


def returns(length: int, size: int) -> Any:
    rng = np.random.default_rng(0)
    state, rows = STATIONARY * rng.normal(size=size), []
    for _ in range(length):
        rows.append(np.exp(state / 2) * rng.normal(size=size))
        state = RHO * state + SIGMA * rng.normal(size=size)
    return np.array(rows)


def with_particles(series: Any, count: int) -> Any:
    import particles

    size, rng = series.shape[1], np.random.default_rng(0)

    class Volatility(particles.FeynmanKac):
        def M0(self, count):
            return STATIONARY * rng.standard_normal((count, size))

        def M(self, time, states):
            return RHO * states + SIGMA * rng.standard_normal(states.shape)

        def logG(self, time, previous, states):
            terms = math.log(2 * math.pi) + states + series[time] ** 2 * np.exp(-states)
            return -0.5 * terms.sum(axis=1)

    def run():
        smc = particles.SMC(fk=Volatility(len(series)), N=count, collect="off")
        smc.run()
        return smc.logLt

    return run


def with_jax(library: str, series: Any, count: int, plain: bool) -> Any:
    import jax
    import jax.numpy as jnp
    import jax.random as jr

    import smcx

    # Our plain call is timed as it comes: it turns float64 on for itself. The reference's does not.
    is_default = plain and hasattr(smcx, "kalman_stream")
    jax.config.update("jax_enable_x64", series.dtype == np.float64 and not is_default)
    size, series, key = series.shape[1], series if is_default else jnp.asarray(series), jr.key(0)

    def initial(key, *count):
        return STATIONARY * jr.normal(key, (*count, size))

    def transition(key, state):
        return RHO * state + SIGMA * jr.normal(key, state.shape)

    def log_observation(emission, state):
        return -0.5 * jnp.sum(math.log(2 * math.pi) + state + emission**2 * jnp.exp(-state))

    def by_smcx(key, series):
        model = initial, transition, log_observation
        return smcx.bootstrap_filter(
            key, *model, series, count, store_history=plain
        ).marginal_loglik

    def by_cuthbert(key, series):
        import cuthbert
        from cuthbert.smc.particle_filter import build_filter
        from cuthbertlib.resampling import ess_decorator, systematic

        method = build_filter(
            initial,
            lambda key, state, emission: transition(key, state),
            lambda previous, state, emission: log_observation(emission, state),
            count,
            ess_decorator(systematic.resampling, 0.5),
        )
        first, rest = jr.split(key)
        states = cuthbert.filter(method, series, method.init_prepare(key=first), key=rest)
        return states.log_normalizing_constant[-1]

    run = by_smcx if library == "smcx" else by_cuthbert
    run = run if plain else jax.jit(run)
    return lambda: jax.block_until_ready(run(key, series))


def measure(
    library: str, count: int, size: int, length: int, dtype: str, plain: bool = False
) -> Any:
    series = returns(length, size).astype(dtype)
    run = (
        with_particles(series, count)
        if library == "particles"
        else with_jax(library, series, count, plain)
    )
    first, warm, loglik = best_time(run)
    return {"first": first, "warm": warm, "loglik": float(loglik)}


if __name__ == "__main__":
    serve(measure)
