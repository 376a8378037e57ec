"""`ensemble.temper`: its speed beside Eryn, its accuracy, and its evidence on real data."""

from importlib.util import find_spec

import numpy as np
from harness import print_table, run_worker, verdict
from scipy.stats import gmean


def measure(name, cases, seeds):
    """Shape (case, seed, figure)."""
    requests = [[*case, seed] for case in cases for seed in range(seeds)]
    found = run_worker("bench_ensemble.worker_tempering", [name, requests])
    return np.reshape(found, (len(cases), seeds, -1))


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def speed(quick):
    if find_spec("eryn") is None:
        print("\nFor the speed of tempering, add --with eryn to uv run.")
        return
    cases, rows = [(2, 3, 2000), (5, 1, 2000), (5, 2, 2000), (10, 1, 2000)], []
    for case, runs in zip(cases, measure("beside_eryn", cases, 1 if quick else 3), strict=True):
        _, a_second, a_call, _, *peer = gmean(runs + 1e-12)
        ratios = verdict(a_second / peer[0], 10), verdict(a_call / peer[1], 2)
        errors = rms(runs[:, 0] - 0.3), rms(runs[:, 3] - 0.3)
        rows.append([*case[:2], *errors, round(a_second), 1e3 * a_call, *ratios])
    header = "d", "width ratio", "error of mass", "Eryn's", "a second", "in 1,000 calls"
    header += "a second, over Eryn", "a call, over Eryn"
    print_table("Effective samples of the mode indicator", header, rows)


def accuracy(quick):
    cases, rows = [(2, 10), (3, 10), (5, 5), (5, 10), (10, 2), (10, 3)], []
    for case, runs in zip(cases, measure("accuracy", cases, 3 if quick else 20), strict=True):
        mass, error, bar, calls = runs[runs[:, 0] > -0.29].T
        worst = float(abs(mass).max()), float(abs(error).max())
        rows.append([*case, len(runs) - len(mass), *worst, rms(error / bar), gmean(calls) / 1e6])
    header = "d", "width ratio", "modes lost", "worst error of mass", "of log Z"
    header += "rms error over error bar", "million calls"
    print_table("Two modes at random places", header, rows)


def main(quick):
    speed(quick)
    accuracy(quick)
    rows = run_worker("bench_ensemble.worker_tempering", ["evidence", [[]]])
    print_table("log Z of a cycle", ("temper", "error", "sequince_ns", "error"), rows)
