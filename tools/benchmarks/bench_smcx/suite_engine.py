"""smcx's linear engine beside statsmodels, and its streams beside filterpy."""

import os
import subprocess
import sys
import tempfile
import time

from bench_smcx.suite_kalman import require_agreement
from bench_smcx.suite_smcx import ask
from harness import ONE_THREAD, print_table, verdict

OURS = """
import smcx
smcx.kalman_forecast(smcx.kalman_filter(0, 0, 1, 1, 1, 1, [1, 2, 3], diffuse=True), 1, 1, 1, 1, 2)
"""
THEIRS = """
from statsmodels.tsa.statespace.structural import UnobservedComponents
UnobservedComponents([1.0, 2, 3], "llevel", use_exact_diffuse=True).filter([1, 1]).forecast(2)
"""


def seconds(script: str, **variables: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | ONE_THREAD | variables, check=True
    )
    return time.perf_counter() - start


def likelihoods(quick: bool) -> None:
    sizes = (13,) if quick else (5, 13, 25, 53)
    cases = [{"task": task, "size": size} for size in sizes for task in ("likelihood", "gradient")]
    found = ask("engine", ["smcx", "statsmodels"], cases)
    require_agreement(found, cases)
    rows = [
        [*case.values(), 1e6 * ours["warm"], 1e6 * peer["warm"], peer["warm"] / ours["warm"]]
        for case, ours, peer in zip(cases, *found.values(), strict=True)
    ]
    header = ["task", "d", "µs per step", "statsmodels' likelihood", "times that"]
    print_table("Seasonal models with a diffuse start", header, rows)


def streams() -> None:
    targets = {"linear": 1, "extended": 1 / 3, "unscented": 1}
    cases = [{"task": task} for task in targets]
    found = ask("engine", ["smcx"], cases) | ask("engine", ["filterpy"], cases, ["filterpy==1.4.5"])
    rows = [
        [task, 1e6 * ours["warm"], 1e6 * peer["warm"], verdict(peer["warm"] / ours["warm"], target)]
        for (task, target), ours, peer in zip(targets.items(), *found.values(), strict=True)
    ]
    print_table("One update of a stream", ["filter", "µs", "filterpy", "times filterpy"], rows)


def cold_start(quick: bool) -> None:
    ours, theirs = (min(seconds(script) for _ in range(3)) for script in (OURS, THEIRS))
    rows = [["engine cached", ours, theirs, verdict(theirs / ours, 2)]]
    if not quick:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(["compiling it", seconds(OURS, NUMBA_CACHE_DIR=folder), "", ""])
    print_table("From a new process to a forecast", ["", "s", "statsmodels", "times that"], rows)


def main(quick: bool) -> None:
    likelihoods(quick)
    streams()
    cold_start(quick)
