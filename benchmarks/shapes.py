"""Products from real models, as (batch, M, N, K, layout). A linear layer is x @ weight.T."""

Shape = tuple[int, int, int, int, str]
LAYOUTS = ("a@b", "a@b.T", "a.T@b", "a.T@b.T")


def _linear(tokens: int, outputs: int, inputs: int) -> Shape:
    return 1, tokens, outputs, inputs, "a@b.T"


MODELS: dict[str, list[Shape]] = {
    # Llama 3 8B and 70B, Qwen2 7B and GPT-2
    "decode": [
        _linear(1, 4096, 4096),
        _linear(1, 8192, 8192),
        _linear(4, 14336, 4096),
        _linear(8, 4096, 14336),
        _linear(16, 6144, 4096),
        _linear(16, 128256, 4096),
        _linear(32, 3584, 18944),
        _linear(64, 8192, 8192),
        _linear(128, 4096, 4096),
        _linear(128, 28672, 8192),
    ],
    "prefill": [
        _linear(512, 6144, 4096),
        _linear(1024, 4096, 14336),
        _linear(2048, 14336, 4096),
        _linear(3000, 3584, 3584),
        _linear(8192, 3072, 768),
        _linear(1024, 50304, 768),
    ],
    "small": [(1, size, size, size, "a@b") for size in (256, 512, 768, 1024, 1280, 1536)],
    # The gradients of weights: LoRA, BERT and a small head
    "long K": [
        (1, 64, 4096, 16384, "a.T@b"),
        (1, 768, 768, 32768, "a.T@b"),
        (1, 256, 256, 65536, "a.T@b"),
        (1, 128, 128, 16384, "a@b.T"),
    ],
    # LoRA, a router, and convolutions as products
    "tall and thin": [
        _linear(16384, 16, 4096),
        _linear(32768, 64, 2048),
        _linear(200704, 64, 576),
        _linear(16384, 4096, 64),
    ],
    # Unfused attention, windowed attention and experts
    "batched": [
        (96, 512, 512, 64, "a@b.T"),
        (96, 512, 64, 512, "a@b"),
        (32, 2048, 128, 2048, "a@b"),
        (4096, 64, 64, 32, "a@b.T"),
        (8, 256, 4096, 1024, "a@b"),
    ],
}
