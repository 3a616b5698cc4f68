"""Instructions are written in ptx/, where they can be read, commented and tested as PTX."""

import ast
import re

from nbkern import sources

# A dotted opcode where a statement begins, and whatever operands up to its semicolon.
INSTRUCTION = re.compile(r"(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)(?:\s+[^;\n]*)?;", re.MULTILINE)


def instructions_in(source):
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            text = "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            text = node.value
        else:
            continue
        found.update(INSTRUCTION.findall(text))
    return found


def test_the_search_finds_instructions_and_not_prose():
    source = """
plain = "wgmma.fence.sync.aligned;"
formatted = f"@p st.shared.{kind} [{address}], $1;"
prose = "call nbkern.to_host first; then np.asarray works"
"""
    assert instructions_in(source) == {"wgmma.fence.sync.aligned", "st.shared.x"}


def test_no_python_file_outside_the_emulator_holds_one():
    files = {path.relative_to(sources.PACKAGE).as_posix(): path for path in sources.PACKAGE.rglob("*.py")}
    found = {
        (name, opcode)
        for name, path in files.items()
        if not name.startswith("emulator/")
        for opcode in instructions_in(path.read_text())
    }
    # The binder's calling convention: LLVM cannot pass a predicate, so one travels as an integer.
    assert found <= {("compiler/binder.py", "selp.b32"), ("compiler/binder.py", "setp.ne.b32")}
