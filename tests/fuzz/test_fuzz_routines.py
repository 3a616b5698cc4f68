"""A file of routines is read rightly, or refused with its cause."""

import re

import numpy as np
import pytest
from support.fuzz import mutated, promptly, rounds, stretched
from support.kernels import evaluate

from nbkern import sources
from nbkern.compiler import load_ptx
from nbkern.compiler.binder import routines_of
from nbkern.errors import CompileError

CLEAN = """// pure
.func (.reg .s32 y) twice(.reg .s32 x)
{
    add.s32 y, x, x;  // größer
    ret;
}

/* In place. */
.func (.reg .pred flag, .reg .s32 pair<2>) turn(.reg .pred flag, .reg .s32 pair<2>, .reg .s32 step)
{
    {
        .reg .b64 both;
        mov.b64 both, {pair...};
        mov.b64 {pair1, pair0}, both;
    }
$L1: @flag add.s32 pair0, pair0, step;
    fence.proxy.async.shared::cta;
    not.pred flag, flag;
}
"""
SAVED = {
    "with a BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "Latin-1": CLEAN.encode("latin-1"),
    "trailing spaces": CLEAN.replace("\n", " \t\n").encode(),
    "no last newline": CLEAN.strip().encode(),
    "indented": CLEAN.replace("\n", "\n\t").encode(),
    "not indented": re.sub(r"\n +", "\n", CLEAN).encode(),
    "in pages": CLEAN.replace("\n\n", "\n\f\n").replace("ret;", "\fret ;").encode(),
    "as a module": (".version 8.0\n.target sm_90\n" + CLEAN.replace(".func", ".visible .func")).encode(),
    "a last return with a guard": CLEAN.replace("flag;\n}", "flag;\n@flag ret;\n}").encode(),
}
REFUSED = {
    r"line 4: '\\xa0' is outside a comment": CLEAN.replace("y, x", "y,\xa0x").encode(),
    r"line 22: '\\ufeff' is outside a comment": b"\n\n".join([CLEAN.encode("utf-8-sig")] * 2),
    "UTF-16.*must be PTX source in UTF-8": CLEAN.encode("utf-16"),
    "line 8: this comment has no end": CLEAN.replace("*/", "").encode(),
    "line 3: this brace is not closed": CLEAN.replace("ret;\n}", "").encode(),
    "line 7: this brace closes nothing": CLEAN.replace("    ret;", "}\nret;").encode(),
    "line 2: a routine must be written as": CLEAN.replace("x)\n", "x);\n").encode(),
    "declares x twice": CLEAN.replace("x)\n", "x, .reg .s32 x)\n").encode(),
    "needs one type": CLEAN.replace("(.reg .s32 y)", "(.reg .f64 x)").encode(),
    "a thread has 255": CLEAN.replace("<2>", "<9999999999>").encode(),
    "writes its parameter step": CLEAN.replace(" @flag add.s32 pair0", "add.s32 step").encode(),
}


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (path := tmp_path / "own.ptx").write_bytes(content)
        return load_ptx(path)

    return from_bytes


def meaning(file):
    return {name: (it.pure, it._instantiate(())) for name, it in routines_of(file).items()}


def test_the_clean_file_computes(device, load):
    own, n = load(SAVED["not indented"]), np.arange(32, dtype=np.int32)
    got = evaluate(device, lambda n: own.turn(n > 9, (n, own.twice(n)), 100)[1], n)
    np.testing.assert_array_equal(got, [2 * n + 100 * (n > 9), n])
    assert own.twice.pure and not own.turn.pure


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(load, how):
    assert meaning(load(SAVED[how])) == meaning(load(CLEAN.encode()))


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(load, cause):
    with pytest.raises(CompileError, match=rf"own\.ptx.*{cause}"):
        load(REFUSED[cause])


@rounds(400, 10_000)
def test_mutated_files(load, rng, count):
    texts, accepted = [path.read_text() for path in sorted(sources.ptx_folder().glob("*.ptx"))], 0
    for _ in range(count):
        text, routines = mutated(rng, CLEAN if rng.random() < 0.7 else rng.choice(texts)), {}
        with promptly(text, CompileError):
            routines = routines_of(load(text.encode()))
        for routine in routines.values():
            fields = tuple((name, rng.choice(("2", "f32", "b32", "9" * 10, "\f"))) for name in routine.fields)
            with promptly((text, fields), ValueError):
                assert_sound(routine._instantiate(fields))
                accepted += 1
    assert accepted > count / 10


def assert_sound(instance):
    """LLVM ends the process over assembly whose operands do not add up."""
    results, parameters = ([it for it in own for _ in it.registers] for own in (instance.results, instance.parameters))
    constraints = [it for it in instance.constraints.split(",") if it not in ("", "~{memory}")]
    assert len(constraints) == len(results) + len(parameters) and instance.text.isascii()
    assert all(int(it) < len(constraints) for it in re.findall(r"\$(\d+)", instance.text.replace("$$", "")))
    assert "$" not in re.sub(r"\$\$|\$\d", "", instance.text)
    ties = [(int(it), own) for it, own in zip(constraints[len(results) :], parameters, strict=True) if it.isdigit()]
    assert all(results[at].constraint == own.constraint for at, own in ties) and len(dict(ties)) == len(ties)


@rounds(40, 1500)
def test_long_runs_take_time_in_proportion(load, rng, count):
    for text in (stretched(rng, CLEAN) for _ in range(count)):
        with promptly(text, CompileError):
            load(text.encode())
