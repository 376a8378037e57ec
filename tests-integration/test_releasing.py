"""tools/release.py, in a scratch repository."""

import re
import sys
import tomllib
import zipfile
from functools import partial
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
CORE = "sequince-core"


def projects(root):
    found = (
        tomllib.loads(p.read_text())["project"] for p in root.glob("packages/*/pyproject.toml")
    )
    return {project["name"]: project for project in found}


def assert_ranges_fit_the_core(root):
    members = projects(root)
    version = members.pop(CORE)["version"]
    for project in members.values():
        (core,) = (r for r in map(Requirement, project["dependencies"]) if r.name == CORE)
        assert version in core.specifier
        assert {bound.operator for bound in core.specifier} == {">=", "<"}


def test_each_member_states_a_range_that_holds_the_core():
    assert_ranges_fit_the_core(ROOT)


@pytest.fixture
def git(clone, shell):
    return partial(shell, "git", cwd=clone)


@pytest.fixture
def release(clone, shell):
    return partial(shell, sys.executable, clone / "tools/release.py")


@pytest.fixture
def describe(clone, git):
    def write_changelog(member, entry="A change.\n"):
        changelog = f"# Changelog\n\n## Unreleased\n\n{entry}\n## 0.0.1\n\nOlder.\n"
        (clone / "packages" / member / "CHANGELOG.md").write_text(changelog)
        git("commit", "--all", "--message", "Describe")

    return write_changelog


@pytest.mark.packaging
def test_members_are_released_one_at_a_time(clone, shell, git, release, describe):
    describe(CORE)
    describe("ensemble")
    before = projects(clone)
    assert "Release it first" in release("ensemble", "patch", succeeds=False)

    release(CORE, "90.1.2")
    assert_ranges_fit_the_core(clone)
    assert projects(clone)["smcx"]["version"] == before["smcx"]["version"]

    release("ensemble", "major")
    version = f"{int(before['ensemble']['version'].split('.')[0]) + 1}.0.0"
    assert git("tag").split() == [f"ensemble-v{version}", f"{CORE}-v90.1.2"]
    assert git("describe", "--exact-match") == f"ensemble-v{version}"
    assert git("status", "--porcelain") == ""
    assert git("diff", "--name-only", "HEAD~").split() == [
        "packages/ensemble/CHANGELOG.md",
        "packages/ensemble/pyproject.toml",
        "uv.lock",
    ]
    assert re.fullmatch(
        rf"# Changelog\n\n## Unreleased\n\n## {version} \(\d{{4}}-\d\d-\d\d\)\n\n"
        rf"Needs {CORE} 90.1.2.\n\nA change.\n\n## 0.0.1\n\nOlder.\n",
        (clone / "packages/ensemble/CHANGELOG.md").read_text(),
    )
    shell(ROOT / "tools/uv", "lock", "--check", cwd=clone)
    assert (clone / f"dist/ensemble-{version}.tar.gz").exists()
    with zipfile.ZipFile(clone / f"dist/ensemble-{version}-py3-none-any.whl") as wheel:
        metadata = wheel.read(f"ensemble-{version}.dist-info/METADATA").decode()
    assert f"Requires-Dist: {CORE}[kernels]<91,>=90.1.2" in metadata

    assert "exists already" in release("ensemble", version, succeeds=False)
    assert "Describe the changes" in release("ensemble", "patch", succeeds=False)

    # A compatible core leaves the other members alone.
    describe(CORE)
    release(CORE, "minor")
    assert git("describe", "--exact-match") == f"{CORE}-v90.2.0"
    assert len(git("diff", "--name-only", "HEAD~").split()) == 3


@pytest.mark.packaging
def test_a_refused_or_failed_release_changes_nothing(clone, git, release, describe):
    describe(CORE)
    project = clone / "packages" / CORE / "pyproject.toml"
    project.write_text(project.read_text().replace("hatchling.build", "hatchling.missing"))
    assert "uncommitted" in release(CORE, "minor", succeeds=False)
    git("commit", "--all", "--message", "Break the build")
    start = git("rev-parse", "HEAD")
    for request, cause in ("0.0.1", "later than"), ("1.2", "like 1.2.3"), ("major", "build"):
        assert cause in release(CORE, request, succeeds=False)
        assert (git("rev-parse", "HEAD"), git("status", "--porcelain"), git("tag")) == (
            start,
            "",
            "",
        )
