import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def shell(tmp_path):
    """Run a command outside the checkout and its environment, and return what it printed."""
    inherited = ("VIRTUAL_ENV", "PYTHONPATH", "GIT_")
    variables = {name: v for name, v in os.environ.items() if not name.startswith(inherited)}

    def run(*command, cwd=tmp_path, succeeds=True):
        finished = subprocess.run(
            command, cwd=cwd, env=variables, capture_output=True, text=True, check=False
        )
        assert (finished.returncode == 0) == succeeds, finished.stdout + finished.stderr
        return (finished.stdout if succeeds else finished.stderr).strip()

    return run


@pytest.fixture
def clone(tmp_path, shell):
    """A scratch repository of the workspace as it now is, committed or not."""
    folder = tmp_path / "clone"
    for name in "packages", "tools":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "uv.lock", ".gitignore":
        shutil.copy(ROOT / name, folder)
    for command in (
        "init --quiet",
        "config user.name test",
        "config user.email test@example.invalid",
        "config commit.gpgSign false",
        "config tag.gpgSign false",
        "add --all",
        "commit --quiet --message Start",
    ):
        shell("git", *command.split(), cwd=folder)
    return folder
