"""Evidence runs of one sampler, under its defaults. It runs in that sampler's environment."""

import json
import logging
import signal
import sys
import time
import warnings
from importlib import import_module

import numpy as np
import scipy.stats
from bench_ns.generated import RUGGED_PROBLEMS
from problems import ALL_PROBLEMS


def outcome(log_evidence, error=None, calls=None, ess=None):
    figures = {"log_evidence": log_evidence, "error": error, "calls": calls, "ess": ess}
    return {name: None if value is None else float(value) for name, value in figures.items()}


def effective_size(weights):
    return weights.sum() ** 2 / (weights @ weights)


def call_sample(problem, seed, vectorized=True, **options):
    import sequince
    import sequince_ns

    if hasattr(problem, "prior"):
        return sequince_ns.sample(
            problem.batch, problem.prior, seed=seed, vectorized=True, **options
        )
    if problem.from_ball:
        prior = sequince.Prior.from_transform(problem.from_cube, problem.ndim, vectorized=True)
    else:
        lows = np.broadcast_to(problem.low, problem.ndim)
        prior = [
            scipy.stats.Uniform(a=a, b=a + w) for a, w in zip(lows, problem.widths, strict=True)
        ]
    options["log_likelihood_upper_bound"] = problem.log_likelihood_upper_bound
    return sequince_ns.sample(
        problem.log_likelihood, prior, seed=seed, vectorized=vectorized, **options
    )


def front_door(problem, seed, **options):
    result = call_sample(problem, seed, **options)
    ess = effective_size(result.posterior_samples()[1])
    return outcome(result.log_evidence, result.log_evidence_error, result.num_likelihood_calls, ess)


def pipeline(problem, seed):
    """The same call serves our core and the reference."""
    import sequince

    smc, _, metadata = sequince.make_nested_sampling_smc(
        problem.log_prior, problem.log_likelihood, logging_frequency=0
    )
    result = smc.run(sequince.ParticleState(problem.draw(seed, 1000)), rng=seed, metadata=metadata)
    evidence = result.as_nested_sampling_result().log_evidence
    return outcome(evidence() if callable(evidence) else evidence)


def dynesty(problem, seed):
    import dynesty

    rng = np.random.default_rng(seed)
    sampler = dynesty.NestedSampler(
        problem.log_likelihood, problem.from_cube, problem.ndim, rstate=rng
    )
    sampler.run_nested(print_progress=False)
    found = sampler.results
    return outcome(
        found.logz[-1], found.logzerr[-1], sampler.ncall, effective_size(found.importance_weights())
    )


def nautilus(problem, seed):
    import nautilus

    sampler = nautilus.Sampler(
        problem.from_cube, problem.log_likelihood, problem.ndim, vectorized=True, seed=seed
    )
    sampler.run()
    # Its documentation gives the error as one over the root of the effective sample size.
    return outcome(sampler.log_z, sampler.n_eff**-0.5, sampler.n_like, sampler.n_eff)


def ultranest(problem, seed):
    import ultranest
    import ultranest.stepsampler as steps

    np.random.seed(seed)  # noqa: NPY002
    logging.getLogger("ultranest").addHandler(logging.NullHandler())
    names = [f"x{index}" for index in range(problem.ndim)]
    sampler = ultranest.ReactiveNestedSampler(
        names, problem.log_likelihood, problem.from_cube, vectorized=True
    )
    if problem.ndim >= 20:
        # Its default region sampler is not meant for this many dimensions.
        sampler.stepsampler = steps.SliceSampler(
            2 * problem.ndim, steps.generate_mixture_random_direction
        )
    found = sampler.run(show_status=False, viz_callback=False)
    return outcome(found["logz"], found["logzerr"], found["ncall"], found["ess"])


def blackjax(problem, seed):
    """Nested slice sampling, with 1,000 live points, replacing half at a time. It compiles anew."""
    import blackjax
    import jax
    from blackjax.ns.utils import finalise, log_weights

    key, live = jax.random.key(seed), 1000
    sampler = blackjax.nss(
        problem.log_prior,
        problem.log_likelihood,
        num_inner_steps=3 * problem.ndim,
        num_delete=live // 2,
    )
    state, step, dead = sampler.init(problem.draw(seed, live)), jax.jit(sampler.step), []
    while not state.integrator.logZ_live - state.integrator.logZ < -3:
        key, used = jax.random.split(key)
        state, info = step(used, state)
        dead.append(info)
    estimates = jax.nn.logsumexp(log_weights(key, finalise(state, dead)), axis=0)
    return outcome(estimates.mean(), estimates.std())


SAMPLERS = {
    "sample": ("sequince_ns", front_door),
    "pipeline": ("sequince_ns", pipeline),
    "reference": ("sequince", pipeline),
    "dynesty": ("dynesty", dynesty),
    "nautilus": ("nautilus", nautilus),
    "ultranest": ("ultranest", ultranest),
    "blackjax": ("blackjax", blackjax),
}


def main(sampler, problem, seconds, fewest_seeds, options=None, cap=0):
    """Run seed after seed until `seconds` of CPU time are spent. At `cap`, report no runs."""
    warnings.simplefilter("ignore")
    module_name, run = SAMPLERS[sampler]
    module, xp = import_module(module_name), np
    if sampler == "blackjax":
        import_module("jax").config.update("jax_enable_x64", True)
        xp = import_module("jax.numpy")
    model = (ALL_PROBLEMS | RUGGED_PROBLEMS)[problem](xp=xp)

    def give_up(*_):
        print(json.dumps({"runs": [], "seconds": cap}))
        sys.exit()

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, cap)
    runs, started = [], time.process_time()
    while len(runs) < fewest_seeds or time.process_time() - started < seconds:
        runs.append(run(model, len(runs), **options or {}))
        runs[-1]["miss"] = runs[-1].pop("log_evidence") - model.log_evidence
    each = (time.process_time() - started) / len(runs)
    print(json.dumps({"module": module.__file__, "runs": runs, "seconds": each}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
