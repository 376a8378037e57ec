"""Evidence runs of one sampler, under its defaults. It runs in that sampler's environment."""

import json
import sys
import time
import warnings
from importlib import import_module

import numpy as np
import scipy.stats
from problems import HARDER_PROBLEMS, PROBLEMS


def front_door(problem, seed, vectorized=True):
    import sequince_ns

    prior = [scipy.stats.uniform(problem.low, problem.high - problem.low)] * problem.ndim
    return sequince_ns.sample(
        problem.log_likelihood, prior, seed=seed, vectorized=vectorized
    ).log_evidence


def pipeline(problem, seed):
    """The same call serves our core and the reference."""
    import sequince

    smc, _, metadata = sequince.make_nested_sampling_smc(
        problem.log_prior, problem.log_likelihood, logging_frequency=0
    )
    result = smc.run(sequince.ParticleState(problem.draw(seed, 1000)), rng=seed, metadata=metadata)
    evidence = result.as_nested_sampling_result().log_evidence
    return evidence() if callable(evidence) else evidence


def dynesty(problem, seed):
    import dynesty

    sampler = dynesty.NestedSampler(
        problem.log_likelihood,
        lambda cube: problem.low + (problem.high - problem.low) * cube,
        problem.ndim,
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(print_progress=False)
    return sampler.results.logz[-1]


SAMPLERS = {
    "sample": ("sequince_ns", front_door),
    "sample, per point": ("sequince_ns", lambda problem, seed: front_door(problem, seed, False)),
    "pipeline": ("sequince_ns", pipeline),
    "reference": ("sequince", pipeline),
    "dynesty": ("dynesty", dynesty),
}


def main(sampler, problem, seconds, fewest_seeds):
    """Run seed after seed until `seconds` of CPU time are spent."""
    warnings.simplefilter("ignore")
    module_name, run = SAMPLERS[sampler]
    module, model = import_module(module_name), (PROBLEMS | HARDER_PROBLEMS)[problem]()
    errors, started = [], time.process_time()
    while len(errors) < fewest_seeds or time.process_time() - started < seconds:
        errors.append(float(run(model, len(errors))) - model.log_evidence)
    each = (time.process_time() - started) / len(errors)
    print(json.dumps({"module": module.__file__, "errors": errors, "seconds": each}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
