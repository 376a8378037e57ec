"""One run of a peer that is made for slow likelihoods. It runs in that peer's environment.

In tools/benchmarks: python -m bench_ns.worker_budget PEER PROBLEM
"""

import sys
import time

import numpy as np
from problems import ALL_PROBLEMS
from scipy import stats


def pyvbmc(log_likelihood, problem):
    """It starts from the best of 100 draws of the prior, as `sample` does."""
    from pyvbmc import VBMC

    np.random.seed(0)  # noqa: NPY002
    low, widths, draws = problem.low[None], problem.widths[None], problem.draw(0, 100)
    start = draws[np.argmax([log_likelihood(point) for point in draws])]
    bounds = low, low + widths, low + 0.16 * widths, low + 0.84 * widths
    _, found = VBMC(
        lambda x: log_likelihood(x) - np.log(widths).sum(), start, *bounds, {"display": "off"}
    ).optimize()
    return found["elbo"], found["elbo_sd"]


def pocomc(log_likelihood, problem):
    from pocomc import Prior, Sampler

    prior = Prior(list(map(stats.uniform, problem.low, problem.widths)))
    sampler = Sampler(prior, log_likelihood, random_state=0)
    sampler.run(progress=False)
    return sampler.evidence()


def main(peer, name):
    problem, calls, started = ALL_PROBLEMS[name](), [], time.process_time()

    def counted(x):
        calls.append(1)
        return float(problem.log_likelihood(np.ravel(x)))

    log_evidence, error = {"pyvbmc": pyvbmc, "pocomc": pocomc}[peer](counted, problem)
    print(
        f"{peer} on {name}: off by {log_evidence - problem.log_evidence:+.3f} ± {error:.3f}, "
        f"{len(calls):,} calls, {time.process_time() - started:.0f} CPU s"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
