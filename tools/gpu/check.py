"""On a GPU, check the CUDA back end and then time it against its targets. See docs/gpu.md.

Each section runs in a process of its own, since one bad access breaks CUDA for the whole process.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tools/benchmarks"), str(ROOT / "packages/sequince-gpu/tests")]

from gpu_checks import CHECKS  # noqa: E402
from gpu_timings import TIMINGS  # noqa: E402

from sequince import SequinceError  # noqa: E402
from sequince_gpu.runtime import cupy_with_device  # noqa: E402

SANITIZERS = "memcheck", "racecheck", "initcheck"
SANITIZED = "streams", "division", "densities", "trajectories", "fused"
SECTIONS = [*CHECKS, *SANITIZERS, *TIMINGS]


def run_here(names, cupy, small):
    """Run sections in this process, and return the exit status."""
    status = 0
    for name in names:
        try:
            for line in (CHECKS | TIMINGS)[name](cupy, small) or ():
                print(f"RESULT {line}", flush=True)
        except Exception:
            traceback.print_exc()
            status = 1
    return status


def command_for(section, small):
    script = [sys.executable, __file__, "--here"]
    if section not in SANITIZERS:
        return [*script, section, *["--small"] * small]
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    return [tool, "--tool", section, "--error-exitcode", "1", *script, "--small", "--no-pool"] + [
        name for name in SANITIZED if section != "racecheck" or name == "fused"
    ]


def run_section(section, command, limit):
    started = time.monotonic()
    # JAX would otherwise take three quarters of the GPU's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, env=environment, timeout=limit, check=False, **pipes)
        output, status = done.stdout, "FAILED" if done.returncode else "ok"
    except subprocess.TimeoutExpired as error:
        output, status = error.stdout or b"", "TIMED OUT"
    except FileNotFoundError as error:
        output, status = str(error).encode(), "NOT RUN"
    seconds, log = round(time.monotonic() - started), output.decode(errors="replace")
    print(f"{section}: {status} in {seconds} s", flush=True)
    return {"section": section, "status": status, "seconds": seconds, "log": log}


def summarize(reports):
    """The text to print last, and whether every check passed and every target was met."""
    lines = []
    for report in reports:
        log = report["log"].splitlines()
        lines.append(f"{report['section']}: {report['status']}")
        lines += [f"    {line[7:]}" for line in log if line.startswith("RESULT ")]
        if report["status"] != "ok":
            lines += [f"    | {line[:160]}" for line in log[-6:]]
    text = "\n".join(lines)
    return text, all(report["status"] == "ok" for report in reports) and "MISSES" not in text


def run_all(sections, small, limit, report_file):
    reports = []

    def run(section):
        reports.append(run_section(section, command_for(section, small), limit))

    def save():
        if report_file:
            report_file.write_text(json.dumps(reports, indent=1))

    # Checks spend most of their time compiling, so they share the GPU. Timings have it alone.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for _ in pool.map(run, [section for section in sections if section not in TIMINGS]):
            save()
    for section in (section for section in sections if section in TIMINGS):
        run(section)
        save()
    text, passed = summarize(sorted(reports, key=lambda report: SECTIONS.index(report["section"])))
    print(f"\n{text}")
    return 0 if passed else 1


def main(arguments=None):
    groups = {"checks": [*CHECKS, *SANITIZERS], "timings": list(TIMINGS)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join([*groups, *SECTIONS])}")
    parser.add_argument("--small", action="store_true", help="tiny sizes; the figures mean nothing")
    parser.add_argument("--limit", type=float, default=450, help="seconds for each section")
    parser.add_argument("--report", type=Path, help="a JSON file for every section's whole output")
    parser.add_argument("--here", action="store_true", help="run in this process, to debug")
    parser.add_argument("--no-pool", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    sections = [part for name in options.sections or groups for part in groups.get(name, [name])]
    if unknown := set(sections) - set(CHECKS | TIMINGS if options.here else SECTIONS):
        parser.error(f"cannot run {', '.join(sorted(unknown))}")
    try:
        cupy = cupy_with_device()
    except SequinceError as error:
        return str(error)
    if options.no_pool:
        # The sanitizer cannot see an overrun that stays inside one of the pool's blocks.
        cupy.cuda.set_allocator(None)
    if options.here:
        return run_here(sections, cupy, options.small)
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}, CuPy {cupy.__version__}, {os.cpu_count()} cores", flush=True)
    return run_all(sections, options.small, options.limit, options.report)


if __name__ == "__main__":
    sys.exit(main())
