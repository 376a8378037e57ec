"""Runs through `bilby.run_sampler`, with every sampler's default settings."""

import json
import sys

import bilby
import numpy as np
from bilby.core.prior import LogUniform, PriorDict, Uniform
from harness import HERE

KEPT = HERE.parents[1] / "dist/benchmarks/bilby"
"""dynesty's checkpoints and results stay here, since its runs are long."""
UNSAVED = {"save": False, "check_point": False, "progress": False}


def merger(sampler, n_free, seed):
    from bench_bilby.black_holes import problem

    kept = {"outdir": str(KEPT), "label": f"n{n_free}", "save": "json", "check_point_plot": False}
    options = kept if sampler == "dynesty" else UNSAVED
    result = bilby.run_sampler(*problem(n_free), sampler=sampler, seed=seed, **options)
    return {
        "log_bayes_factor": result.log_bayes_factor,
        "error": result.log_evidence_err,
        "calls": int(result.num_likelihood_evaluations),
        "posterior": result.posterior[result.search_parameter_keys].to_dict("list"),
        "warnings": result.meta_data["run_statistics"].get("warnings"),
    }


def ringdown(time, amplitude, decay, phase):
    return amplitude * np.exp(-time / decay) * np.cos(2 * np.pi * time + phase)


class Ringdown(bilby.Likelihood):
    """A damped oscillation in noise of unit variance."""

    def __init__(self, truth, rng):
        super().__init__()
        self.time = np.linspace(0, 4, 32)
        self.data = ringdown(self.time, **truth) + rng.normal(size=self.time.size)

    def log_likelihood(self, parameters):
        residuals = self.data - ringdown(self.time, **parameters)
        return -0.5 * residuals @ residuals


def credible_levels(sampler, seeds):
    """For each data set, the share of each parameter's posterior that is below its true value."""
    levels = []
    for seed in seeds:
        bilby.core.utils.random.seed(seed)
        phase = Uniform(0, 2 * np.pi, boundary="periodic")
        priors = PriorDict(
            {"amplitude": Uniform(0, 5), "decay": LogUniform(0.3, 5), "phase": phase}
        )
        truth = priors.sample()
        likelihood = Ringdown(truth, bilby.core.utils.random.rng)
        result = bilby.run_sampler(
            likelihood, priors, sampler=sampler, injection_parameters=truth, **UNSAVED
        )
        levels.append(result.get_all_injection_credible_levels())
    return levels


if __name__ == "__main__":
    bilby.core.utils.logger.setLevel("ERROR")
    task, *arguments = json.loads(sys.argv[1])
    answer = {"merger": merger, "credible_levels": credible_levels}[task](*arguments)
    print("\n" + json.dumps(answer))
