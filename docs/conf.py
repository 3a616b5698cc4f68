"""The manual as a site. From the checkout's root: sphinx-build -W -c docs . build/site

The root is the source folder, so that the pages' relative links mean the same on the site as in the repository.
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE / "extensions")]

project = "nbkern"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "navigation", "reference"]

myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only: quoted values must stay fit to copy
default_role = "literal"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False  # a base class's would hide that one is missing
napoleon_use_param = False  # which would repeat the text of "a, b: ..." for each name
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_copy_source = False
html_show_copyright = False
