"""The norms and rope against a copy of as many bytes, the norms against PyTorch's, and sample against sorting."""

import functools
from collections.abc import Iterator

import torch
from torch.nn import functional

import nbkern
from benchmarks import harness, timing
from benchmarks.figures import Figure, Figures

ELEMENTS, WIDTHS = 2**26, (64, 128, 384, 768, 1024, 2048, 4096, 5120, 8192, 16384)
NORMS = {"rms_norm": (1, 1e-6), "layer_norm": (2, 1e-5)}  # their parameters and eps
HEADS, TOKENS = 32, 2048
VOCABULARY, TOP_K, TOP_P = 128_256, 50, 0.9
LIKELY = 101  # one token in so many is, so that a draw can be checked
COPIES = {"memcpy": lambda x, *_, out: out.copy_(x), "copy kernel": lambda x, *_, out: torch.mul(x, 1, out=out)}

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def against_a_copy(case: harness.Case) -> harness.Case:
    peer = timing.fastest(COPIES, (case.make_inputs(), case.make_output())) or "memcpy"
    contenders = {peer: COPIES[peer], "nbkern": case.contenders["nbkern"]}
    given = case.name, case.make_inputs, case.make_output, case.reference, contenders
    return harness.Case(*given, target=0.9, own_references={peer: lambda x, *_: x})


def norm(name: str, width: int) -> harness.Case:
    shape, (parameters, eps) = (ELEMENTS // width, width), NORMS[name]

    def theirs(x: torch.Tensor, *others: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return getattr(functional, name)(x, (width,), *others, eps=eps)

    return harness.Case(
        f"{name} {shape[0]}x{width}",
        lambda: [normal(shape), *normal(parameters, width)],
        functools.partial(normal, shape),
        theirs,
        {"PyTorch": theirs, "nbkern": getattr(nbkern, name)},
        target=1.0,
    )


def rope(dim: int, layout: str, interleaved: bool) -> harness.Case:
    tokens = min(TOKENS, ELEMENTS // (HEADS * dim))
    shape = ELEMENTS // (HEADS * tokens * dim), *((HEADS, tokens) if layout == "bhsd" else (tokens, HEADS)), dim

    def make_inputs() -> list[torch.Tensor]:
        angles = torch.randn(tokens, dim // 2, device="cuda")
        return [normal(shape), angles.cos(), angles.sin()]

    def reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        cos, sin = (table if layout == "bhsd" else table[:, None] for table in (cos, sin))
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)

    ours = functools.partial(nbkern.rope, layout=layout, interleaved=interleaved)
    name = f"rope {layout} {dim}{' interleaved' * interleaved}"
    return harness.Case(name, make_inputs, functools.partial(normal, shape), reference, {"nbkern": ours})


def by_sorting(logits: torch.Tensor, seed: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    best, order = logits.sort(descending=True)
    shares = best[:, :TOP_K].float().softmax(-1)
    return order.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < TOP_P), 1))[:, 0]


def sample(rows: int) -> harness.Case:
    def make_inputs() -> list[torch.Tensor]:
        logits = normal(rows, VOCABULARY)
        logits[:, 1::LIKELY] += 6
        return [logits, torch.randint(2**62, (), device="cuda")]

    def ours(logits: torch.Tensor, seed: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return nbkern.sample(logits, seed=seed, top_k=TOP_K, top_p=TOP_P, out=out)

    return harness.Case(
        f"sample {rows}x{VOCABULARY}",
        make_inputs,
        functools.partial(torch.empty, rows, dtype=torch.int32, device="cuda"),
        lambda logits, seed: logits.new_ones(rows),
        {"PyTorch": by_sorting, "nbkern": ours},
        target=3.0 if rows > 1 else None,
        tolerance=0.0,
        sample=lambda tokens: tokens % LIKELY,
    )


def cases(suite: str) -> Iterator[harness.Case]:
    if suite == "sample":
        yield from map(sample, (1, 64))
        return
    yield from (norm(name, width) for name in NORMS for width in WIDTHS)
    if suite == "copy":
        yield from (rope(dim, layout, False) for dim in (64, 128, 16384) for layout in ("bhsd", "bshd"))
        yield from (rope(dim, "bshd", True) for dim in (64, 128))


def rehearsals(suite: str) -> list[harness.Rehearsal]:
    return [harness.rehearsal(it.make_inputs, it.make_output, it.contenders["nbkern"]) for it in cases(suite)]


def conclude_sample(scores: harness.Scores) -> Figures:
    return {"one row": Figure(1e6 * scores[f"sample 1x{VOCABULARY}"]["nbkern"].median, "µs", 20)}


def main() -> int:
    parser = harness.argument_parser(__doc__, ["copy", "pytorch", "sample"])
    parser.add_argument("--seconds", type=float, default=0.3, help="of timing for each case")
    chosen = parser.parse_args()
    status = 0
    for name, path in harness.each_suite(chosen):
        status |= harness.run(
            map(against_a_copy, cases(name)) if name == "copy" else cases(name),
            seconds=chosen.seconds,
            json_path=path,
            mean_target=1.1 if name == "pytorch" else None,
            conclude=conclude_sample if name == "sample" else None,
        )
    return status


if __name__ == "__main__":
    raise SystemExit(main())
