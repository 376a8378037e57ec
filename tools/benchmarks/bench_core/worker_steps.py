"""Seconds per iteration for one library. It runs in that library's environment."""

import json
import sys
import timeit
import warnings
from functools import partial

import numpy as np

NDIM, SWEEPS, SIGMA, ITERATIONS = 10, 5, 0.2, 8


def gaussian(ndim, xp):
    # The reference must be imported before SciPy is, or it cannot be compiled.
    import problems

    return problems.gaussian(ndim, xp)


def seconds_per_iteration(run, repeats):
    """The difference between a long run and a short one, which leaves out the set-up."""
    run(2)
    long, short = (
        min(timeit.repeat(partial(run, n), number=1, repeat=repeats)) for n in (1 + ITERATIONS, 1)
    )
    return (long - short) / ITERATIONS


def pipeline_run(library, method, kernel, size):
    """The two libraries share their names, and differ only in how the kernel is asked for."""
    import sequince

    is_compiled = kernel.startswith("compiled")
    xp = np
    if is_compiled:
        import jax
        import jax.numpy as xp
    problem = gaussian(NDIM, xp)
    make = getattr(sequince, f"make_{method}_smc")
    smc, _, metadata = make(
        problem.log_prior,
        problem.log_likelihood,
        logging_frequency=0,
        particle_transform=None,
        **kernel_options(library, kernel.split()[1], is_compiled),
    )
    state = sequince.ParticleState(problem.draw(0, size))
    if not is_compiled:
        return lambda count: smc.run(state, rng=0, metadata=metadata, num_steps=count)
    from sequince.jax import compile_functional_iteration

    key = jax.random.key(0)
    iteration = compile_functional_iteration(smc, state, key, metadata=metadata)
    options = {"random_state": key, "metadata": metadata, "iteration": iteration}
    return lambda count: smc.run_functional(state, num_steps=count, **options)[
        1
    ].block_until_ready()


def kernel_options(library, kernel, is_compiled):
    blackjax_walk = {"algorithm": "random-walk", "algorithm_kwargs": {"sigma": SIGMA}}
    if library == "sequince":
        name, settings = {
            "minipcn": ("minipcn", {}),
            "blackjax-walk": ("blackjax", blackjax_walk),
            "walk": ("random-walk", {"covariance": SIGMA**2}),
        }[kernel]
        return {"mutation": name, "mutation_kwargs": settings | {"num_steps": SWEEPS}}
    if kernel == "minipcn":
        name, settings = "minipcn", {}
    elif is_compiled:
        name, settings = "blackjax", blackjax_walk
    else:
        from sequince.steps.mutation import GaussianRandomWalk

        name, settings = "metropolis-hastings", {"kernel": GaussianRandomWalk(SIGMA)}
    return {
        "mutation": name,
        "mutation_kwargs": settings,
        "mutation_n_steps": SWEEPS,
        "always_resample": True,
    }


def blackjax_run(size):
    import blackjax
    import jax

    problem = gaussian(NDIM, jax.numpy)
    walk = blackjax.additive_step_random_walk.build_kernel()
    step = blackjax.mcmc.random_walk.normal(jax.numpy.full(NDIM, SIGMA))
    smc = blackjax.adaptive_tempered_smc(
        problem.log_prior,
        problem.log_likelihood,
        lambda key, state, log_density: walk(key, state, log_density, step),
        blackjax.additive_step_random_walk.init,
        {},
        blackjax.smc.resampling.systematic,
        0.7,
        num_mcmc_steps=SWEEPS,
    )
    iterate, start = jax.jit(smc.step), smc.init(problem.draw(0, size))
    keys = list(jax.random.split(jax.random.key(0), 1 + ITERATIONS))

    def run(count):
        state = start
        for key in keys[:count]:
            state, _ = iterate(key, state)
            # Any driver has to read the temperature, to know when to stop.
            float(state.tempering_param)

    return run


def main(library, cases):
    import jax

    import sequince

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    seconds = [
        seconds_per_iteration(
            blackjax_run(size)
            if library == "blackjax"
            else pipeline_run(library, method, kernel, size),
            repeats=20 if size <= 1000 else 2,
        )
        for method, kernel, size in cases
    ]
    print(json.dumps({"module": sequince.__file__, "seconds": seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
