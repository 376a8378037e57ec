"""One sampler on one PyMC model, for several seeds. The first run of a process compiles."""

import json
import logging
import os
import sys
import time
import warnings

import numpy as np
import pymc as pm
from bench_ns.pymc_models import MODELS


def ours(model, seed, **settings):
    import sequince
    import sequince_ns

    pair = sequince.from_pymc(model)
    return sequince_ns.sample(*pair, seed=seed, progress=False, **settings).log_evidence


def peer(model, seed, **settings):
    found = pm.sample_smc(
        model=model,
        chains=1,
        cores=1,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
        return_inferencedata=False,
        **settings,
    )
    stages = np.array(found.report.log_marginal_likelihood, float).ravel()
    return stages[np.isfinite(stages)][-1]


def cpu_seconds():
    """With those of child processes, in which PyMC compiles and may sample."""
    return sum(os.times()[:4])


def main(model, sampler, settings, seeds, most_seconds):
    logging.disable()
    warnings.simplefilter("ignore")
    runs, began = [], cpu_seconds()
    for seed in range(seeds):
        built, exact = MODELS[model]()
        started, wall = cpu_seconds(), time.perf_counter()
        error = {"ours": ours, "peer": peer}[sampler](built, seed, **settings) - exact
        runs.append([float(error), cpu_seconds() - started, time.perf_counter() - wall])
        if cpu_seconds() - began > most_seconds:
            break
    return runs


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
