"""Classifies an image with timm's ResNet-18, in float16 and with no PyTorch. Needs `nbkern[resnet]`.

    python examples/resnet.py photo.jpg [--model NAME_OR_FOLDER]

timm's ResNet-34, -50, -101 and -152 work too. Each batch norm is folded into its convolution, which also adds the
residual and applies the ReLU.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

import nbkern
from nbkern import tile

MODEL = "timm/resnet18.a1_in1k"
LABELLED = "microsoft/resnet-50"  # its config names ImageNet's classes, which timm's do not
ARCHITECTURES = [f"resnet{depth}" for depth in (18, 34, 50, 101, 152)]
EPS = 1e-5  # of the batch norms


def folded(weights: dict[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each layer's weight and bias. A filter's channels lie last in memory, so no call has to repack it."""
    layers = {"fc": (weights["fc.weight"], weights["fc.bias"])}
    for name in (name.removesuffix(".weight") for name, array in weights.items() if array.ndim == 4):
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + EPS)
        filters = (weights[f"{name}.weight"] * gain[:, None, None, None]).transpose(0, 2, 3, 1).copy()
        layers[name] = filters.transpose(0, 3, 1, 2), weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
    return layers


@functools.cache
def max_pool(dtype: Any) -> Any:
    """Of 3 x 3 pixels, at a stride of 2. What lies outside reads as zero, which after a ReLU changes nothing."""

    def largest(x: Any, image: int, row: int, column: int, channel: int) -> tile.Vector:
        near = (x.vectors[image, row + i, column + j, channel].values for i in (-1, 0, 1) for j in (-1, 0, 1))
        return tile.Vector(tuple(functools.reduce(tile.maximum, values) for values in zip(*near, strict=True)))

    @nbkern.kernel(tile.Block(warps=4))
    def pool(x: tile.Input(dtype, ndim=4, vec=8), y: tile.Output(dtype, ndim=4, vec=8)) -> None:
        _, height, width, vectors = y.vectors.shape
        image, row = tile.block_index() // height, tile.block_index() % height
        for index in range(tile.thread_index(), width * vectors, 128):
            column, channel = index // vectors, index % vectors
            y.vectors[image, row, column, channel] = largest(x, image, 2 * row, 2 * column, channel)

    return pool


class ResNet:
    def __init__(self, weights: dict[str, np.ndarray], dtype: Any = np.float16) -> None:
        self.layers = {name: [self.upload(it.astype(dtype)) for it in pair] for name, pair in folded(weights).items()}

    def __call__(self, x: Any) -> Any:
        """float32 logits for (images, height, width, 3). Nothing touches the host, so it can be captured."""
        x = self.pool(self.conv("conv1", x, 2))
        for stage in range(1, 5):
            for block in itertools.takewhile(
                lambda it, at=stage: f"layer{at}.{it}.conv1" in self.layers, itertools.count()
            ):
                x = self.block(f"layer{stage}.{block}", x, 2 if stage > 1 and not block else 1)
        return self.classify(x)

    def block(self, name: str, x: Any, stride: int) -> Any:
        shortcut = f"{name}.downsample.0"
        residual = self.conv(shortcut, x, stride, activation=None) if shortcut in self.layers else x
        if f"{name}.conv3" in self.layers:  # a bottleneck
            x = self.conv(f"{name}.conv2", self.conv(f"{name}.conv1", x), stride)
            return self.conv(f"{name}.conv3", x, residual=residual)
        return self.conv(f"{name}.conv2", self.conv(f"{name}.conv1", x, stride), residual=residual)

    upload = staticmethod(nbkern.to_device)

    def conv(self, name: str, x: Any, stride: int = 1, activation: str | None = "relu", residual: Any = None) -> Any:
        weight, bias = self.layers[name]
        fused = {"activation": activation, "residual": residual}
        return nbkern.conv2d(x, weight, bias, stride=stride, padding=weight.shape[-1] // 2, layout="nhwc", **fused)

    def pool(self, x: Any) -> Any:
        images, height, width, channels = x.shape
        y = nbkern.empty((images, (height + 1) // 2, (width + 1) // 2, channels), x.dtype)
        max_pool(getattr(tile, x.dtype.name))[images * y.shape[1]](x, y)
        return y

    def classify(self, x: Any) -> Any:
        return nbkern.linear(x.mean(axis=(1, 2)), *self.layers["fc"], dtype=np.float32)


def file_of(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    if model.startswith((".", "/")) and not Path(model).is_dir():
        raise ValueError(f"There is no folder {model}.")
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def prepared(path: str, settings: dict[str, Any]) -> np.ndarray:
    """The image's centre, scaled and normalized as the model's config says."""
    from PIL import Image, ImageOps

    side = settings["input_size"][-1]
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray(np.asarray(image) / 257)
    centre = ImageOps.fit(
        image.convert("RGB"), (side, side), Image.Resampling.BICUBIC, bleed=(1 - settings["crop_pct"]) / 2
    )
    return ((np.asarray(centre) / 255 - settings["mean"]) / settings["std"]).astype(np.float16)


def main(image: str, model: str) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    config = json.loads(file_of(model, "config.json").read_bytes())
    if config.get("architecture") not in ARCHITECTURES:
        raise ValueError(f"{model} is none of timm's {', '.join(ARCHITECTURES)}.")
    x, names = prepared(image, config["pretrained_cfg"]), dict(enumerate(config.get("label_names", ())))
    if not names and config["num_classes"] == 1000 and not Path(model).is_dir():
        names = {
            int(at): it for at, it in json.loads(file_of(LABELLED, "config.json").read_bytes())["id2label"].items()
        }
    try:
        network = ResNet(load_file(file_of(model, "model.safetensors")))
    except SafetensorError as error:
        raise ValueError(f"The model.safetensors of {model} is damaged: {error}") from None
    logits = nbkern.to_host(network(nbkern.to_device(x[None])))[0]
    shares = np.exp(logits - np.logaddexp.reduce(logits))
    for index in np.argsort(-logits)[:5]:
        print(f"{shares[index]:6.1%}  class {index}  {names.get(index, '')}".rstrip())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints an image's five likeliest classes.")
    parser.add_argument("image")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    try:
        main(**vars(parser.parse_args()))
    except ModuleNotFoundError as error:
        raise SystemExit(f'This example needs {error.name}. In the checkout, run: pip install ".[resnet]"') from None
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
