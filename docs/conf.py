"""Sphinx's configuration, for `make docs`.

The source directory is the repository, so relative links are the same as on GitHub. The pages are plain
Markdown: the hooks below add the navigation and the docstrings.
"""

import re
import shutil
from importlib import metadata
from inspect import isclass, ismodule
from pathlib import Path
from pkgutil import iter_modules, resolve_name

from gricean.inference import Model
from sphinx.application import Sphinx

project = "Gricean"
release = metadata.version("gricean")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]

root_doc = "README"
include_patterns = ["*.md", "docs/**.md", "notebooks/*.ipynb", "benchmarks/*.md", "data/*.md"]
exclude_patterns = [".*", "build"]
nb_execution_mode = "off"
myst_heading_anchors = 4

default_role = "literal"
add_module_names = False
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False

NAVIGATION = {
    "Tutorials": ("notebooks/", "?-* ??-*"),
    "Guides": (
        "docs/guides/",
        "models explaining choosing domains continuous sampling planning fixed-points "
        "fitting participants formulas checking comparing recipes neural "
        "word-learning from-webppl from-memo from-xslmodels",
    ),
    "Reference": (
        "docs/reference/",
        "api api-models semantics accuracy explanations fitting formulas errors limits "
        "bundled-models files gallery",
    ),
    "Project": ("", "docs/performance benchmarks/* docs/engine CONTRIBUTING data/README CHANGELOG"),
}
"""Each section's directory, and its pages in reading order. A page that is missing here fails the build."""

INDEX_ENTRY = re.compile(r"^\| \[`([\w.]+)`\]\(\.\./\.\./(inference|models)/.*?\)", re.MULTILINE)
"""A table row of an API page that starts with a name, linked to its source file."""


def format_autodoc(name: str) -> str:
    """Return the MyST that renders the docstrings of the object with the full name `name`."""
    value = resolve_name(name)
    if ismodule(value):
        text = f"\n### {name.split('.', 2)[2]}\n" + format_directive(
            f"automodule:: {name}", ":members:", ":no-value:"
        )
        if hasattr(value, "__path__") and not hasattr(value, "__all__"):
            submodules = [module.name for module in iter_modules(value.__path__) if module.name[0] != "_"]
            text += "".join(format_autodoc(f"{name}.{submodule}") for submodule in submodules)
        return text
    if isclass(value) and value.__name__[0].isupper():
        return format_directive(f"autoclass:: {name}", ":members:", ":special-members: __getitem__")
    return format_directive(f"{'autofunction' if callable(value) else 'autodata'}:: {name}")


def format_directive(*lines: str) -> str:
    return "\n```{eval-rst}\n.. " + "\n   ".join(lines) + "\n```\n"


def expand_api_section(section: str) -> str:
    """Link the index entries of `section` to their docstrings, and append those."""
    names = [f"gricean.{package}.{name}" for name, package in INDEX_ENTRY.findall(section)]
    return INDEX_ENTRY.sub(r"| {py:obj}`\1 <gricean.\2.\1>`", section) + "".join(map(format_autodoc, names))


def expand_page(app: Sphinx, docname: str, source: list[str]) -> None:
    if docname == root_doc:
        for caption, (directory, pages) in NAVIGATION.items():
            # The tutorials refer to each other by number.
            options = [f":caption: {caption}", ":glob:", ":hidden:", f":numbered: {caption == 'Tutorials':d}"]
            entries = [directory + page for page in pages.split()]
            source[0] += format_directive("toctree::", *options, "", *entries)
    elif docname.startswith("docs/reference/api"):
        source[0] = "".join(map(expand_api_section, re.split(r"(?=\n## )", source[0])))


def edit_docstring(app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]):
    text = re.sub(r"^Alias for field number \d+", "", "\n".join(lines))
    if text.strip() and kind in ("attribute", "data", "property"):
        text = f":{text}"  # Napoleon takes the text before the first colon for a type.
    # An indented block after a blank line holds equations, whose line breaks must be kept.
    lines[:] = re.sub(r"\n\n(?=    \S)", "\n\n::\n\n", text).split("\n")


def skip_member(app: Sphinx, kind: str, name: str, value: object, skip: bool, options: object) -> bool:
    """Include each public agent, also without a docstring, and exclude JAX's pytree methods."""
    is_public_agent = isinstance(value, Model) and not name.startswith("_")
    return (skip and not is_public_agent) or name in ("tree_flatten", "tree_unflatten")


def write_home_page(app: Sphinx, error: Exception | None) -> None:
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", expand_page)
    app.connect("autodoc-process-docstring", edit_docstring, priority=400)  # Before Napoleon.
    app.connect("autodoc-skip-member", skip_member)
    app.connect("build-finished", write_home_page)
