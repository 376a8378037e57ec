"""PMMH, SMC² and backward sampling, on one stochastic volatility, in float64.

The log variance is an AR(1) process, whose mean, persistence and scale are unknown.
"""

import math
import time
from typing import Any

import numpy as np
from bench_smcx.timing import best_time, serve
from bench_smcx.worker_particle import RHO, SIGMA, returns

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
START = 0.0, RHO, SIGMA
CHAINS, WARM_UP = 4, 400


def volatility_for_particles() -> tuple[Any, Any]:
    """The model class and the prior. The peer's own distributions call SciPy, which is slower."""
    from particles import distributions, state_space_models

    rng = np.random.default_rng(0)

    class Normal(distributions.Normal):
        def rvs(self, size=None):
            return self.loc + self.scale * rng.standard_normal(size)

        def logpdf(self, x):
            return -0.5 * ((x - self.loc) / self.scale) ** 2 - np.log(self.scale) - LOG_ROOT_TWO_PI

    class Volatility(state_space_models.StateSpaceModel):
        def PX0(self):
            return Normal(self.mu, 1.0)

        def PX(self, time, previous):
            return Normal(self.mu + self.rho * (previous - self.mu), self.sigma)

        def PY(self, time, previous, state):
            return Normal(0.0, np.exp(state / 2))

    laws = distributions.Normal(), distributions.Uniform(0, 1), distributions.Uniform(0, 1)
    return Volatility, distributions.StructDist(
        dict(zip(("mu", "rho", "sigma"), laws, strict=True))
    )


def with_particles(task: str, series: Any, count: int, samples: int, steps: int) -> Any:
    import particles
    from particles import mcmc, smc_samplers, state_space_models

    model, prior = volatility_for_particles()
    shared = {"ssm_cls": model, "prior": prior, "data": series}
    if task.startswith("backward"):
        bootstrap = state_space_models.Bootstrap(model(mu=0.0, rho=RHO, sigma=SIGMA), series)
        filtered = particles.SMC(fk=bootstrap, N=count, store_history=True)
        filtered.run()
        return lambda: np.mean(filtered.hist.backward_sampling_mcmc(count, nsteps=steps)[0])

    def by_pmmh():
        start = np.array([START], dtype=prior.dtype)
        sampler = mcmc.PMMH(niter=CHAINS * (samples + WARM_UP), Nx=count, theta0=start, **shared)
        sampler.run()
        return sampler.chain.theta["sigma"].mean()

    def by_smc2():
        method = smc_samplers.SMC2(init_Nx=count, wastefree=False, len_chain=steps + 1, **shared)
        sampler = particles.SMC(fk=method, N=samples, collect="off")
        sampler.run()
        return sampler.logLt

    return by_pmmh if task == "pmmh" else by_smc2


def with_jax(task: str, series: Any, count: int, samples: int, steps: int) -> Any:
    import jax
    import jax.numpy as jnp
    import jax.random as jr
    from jax.scipy.stats import norm, uniform

    import smcx

    jax.config.update("jax_enable_x64", True)
    key = jr.key(0)

    def prior(key, size):
        first, second = jr.split(key)
        return jnp.hstack([jr.normal(first, (size, 1)), jr.uniform(second, (size, 2))])

    def log_prior(theta):
        return norm.logpdf(theta[0]) + uniform.logpdf(theta[1:]).sum()

    def initial(key, size, theta):
        return theta[0] + jr.normal(key, (size, 1))

    def transition(key, state, theta):
        return theta[0] + theta[1] * (state - theta[0]) + theta[2] * jr.normal(key, (1,))

    def log_observation(emission, state, theta):
        return -0.5 * (state[0] + emission[0] ** 2 * jnp.exp(-state[0])) - LOG_ROOT_TWO_PI

    def model(theta):
        return [
            lambda *given, f=f: f(*given, theta) for f in (initial, transition, log_observation)
        ]

    if not hasattr(smcx, "bootstrap_stream"):
        arguments = prior, log_prior, initial, transition, log_observation, jnp.asarray(series)
        options = {"num_pmmh_steps": steps, "store_history": False}
        return lambda: float(smcx.smc2(key, *arguments, samples, count, **options).marginal_loglik)
    if task.startswith("backward"):
        filtered = smcx.bootstrap_filter(key, *model(START), series, count)

        def log_transition(state, previous):
            return norm.logpdf(state[0], RHO * previous[0], SIGMA)

        def smooth(key, filtered):
            return smcx.backward_smoother(key, filtered, log_transition, num_mcmc_steps=steps)

        smooth = jax.jit(smooth) if task == "backward, jit" else smooth
        return lambda: np.asarray(smooth(key, filtered).smoothed_particles)[0].mean()
    shared = {"num_particles": count, "progress": False}
    if task == "pmmh":
        arguments = key, model, log_prior, np.array(START), series, samples
        return lambda: float(
            smcx.pmmh(*arguments, num_chains=CHAINS, num_warmup=WARM_UP, **shared)
            .params[..., 2]
            .mean()
        )
    arguments = key, model, log_prior, prior, series, samples
    return lambda: float(smcx.smc2(*arguments, num_mcmc_steps=steps, **shared).marginal_loglik)


def measure(library: str, task: str, length: int, count: int, samples: int, steps: int) -> Any:
    series = returns(length, 1)[:, 0]
    if library == "particles" and not task.startswith("backward"):
        # A short run gets Numba's compiling done, which saves making the long one twice.
        small = best_time(with_particles(task, series[:3], count, 20, steps), budget=0)
        run, start = with_particles(task, series, count, samples, steps), time.perf_counter()
        answer, warm = run(), time.perf_counter() - start
        return {"first": warm + small[0] - small[1], "warm": warm, "answer": float(answer)}
    build = with_particles if library == "particles" else with_jax
    first, warm, answer = best_time(build(task, series, count, samples, steps))
    return {"first": first, "warm": warm, "answer": float(answer)}


if __name__ == "__main__":
    serve(measure)
