"""Release one member: set its version, date its changelog, update the lock, build, commit and tag.

Nothing is pushed or published. After a failure the checkout is as it was.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from datetime import date
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = "sequince-core"
MEMBERS = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
PARTS = ("major", "minor", "patch")
UNRELEASED = "## Unreleased\n"
CORE_RANGE = re.compile(rf'("{CORE}(?:\[[\w,]*\])?)>=[\d.]+,<([\d.]+)"')

Version = tuple[int, ...]


class RefusalError(Exception):
    """A reason not to release."""


def run(*command: str | Path) -> str:
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise RefusalError(f"{' '.join(map(str, command))} failed:\n{finished.stderr}")
    return finished.stdout.strip()


def file_of(member: str, name: str) -> Path:
    return ROOT / "packages" / member / name


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def text(version: Version) -> str:
    return ".".join(map(str, version))


def parse(version: str) -> Version:
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise RefusalError(f"Expected {', '.join(PARTS)} or a version like 1.2.3; got {version!r}.")
    return tuple(map(int, version.split(".")))


def version_of(member: str) -> Version:
    return parse(tomllib.loads(read(file_of(member, "pyproject.toml")))["project"]["version"])


def tag_of(member: str, version: Version) -> str:
    return f"{member}-v{text(version)}"


def is_released(member: str, version: Version) -> bool:
    return bool(run("git", "tag", "--list", tag_of(member, version)))


def next_version(member: str, request: str) -> Version:
    current = version_of(member)
    if request in PARTS:
        index = PARTS.index(request)
        return (*current[:index], current[index] + 1, 0, 0)[:3]
    if (version := parse(request)) < current:
        raise RefusalError(f"{member} is at {text(current)}, which is later than {request}.")
    return version


def first_incompatible(version: Version) -> str:
    return f"{version[0] + 1}" if version[0] else f"0.{version[1] + 1}"


def requiring_core(member: str, core: Version) -> str:
    """The member's pyproject.toml, accepting this core and the later ones that are compatible."""
    bounds = f">={text(core)},<{first_incompatible(core)}"
    return CORE_RANGE.sub(rf'\1{bounds}"', read(file_of(member, "pyproject.toml")))


def plan_member(member: str, version: Version) -> dict[Path, str]:
    """The new text of the member's own files."""
    project, changelog = file_of(member, "pyproject.toml"), file_of(member, "CHANGELOG.md")
    if not re.search(rf"^{UNRELEASED}\s*(?!## )\S", read(changelog), re.MULTILINE):
        raise RefusalError(f"Describe the changes under {UNRELEASED.strip()!r} in {changelog}.")
    heading = f"{UNRELEASED}\n## {text(version)} ({date.today()})\n"
    settings = read(project) if member == CORE else requiring_core(member, version_of(CORE))
    return {
        project: re.sub(r'(?m)^version = ".*"', f'version = "{text(version)}"', settings, count=1),
        changelog: read(changelog).replace(UNRELEASED, heading, 1),
    }


def plan_dependents(core: Version) -> dict[Path, str]:
    """Move the members whose range leaves out the new core. Their own releases come later."""
    edits = {}
    for member in MEMBERS:
        project, changelog = file_of(member, "pyproject.toml"), file_of(member, "CHANGELOG.md")
        stated = CORE_RANGE.search(read(project))
        if stated and stated[2] != first_incompatible(core):
            edits[project] = requiring_core(member, core)
            title, _, rest = read(changelog).replace(UNRELEASED, "", 1).partition("\n")
            entry = f"Needs {CORE} {text(core)}."
            edits[changelog] = f"{title}\n\n{UNRELEASED}\n{entry}\n\n{rest.lstrip()}"
    return edits


def require_released_core() -> None:
    """The member was tested beside this checkout's core, so its users must be able to get that."""
    version, source = version_of(CORE), file_of(CORE, "src")
    if not is_released(CORE, version) or run("git", "diff", tag_of(CORE, version), "--", source):
        raise RefusalError(
            f"{CORE} has unreleased changes. Release it first, or if this member needs none of "
            "them, pass --ignore-core-changes."
        )


def release(member: str, request: str, *, ignore_core_changes: bool) -> str:
    if run("git", "status", "--porcelain"):
        raise RefusalError("The checkout has uncommitted changes. Commit them first.")
    version = next_version(member, request)
    if is_released(member, version):
        raise RefusalError(f"The tag {tag_of(member, version)} exists already.")
    edits = plan_member(member, version)
    if member == CORE:
        edits |= plan_dependents(version)
    elif not ignore_core_changes:
        require_released_core()
    start, message = run("git", "rev-parse", "HEAD"), f"Release {member} {text(version)}"
    try:
        for path, content in edits.items():
            path.write_text(content, encoding="utf-8")
        run(ROOT / "tools/uv", "lock")
        run(ROOT / "tools/uv", "build", "--package", member, "--out-dir", ROOT / "dist")
        run("git", "commit", "--message", message, "--", *edits, "uv.lock")
        run("git", "tag", "--annotate", "--message", message, tag_of(member, version))
    except BaseException:
        run("git", "reset", "--soft", start)
        run("git", "restore", "--staged", "--worktree", "--", *edits, "uv.lock")
        raise
    return tag_of(member, version)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("member", choices=MEMBERS)
    parser.add_argument("version", help="major, minor, patch, or a version such as 0.1.0")
    parser.add_argument(
        "--ignore-core-changes", action="store_true", help="although the core has unreleased ones"
    )
    given = parser.parse_args()
    try:
        tag = release(given.member, given.version, ignore_core_changes=given.ignore_core_changes)
    except RefusalError as refusal:
        sys.exit(str(refusal))
    print(f"Tagged {tag}, and built it in dist/. Nothing is pushed or published.")
