"""Reading a saved chain, and handing it to ArviZ, beside emcee."""

import tempfile
import timeit
import warnings

import numpy as np
from harness import print_table


def milliseconds(function):
    return 1e3 * min(timeit.repeat(function, number=1, repeat=5))


def measure(nwalkers, ndim, nsweeps, folder):
    import arviz
    import emcee

    import ensemble

    def logdensity(x):
        return -0.5 * (x * x).sum(axis=-1)

    start = np.random.default_rng(0).normal(size=(nwalkers, ndim))
    options = {"seed": 0, "vectorized": True, "checkpoint": f"{folder}/run"}
    result = ensemble.run(logdensity, start, nsweeps, **options)
    # emcee gets the same chain, in its own file and in its sampler.
    saved = emcee.backends.HDFBackend(f"{folder}/emcee.h5")
    saved.reset(nwalkers, ndim)
    saved.grow(nsweeps, None)
    with saved.open("a") as file:
        file["mcmc/chain"][:], file["mcmc/log_prob"][:] = result.positions, result.logdensities
        file["mcmc"].attrs["iteration"] = nsweeps
    sampler = emcee.EnsembleSampler(nwalkers, ndim, logdensity)
    vars(sampler.backend).update(
        chain=result.positions, log_prob=result.logdensities, iteration=nsweeps
    )
    return [
        milliseconds(lambda: ensemble.read_chain(f"{folder}/run")),
        milliseconds(lambda: (saved.get_chain(), saved.get_log_prob())),
        milliseconds(result.to_arviz),
        milliseconds(lambda: arviz.from_emcee(sampler)),
    ]


def main(quick):
    rows = []
    for case in [(32, 5, 1000)] + [(64, 10, 20_000), (200, 50, 2000)] * (not quick):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            rows.append([*case, *measure(*case, folder)])
    header = "walkers", "d", "sweeps", "read_chain", "emcee", "to_arviz", "from_emcee"
    print_table("Milliseconds", header, rows)
