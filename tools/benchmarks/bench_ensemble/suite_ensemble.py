"""ensemble beside emcee: speed, effective samples, saving, threads and start-up."""

import subprocess
import sys
import time
from importlib.util import find_spec
from itertools import product

import numpy as np
from harness import print_table, run_worker, verdict
from scipy.stats import gmean

MOVES = "stretch", "DE", "snooker", "Gaussian"
# emcee's snooker loops in Python, and it has no Gaussian move, so those have no target.
ALIKE = "stretch", "DE"
SPEED_TARGETS = {"batched": 15, "scalar": 4, "Numba": 40}
WALKERS = 32, 256, 4096
THREAD_TARGETS = {
    "costly, Numba": 1.7,
    "costly, Python releasing the GIL": 1.7,
    "cheap, Python": 1 / 1.1,
    "cheap, Numba": 1 / 1.1,
}
FIRST_SAMPLE = """
import numpy, ensemble
start = numpy.random.default_rng(0).normal(size=(32, 10))
ensemble.sample(ensemble.initialize(0, lambda x: -x @ x, start), 1)
"""


def measure(name, cases):
    return np.array(run_worker("bench_ensemble.worker_ensemble", [name, list(cases)]))


def speed(quick):
    cases = product(MOVES, SPEED_TARGETS, WALKERS, [2**18 if quick else 2**21])
    rates = measure("throughput", cases).reshape(len(MOVES), len(SPEED_TARGETS), len(WALKERS), 4)
    ratios = rates[..., 1:] / rates[..., :1]
    rows = []
    for column, (density, target) in enumerate(SPEED_TARGETS.items()):
        for move, ratio, rate in zip(MOVES, ratios[:, column], rates[:, column], strict=True):
            sizes = " / ".join(f"{value:.3g}" for value in ratio[:, 0])
            means = [verdict(mean, target) if move in ALIKE else mean for mean in gmean(ratio)]
            rows.append([density, move, gmean(rate[:, 1]) / 1e6, sizes, *means])
    header = "density", "move", "million/s", "sample at 32 / 256 / 4,096", "sample", "step", "run"
    print_table("Walker updates a second, over emcee's (geometric means)", header, rows)


def efficiency(quick):
    seeds, nsweeps = (1, 3_000) if quick else (3, 10_000)
    required = list(product(["Gaussian 10", "banana", "regression"], [32, 64]))
    others = [] if quick else [("Student t", 64), ("Gaussian 30", 128)]
    cases = [(*case, nsweeps, seed) for case in required for seed in range(seeds)]
    rates = measure("efficiency", cases + [(*case, nsweeps, 0) for case in others])
    rates = np.r_[gmean(rates[: len(cases)].reshape(-1, seeds, 3), axis=1), rates[len(cases) :]]
    ratios = rates[:, :1] / rates[:, 1:]
    rows = [
        [*case, *row] for case, row in zip(required + others, np.c_[rates, ratios], strict=True)
    ]
    for first, nwalkers in enumerate((32, 64)):
        stretch, differential = gmean(ratios[first : len(required) : 2])
        rows.append(
            ["first three", nwalkers, *[""] * 3, verdict(stretch, 5), verdict(differential, 2)]
        )
    header = "target", "walkers", "run", "emcee", "emcee DE", "over emcee", "over its DE"
    print_table("Effective samples in 1,000 density calls", header, rows)


def usage(quick):
    cases = [
        ("scalar", 8, 2, 200, 200),
        ("blobs", 64, 5, 300, 300),
        ("logistic", 32, 8, 200, 200),
        ("translated logistic", 32, 8, 200, 200),
        ("translated wave", 32, 4, 100, 100),
        ("batched", 16, 4, 10**4 if quick else 5 * 10**4, 3000),
        ("batched", 10**5, 10, 20, 3),
        *(("batched", each * ndim, ndim, 100, 100) for ndim in (100, 200) for each in (2, 6)),
    ]
    rows = [
        [*case[:4], 1e3 * ours, theirs / ours, megabytes]
        for case, (ours, theirs, megabytes) in zip(cases, measure("usage", cases), strict=True)
    ]
    header = "density", "walkers", "d", "sweeps", "ms a sweep", "over emcee", "MB beside the chain"
    print_table("Sweeps with each library's defaults", header, rows)


