"""Bugs planted in the compiled GEMM kernels, by editing the PTX that one line of Python produced."""

import re
from dataclasses import dataclass

import pytest
from support.products import random_matrices

import nbkern
from nbkern import sources
from nbkern.emulator import Fault, Module

CONFIGS = {
    "sm90": nbkern.GemmConfig(
        tile=(128, 128, 64), stages=3, cluster=(2, 1), schedule="tiles", ping_pong=False, swap=False
    ),
    "sm80": nbkern.GemmConfig(tile=(64, 64, 32), stages=3, schedule="tiles", swap=False),
}
A, B = random_matrices(m=256, k=448, n=256)
STAGE, PHASE = r'pipeline "operands", stage \d', r"phase \d+ \(parity [01]\)"
TRY_WAIT = r"(mbarrier\.try_wait\S* \w+, \[\S+\]), \S+;"
INIT, EXPECT = r"(mbarrier\.init\S* \[\S+\]), (\S+);", r"(mbarrier\.arrive\.expect_tx\S* _, \[\S+\]), (\S+);"
NO_WAIT = (r"mbarrier\.try_wait\S* (\w+), [^;]*;", r"setp.eq.u32 \1, 0, 0;")


def with_operand(change):
    """Replaces a statement's last operand by `n`, which `change` makes from it."""
    return r"{ .reg .b32 n; .reg .pred q; mov.b32 n, \2; " + change + r" \1, n; }"


@dataclass(frozen=True)
class Bug:
    line: str  # of the kernel; only PTX that came from lines with this text is edited
    edit: tuple[str, str]
    # For each kind of report that it may give: the lines of the kernel that it quotes, and patterns that it matches.
    reports: dict[str, tuple[list[str], list[str]]]
    arch: str = "sm90"


FULL = rf"consumer .*: waiting on the full barrier of {STAGE}.*\n +{PHASE}"
EMPTY = rf"producer .*: waiting on the empty barrier of {STAGE}.*\n +{PHASE}"
REFILLED = (["empty."], ["refilled before it is released", "by producer", STAGE, f"empty barrier: {PHASE}"])
STILL_READ = (["empty.", ".issue("], [*REFILLED[1], "a wgmma may still be reading", "read by consumer"])
UNSYNCHRONISED = ([".issue("], ["The stage is", "by consumer", STAGE, f"full barrier: {PHASE}"])
BUGS = {
    "consumer's phase not flipped": Bug(
        "ring.wait()",
        (TRY_WAIT, r"\1, 0;"),
        {
            "phase": (["ring.wait()"], [f"full barrier of {STAGE}", "by consumer", PHASE]),
            "deadlock": (["ring.wait()"], [FULL]),
        },
    ),
    "producer's phase not flipped": Bug(
        "ring.acquire()",
        (TRY_WAIT, r"\1, 1;"),
        {
            "phase": (["ring.acquire()", "empty.commit()"], [f"empty barrier of {STAGE}", "by producer", PHASE]),
            "deadlock": (["ring.acquire()"], [EMPTY]),
        },
    ),
    "producer starts in the wrong phase": Bug(
        "ring.acquire()",
        (TRY_WAIT, r"\1, 0;"),
        {"deadlock": (["ring.acquire()", "ring.wait()"], [EMPTY + " lacks 16 of 16 arrivals", FULL])},
    ),
    "too many bytes": Bug(
        "empty.commit()",
        (EXPECT, with_operand("add.u32 n, n, 1024;")),
        {"deadlock": (["ring.wait()"], [FULL + " has all its arrivals and lacks 1024 of 33792 bytes"])},
    ),
    "too few bytes": Bug(
        "empty.commit()",
        (EXPECT, with_operand("shr.u32 n, n, 1;")),
        {"race": UNSYNCHRONISED, "deadlock": (["ring.wait()"], [FULL + ".* more than the 16384 expected"])},
    ),
    "arrival count too high": Bug(
        "block.enter",
        (INIT, with_operand("setp.gt.u32 q, n, 1; @q add.u32 n, n, 1;")),
        {"deadlock": (["ring.acquire()"], [EMPTY + " lacks 1 of 17 arrivals", "arrived in phase 0: consumer"])},
    ),
    "arrival count too low": Bug(
        "block.enter",
        (INIT, with_operand("min.u32 n, n, 8;")),
        {"race": REFILLED, "deadlock": (["ring.acquire()"], [EMPTY])},
    ),
    "early release": Bug(".issue(", (r"(wgmma\.wait_group\S*) 1;", r"\1 2;"), {"race": STILL_READ}),
    "release to the wrong block": Bug(
        ".issue(",
        (r"(mapa\S* \w+, \S+), \S+;", r"mov.u32 remote, %cluster_ctarank; \1, remote;"),
        {"race": REFILLED, "deadlock": (["ring.acquire()"], [EMPTY])},
    ),
    "last stage never released": Bug(
        "product.wait()",
        (r"@\w+ mbarrier\.arrive[^;]*;", ""),
        {"deadlock": (["ring.acquire()"], [EMPTY + " lacks 16 of 16 arrivals"])},
    ),
    "no wait for a full stage": Bug("ring.wait()", NO_WAIT, {"race": UNSYNCHRONISED}),
    "no wait for an empty stage": Bug("ring.acquire()", NO_WAIT, {"race": REFILLED}),
    "no wait for the sums": Bug(
        "product.wait()",
        (r"wgmma\.wait_group[^;]*;", ""),
        {"accumulator": (["results.hold(", ".issue("], ["by consumer", "reads an accumulator"]), "race": REFILLED},
    ),
    "no wait before reusing the staging buffer": Bug(
        "previous.write_",
        (r"cp\.async\.bulk\.wait_group[^;]*;", ""),
        {"race": (["previous.write_"], ["a bulk store may still be reading", "by consumer", '"result"'])},
    ),
    "no wait for the last stores": Bug(
        "results.close()",
        (r"cp\.async\.bulk\.wait_group[^;]*;", ""),
        {"exit": (["previous.write_"], ["a bulk store may still be reading", "needed by consumer"])},
    ),
    "no proxy fence": Bug(
        "previous.write_",
        (r"fence\.proxy[^;]*;", ""),
        {"proxy": (["previous.write_"], ["by consumer", "stmatrix", '"result"'])},
    ),
    "no wgmma.fence": Bug(
        ".issue(",
        (r"wgmma\.fence[^;]*;", ""),
        {"accumulator": ([".issue("], ["Missing wgmma.fence", "by consumer"])},
    ),
    "no cluster barrier at the start": Bug(
        "block.enter", (r"barrier\.cluster[^;]*;", ""), {"barrier": (["ring."], [STAGE, "initialised"])}
    ),
    "exit before the neighbour's releases": Bug(
        "ring.close()", NO_WAIT, {"exit": ([], ["a neighbour", "by consumer", "mbarrier.arrive"])}
    ),
    "descriptor with another swizzle": Bug(
        ".issue(",
        (r"(mov\.b64 a, \{\S+) \d+\};", r"\1 0x80000040};"),
        {"swizzle": ([".issue(", "empty.a.load"], ["a 64-byte swizzle", "a 128-byte swizzle", STAGE, PHASE])},
    ),
    "cp.async wait one group short": Bug(
        "ring.wait()",
        (r"(cp\.async\.wait_group) \d+;", r"\1 9;"),
        {"race": ([], ["a cp.async may still be writing", STAGE])},
        "sm80",
    ),
    "no barrier in the cp.async ring": Bug(
        "", (r"bar\.sync[^;]*;", ""), {"race": ([], ["The stage is", STAGE])}, "sm80"
    ),
}


