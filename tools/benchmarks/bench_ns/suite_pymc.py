"""The CPU time to an evidence of 0.05 nats on PyMC models, beside PyMC's own `sample_smc`.

Each side starts in a new process with an empty PyTensor cache, so its first run compiles. Ours
is asked for 0.05 nats, and must reach that. The peer's time is extrapolated from runs of two sizes,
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
    if ours[1] > GOAL:
        raise RuntimeError(f"On {model}, our error of {ours[1]:.2g} nats misses {GOAL}.")
    sizes, errors, times = runs(
        model, "peer", [FEW, FEW] + [MANY, FEW, FEW, FEW, FEW] * 4, most_seconds
    )
    few, many = times[1:][sizes[1:] == FEW].mean(), times[sizes == MANY].mean()
    theirs = [np.sqrt(np.mean(errors[sizes == FEW] ** 2)), few, times[0] - few]
    if min(abs(errors)) > 1:
        return [*ours, *theirs, "unfinished", "", ""]
    needed = np.mean(sizes * errors**2) / GOAL**2
    cached = few + (needed - FEW) * (many - few) / (MANY - FEW)
    cold = cached + theirs[2]
    return [*ours, *theirs, cold, verdict(cold / seconds[0], 10), cached / seconds[0]]


def main(quick):
    header = ["Model", "RMSE", "CPU s", f"PyMC at {FEW:,}: RMSE", "CPU s", "Compiling, s"]
    header += [f"To {GOAL}, s", "Over ours", "With its cache"]
    print_table("PyMC models", header, [row(model, 12 if quick else 200) for model in MODELS])
