"""smcx beside the reference, dynamax, cuthbert, particles, statsmodels and BlackJAX."""

import math
from collections.abc import Sequence
from importlib.metadata import version
from itertools import product
from statistics import geometric_mean
from typing import Any

from harness import print_table, run_worker, verdict

# The reference needs JAX below 0.11. Where ours qualifies, both sides run the same release.
_JAX = f"jax=={version('jax')}" if version("jax").startswith("0.10.") else "jax<0.11"
PEERS = ("smcx==2.1.0", "dynamax==1.0.3", "cuthbert==0.1.1", "blackjax==1.7.1", _JAX)
PARTICLES = ("particles==0.4",)


def ask(
    worker: str, libraries: list[str], cases: list[Any], requirements: Sequence[str] = ()
) -> Any:
    request = {"libraries": libraries, "cases": cases}
    answer = run_worker(f"worker_smcx_{worker}.py", request, requirements)
    if requirements and "smcx" in answer:
        answer["reference"] = answer.pop("smcx")
    return answer


def ratios(found: Any, library: str) -> list[float]:
    return [
        peer["warm"] / ours["warm"]
        for peer, ours in zip(found[library], found["smcx"], strict=True)
    ]


def particle_filters(quick: bool) -> None:
    runs = [(1000, 300)] if quick else [(1000, 300), (30_000, 50), (1_000_000, 10)]
    shapes = [*product(runs, (1, 10)), ((10_000, 100), 4)]
    cases = [
        {"count": count, "size": size, "length": length, "dtype": dtype}
        for ((count, length), size), dtype in product(shapes, ("float32", "float64"))
    ]
    found = ask("particle", ["smcx"], cases) | ask("particle", ["smcx", "cuthbert"], cases, PEERS)
    # particles has only float64, which stands against both of our precisions.
    wide = ask("particle", ["particles"], cases[1::2], PARTICLES)["particles"]
    found["particles"] = [entry for entry in wide for _ in range(2)]
    peers = ["reference", "cuthbert", "particles"]
    speedups = [ratios(found, peer) for peer in peers]
    rows = [
        [
            f"{case['count']:,}",
            case["size"],
            case["dtype"],
            1e9 * ours["warm"] / case["count"] / case["length"],
            *rest,
        ]
        for case, ours, *rest in zip(cases, found["smcx"], *speedups, strict=True)
    ]
    rows.append(
        ["geometric mean", "", "", "", *map(verdict, map(geometric_mean, speedups), (3, 2, 2))]
    )
    rows.append(["least", "", "", "", *(verdict(min(column), 2) for column in speedups)])
    header = ["particles", "d", "dtype", "ns per particle and step", *peers]
    print_table("Bootstrap filter, warm: times faster than each peer", header, rows)


def kalman_cases(pairs: list[tuple[str, int]]) -> list[Any]:
    return [
        {
            "size": size,
            "length": 100 if variant == "vmap" else 1000,
            "variant": variant,
            "smooth": smooth,
        }
        for (variant, size), smooth in product(pairs, (False, True))
    ]


def kalman_table(title: str, cases: list[Any], peers: list[str]) -> None:
    found = ask("kalman", ["smcx", "statsmodels"], cases) | ask("kalman", peers, cases, PEERS)
    rivals = [library for library in found if library not in ("smcx", "statsmodels")]
    rows = []
    for index, case in enumerate(cases):
        ours = found["smcx"][index]
        for library in ("statsmodels", *rivals):
            if not math.isclose(found[library][index]["loglik"], ours["loglik"], rel_tol=1e-4):
                raise RuntimeError(f"{library} disagrees on the likelihood of {case}.")
        fastest = min(rivals, key=lambda library: found[library][index]["warm"])
        against: list[Any] = [ratios(found, library)[index] for library in (fastest, "statsmodels")]
        if case["variant"] in ("fixed", "seasonal"):
            against = list(map(verdict, against, (2, 2 if case["size"] <= 4 else 1)))
        task = "smoother" if case["smooth"] else "filter"
        rows.append(
            [
                case["variant"],
                case["size"],
                task,
                1e6 * ours["warm"] / case["length"],
                fastest,
                *against,
            ]
        )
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
        # dynamax gives NaN for a series with gaps.
        gaps = kalman_cases([("gaps", 4), ("gaps", 32)])
        kalman_table("Kalman, warm, a tenth of the entries missing", gaps, ["cuthbert"])


def plain_calls() -> None:
    bootstrap = {"count": 1000, "size": 1, "length": 300, "dtype": "float64", "plain": True}
    tasks = {"bootstrap filter": ("particle", bootstrap)}
    for name, case in zip(("filter", "smoother"), kalman_cases([("plain", 13)]), strict=True):
        tasks[f"Kalman {name}"] = "kalman", case
    rows = []
    for name, (worker, case) in tasks.items():
        (ours,) = ask(worker, ["smcx"], [case])["smcx"]
        (peer,) = ask(worker, ["smcx"], [case], PEERS)["reference"]
        first = verdict(peer["first"] / ours["first"], 1)
        rows.append([name, ours["first"], first, 1e3 * ours["warm"], peer["warm"] / ours["warm"]])
    header = [
        "task",
        "first call, s",
        "times the reference",
        "later calls, ms",
        "times the reference",
    ]
    print_table("Plain calls in a new process, with no jit of the caller's", header, rows)


def tempering(quick: bool) -> None:
    # Each problem lists seeds for each number of sweeps: ours, BlackJAX's and the reference's.
    problems = [(10, 2000, {None: 60}, {None: 20, 20: 40, 40: 30}, {None: 3})]
    if not quick:
        problems.append((50, 1000, {None: 10}, {None: 4, 100: 4, 200: 5}, {None: 3}))
    rows = []
    for size, count, *plans in problems:
        costs = []
        for library, plan, needs in zip(
            ("smcx", "blackjax", "smcx"), plans, ((), PEERS, PEERS), strict=True
        ):
            cases = [
                {"size": size, "count": count, "steps": s, "seeds": n} for s, n in plan.items()
            ]
            ((name, answers),) = ask("temper", [library], cases, needs).items()
            for case, answer in zip(cases, answers, strict=True):
                costs.append(answer["mse"] * answer["warm"])
                ratio = verdict(costs[-1] / costs[0], 2) if needs else ""
                figures = [answer[field] for field in ("mse", "warm", "first")]
                rows.append(
                    [size, name, case["steps"] or "default", case["seeds"], *figures, ratio]
                )
    header = [
        "d",
        "library",
        "sweeps",
        "seeds",
        "MSE of log Z",
        "s",
        "first call, s",
        "MSE × s over ours",
    ]
    print_table("Tempering", header, rows)


def main(quick: bool) -> None:
    particle_filters(quick)
    kalman_filters(quick)
    plain_calls()
    tempering(quick)
