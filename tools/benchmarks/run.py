"""Run Sequince and its peers side by side, and print the ratios.

Each package has a folder `bench_PACKAGE`; the prefix keeps it from shadowing the package. A suite
is a file `suite_NAME.py` in one of them, with a function `main(quick)`.
"""

import argparse
import platform
from importlib import import_module

import psutil
from harness import HERE


def main() -> None:
    available = {
        path.stem.removeprefix("suite_"): f"{path.parent.name}.{path.stem}"
        for path in sorted(HERE.glob("bench_*/suite_*.py"))
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(available)}; default: all")
    parser.add_argument("--quick", action="store_true", help="fewer seeds and sizes; rough figures")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(available):
        parser.error(f"no suite named {', '.join(sorted(unknown))}")
    print(f"{platform.machine()}, {psutil.cpu_count()} cores, Python {platform.python_version()}")
    for suite in options.suites or available:
        import_module(available[suite]).main(options.quick)


if __name__ == "__main__":
    main()
