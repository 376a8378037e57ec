"""The share of many workers' time that `sample` uses, when calls take unequal times.

The clock is simulated, so that the figure does not depend on this machine: each task goes to the
first free worker, and a batch ends with its slowest. The pool's own overhead is left out.
"""

import heapq
from unittest import mock

import numpy as np
from bench_ns.worker_evidence import call_sample
from harness import print_table
from problems import ALL_PROBLEMS

from sequince import BatchEvaluator
from sequince_ns import tuning

WORKERS, SIGMA = (16, 256, 1024), 0.5


def batch_sizes(problem):
    sizes, pieces = [], BatchEvaluator.pieces

    def counted(self, points, start=0):
        sizes.append(len(points))
        return pieces(self, points, start)

    # The sweep of the prior is one huge batch, which would flatter the figure.
    with (
        mock.patch.object(BatchEvaluator, "pieces", counted),
        mock.patch.object(tuning, "SWEEP_DIMENSIONS", 0),
    ):
        call_sample(problem, 0)
    return sizes


def share_used(sizes, workers, vectorized):
    rng, busy, elapsed = np.random.default_rng(0), 0.0, 0.0
    for size in sizes:
        seconds = rng.lognormal(0, SIGMA, size)
        tasks = map(np.sum, BatchEvaluator.split(seconds)) if vectorized else seconds
        free_at = [0.0] * workers
        for task in tasks:
            heapq.heapreplace(free_at, free_at[0] + task)
        busy, elapsed = busy + seconds.sum(), elapsed + max(free_at)
    return f"{busy / elapsed / workers:.0%}"


def main(quick):
    rows = []
    for name in ("gaussian-10", "longley", "schools", "gdp")[: 1 if quick else None]:
        sizes = batch_sizes(ALL_PROBLEMS[name]())
        shares = (share_used(sizes, count, whole) for whole in (False, True) for count in WORKERS)
        rows.append([name, *shares])
    header = [f"{kind}, {count}" for kind in ("Per point", "Vectorized") for count in WORKERS]
    print_table("The workers' time that is used", ["Problem", *header], rows)
