"""Runs of the slow peers, kept by version and processor so that each is made only once.

To add some, in tools/benchmarks: python -m bench_ns.peer_cache PEER PROBLEM [PROBLEM ...]
"""

import json
import platform
import re
import sys
from pathlib import Path

from harness import run_worker

CACHE = Path(__file__).with_name("peer_runs.json")
PEERS = {
    "dynesty": "dynesty==3.2.0",
    "nautilus": "nautilus-sampler==1.0.6",
    "ultranest": "ultranest==4.6.3",
    "blackjax": "blackjax==1.7.1",
}


def processor():
    details = Path("/proc/cpuinfo")
    named = details.exists() and re.search(r"model name\s*: (.*)", details.read_text())
    return named[1] if named else platform.processor()


def _read():
    return json.loads(CACHE.read_text()) if CACHE.exists() else {}


def _label(peer, problem):
    return f"{PEERS[peer]} on {problem}, {processor()}"


def peer_runs(peer, problem):
    """None if they have not been made."""
    return _read().get(_label(peer, problem))


def add_runs(peer, problem):
    """At least one seed, and as many as fit in five CPU seconds."""
    request = {"sampler": peer, "problem": problem, "seconds": 5, "fewest_seeds": 1}
    found = run_worker("bench_ns.worker_evidence", request, [PEERS[peer], "scipy"])
    del found["module"]
    entries = sorted((_read() | {_label(peer, problem): found}).items())
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(runs)}" for name, runs in entries)
    CACHE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        add_runs(sys.argv[1], name)
