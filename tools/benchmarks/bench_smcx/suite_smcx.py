"""smcx's particle methods beside the reference, cuthbert, particles and BlackJAX."""

from collections.abc import Sequence
from importlib.metadata import version
from itertools import product
from statistics import geometric_mean
from typing import Any

from harness import print_table, run_worker, verdict

# The reference needs JAX below 0.11. Where ours qualifies, both sides run the same release.
SAME_JAX = f"jax=={version('jax')}" if version("jax").startswith("0.10.") else "jax<0.11"
PEERS = ("smcx==2.1.0", "dynamax==1.0.3", "cuthbert==0.1.1", "blackjax==1.7.1", SAME_JAX)
PARTICLES = ("particles==0.4",)


def ask(
    worker: str, libraries: list[str], cases: list[Any], requirements: Sequence[str] = ()
) -> Any:
    request = {"libraries": libraries, "cases": cases}
    answer = run_worker(f"bench_smcx.worker_{worker}", request, requirements)
    if requirements and "smcx" in answer:
        answer["reference"] = answer.pop("smcx")
    return answer


def ratios(found: Any, library: str) -> list[float]:
    return [
        peer["warm"] / ours["warm"]
        for peer, ours in zip(found[library], found["smcx"], strict=True)
    ]


def particle_filters(quick: bool) -> None:
    runs = [(1000, 300), (30_000, 50), (1_000_000, 10)]
    shapes = [*product(runs, (1, 10)), ((10_000, 100), 4)][:: 3 if quick else 1]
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


def other_tasks() -> None:
    tasks = ["bootstrap, plain", "auxiliary", "guided", "liu-west", "custom", "vmap", "score"]
    tasks += ["update", "simulate", "forecast", "ancestry", "diagnose", "quantiles"]
    for count, size, length in [(100, 1, 200), (20_000, 3, 20)]:
        cases = [{"task": task, "count": count, "size": size, "length": length} for task in tasks]
        found = ask("tasks", ["smcx"], cases) | ask("tasks", ["smcx"], cases, PEERS)
        found |= ask("tasks", ["particles"], cases, PARTICLES)
        rows = [
            [
                task,
                1e3 * ours["warm"],
                *(p["warm"] / ours["warm"] if p["warm"] else "" for p in peers),
            ]
            for task, ours, *peers in zip(tasks, *found.values(), strict=True)
        ]
        title = f"{count:,} particles of {size} states, {length} steps: times faster than each peer"
        print_table(title, ["task", "ms", "reference", "particles"], rows)


def small_calls() -> None:
    tasks = ["mean", "mean from log weights", "mean and variance"]
    tasks += ["systematic", "stratified", "multinomial", "residual"]
    tasks += ["systematic, JAX key", "multinomial, JAX key"]
    cases = [
        {"task": task, "count": count, "size": size, "length": length}
        for task in tasks
        for count, size, length in [(100, 1, 200), (20_000, 3, 20)]
    ]
    found = ask("tasks", ["smcx"], cases) | ask("tasks", ["particles"], cases, PARTICLES)
    rows = [
        [case["task"], f"{case['count']:,}", 1e3 * ours["warm"], ratio]
        for case, ours, ratio in zip(cases, found["smcx"], ratios(found, "particles"), strict=True)
    ]
    print_table("Means and resamplers", ["task", "particles", "ms", "times particles"], rows)


def plain_calls() -> None:
    case = {"count": 1000, "size": 1, "length": 300, "dtype": "float64", "plain": True}
    (ours,) = ask("particle", ["smcx"], [case])["smcx"]
    (peer,) = ask("particle", ["smcx"], [case], PEERS)["reference"]
    first = verdict(peer["first"] / ours["first"], 1)
    print_table(
        "A plain call of the bootstrap filter in a new process, with no jit of the caller's",
        ["first call, s", "times the reference", "later calls, ms", "times the reference"],
        [[ours["first"], first, 1e3 * ours["warm"], peer["warm"] / ours["warm"]]],
    )


def inference(quick: bool) -> None:
    # Each gives the task, T, state particles, parameter samples (for each chain) and moves.
    sizes = [("pmmh", 50, 100, 500, 0), ("smc2", 50, 100, 200, 3)]
    sizes += [(task, 200, 1000, 0, 1) for task in ("backward", "backward, jit")]
    if not quick:
        sizes += [("backward", 100, 10_000, 0, 2), ("backward", 50, 100_000, 0, 1)]
        sizes += [("pmmh", 100, 500, 500, 0), ("smc2", 100, 500, 300, 3)]
    fields = "task", "length", "count", "samples", "steps"
    cases = [dict(zip(fields, size, strict=True)) for size in sorted(sizes)]
    ours = ask("inference", ["smcx"], cases)["smcx"]
    peers = list(enumerate(ask("inference", ["particles"], cases, PARTICLES)["particles"]))
    nested = [index for index, case in enumerate(cases) if case["task"] == "smc2"]
    reference = ask("inference", ["smcx"], [cases[index] for index in nested], PEERS)["reference"]
    rows = []
    for name, target, answers in (
        ("particles", 3, peers),
        ("reference", 2, zip(nested, reference, strict=True)),
    ):
        for index, peer in answers:
            own = ours[index]
            ratio = verdict(peer["warm"] / own["warm"], target)
            figures = [side[field] for field in ("first", "answer") for side in (own, peer)]
            rows.append(
                [*(v or "" for v in cases[index].values()), name, own["warm"], ratio, *figures]
            )
    header = ["task", "T", "particles", "samples", "moves", "peer", "s", "times the peer"]
    header += ["first call, s", "the peer's", "answer", "the peer's"]
    print_table("Smoothing and parameters, warm", header, rows)


def tempering(quick: bool) -> None:
    # Each problem lists seeds for each number of sweeps: ours, BlackJAX's and the reference's.
    problems = [(10, 2000, {None: 100}, {None: 20, 20: 30, 40: 100}, {None: 3})]
    problems.append((50, 1000, {None: 30}, {None: 4, 200: 4}, {None: 3}))
    if quick:
        problems = [(10, 2000, {None: 20}, {20: 20}, {None: 2})]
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
    other_tasks()
    small_calls()
    plain_calls()
    inference(quick)
    tempering(quick)
