"""Trains Transformers' Deformable DETR encoder on synthetic features, with its own sampling and then with nbkern's.

Each pixel must give the features of its right-hand neighbour, which only the sampling can bring it.
"""

import copy
from collections.abc import Iterator, Sequence

import torch
from transformers import DeformableDetrConfig, ResNetConfig
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrEncoder

import nbkern.torch


def make_encoders(device: str, **sizes: int) -> dict[str, DeformableDetrEncoder]:
    """Two with the same weights. The backbone is never built; naming one keeps Transformers from looking it up."""
    torch.manual_seed(0)
    config = DeformableDetrConfig(backbone_config=ResNetConfig(), dropout=0.0, **sizes)
    theirs = DeformableDetrEncoder(config).to(device).train()
    ours = copy.deepcopy(theirs)
    nbkern.torch.swap_deformable_attention(ours)
    return {"Transformers": theirs, "nbkern": ours}


def train(
    encoder: DeformableDetrEncoder, levels: Sequence[tuple[int, int]], batch: int = 2, autocast: bool = False
) -> Iterator[torch.Tensor]:
    """Takes a step for each loss that is asked for."""
    device, width = encoder.device, encoder.config.d_model
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=2e-4)
    generator = torch.Generator(device).manual_seed(1)
    pyramid = {
        "spatial_shapes": torch.tensor(levels, device=device),
        "spatial_shapes_list": levels,
        "valid_ratios": torch.ones(batch, len(levels), 2, device=device),
    }
    images = [torch.randn(batch, *level, width, device=device, generator=generator) for level in levels]
    features = torch.cat([image.flatten(1, 2) for image in images], 1)
    wanted = torch.cat([image.roll(-1, 2).flatten(1, 2) for image in images], 1)
    while True:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            encoded = encoder(features, **pyramid).last_hidden_state
        loss = torch.nn.functional.mse_loss(encoded.float(), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


if __name__ == "__main__":
    if torch.cuda.is_available():
        levels, steps, encoders = [(48, 64), (24, 32), (12, 16), (6, 8)], 20, make_encoders("cuda", encoder_layers=2)
    else:  # small enough for the emulator
        sizes = {"d_model": 16, "encoder_attention_heads": 2, "encoder_layers": 1, "num_feature_levels": 2}
        levels, steps, encoders = [(4, 6), (2, 3)], 5, make_encoders("cpu", **sizes)
    runs = [train(encoder, levels) for encoder in encoders.values()]
    curves = [[next(run).item() for run in runs] for _ in range(steps)]
    print("step", *(f"{name:>13}" for name in encoders))
    for step, losses in enumerate(curves, 1):
        print(f"{step:>4}", *(f"{loss:>13.5f}" for loss in losses))
