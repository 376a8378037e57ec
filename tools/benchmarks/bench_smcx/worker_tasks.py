"""The other filters and the tasks around them, on independent AR(1) states seen through noise.

Everything is in float64. A task that a library lacks is answered with None.
"""

import itertools
import math
from typing import Any

import numpy as np
from bench_smcx.timing import best_time, serve

RHO, STEP, NOISE = 0.9, 0.5, 1.0
GAIN = STEP**2 / (STEP**2 + NOISE**2)
AIMED, AHEAD = math.sqrt(GAIN) * NOISE, math.hypot(STEP, NOISE)
LEVELS, BATCH = (0.05, 0.5, 0.95), 16


def log_normal(value: Any, mean: Any, scale: float) -> Any:
    return (-0.5 * ((value - mean) / scale) ** 2 - math.log(scale * math.sqrt(2 * math.pi))).sum(-1)


def aim(previous: Any, emission: Any) -> Any:
    return RHO * previous + GAIN * (emission - RHO * previous)


def with_particles(task: str, series: Any, count: int) -> Any:
    import particles
    from particles import resampling

    rng, shape = np.random.default_rng(0), (count, series.shape[1])

    class Bootstrap(particles.FeynmanKac):
        def M0(self, count):
            return rng.standard_normal(shape)

        def M(self, time, states):
            return RHO * states + STEP * rng.standard_normal(shape)

        def logG(self, time, previous, states):
            return log_normal(series[time % len(series)], states, NOISE)

    class Auxiliary(Bootstrap):
        def logeta(self, time, states):
            return log_normal(series[time + 1], RHO * states, AHEAD)

    class Guided(Bootstrap):
        def M(self, time, states):
            return aim(states, series[time]) + AIMED * rng.standard_normal(shape)

        def logG(self, time, previous, states):
            gains = super().logG(time, previous, states)
            if time:
                gains += log_normal(states, RHO * previous, STEP)
                gains -= log_normal(states, aim(previous, series[time]), AIMED)
            return gains

    def run(model=Bootstrap, **options):
        smc = particles.SMC(fk=model(len(series)), N=count, collect="off", **options)
        smc.run()
        return smc

    def summarize(statistic, *rest):
        clouds = zip(history.wgts, history.X, strict=True)
        return [statistic(weights.W, states, *rest) for weights, states in clouds]

    def paths():
        return [x[rows] for x, rows in zip(history.X, history.compute_trajectories(), strict=True)]

    history, weights = run(store_history=True).hist, rng.dirichlet(np.ones(count))
    stream = particles.SMC(fk=Bootstrap(10**9), N=count, collect="off")
    if (scheme := task.removesuffix(", JAX key")) in resampling.rs_funcs:
        return lambda: resampling.resampling(scheme, weights, count)
    return {
        "bootstrap, plain": lambda: run(store_history=True),
        "bootstrap": run,
        "auxiliary": lambda: run(Auxiliary),
        "guided": lambda: run(Guided),
        "custom": lambda: run(ESSrmin=1.0),
        "vmap": lambda: [run() for _ in range(BATCH)],
        "update": lambda: next(stream),
        "mean": lambda: summarize(lambda weights, states: weights @ states),
        "mean from log weights": lambda: [
            resampling.exp_and_normalise(weights.lw) @ states
            for weights, states in zip(history.wgts, history.X, strict=True)
        ],
        "mean and variance": lambda: summarize(resampling.wmean_and_var),
        "quantiles": lambda: summarize(resampling.wquantiles, LEVELS),
        "ancestry": paths,
    }.get(task)


