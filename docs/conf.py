"""Sphinx's settings. The source folder is the whole clone, so that links work as on a forge."""

import enum
import importlib
import pkgutil
import re
import shutil
import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent))
tsmix = importlib.import_module("tsmix")

project = "tsmix"
release = tsmix.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
default_role = "literal"
myst_heading_anchors = 3

autosummary_generate = False
# scikit-learn adds these to an estimator, with links into its own manual.
autodoc_default_options = {"exclude-members": "set_fit_request, set_score_request"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_copy_source = False


def api_page(module: Any) -> str:
    """A table of the names in `__all__`, and then each one's docstring."""
    name = module.__name__
    names = sorted(module.__all__, key=lambda x: (isinstance(getattr(module, x), type), x))
    parts = [f"{name}\n{'=' * len(name)}", f".. automodule:: {name}"]
    listed = "".join(f"\n   {x}" for x in names if callable(getattr(module, x)))
    parts.append(f".. autosummary::\n   :signatures: none\n{listed}")
    for x in names:
        value = getattr(module, x)
        if isinstance(value, type):
            constants = "\n   :undoc-members:" if issubclass(value, enum.Enum) else ""
            parts.append(f".. autoclass:: {x}\n   :members:{constants}")
        elif callable(value):
            parts.append(f".. autofunction:: {x}")
        else:
            parts.append(f".. data:: {x}\n   :value: {value!r}")
    return "\n\n".join(parts) + "\n"


def write_api_pages(app: Any) -> None:
    folder = DOCS / "api"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    faces = [f"tsmix.{x.name}" for x in pkgutil.iter_modules(tsmix.__path__) if x.name[0] != "_"]
    for name in ("tsmix", *faces):
        (folder / f"{name}.rst").write_text(api_page(importlib.import_module(name)), "utf-8")


def add_contents(app: Any, page: str, source: list[str]) -> None:
    """Tables of contents are added here, since a forge would show their markup."""
    if page == root_doc:
        for part, rows in re.findall(r"(?m)^\| \*\*(.*?)\*\* (.*\n(?:\| \|.*\n)*)", source[0]):
            pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", rows))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"
    elif page.startswith("docs/results/"):
        source[0] = "---\norphan: true\n---\n" + source[0]
    source[0] = source[0].replace("<!-- api -->", "```{toctree}\n:glob:\n:titlesonly:\napi/*\n```")


def drop_field_types(app: Any, *arguments: Any) -> None:
    """As for arguments; they would read `jax.jaxlib._jax.Array`."""
    lines = arguments[-1]
    lines[:] = [line for line in lines if not line.startswith(":vartype ")]


def setup(app: Any) -> None:
    app.connect("builder-inited", write_api_pages)
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", drop_field_types, priority=600)  # after Napoleon
