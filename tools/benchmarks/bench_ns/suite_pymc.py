"""The CPU time to an evidence of 0.05 nats on PyMC models, beside PyMC's own `sample_smc`.

Each side starts in a new process with an empty PyTensor cache, so its first run compiles. Ours
keeps its defaults, which aim at 0.01 nats. The peer's time is extrapolated from runs of two sizes,
as if its squared error fell in proportion to its draws.
"""

import os
import tempfile
from unittest import mock

import numpy as np
from harness import print_table, run_worker, verdict

MODELS = "shares", "eight_schools", "pumps", "regression", "random_effects"
GOAL, FEW, MANY = 0.05, 2000, 8000


def runs(model, sampler, sizes, most_seconds):
    request = {"model": model, "sampler": sampler, "sizes": sizes, "most_seconds": most_seconds}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={cache}"),
    ):
        members = "sequince-core", "sequince-ns"
        return np.array(run_worker("bench_ns.worker_pymc", request, ["pymc", "jax"], members)).T


def row(model, most_seconds):
    _, errors, seconds = runs(model, "ours", [0] * 3, most_seconds)
    ours = [model, np.sqrt(np.mean(errors**2)), seconds[0]]
    sizes, errors, times = runs(model, "peer", [FEW, FEW] + [MANY] * 10, most_seconds)
    many = sizes == MANY
    theirs = [np.sqrt(np.mean(errors[many] ** 2)), times[many].mean(), times[0] - times[1]]
    if theirs[0] > 1:
        return [*ours, *theirs, "unfinished", "", ""]
    needed = np.mean(sizes * errors**2) / GOAL**2
    cached = times[1] + (needed - FEW) * (theirs[1] - times[1]) / (MANY - FEW)
    cold = cached + theirs[2]
    return [*ours, *theirs, cold, verdict(cold / seconds[0], 10), cached / seconds[0]]


def main(quick):
    header = ["Model", "RMSE", "CPU s", f"PyMC at {MANY:,}: RMSE", "CPU s", "Compiling, s"]
    header += [f"To {GOAL}, s", "Over ours", "With its cache"]
    print_table("PyMC models", header, [row(model, 20 if quick else 200) for model in MODELS])
