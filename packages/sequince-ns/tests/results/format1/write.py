"""Writes the files beside this one. Run it from this folder, with the release at commit 6ee33d5."""

import contextlib

import numpy as np
from scipy import stats

import sequince_ns
from sequince import ParticleState, Prior

PRIOR = {"a": stats.uniform(-10, 20), "b": stats.uniform(-10, 20)}
OPTIONS = {"seed": 0, "vectorized": True, "num_particles": 48}
REFINED = OPTIONS | {"precision": 0.05, "effective_samples": 100, "max_refinement_calls": 1000}


def log_likelihood(x):
    return -0.5 * (x * x).sum(axis=1) - np.log(2 * np.pi)


def with_blobs(x):
    return log_likelihood(x), x[:, 0] * x[:, 1]


def interrupted_after(calls):
    def interrupted(x):
        nonlocal calls
        if (calls := calls - len(x)) < 0:
            raise KeyboardInterrupt
        return log_likelihood(x)

    return interrupted


if __name__ == "__main__":
    refined = sequince_ns.sample(with_blobs, PRIOR, blobs=True, checkpoint="finished", **REFINED)
    refined.save("refined.h5")
    plain = sequince_ns.sample(
        log_likelihood, PRIOR, precision=None, checkpoint="plain-finished", **OPTIONS
    )
    smc, _, _ = sequince_ns.make_nested_sampling_smc(Prior(PRIOR), log_likelihood)
    run = smc.run(ParticleState(Prior(PRIOR).sample(48, 0)), rng=0).as_nested_sampling_result()
    run.save("pipeline.h5")
    for folder, calls, options in (
        ("exploring", refined.smc_result.num_likelihood_calls - 100, REFINED),
        ("refining", refined.num_likelihood_calls - 100, REFINED),
        ("plain-unfinished", plain.num_likelihood_calls - 300, OPTIONS | {"precision": None}),
    ):
        with contextlib.suppress(KeyboardInterrupt):
            sequince_ns.sample(interrupted_after(calls), PRIOR, checkpoint=folder, **options)
    print(refined.summary(), plain.summary(), run.summary(), sep="\n")
