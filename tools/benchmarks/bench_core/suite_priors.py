"""A prior with dependent entries against the transform that a careful user would write for it.

The transforms take batches, and each likelihood is about as cheap as one can be. The two runs of a
row have the same map from the cube, but the prior tells the sampler more, so their numbers of calls
differ. The times are therefore also compared for each call.
Making the prior is timed with its run.
"""

import math
import time
import warnings

import numpy as np
from harness import print_table
from scipy import special, stats

import ensemble
import sequince_ns
from sequince import Prior

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
STEPS = 10
TARGET = 2


def schools_transform(u):
    x = special.ndtri(u)
    x[..., 0] *= 5
    x[..., 1] = 5 * np.tan(np.pi / 2 * u[..., 1])
    x[..., 2:] = x[..., :1] + x[..., 1:2] * x[..., 2:]
    return x


def schools_likelihood(x):
    return -0.5 * (((x[..., 2:] - EFFECTS) / ERRORS) ** 2).sum(axis=-1)


def scale_transform(u):
    x = special.ndtri(u)
    x[..., 1] *= np.exp(x[..., 0])
    return x


def branch_transform(u):
    x = special.ndtri(u)
    x[..., 1] *= np.where(x[..., 0] > 0, 1 + x[..., 0], 1)
    return x


def walk_transform(u):
    return special.ndtri(u).cumsum(axis=-1)


def around_one(x):
    return -2 * ((x - 1) ** 2).sum(axis=-1)


def step_after(name):
    """A function whose one parameter has this name, as if it had been typed."""
    return eval(f"lambda {name}: stats.norm({name}, 1)")


MODELS = {
    "eight schools": (
        {
            "mu": stats.norm(0, 5),
            "tau": stats.halfcauchy(0, 5),
            "theta": lambda mu, tau: stats.norm(np.full(8, mu), tau),
        },
        schools_transform,
        schools_likelihood,
    ),
    "a scale": (
        {"s": stats.norm(), "x": lambda s: stats.norm(0, math.exp(s))},
        scale_transform,
        around_one,
    ),
    "a branch": (
        {"s": stats.norm(), "x": lambda s: stats.norm(0, 1 + s) if s > 0 else stats.norm(0, 1)},
        branch_transform,
        around_one,
    ),
    "a scale, through float()": (
        {"s": stats.norm(), "x": lambda s: stats.norm(0, math.exp(float(s)))},
        scale_transform,
        around_one,
    ),
    f"a chain of {STEPS}": (
        {"x0": stats.norm()} | {f"x{i}": step_after(f"x{i - 1}") for i in range(1, STEPS)},
        walk_transform,
        around_one,
    ),
}
WAYS = {
    "sample, one point": (sequince_ns.sample, {"vectorized": False}),
    "sample, batches": (sequince_ns.sample, {"vectorized": True}),
    "sample, max_calls": (sequince_ns.sample, {"vectorized": False, "max_calls": 5000}),
    "temper, batches": (ensemble.temper, {"vectorized": True, "nsweeps": 1024}),
}


def cost(sampler, likelihood, prior, options):
    started = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = sampler(likelihood, prior, seed=0, progress=False, **options)
    return time.process_time() - started, result.num_likelihood_calls


def row(model, way, repeats):
    (entries, transform, likelihood), (sampler, options) = MODELS[model], WAYS[way]
    by_hand = Prior.from_transform(transform, Prior(entries).ndim, vectorized=True)
    runs = [
        [cost(sampler, likelihood, prior, options) for prior in (entries, by_hand)]
        for _ in range(repeats)
    ]
    (ours, our_calls), (theirs, their_calls) = np.min(runs, axis=0)
    ratio = ours / our_calls / (theirs / their_calls)
    verdict = f"{ratio:.2f} ({'meets' if ratio <= TARGET else 'MISSES'} {TARGET})"
    return model, way, 1e6 * ours / our_calls, 1e6 * theirs / their_calls, ours / theirs, verdict


def main(quick):
    for sampler in (sequince_ns.sample, ensemble.temper):
        cost(sampler, around_one, [stats.norm()] * 2, {"vectorized": True})
    header = "prior", "run", "µs a call", "by hand", "ratio of runs", "ratio for a call"
    rows = [row(model, way, 1 if quick else 2) for model in MODELS for way in WAYS]
    print_table("Dependent priors against hand-written transforms", header, rows)
