"""The manual as a site: tools/uv run --group docs sphinx-build -W docs dist/manual."""

import re
from pathlib import Path

project = html_title = "Sequince"
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}  # 100 columns fit.
html_show_copyright = False
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["benchmarks/*", "examples/*"]
myst_heading_anchors = 3
smartquotes = False
default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True}
napoleon_use_ivar = True  # Or a field under "Attributes:" would be described twice.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
maximum_signature_line_length = 88

BENCHMARKS = sorted(Path(__file__).parent.glob("benchmarks/*.md"))


def join_benchmarks(app, name, source):
    """The suites' files make one page, and links to them lead there."""
    text = re.sub(r"\]\((?:\.\./)?benchmarks/([\w-]+)\.md[^)]*\)", r"](#benchmarks-\1)", source[0])
    for path in BENCHMARKS if name == "benchmarks" else ():
        text += (
            f"\n(benchmarks-{path.stem})=\n```{{include}} benchmarks/{path.name}\n"
            ":heading-offset: 1\n:relative-docs: ../\n```\n"
        )
    source[0] = text


def keep_formulas(app, what, name, documented, options, lines):
    """Docstrings are plain text, in which bars and stars are mathematics and not markup."""

    def escaped(match):
        # A literal needs a space after it, which may be an invisible one.
        is_joined = match.string[match.end() :][:1].isalnum()
        return f"\\{match[0]}" if match[0] in "|*" else match[0] + "\\ " * is_joined

    written = [line for line in lines if not line.startswith("Alias for field number")]
    lines[:] = [
        line if re.match(r"\s*(>>>|\.\.\.) ", line) else re.sub(r"`[^`]+`|[|*]", escaped, line)
        for line in written
    ]


def setup(app):
    app.connect("source-read", join_benchmarks)
    app.connect("autodoc-process-docstring", keep_formulas, priority=400)
