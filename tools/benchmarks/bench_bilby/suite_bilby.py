"""Our samplers in bilby: beside its default dynesty on a merger, and calibrated on simulations."""

import math

from harness import print_table, run_worker, verdict
from scipy import stats

REQUIREMENTS = "bilby>=2.8.3", "lalsuite"
MEMBERS = "sequince-core", "sequince-ns", "ensemble"


def ask(*request):
    return run_worker("bench_bilby.worker_bilby", request, REQUIREMENTS, members=MEMBERS)


def compare(n_free, seed, ours, theirs):
    gap = ours["log_bayes_factor"] - theirs["log_bayes_factor"]
    pvalues = [
        stats.ks_2samp(values, theirs["posterior"][name]).pvalue
        for name, values in ours["posterior"].items()
    ]
    return [
        n_free,
        seed,
        *(f"{run['log_bayes_factor']:.2f} ± {run['error']:.2f}" for run in (ours, theirs)),
        gap / math.hypot(ours["error"], theirs["error"]),
        float(min(pvalues)),
        *(f"{run['calls']:,}" for run in (ours, theirs)),
        verdict(theirs["calls"] / ours["calls"], 5),
    ]


def mergers(sizes, seeds):
    rows = []
    for n_free in sizes:
        theirs = ask("merger", "dynesty", n_free, 0)
        for seed in seeds:
            rows.append(compare(n_free, seed, ask("merger", "sequince", n_free, seed), theirs))
    header = ["Parameters", "Seed", "log B", "dynesty's", "Gap in errors", "Least KS p-value"]
    print_table("A merger of black holes", [*header, "Calls", "dynesty's", "Ratio"], rows)


def calibration(samplers, n_data_sets):
    rows = []
    for sampler in samplers:
        levels = ask("credible_levels", sampler, list(range(n_data_sets)))
        pvalues = [
            float(stats.kstest([row[name] for row in levels], "uniform").pvalue)
            for name in levels[0]
        ]
        rows.append([sampler, *pvalues, float(stats.combine_pvalues(pvalues).pvalue)])
    title = f"p-values of a probability-probability test, over {n_data_sets} data sets"
    print_table(title, ["Sampler", *levels[0], "Combined"], rows)


def main(quick):
    mergers([4] if quick else [4, 5], seeds=[0])
    calibration(["sequince", "ensemble"], 20 if quick else 100)