def pools(quick):
    cases = [(vectorized, 150) for vectorized in (False, True)]
    rows = [
        ["vectorized" if case[0] else "scalar", 1e3 * ours, theirs / ours]
        for case, (ours, theirs) in zip(cases, measure("on_a_pool", cases), strict=True)
    ]
    print_table("Small batches on a pool", ("density", "ms a sweep", "over emcee"), rows)


def per_second(quick):
    if find_spec("zeus") is None:
        print("\nFor effective samples a second, add --with zeus-mcmc to uv run.")
        return
    shapes = ("regression", 32), ("banana", 32), ("Gaussian 30", 128)
    cases = [(*shape, 4000, ["stretch", "DE", "zeus"]) for shape in shapes]
    rates = measure("per_second", cases)
    rows = [[*c[:3], row[0], *(row[0] / row[1:])] for c, row in zip(cases, rates, strict=True)]
    header = "target", "walkers", "sweeps", "run", "over emcee", "over its DE", "over zeus"
    print_table("Effective samples a second", header, rows)


def many_dimensions(quick):
    cases = [("Gaussian 100", 200, 5000), ("Poisson 100", 200, 5000)]
    cases += [("Gaussian 200", 400, 5000)] * (not quick)
    rates = measure("per_second", [(*case, ["DE"]) for case in cases])
    rows = [[*c, ours, verdict(ours / de, 5)] for c, (ours, de) in zip(cases, rates, strict=True)]
    header = "target", "walkers", "sweeps", "run", "over emcee's DE"
    print_table("Effective samples a second in many dimensions", header, rows)


def gradients(quick):
    cases = [("Gaussian", 50, 1000), ("Gaussian", 100, 1000), ("Poisson", 100, 1000)]
    cases += [("logistic", 50, 1000), ("Gaussian", 200, 500)] * (not quick)
    found = run_worker("bench_ensemble.worker_gradients", cases)
    rows = [
        [*case, round(size), ours, theirs, warming, verdict(theirs / ours, 2)]
        for case, (size, ours, theirs, warming) in zip(cases, found, strict=True)
    ]
    header = "target", "d", "sweeps", "ESS", "seconds", "NUTS's", "its warm-up", "over NUTS"
    print_table("With gradients", header, rows)


def scripts(quick):
    cases = [("regression", 32, 2000), ("Gaussian 10", 32, 2000), ("banana", 32, 2000)]
    rates = measure("same_script", cases)
    rows = [
        [*c, ours, verdict(ours / peer, 5)] for c, (ours, peer) in zip(cases, rates, strict=True)
    ]
    header = "target", "walkers", "steps", "effective samples a second", "over emcee"
    print_table("EnsembleSampler with a scalar density", header, rows)


def recovery(quick):
    shapes = [(10, 32), (10, 64)] + [(30, 128)] * (not quick)
    cases = [(f"Gaussian {ndim}", nwalkers, 30, 5_000) for ndim, nwalkers in shapes]
    rows = [
        [*case[:2], *(f"{sweeps:.0f}" for sweeps in row)]
        for case, row in zip(cases, measure("arrival", cases), strict=True)
    ]
    header = "target", "walkers", "run", "stretch"
    print_table("Sweeps to arrive from a tiny ball (inf: not in 5,000)", header, rows)


def overheads(quick):
    cases = [[10_000 if quick else 60_000]]
    ((ours, theirs),) = measure("saving", cases)
    rows = [
        [
            "time with saving over without",
            f"{ours:.3g} ({'meets' if ours < 1.2 else 'MISSES'} 1.2)",
        ],
        ["the same for emcee", theirs],
    ]
    gains = measure("threads", [[density] for density in THREAD_TARGETS])
    for (density, target), gain in zip(THREAD_TARGETS.items(), gains, strict=True):
        rows.append([f"threads over serial: {density}", verdict(gain, round(target, 2))])
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_SAMPLE], check=True)
        times.append(time.perf_counter() - started)
    seconds = float(np.median(times))
    rows.append(
        ["seconds to first sample", f"{seconds:.3g} ({'meets' if seconds < 2 else 'MISSES'} 2)"]
    )
    print_table("Saving, threads and start-up", ("measure", "figure"), rows)


def main(quick):
    speed(quick)
    usage(quick)
    efficiency(quick)
    pools(quick)
    per_second(quick)
    many_dimensions(quick)
    gradients(quick)
    scripts(quick)
    recovery(quick)
    overheads(quick)
