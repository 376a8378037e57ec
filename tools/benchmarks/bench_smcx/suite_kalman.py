"""smcx's Gaussian methods beside the reference, dynamax, cuthbert and statsmodels."""

import math
from itertools import product
from typing import Any

from bench_smcx.suite_smcx import PEERS, ask, ratios
from harness import print_table, verdict


def kalman_cases(pairs: list[tuple[str, int]], tasks: Any = ("filter", "smoother")) -> list[Any]:
    return [
        {
            "size": size,
            "length": 100 if variant == "vmap" else 300 if size > 32 else 1000,
            "variant": variant,
            "task": task,
        }
        for (variant, size), task in product(pairs, tasks)
    ]


def require_agreement(found: Any, cases: list[Any]) -> None:
    for library, answers in found.items():
        for case, ours, theirs in zip(cases, found["smcx"], answers, strict=True):
            if not math.isclose(theirs["loglik"], ours["loglik"], rel_tol=1e-4):
                raise RuntimeError(f"{library} disagrees on the likelihood of {case}.")


def kalman_table(title: str, cases: list[Any], peers: list[str]) -> None:
    found = ask("kalman", ["smcx", "statsmodels"], cases) | ask("kalman", peers, cases, PEERS)
    rivals = [library for library in found if library not in ("smcx", "statsmodels")]
    require_agreement(found, cases)
    rows = []
    for index, case in enumerate(cases):
        ours = found["smcx"][index]
        fastest = min(rivals, key=lambda library: found[library][index]["warm"])
        against: list[Any] = [ratios(found, library)[index] for library in (fastest, "statsmodels")]
        if case["variant"] in ("fixed", "seasonal") and case["size"] <= 32:
            against = list(map(verdict, against, (2, 2 if case["size"] <= 4 else 1)))
        step = 1e6 * ours["warm"] / case["length"]
        rows.append([case["variant"], case["size"], case["task"], step, fastest, *against])
    header = [
        "model",
        "d",
        "task",
        "µs per step",
        "fastest in JAX",
        "times that",
        "times statsmodels",
    ]
    print_table(title, header, rows)


def kalman_filters(quick: bool) -> None:
    fixed = [("fixed", size) for size in ((4,) if quick else (1, 4, 13, 32))]
    cases = kalman_cases(fixed if quick else [*fixed, ("seasonal", 13)])
    kalman_table("Kalman, warm, complete float64 data", cases, ["smcx", "dynamax", "cuthbert"])
    if not quick:
        others = [*product(("varying", "float32"), (4, 32)), ("vmap", 1), ("vmap", 4)]
        kalman_table("Kalman, warm, other settings", kalman_cases(others), ["dynamax"])
        large = kalman_cases([("fixed", 100), ("varying", 100), ("seasonal", 53)])
        kalman_table("Kalman, warm, many states", large, ["dynamax"])
        # dynamax gives NaN for a series with gaps.
        gaps = kalman_cases([("gaps", 4), ("gaps", 32), ("sensors", 4)])
        kalman_table("Kalman, warm, a tenth of the entries missing", gaps, ["cuthbert"])


def other_tasks() -> None:
    cases = kalman_cases(
        [("fixed", 2), ("fixed", 8), ("seasonal", 13), ("fixed", 32)], ["gradient"]
    )
    cases += kalman_cases([("fixed", 4), ("fixed", 20)], ["extended", "unscented"])
    found = ask("kalman", ["smcx"], cases) | ask("kalman", ["dynamax"], cases, PEERS)
    require_agreement(found, cases)
    rows = [
        [
            *(case[name] for name in ("task", "variant", "size")),
            1e6 * ours["warm"] / case["length"],
            peer["warm"] / ours["warm"],
            *(answer["memory"] / 1e6 for answer in (ours, peer)),
        ]
        for case, ours, peer in zip(cases, found["smcx"], found["dynamax"], strict=True)
    ]
    header = ["task", "model", "d", "µs per step", "times dynamax", "MB", "dynamax, MB"]
    print_table("Gradients and nonlinear filters, warm", header, rows)


def plain_calls() -> None:
    rows = []
    for name, case in zip(("filter", "smoother"), kalman_cases([("plain", 13)]), strict=True):
        (ours,) = ask("kalman", ["smcx"], [case])["smcx"]
        (peer,) = ask("kalman", ["smcx"], [case], PEERS)["reference"]
        first = verdict(peer["first"] / ours["first"], 1)
        rows.append([name, ours["first"], first, 1e3 * ours["warm"], peer["warm"] / ours["warm"]])
    header = ["task", "first call, s", "times the reference", "later, ms", "times the reference"]
    print_table("Plain calls in a new process, with no jit of the caller's", header, rows)


def fits(quick: bool) -> None:
    names = ["Nile"] if quick else ["Nile", "sunspots", "quarterly CO2", "monthly CO2"]
    found = ask("fit", ["smcx", "statsmodels"], [{"name": name} for name in names])
    rows = [
        [
            name,
            ours["size"],
            1e3 * ours["warm"],
            verdict(peer["warm"] / ours["warm"], 2),
            ours["first"],
            peer["first"],
            ours["loglik"] - peer["loglik"],
        ]
        for name, ours, peer in zip(names, found["smcx"], found["statsmodels"], strict=True)
    ]
    header = [
        "series",
        "d",
        "ms",
        "times statsmodels",
        "first, s",
        "theirs, s",
        "loglik over theirs",
    ]
    print_table("Maximum likelihood with standard errors", header, rows)


def main(quick: bool) -> None:
    kalman_filters(quick)
    if not quick:
        other_tasks()
    plain_calls()
    fits(quick)
