"""What the smcx workers share: a stopwatch, and the exchange with the suite."""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any


def best_time(run: Callable[[], Any], budget: float = 0.15) -> tuple[float, float, Any]:
    """Seconds for the first call and for the best later one, and the result."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < budget:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:]), result


def serve(measure: Callable[..., Any]) -> None:
    """Answer with `measure(library, **case)` for each library and case of the request."""
    request = json.loads(sys.argv[1])
    for library in request["libraries"]:
        print(f"{library}: {import_module(library).__file__}", file=sys.stderr)
    answer = {
        library: [measure(library, **case) for case in request["cases"]]
        for library in request["libraries"]
    }
    print(json.dumps(answer))
