"""Hundreds of parameters with gradients, beside BlackJAX's adaptive tempering with HMC."""

import resource
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from bench_ns.many_parameters import MODELS, linear
from harness import print_table, verdict

import sequince
import sequince_ns

PARTICLES, SWEEPS, LEAPFROGS = 500, 4, 10


def ours(model, seed):
    density = sequince.vectorize_jax(model.log_likelihood)
    result = sequince_ns.sample(density, model.prior, seed=seed, progress=False)
    return result.log_evidence, result.log_evidence_error


def compiled_peer(model):
    """Each stage takes its mass matrix from the particles, and its step from the last stage."""
    scales = jnp.asarray(model.prior_scales)

    @jax.jit
    def stage(key, state, step_size):
        settings = {
            "step_size": step_size[None],
            "inverse_mass_matrix": state.particles.var(axis=0)[None],
            "num_integration_steps": jnp.array([LEAPFROGS]),
        }
        return blackjax.adaptive_tempered_smc(
            lambda x: -0.5 * jnp.sum((x / scales) ** 2),
            model.log_likelihood,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            settings,
            blackjax.smc.resampling.systematic,
            0.8,
            num_mcmc_steps=SWEEPS,
        ).step(key, state)

    def run(seed):
        keys = iter(jax.random.split(jax.random.key(seed), 5000))
        particles = scales * jax.random.normal(next(keys), (PARTICLES, len(scales)))
        state, step_size, total = blackjax.tempered_smc.init(particles), jnp.float64(0.1), 0.0
        while state.tempering_param < 1:
            state, info = stage(next(keys), state, step_size)
            step_size *= jnp.exp(info.update_info.acceptance_rate.mean() - 0.75)
            total += float(info.log_likelihood_increment)
        return total

    return run


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def own_runs(name, ndim, count):
    """Each seed has data of its own. Compiling is included."""
    rows = []
    for seed in range(100, 100 + count):
        model = MODELS[name](ndim, seed)
        (value, bar), seconds = timed(ours, model, seed)
        rows.append((value - model.log_evidence, (value - model.log_evidence) / bar, seconds))
    errors, scores, seconds = np.transpose(rows)
    return np.sqrt(np.mean(errors**2)), np.sqrt(np.mean(scores**2)), seconds.mean()


def beside_blackjax(count, peer_count):
    rows = []
    for name, make in MODELS.items():
        rmse, z, seconds = own_runs(name, 200, count)
        with jax.enable_x64(True):
            # The peer's diagonal mass matrix is then the ideal one.
            model = linear(200, 100, rotated=True) if make is linear else make(200, 100)
            run = compiled_peer(model)
            values, times = np.transpose([timed(run, seed) for seed in range(peer_count)])
        # The peer's quickest run leaves out its compiling.
        theirs = np.sqrt(np.mean((values - model.log_evidence) ** 2)), times.min()
        ratio = theirs[0] ** 2 * theirs[1] / (rmse**2 * seconds)
        rows.append([name, rmse, z, seconds, *theirs, verdict(ratio, 2)])
    header = ["Model", "RMSE", "z", "CPU s", "BlackJAX: RMSE", "CPU s", "Its MSE × s over ours"]
    print_table("200 parameters", header, rows)


def at_a_thousand(count):
    rows = [[name, *own_runs(name, 1000, count)] for name in MODELS]
    print_table("1,000 parameters", ["Model", "RMSE", "z", "CPU s"], rows)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


def main(quick):
    beside_blackjax(2 if quick else 5, 2)
    if not quick:
        at_a_thousand(1)
