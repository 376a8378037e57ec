"""Mean squared error of log Z times CPU seconds, each sampler under its default settings."""

import numpy as np
from bench_ns.peer_cache import PEERS
from harness import REFERENCE_SEQUINCE, print_table, run_worker, verdict
from problems import PROBLEMS

OURS = {
    "sample": ("sample", {}),
    "sample, per point": ("sample", {"vectorized": False}),
    "sample, shells alone": ("sample", {"precision": None}),
    "pipeline": ("pipeline", {}),
}
THEIRS = {"reference": REFERENCE_SEQUINCE, "dynesty": [PEERS["dynesty"]]}


def measure(sampler, problem, quick, options=None, requirements=()):
    """Returns the row's figures, and mean squared error times seconds."""
    is_slow = problem == "gaussian-30"
    request = {
        "sampler": sampler,
        "problem": problem,
        "seconds": 1 if quick else 6,
        "fewest_seeds": 2 if quick or is_slow else 8,
        "options": options,
    }
    found = run_worker("bench_ns.worker_evidence", request, requirements)
    if sampler == "reference" and problem == next(iter(PROBLEMS)):
        print(f"reference: {found['module']}")
    squared_error = float(np.mean([run["miss"] ** 2 for run in found["runs"]]))
    return [len(found["runs"]), squared_error**0.5, found["seconds"]], squared_error * found[
        "seconds"
    ]


def rows_for(problem, quick):
    peers = {
        name: measure(name, problem, quick, requirements=needs) for name, needs in THEIRS.items()
    }
    rows = [[problem, name, *figures, "", ""] for name, (figures, _) in peers.items()]
    for label, (sampler, options) in OURS.items():
        figures, cost = measure(sampler, problem, quick, options)
        rows.append(
            [problem, label, *figures, *(verdict(other / cost, 4) for _, other in peers.values())]
        )
    return rows


def main(quick):
    header = ["Problem", "Sampler", "Seeds", "RMSE", "CPU s", *(f"Over {name}" for name in THEIRS)]
    for problem in PROBLEMS:
        if not (quick and problem == "gaussian-30"):
            print_table(f"Evidence of {problem}", header, rows_for(problem, quick))
