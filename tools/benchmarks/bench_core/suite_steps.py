"""The cost of one SMC iteration with the same kernel: five sweeps on a 10-d Gaussian."""

from harness import REFERENCE_SEQUINCE, print_table, run_worker, verdict

METHODS = {"standard_bayesian": "tempering", "nested_sampling": "nested sampling"}
KERNELS = ["numpy minipcn", "numpy walk", "compiled walk", "compiled blackjax-walk"]


def compare(peer, cases, target, requirements=()):
    ours = run_worker("bench_core.worker_steps", {"library": "sequince", "cases": cases})
    theirs = run_worker("bench_core.worker_steps", {"library": peer, "cases": cases}, requirements)
    if requirements:
        print(f"\nours: {ours['module']}\nreference: {theirs['module']}")
    rows = [
        [METHODS[method], kernel, size, 1e3 * mine, 1e3 * other, verdict(other / mine, target)]
        for (method, kernel, size), mine, other in zip(
            cases, ours["seconds"], theirs["seconds"], strict=True
        )
    ]
    header = ["Method", "Kernel", "Particles", "Ours, ms", "Theirs, ms", "Ratio"]
    print_table(f"One iteration, against {peer}", header, rows)


def main(quick):
    sizes = [100, 10_000 if quick else 100_000]
    cases = [(method, kernel, size) for method in METHODS for kernel in KERNELS for size in sizes]
    compare("reference", cases, 2, REFERENCE_SEQUINCE)
    tempering = [("standard_bayesian", kernel, size) for kernel in KERNELS[2:] for size in sizes]
    compare("blackjax", tempering, 1)
