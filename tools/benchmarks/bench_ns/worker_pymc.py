"""One sampler on one PyMC model, for several seeds. The first run of a process compiles."""

import json
import logging
import os
import sys
import warnings

import numpy as np
import pymc as pm
from bench_ns.pymc_models import MODELS

import sequince
import sequince_ns


def ours(model, seed, size):
    pair = sequince.from_pymc(model)
    # The default of 4,000 effective samples would ask for three times the precision.
    goal = {"precision": 0.05, "effective_samples": 400}
    return sequince_ns.sample(*pair, **goal, seed=seed, progress=False).log_evidence


def peer(model, seed, size):
    found = pm.sample_smc(
        size,
        model=model,
        chains=1,
        cores=1,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
        return_inferencedata=False,
    )
    stages = np.array(found.report.log_marginal_likelihood, float).ravel()
    return stages[np.isfinite(stages)][-1]


def cpu_seconds():
    """With those of child processes, in which PyMC compiles and may sample."""
    return sum(os.times()[:4])


def main(model, sampler, sizes, most_seconds):
    """A row for each run: its draws, its error and its CPU seconds. The first three always run."""
    logging.disable()
    warnings.simplefilter("ignore")
    runs = []
    for seed, size in enumerate(sizes):
        built, exact = MODELS[model]()
        started = cpu_seconds()
        error = {"ours": ours, "peer": peer}[sampler](built, seed, size) - exact
        runs.append([size, float(error), cpu_seconds() - started])
        if seed >= 2 and sum(run[2] for run in runs[1:]) > most_seconds:
            break
    return runs


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
