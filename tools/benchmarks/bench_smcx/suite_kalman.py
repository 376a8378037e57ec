"""smcx's Gaussian methods beside dynamax, cuthbert and statsmodels."""

import math
from itertools import product
from typing import Any

from bench_smcx.suite_smcx import PEERS, ask, ratios
from harness import print_table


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


def kalman_table(title: str, cases: list[Any], peer: str) -> None:
    found = ask("kalman", ["smcx", "statsmodels"], cases) | ask("kalman", [peer], cases, PEERS)
    require_agreement(found, cases)
    columns = zip(
        cases, found["smcx"], ratios(found, peer), ratios(found, "statsmodels"), strict=True
    )
    rows = [
        [case["variant"], case["size"], case["task"], 1e6 * ours["warm"] / case["length"], *against]
        for case, ours, *against in columns
    ]
    header = ["model", "d", "task", "µs per step", f"times {peer}", "times statsmodels"]
    print_table(title, header, rows)


def kalman_filters(quick: bool) -> None:
    models = [("fixed", size) for size in (1, 4, 13, 32, 100)] + [
        ("seasonal", 13),
        ("seasonal", 53),
    ]
    models += [
        *product(("varying", "float32"), (4, 32)),
        ("varying", 100),
        ("vmap", 1),
        ("vmap", 4),
    ]
    kalman_table("Kalman, warm", kalman_cases([("fixed", 4)] if quick else models), "dynamax")
    if not quick:
        # dynamax gives NaN for a series with gaps.
        gaps = kalman_cases([("gaps", 4), ("gaps", 32), ("sensors", 4)])
        kalman_table("Kalman, warm, a tenth of the entries missing", gaps, "cuthbert")


def other_tasks(title: str, cases: list[Any]) -> None:
    found = ask("kalman", ["smcx"], cases) | ask("kalman", ["dynamax"], cases, PEERS)
    require_agreement(found, cases)
    rows = [
        [
            *(case[name] for name in ("task", "variant", "size")),
            1e6 * ours["warm"] / case["length"],
            peer["warm"] / ours["warm"],
        ]
        for case, ours, peer in zip(cases, found["smcx"], found["dynamax"], strict=True)
    ]
    print_table(title, ["task", "model", "d", "µs per step", "times dynamax"], rows)


def gradients() -> None:
    models = [("fixed", 2), ("fixed", 8), ("seasonal", 13), ("fixed", 32)]
    other_tasks("Gradients, warm", kalman_cases(models, ["gradient"]))


def main(quick: bool) -> None:
    kalman_filters(quick)
    if not quick:
        gradients()
        cases = kalman_cases([("fixed", 4), ("fixed", 20)], ["extended", "unscented"])
        other_tasks("Nonlinear filters, warm", cases)
