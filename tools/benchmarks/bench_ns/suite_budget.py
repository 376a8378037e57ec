"""`sample` with few calls, on smooth models of real data."""

import time
import warnings

import numpy as np
from bench_ns.real_models import MODELS
from harness import print_table
from problems import ALL_PROBLEMS
from scipy import stats

import sequince_ns

TARGETS = {2000: 0.15, 5000: 0.05}


def problems():
    """Where there is no exact evidence, a long run with no budget gives it to 0.003."""
    for name in ("longley", "gdp"):
        problem = ALL_PROBLEMS[name]()
        prior = list(map(stats.uniform, problem.low, problem.widths))
        yield name, problem.log_likelihood, prior, problem.log_evidence
    for name, make in MODELS.items():
        options = {"seed": 1000, "vectorized": True, "precision": 0.003, "num_particles": 400}
        yield name, *make(), sequince_ns.sample(*make(), **options).log_evidence


def measure(log_likelihood, prior, exact, calls, seeds):
    started = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        runs = [
            sequince_ns.sample(log_likelihood, prior, seed=seed, vectorized=True, max_calls=calls)
            for seed in seeds
        ]
    errors, bars = np.array([(run.log_evidence - exact, run.log_evidence_error) for run in runs]).T
    rmse, z = np.sqrt(np.mean([errors**2, (errors / bars) ** 2], axis=1))
    return [
        f"{rmse:.3f}{'' if rmse <= TARGETS[calls] else ' (MISSES)'}",
        z,
        round(np.median([run.effective_sample_size for run in runs])),
        sum(bool(run.warnings) for run in runs),
        (time.process_time() - started) / len(runs),
    ]


def main(quick):
    seeds = range(100, 104 if quick else 120)
    rows = [
        [name, len(prior), calls, *measure(log_likelihood, prior, exact, calls, seeds)]
        for name, log_likelihood, prior, exact in problems()
        for calls in TARGETS
    ]
    header = ["Model", "Parameters", "Calls", "RMSE", "z", "ESS", "Warned", "CPU s"]
    print_table(f"With a budget, over {len(seeds)} seeds", header, rows)
