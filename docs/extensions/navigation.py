"""Makes the README the site's home page, and its table of pages the navigation."""

import re
import shutil

from sphinx.application import Sphinx


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", _add_toctrees)
    app.connect("build-finished", _copy_to_index)
    return {"parallel_read_safe": True}


def _add_toctrees(app: Sphinx, page: str, source: list[str]) -> None:
    """One for each row. Sphinx warns of a page that is in none."""
    if page != app.config.root_doc:
        return
    for task, links in re.findall(r"^\| (.+?) \| (\[.+) \|$", source[0].partition("\n## Manual\n")[2], re.MULTILINE):
        entries = "".join(f"{title} <{path}>\n" for title, path in re.findall(r"\[(.+?)\]\((.+?)\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {task}\n\n{entries}```\n"


def _copy_to_index(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")