def with_jax(task: str, series: Any, count: int) -> Any:
    import jax
    import jax.numpy as jnp
    import jax.random as jr

    import smcx

    jax.config.update("jax_enable_x64", True)
    key, size, is_ours = jr.key(0), series.shape[1], hasattr(smcx, "bootstrap_stream")
    rows, series = itertools.cycle(series), jnp.asarray(series)

    def initial(key, *count):
        return jr.normal(key, (*count, size))

    def move(key, state, rho=RHO):
        return rho * state + STEP * jr.normal(key, (size,))

    def density(emission, state, *params):
        return log_normal(emission, state, NOISE)

    def ahead(emission, state, rho=RHO):
        return log_normal(emission, rho * state, AHEAD)

    def weigh(states, ancestors, emission):
        log_weights, total = smcx.log_normalize(density(emission, states))
        record = smcx.ParticleFilterRecord(states, log_weights, ancestors, total - math.log(count))
        return record, record

    def first(time, emission, key):
        return weigh(initial(key, count), jnp.arange(count, dtype=jnp.int32), emission)

    def later(before, time, emission, key):
        keys = jr.split(key, count + 1)
        ancestors = smcx.systematic(keys[0], smcx.normalize(before[1]), count)
        return weigh(jax.vmap(move)(keys[1:], before[0][ancestors]), ancestors, emission)

    def loglik(run, key, *arguments):
        return run(key, *arguments, store_history=False).marginal_loglik

    def bootstrap(key, rho=RHO):
        model = initial, lambda key, state: move(key, state, rho), density
        return loglik(smcx.bootstrap_filter, key, *model, series, count)

    def simulate(key):
        # The reference's simulate draws one initial state, and ours a cloud of one.
        return smcx.simulate(key, initial, move, move, count * len(series) // 100)

    guided = (
        lambda key, previous, emission: aim(previous, emission) + AIMED * jr.normal(key, (size,)),
        lambda emission, state, previous: log_normal(state, aim(previous, emission), AIMED),
        lambda state, previous: log_normal(state, RHO * previous, STEP),
    )
    learned = density, ahead, lambda key, count: jr.uniform(key, (count, 1))
    model, data = (initial, move, density), (series, count)
    compiled = {
        "bootstrap": bootstrap,
        "auxiliary": lambda key: loglik(smcx.auxiliary_filter, key, *model, ahead, *data),
        "guided": lambda key: loglik(smcx.guided_filter, key, initial, *guided, density, *data),
        "liu-west": lambda key: loglik(smcx.liu_west_filter, key, initial, move, *learned, *data),
        "custom": lambda key: loglik(smcx.run_particle_filter, key, first, later, series),
        "vmap": lambda key: jax.vmap(bootstrap)(jr.split(key, BATCH)),
        "score": lambda key: jax.grad(bootstrap, 1)(key, RHO),
        "simulate": simulate,
    }
    if task in compiled:
        run = jax.jit(compiled[task])
        return lambda: jax.block_until_ready(run(key))
    if task.endswith(", JAX key"):
        weights = np.random.default_rng(0).dirichlet(np.ones(count))
        return lambda: getattr(smcx, task.removesuffix(", JAX key"))(key, weights, count)
    if task in ("systematic", "stratified", "multinomial", "residual"):
        weights = (rng := np.random.default_rng(0)).dirichlet(np.ones(count))
        if is_ours:
            return lambda: getattr(smcx, task)(rng, weights, count)
        weights = jnp.asarray(weights)
        run = jax.jit(getattr(smcx, task), static_argnums=2)
        return lambda: run(key, weights, count).block_until_ready()
    if task == "update" and is_ours:
        stream = smcx.bootstrap_stream(key, *model, count)
        return lambda: stream.update(next(rows))
    if task == "bootstrap, plain" and is_ours:
        return lambda: jax.block_until_ready(smcx.bootstrap_filter(key, *model, *data))
    levels = jnp.asarray(LEVELS)
    of_result = {
        "diagnose": smcx.diagnose,
        "mean": jax.jit(smcx.weighted_mean),
        "mean from log weights": smcx.weighted_mean,
        "mean and variance": lambda result: (
            smcx.weighted_mean(result),
            smcx.weighted_variance(result),
        ),
        "quantiles": lambda result: smcx.weighted_quantile(result, levels),
    }
    if is_ours:
        of_result["ancestry"] = smcx.ancestral_smoother
        of_result["forecast"] = jax.jit(
            lambda result: smcx.particle_forecast(key, result, move, move, len(series))
        )
    else:
        # It goes one step ahead from each time, which makes as many draws.
        of_result["forecast"] = jax.jit(
            lambda result: smcx.posterior_predictive_sample(key, result, move, move)
        )
    if (run := of_result.get(task)) is None:
        return None
    result = jax.jit(lambda key: smcx.bootstrap_filter(key, *model, *data))(key)
    return lambda: jax.block_until_ready(run(result))


def measure(library: str, task: str, count: int, size: int, length: int) -> Any:
    series = np.random.default_rng(0).normal(scale=1.5, size=(length, size))
    run = (with_particles if library == "particles" else with_jax)(task, series, count)
    return {"warm": run and best_time(run)[1]}


if __name__ == "__main__":
    serve(measure)
