"""einsum against torch.einsum with a contiguous result, in bfloat16."""

import functools
from collections.abc import Iterator

import torch

import nbkern
from benchmarks import harness

MEAN_TARGET, LEAST_TARGET = 1.3, 0.95
# A name, the subscripts, and the lengths of their letters in the order in which they first appear.
CONTRACTIONS = (
    ("matrices", "ij,jk->ik", (4096, 4096, 4096)),
    ("transposed result", "ij,jk->ki", (8192, 1024, 4096)),
    ("batch", "bij,bjk->bik", (64, 512, 512, 512)),
    ("batch in the middle", "ibj,jbk->ibk", (512, 64, 512, 512)),
    ("scores", "bqhd,bkhd->bhqk", (8, 1024, 16, 64, 1024)),
    ("values", "bhqk,bkhd->bqhd", (8, 16, 1024, 1024, 64)),
    ("into heads", "bsm,mhd->bhsd", (8, 2048, 2048, 16, 128)),
    ("out of heads", "bhsd,hdm->bsm", (8, 16, 2048, 128, 2048)),
    ("grouped queries", "bqhgd,bkhd->bhgqk", (4, 1024, 8, 4, 128, 1024)),
    ("experts", "becm,emf->becf", (8, 8, 256, 1024, 2048)),
    ("channels", "bchw,oc->bohw", (32, 256, 56, 56, 512)),
    ("gram matrices", "bcp,bdp->bcd", (32, 512, 4096, 512)),
    ("triangles", "ikc,jkc->ijc", (384, 384, 128, 384)),
    ("outer products", "sic,sjd->ijcd", (256, 256, 32, 256, 32)),
    ("middle mode", "abc,bd->adc", (256, 256, 256, 256)),
    ("ladder", "ijab,abcd->ijcd", (32, 32, 96, 96, 96, 96)),
    ("ring", "aibk,bjck->aijc", (64, 32, 64, 32, 32, 64)),
    ("low rank", "ti,ir,ro->to", (16384, 4096, 64, 4096)),
    ("bilinear", "bi,oij,bj->bo", (2048, 256, 64, 256)),
    ("Tucker", "abc,ai,bj,ck->ijk", (256, 256, 256, 128, 128, 128)),
)

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def case(name: str, subscripts: str, sizes: tuple[int, ...]) -> harness.Case:
    lengths = dict(zip(dict.fromkeys(filter(str.isalpha, subscripts)), sizes, strict=True))
    *shapes, result = ([lengths[letter] for letter in term] for term in subscripts.replace("->", ",").split(","))

    def theirs(*operands: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.einsum(subscripts, *operands).contiguous()

    return harness.Case(
        f"{name} {subscripts}",
        lambda: [normal(shape) for shape in shapes],
        functools.partial(normal, result),
        theirs,
        {"PyTorch": theirs, "nbkern": functools.partial(nbkern.einsum, subscripts)},
    )


def cases() -> Iterator[harness.Case]:
    return (case(*contraction) for contraction in CONTRACTIONS)


def rehearsals(_: None) -> list[harness.Rehearsal]:
    return harness.rehearsals_of(cases())


def main() -> int:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    return harness.run(
        cases(), seconds=chosen.seconds, mean_target=MEAN_TARGET, least_target=LEAST_TARGET, json_path=chosen.json
    )


if __name__ == "__main__":
    raise SystemExit(main())
