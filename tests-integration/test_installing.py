"""Each member alone, in an environment of its own, by every way that the manual gives."""

import json
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = ROOT / "tools/uv"
CORE = "sequince-core"
MEMBERS = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))


def installed(environment):
    """For each of our packages: where it came from, and the hash of each of its files."""
    found = {}
    for info in environment.glob("lib/*/site-packages/*.dist-info"):
        if (name := info.name.split("-")[0].replace("_", "-")) in MEMBERS:
            files = re.findall(r"(?m)^(.*),(sha256=.*),", (info / "RECORD").read_text())
            by_installer = ("INSTALLER", "REQUESTED", ".json")
            origin = json.loads((info / "direct_url.json").read_text())
            found[name] = origin, {pair for pair in files if not pair[0].endswith(by_installer)}
    return found


@pytest.mark.packaging
@pytest.mark.parametrize("member", MEMBERS)
def test_it_installs_with_only_the_core_and_runs_its_readme(member, clone, shell, tmp_path):
    names = sorted({CORE, member})
    for name in names:
        shell(UV, "build", "--package", name, "--out-dir", tmp_path / "dist", cwd=clone)
    wheels = list(tmp_path.glob("dist/*.whl"))
    urls = {name: f"{name} @ git+{clone.as_uri()}#subdirectory=packages/{name}" for name in names}
    readme = (ROOT / "packages" / member / "README.md").read_text()
    example = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", readme))
    (tmp_path / "example.py").write_text(example)
    assert "import" in example

    environment = tmp_path / "environment"
    python = environment / "bin/python"
    shell(UV, "venv", "--python", sys.executable, environment)
    uv = UV, "pip", "install", "--python", python
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"
    # The routes share the libraries of others, which the first installs into the empty environment.
    routes = [
        ((*uv, *wheels), "archive_info"),
        ((*uv, urls[member]), "vcs_info"),  # uv finds the core by itself.
        ((*pip, *wheels), "archive_info"),
        ((*pip, *urls.values()), "vcs_info"),
    ]
    have_run = []
    for command, source in routes:
        shell(*command)
        found = installed(environment)
        assert sorted(found) == names
        for origin, files in found.values():
            assert source in origin
            assert origin["url"].startswith(tmp_path.as_uri())
            assert any(path.endswith("/py.typed") for path, _ in files)
        # The example compiles for seconds, and the same bytes would only do the same again.
        if (contents := [found[name][1] for name in names]) not in have_run:
            assert shell(python, "-W", "error", "example.py")
            have_run.append(contents)
        shell(UV, "pip", "uninstall", "--python", python, *names)
