"""What a precise evidence costs, on the problems for which `peer_cache` has every peer's runs."""

import numpy as np
from harness import print_table, run_worker, verdict
from peer_cache import PEERS, peer_runs
from problems import ALL_PROBLEMS

GOAL = 0.05


def mean(found, name):
    return float(np.mean([run[name] for run in found["runs"]]))


def seconds_to_goal(found):
    """A run that reports a larger error is scaled up by the square-root law, and none down."""
    return found["seconds"] * max(mean(found, "error") / GOAL, 1) ** 2


def row(problem, peers, quick):
    def ours(**options):
        request = {"sampler": "sample", "problem": problem, "seconds": 1 if quick else 5}
        return run_worker("worker_evidence.py", request | {"fewest_seeds": 2, "options": options})

    nautilus = peers["nautilus"]
    matched = ours(
        precision=mean(nautilus, "error"), effective_samples=round(mean(nautilus, "ess"))
    )
    fastest = min(peers, key=lambda name: seconds_to_goal(peers[name]))
    speed = seconds_to_goal(peers[fastest]) / seconds_to_goal(ours(precision=GOAL))
    return [
        problem,
        fastest,
        verdict(speed, 10),
        verdict(mean(nautilus, "calls") / mean(matched, "calls"), 1),
    ]


def main(quick):
    cached = {
        problem: {peer: peer_runs(peer, problem) for peer in PEERS} for problem in ALL_PROBLEMS
    }
    rows = [row(problem, peers, quick) for problem, peers in cached.items() if all(peers.values())]
    header = [
        "Problem",
        "Fastest peer",
        f"Its time to {GOAL} nats over ours",
        "Nautilus's calls over ours",
    ]
    print_table("The cost of precision", header, rows)
