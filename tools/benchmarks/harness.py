"""What every benchmark suite shares: environments for peers, and tables of ratios."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
REFERENCE_SEQUINCE = ("sequince==0.1.0b1", "minipcn==0.3.0a1", "blackjax", "jax<0.11")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def run_worker(
    module: str, request: Any, requirements: Sequence[str] = (), members: Sequence[str] = ()
) -> Any:
    """Run a module of this folder in a new process, with JSON in its argument and last line.

    With `requirements` it gets an environment of its own. The references need one, because they
    share our import names. `members` are those of our packages that it should hold too.
    """
    python = [sys.executable]
    if requirements:
        packages = [f"--with={requirement}" for requirement in requirements]
        packages += [f"--with-editable={HERE.parents[1] / 'packages' / name}" for name in members]
        uv = os.environ.get("UV", "uv")
        python = [uv, "run", "--quiet", "--no-project", "--isolated", *packages, "python"]
    finished = subprocess.run(
        [*python, "-m", module, json.dumps(request)],
        cwd=HERE,
        env=os.environ | ONE_THREAD,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(finished.stdout.splitlines()[-1])


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table, with numbers to three significant digits."""
    cells = [header, *([f"{c:.3g}" if isinstance(c, float) else str(c) for c in r] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[c.ljust(width) for c, width in zip(row, widths, strict=True)] for row in cells]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n", *("| " + " | ".join(line) + " |" for line in lines), sep="\n", flush=True)


def verdict(figure: float, target: float) -> str:
    """A figure, and whether it reaches its target."""
    return f"{figure:.3g} ({'meets' if figure >= target else 'MISSES'} {target:g})"
