"""The emulator decodes PTX, or says that it cannot."""

import random
import re

import numpy as np
import pytest
from support import catalog
from support.fuzz import mutated, promptly, rounds, stretched

import nbkern
from nbkern.emulator import Memory, Module, UnsupportedPtx
from nbkern.plan.card import H100

CLEAN = """.version 8.3
.target sm_90a
.address_size 64
.global .align 4 .u32 table[2] = {7, 9};
.extern .shared .align 16 .b8 dynamic[];
.func (.param .b32 y) twice(.param .b32 x)
{
.reg .b32 r<2>;
ld.param.b32 r0, [x];
add.s32 r1, r0, r0;
st.param.b32 [y], r1;
ret;
}
.visible .entry test(.param .u64 .ptr .global .align 4 out) .maxntid 32, 1, 1 .reqnctapercluster 1
{
.local .align 8 .b8 depot[16];
.reg .b32 %r<9>;
.reg .b64 %rd<3>;
.reg .f32 %f1;
.reg .pred %p, %q;
.loc 1 5 3
ld.param.u64 %rd1, [out];
ld.global.u32 %r1, [table+4];
mov.u64 %rd2, dynamic;
st.local.v2.u32 [depot+8], {%r1, %r1};
mov.f32 %f1, 0f3F800000;
$again:
.loc 1 6 3, function_name $name, inlined_at 1 5 3
{
.param .b32 a;
.param .b32 b;
st.param.b32 [a], %r1;
call.uni (b), twice, (a);
ld.param.b32 %r1, [b];
}
setp.ge.u32 %p|%q, %r1, 0x40;
@!%p bra $again;
$ways: .branchtargets $end, $again;
brx.idx 0, $ways;
$end:
st.global.u32 [%rd1], %r1;
ret;
}
.file 1 "kernel.py"
.section .debug_str { $name: .b8 0 }
"""
WORDS = ".entry", ".func", ".reg", ".pred", ".align", ".section", ".loc", ".v4", "0d", "1e999.", "%tid.x", "call", "_"


def stored_by(text):
    out = (memory := Memory()).allocate(4)
    Module(text).launch(memory, out.to_bytes(8, "little"), blocks=1, threads=1, shared_bytes=0, card=H100)
    return memory.view(out, 4).view(np.uint32).item()


def test_comments_and_line_ends_change_nothing():
    rng, ends = random.Random(0), ("\n", "\r\n", " // { ; /*\n", ' /* " } // */\n', "\n\n\t", "\n/*\n;\n*/")
    for _ in range(30):
        assert stored_by(re.sub("\n", lambda _: rng.choice(ends), CLEAN)) == 72


@rounds(400, 15_000)
def test_mutated_modules(rng, count):
    accepted = 0
    for text in (mutated(rng, CLEAN, WORDS) for _ in range(count)):
        with promptly(text, UnsupportedPtx):
            Module(text)
            accepted += 1
    assert accepted > count / 20


@rounds(20, 600)
def test_long_runs_take_time_in_proportion(rng, count):
    for text in (stretched(rng, CLEAN) for _ in range(count)):
        with promptly(text, UnsupportedPtx):
            Module(text)


def doubling_calls(depth):
    functions = (f".func f{at}() {{ call f{at + 1}; call f{at + 1}; }}" for at in range(depth))
    return f"{' '.join(functions)} .func f{depth}() {{ {'{}' * 500} }} .entry test() {{ call f0; }}"


HUGE = {
    "bytes of .global": CLEAN.replace("table[2]", "table[99999999999]"),
    "bytes of .local": CLEAN.replace("depot[16]", "depot[99999999999]"),
    "bytes of .param": CLEAN.replace("4 out)", "4 out[99999999999])"),
    "clusters must have": CLEAN.replace("percluster 1", "percluster 99999999999"),
    "too deeply": ".entry test() " + "{" * 5000 + "}" * 5000,
    "calls inlined": doubling_calls(50),
}


@pytest.mark.parametrize("cause", HUGE)
def test_what_would_fill_the_host_is_refused(cause):
    with pytest.raises(UnsupportedPtx, match=cause):
        Module(HUGE[cause])


@pytest.mark.full
@pytest.mark.parametrize("name", ["matmul", "matmul, sm80", "conv2d", "attention", "packed", "sample", "sparse"])
def test_mutated_instructions_of_real_kernels(name):
    recipe, rng = catalog.draw(name).recipe, random.Random(name)
    with nbkern.options(device="emulator"):
        ptx = nbkern.explain(recipe.run, recipe.placed()).ptx
    by_opcode = {it[2]: it[1] for it in re.finditer(r"(?m)^\s*((?:@\S+\s+)?([a-z][\w.:]+)\s[^;]*;)", ptx)}
    declarations = " ".join(dict.fromkeys(re.findall(r"\.reg\s[^;]*;", ptx)))
    assert len(by_opcode) > 30
    for statement in (mutated(rng, it, WORDS) for it in by_opcode.values() for _ in range(40)):
        with promptly(statement, UnsupportedPtx):
            Module(f".entry test() {{ {declarations} {statement} }}")
