"""Models of counts beside NumPy and pypomp, and without --quick, inference on the flu model."""

import time

from bench_smcx import flu
from bench_smcx.suite_smcx import SAME_JAX, ask
from bench_smcx.worker_counts import DRAWS, LENGTH
from harness import print_table, verdict

START = {"beta": 0.004, "to_bed": 1.0, "reported": 0.8}


def speeds() -> None:
    filters = [{"task": "flu", "count": count} for count in (1000, 10_000)]
    draws = [{"task": task, "count": 10_000} for task in DRAWS]
    found = ask("counts", ["smcx", "numpy"], filters + draws)
    pypomp = ask("counts", ["pypomp"], filters, ("pypomp==1.1.0", SAME_JAX))["pypomp"]
    rows = [
        [
            f"{case['count']:,}",
            1e3 * ours["warm"],
            *(verdict(peer["warm"] / ours["warm"], 2) for peer in peers),
            ours["first"],
            peers[1]["first"],
            *(side["answer"] for side in (ours, *peers)),
        ]
        for case, ours, *peers in zip(filters, *found.values(), pypomp, strict=False)
    ]
    header = ["particles", "ms", "times NumPy", "times pypomp", "first call, s", "pypomp's"]
    print_table("The flu filter", [*header, "log likelihood", "NumPy's", "pypomp's"], rows)
    each = [[1e9 * side["warm"] / LENGTH / 10_000 for side in found[n][2:]] for n in found]
    print_table(
        "ns a draw", ["draw", "a whole filter step", "NumPy"], [*zip(DRAWS, *each, strict=True)]
    )


def inference() -> None:
    import smcx

    bounds = {"beta": (0, None), "to_bed": (0, None), "reported": (0, 1)}
    start = time.process_time()
    found = smcx.iterated_filter(0, flu.model, START, flu.IN_BED, bounds=bounds)
    print(found, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")
    for params in (found.params, flu.PARAMS):
        start = time.process_time()
        estimate = smcx.log_likelihood(0, flu.model(params), flu.IN_BED)
        print(params, estimate, f"{time.process_time() - start:.0f} CPU seconds", sep="\n")
    start = time.process_time()
    chains = smcx.pmmh(0, flu.model, flu.log_prior, START, flu.IN_BED)
    print(chains, chains.table(), f"{time.process_time() - start:.0f} CPU seconds", sep="\n")


def main(quick: bool) -> None:
    speeds()
    if not quick:
        inference()