def kernel_lines(arch, text):
    source = (sources.PACKAGE / f"kernels/gemm/{arch}.py").read_text().splitlines()
    return [number for number, line in enumerate(source, 1) if text in line]


def planted(ptx, bug):
    lines, parts = kernel_lines(bug.arch, bug.line), re.split(r"(?=\.loc\s)", ptx)
    edited = [
        re.sub(*bug.edit, part) if index and int(part.split()[2]) in lines else part for index, part in enumerate(parts)
    ]
    assert edited != parts, "the edit no longer matches the kernel"
    return "".join(edited)


def report_of(bug, seed, monkeypatch):
    launch = Module.launch
    with nbkern.options(device="emulator", arch=bug.arch, sms=2, seed=seed), monkeypatch.context() as patch:
        ptx = planted(nbkern.explain(nbkern.matmul, A, B, config=CONFIGS[bug.arch]).ptx, bug)

        def launch_the_edited(module, *args, **kwargs):
            launch(Module(ptx, module.names, module._program.cluster_size), *args, **kwargs)

        patch.setattr(Module, "launch", launch_the_edited)
        with pytest.raises(Fault) as caught:
            nbkern.matmul(A, B, config=CONFIGS[bug.arch])
    return caught.value


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 10))])
@pytest.mark.parametrize("name", BUGS)
def test_planted_bug(name, seed, monkeypatch):
    bug = BUGS[name]
    fault = report_of(bug, seed, monkeypatch)
    assert fault.kind in bug.reports, str(fault)
    lines, patterns = bug.reports[fault.kind]
    for text in [*lines, ""]:
        numbers = "|".join(map(str, kernel_lines(bug.arch, text)))
        assert re.search(rf"at nbkern/kernels/gemm/{bug.arch}\.py:({numbers}): .*{re.escape(text)}", str(fault)), str(
            fault
        )
    for pattern in patterns:
        assert re.search(pattern, str(fault)), f"{pattern}\n{fault}"
