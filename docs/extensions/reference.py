"""The API reference: an entry for each name in a module's `__all__`, and a link wherever the manual quotes one."""

import importlib
import inspect
import re
from typing import Any

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

# A class shows only these members, since the toolkit's classes have others that are not kept between releases.
_ALL = ""
_MEMBERS = {
    **dict.fromkeys(("DeviceArray", "PackedWeight", "MultiScaleDeformableAttnFunction"), _ALL),
    **dict.fromkeys(("WarpMma", "Wgmma"), "issue, per_row, start, zeros"),
    "Fragment": "map, map_indexed, row_max, row_min, row_sum, to",
    "RowValues": "map",
    "Vector": "sum, to",
}
# Users get these from other calls, so their constructors' arguments are not shown.
_NOT_CONSTRUCTED = "DeviceArray", "Fragment", "Graph", "PackedWeight", "RowValues", "SharedTile"
# Their constants can have no docstring, and have a `#:` comment instead.
_WITH_CONSTANTS = "nbkern.ops.functions.roles", "nbkern.plan.dtypes"

_logger = logging.getLogger(__name__)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("public-names", PublicNames)
    app.connect("autodoc-process-docstring", _require_docstring)
    app.connect("doctree-read", _link_quoted_names)
    return {"parallel_read_safe": True}


class PublicNames(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        module = importlib.import_module(self.arguments[0])
        entries = [_entry(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
        return self.parse_text_to_nodes("\n\n".join([f".. automodule:: {module.__name__}", *entries]))


def _entry(name: str, value: Any) -> str:
    for module in _WITH_CONSTANTS:
        if comment := ModuleAnalyzer.for_module(module).find_attr_docs().get(("", name)):
            return f".. py:data:: {name}\n\n   {' '.join(comment)}"
    if inspect.ismodule(value):  # it has a page of its own
        return ""
    if not isinstance(value, type):
        if not callable(value) or value.__doc__ is type(value).__doc__:
            _logger.warning("%s has no docstring and no #: comment", name)
        return f".. autofunction:: {name}"
    heading = f".. autoclass:: {name}{'()' if name in _NOT_CONSTRUCTED else ''}"
    if name not in _MEMBERS:
        return heading
    members = f"members: {_MEMBERS[name]}" if _MEMBERS[name] else "inherited-members:"
    return f"{heading}\n   :{members}\n   :undoc-members:"


def _require_docstring(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    text = "".join(lines).strip()
    if not text or text.startswith(f"{name.rpartition('.')[2]}("):  # as a dataclass makes up
        _logger.warning("%s has no docstring", name)


def _link_quoted_names(app: Sphinx, page: nodes.document) -> None:
    """`nbkern.matmul` links to its entry, and `docs/matmul.md` to that page. One that does not exist is a warning."""
    for quoted in list(page.findall(nodes.literal)):
        text = quoted.astext()
        if isinstance(quoted.parent, pending_xref | nodes.reference | nodes.title):
            continue
        if re.fullmatch(r"nbkern(\.\w+)+", text) and ".experimental" not in text:  # those have no reference
            target = {"refdomain": "py", "reftype": "obj", "reftarget": text}
        elif re.fullmatch(r"docs/\w+\.md", text):
            target = {"refdomain": "std", "reftype": "doc", "reftarget": f"/{text[:-3]}", "refexplicit": False}
        else:
            continue
        link = pending_xref("", quoted.deepcopy(), refwarn=True, refdoc=app.env.docname, **target)
        link.source, link.line = quoted.source, quoted.line
        quoted.replace_self(link)
