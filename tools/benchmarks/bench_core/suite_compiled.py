"""The compiled driver against the eager one, and memory against the number of levels."""

import time
import tracemalloc
from functools import partial

import jax
import numpy as np
from harness import print_table, verdict
from problems import PROBLEMS

import sequince
from sequince.jax import compile_functional_iteration

SIZE = 1000


def timed(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def setup(problem, **options):
    smc, _, _ = sequince.make_nested_sampling_smc(
        problem.log_prior, problem.log_likelihood, **options
    )
    return smc, sequince.ParticleState(problem.draw(0, SIZE))


def driver_row(name):
    smc, state = setup(PROBLEMS[name]())
    on_numpy = np.median([timed(smc.run, state, rng=seed)[1] for seed in range(5)])
    smc, state = setup(PROBLEMS[name](xp=jax.numpy))
    iteration, compiling = timed(compile_functional_iteration, smc, state, 0)
    run = partial(smc.run_functional, state, iteration=iteration)
    compiled = np.median([timed(run, random_state=seed)[1] for seed in range(5)])
    # Eager JAX is so slow that three levels, once warm, are enough to compare.
    smc.run(state, rng=0, num_steps=3)
    ratio = (
        timed(smc.run, state, rng=0, num_steps=3)[1] / timed(run, random_state=0, num_steps=3)[1]
    )
    return [name, compiling, compiled, verdict(ratio, 2), verdict(on_numpy / compiled, 2)]


def memory_row(store):
    smc, state = setup(
        PROBLEMS["gaussian-10"](), store_shell_particles=store, evidence_tolerance=None
    )
    peaks = []
    for levels in (20, 80):
        tracemalloc.start()
        smc.run(state, rng=0, num_steps=levels)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
        tracemalloc.stop()
    shell = SIZE / 2 * (state.ndim + 2) * 8 / 1024 if store else 0.0
    return [store, round(peaks[0]), round(peaks[1]), (peaks[1] - peaks[0]) / 60, shell]


def main(quick):
    names = ["gaussian-10"] if quick else ["gaussian-10", "eggbox", "loggamma-10"]
    with jax.enable_x64(True):
        rows = [driver_row(name) for name in names]
    header = ["Problem", "Compile, s", "Warm run, s", "Over eager JAX", "Over eager NumPy"]
    print_table(f"Compiled nested sampling, {SIZE} particles", header, rows)
    header = ["Shells stored", "20 levels", "80 levels", "Each level", "A shell's own data"]
    print_table("Peak memory, KiB", header, [memory_row(True), memory_row(False)])
