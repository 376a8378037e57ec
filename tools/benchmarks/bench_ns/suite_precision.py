"""What a precise evidence costs, beside the peers' runs in `peer_cache`, and on two workers."""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from bench_ns.peer_cache import PEERS, peer_runs
from bench_ns.worker_evidence import call_sample
from harness import print_table, run_worker, verdict
from problems import ALL_PROBLEMS, two_modes
from scipy.stats import gmean, uniform

import sequince_ns

GOAL = 0.05
CALL_SECONDS = 0.005
NARROW_MODES = [
    (4, 1.0, (0.03, 0.006)),
    (4, 0.8, (0.03, 0.003)),
    (10, 0.5, (0.02, 0.0126)),
    (10, 0.5, (0.02, 0.01)),
]


def mean(found, name):
    return float(np.mean([run[name] for run in found["runs"]]))


def seconds_to_goal(found):
    """A run that reports a larger error is scaled up by the square-root law, and none down."""
    return found["seconds"] * max(mean(found, "error") / GOAL, 1) ** 2


def ours(problem, quick, **options):
    request = {"sampler": "sample", "problem": problem, "seconds": 0.5 if quick else 2}
    return run_worker("bench_ns.worker_evidence", request | {"fewest_seeds": 2, "options": options})


def compare_times(cached, quick):
    rows = []
    for problem, peers in cached.items():
        times = {name: seconds_to_goal(found) for name, found in peers.items() if found}
        if len(times) > 1:
            own = seconds_to_goal(ours(problem, quick, precision=GOAL))
            rows.append([problem, own, *map(times.get, PEERS), min(times.values()) / own])
    rows.append(["geometric mean", *[""] * 5, verdict(gmean([row[-1] for row in rows]), 10)])
    print_table(f"CPU seconds to {GOAL} nats", ["Problem", "Ours", *PEERS, "Best over ours"], rows)


def compare_calls(cached, quick):
    rows = []
    for problem, peers in cached.items():
        if theirs := peers["nautilus"]:
            error, ess, calls = (mean(theirs, name) for name in ("error", "ess", "calls"))
            goal = {"precision": error, "effective_samples": round(ess), "vectorized": False}
            own = mean(ours(problem, quick, **goal), "calls")
            rows.append([problem, round(ess), mean(theirs, "miss"), round(calls), round(own)])
            rows[-1].append(calls / own)
    rows.append(["geometric mean", *[""] * 4, verdict(gmean([row[-1] for row in rows]), 1)])
    header = ["Problem", "ESS", "Nautilus's miss", "Its calls", "Ours", "Its over ours"]
    print_table("Calls to nautilus's precision and effective sample size", header, rows)


def count_lost_modes(quick):
    rows, seeds = [], range(5 if quick else 40)
    for ndim, distance, (broad, narrow) in NARROW_MODES:
        problem = two_modes(ndim, distance, (broad, narrow))
        lost = sum(call_sample(problem, seed).log_evidence < 0.35 for seed in seeds)
        rows.append([ndim, distance, f"{broad}, {narrow}", round((broad / narrow) ** ndim), lost])
    header = ["Parameters", "Distance", "Their sd", "Ratio of volumes", f"Lost, of {len(seeds)}"]
    print_table("A narrow mode beside a broad one", header, rows)


def slow_likelihood(x):
    """It keeps a core busy, as a real one would."""
    until = time.thread_time() + CALL_SECONDS
    while time.thread_time() < until:
        pass
    return -0.5 * x @ x


def compare_workers(quick):
    def seconds(pool):
        started = time.perf_counter()
        sequince_ns.sample(
            slow_likelihood,
            [uniform(-5, 10)] * 2,
            seed=0,
            num_particles=50 if quick else 200,
            effective_samples=1000,
            pool=pool,
        )
        return time.perf_counter() - started

    with ProcessPoolExecutor(2) as pool:
        alone, shared = seconds(None), seconds(pool)
    header = ["No pool, s", "Two workers, s", "Speed-up"]
    print_table("A 5 ms likelihood", header, [[alone, shared, verdict(alone / shared, 1.8)]])


def main(quick):
    cached = {
        problem: {peer: peer_runs(peer, problem) for peer in PEERS} for problem in ALL_PROBLEMS
    }
    compare_times(cached, quick)
    compare_calls(cached, quick)
    count_lost_modes(quick)
    compare_workers(quick)
