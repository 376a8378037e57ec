"""`sample` on generated problems that it was not tuned on, and beside the peers on rugged ones."""

import time
import warnings

import numpy as np
from bench_ns.generated import FAMILIES, RUGGED_PROBLEMS, generate
from bench_ns.peer_cache import PEERS
from harness import print_table, run_worker, verdict

import sequince_ns

HELD_OUT = range(2000, 2200)
GOAL, TARGET = 0.1, 10


def held_out(quick):
    runs = []
    for seed in HELD_OUT[: 16 if quick else None]:
        problem, started = generate(seed), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = sequince_ns.sample(problem.batch, problem.prior, seed=seed, vectorized=True)
        error, seconds = result.log_evidence - problem.log_evidence, time.process_time() - started
        figures = error, result.log_evidence_error, bool(result.warnings)
        runs.append((*figures, result.num_likelihood_calls, seconds))

    def row(name, chosen):
        errors, bars, warned, calls, seconds = np.transpose(chosen)
        is_wrong = (np.abs(errors) > 4 * bars) & (warned == 0)
        z = np.sqrt(np.mean((errors / bars)[~is_wrong] ** 2))
        counts = len(errors), int(is_wrong.sum()), int(warned.sum())
        return [name, *counts, z, np.abs(errors).max(), round(np.median(calls)), np.median(seconds)]

    rows = [row(each.__name__, runs[k :: len(FAMILIES)]) for k, each in enumerate(FAMILIES)]
    header = ["Family", "Runs", "Wrong, unwarned", "Warned", "z", "Worst error", "Calls", "CPU s"]
    print_table("Held-out problems", header, [*rows, row("all", runs)])


def against_peers(problems):
    """A peer is stopped once it has had a little over the target's multiple of our time."""
    rows = []
    for problem in problems:
        request = {"problem": problem, "seconds": 0, "fewest_seeds": 3}
        options = {"sampler": "sample", "options": {"precision": GOAL}}
        ours = run_worker("bench_ns.worker_evidence", request | options)
        row = [problem, ours["seconds"], max(abs(run["miss"]) for run in ours["runs"])]
        for peer in ("dynesty", "nautilus"):
            capped = {"sampler": peer, "fewest_seeds": 1, "cap": 1.2 * TARGET * ours["seconds"]}
            theirs = run_worker(
                "bench_ns.worker_evidence", request | capped, [PEERS[peer], "scipy"]
            )
            if not theirs["runs"]:
                row.append(f"unfinished at {theirs['seconds']:.0f} s")
                continue
            (run,) = theirs["runs"]
            ratio = theirs["seconds"] * max(run["error"] / GOAL, 1) ** 2 / ours["seconds"]
            row.append(f"{verdict(ratio, TARGET)}, off by {run['miss']:+.2f}")
        rows.append(row)
    header = ["Problem", "Our CPU s", "Our worst error", "dynesty over ours", "nautilus over ours"]
    print_table(f"CPU time to {GOAL} nats", header, rows)


def main(quick):
    held_out(quick)
    against_peers(list(RUGGED_PROBLEMS)[: 1 if quick else None])
