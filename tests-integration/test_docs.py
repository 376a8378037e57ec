"""The Python blocks of each page run in order, as one script, and save its pictures."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")])
FRAMEWORKS = ["bilby", "cobaya", "numpyro", "pymc"]
AS_FOR_USERS = {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def label(page):
    return str(page.relative_to(ROOT))


def marked(page):
    """A page runs under the markers of the frameworks that it imports, or else as a slow test."""
    imported = re.findall(r"^\s*(?:from|import) (\w+)", "\n".join(blocks(page)), re.MULTILINE)
    markers = [name for name in FRAMEWORKS if name in imported] or ["slow"]
    return pytest.param(page, marks=[getattr(pytest.mark, name) for name in markers])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if blocks(page)], ids=label)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)))
    finished = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | AS_FOR_USERS | {"MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    # A picture in another folder comes from a script in docs/examples.
    pictures = re.findall(r"!\[.*\]\(([^/)\n]*)\)", page.read_text())
    assert [name for name in pictures if not (tmp_path / name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_page_names_every_folder_and_only_what_exists():
    named = set(re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text()))
    assert [path for path in named if not any(ROOT.glob(f"packages/*/src/{path}"))] == []
    folders = (path.parent for path in ROOT.glob("packages/*/src/*/*/__init__.py"))
    assert {f"{folder.parent.name}/{folder.name}/" for folder in folders} <= named


@pytest.mark.slow
def test_the_front_pages_picture_can_be_drawn(tmp_path):
    runpy.run_path(str(ROOT / "docs/examples/overview.py"))["main"](tmp_path / "overview.png")
    assert (tmp_path / "overview.png").read_bytes().startswith(b"\x89PNG")
