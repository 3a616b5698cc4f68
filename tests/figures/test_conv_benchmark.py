"""The benchmarks' layers and cases. Only their timing needs a GPU."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

import nbkern
from benchmarks import draws, figures

torch = pytest.importorskip("torch")
from benchmarks import conv, resnet  # noqa: E402

pytestmark = pytest.mark.full


def test_the_layers_are_those_of_the_example_s_resnet_50(monkeypatch):
    seen, network = set(), resnet.InPyTorch(resnet.random_weights(resnet.BLOCKS, resnet.WIDTH), torch.float32, "meta")
    real = torch.nn.functional.conv2d

    def note(x, weight, bias, stride, padding):
        seen.add(draws.Layer(len(x), *x.shape[2:], x.shape[1], len(weight), weight.shape[-1], stride))
        return real(x, weight, bias, stride, padding)

    monkeypatch.setattr(torch.nn.functional, "conv2d", note)
    network(torch.empty(128, 3, 224, 224, device="meta"))
    assert seen == {next(iter(conv.WEAK)), *(it for it in conv.MODELS if it.images == 128)} and len(seen) == 23


def test_random_layers_differ_by_seed():
    first, second = (set(draws.convolutions(conv.COUNT, seed)) for seed in range(2))
    assert len(first) == len(second) == conv.COUNT and not first & second


@pytest.mark.parametrize("suite", conv.SUITES)
def test_every_contender_agrees_with_the_reference(suite, on_cpu, monkeypatch, tmp_path):
    layers = [draws.Layer(1, 4, 3, 256, 256), draws.Layer(2, 5, 5, 256, 264, 3, 2)]
    monkeypatch.setattr(conv, "MODELS", layers)
    monkeypatch.setattr(conv, "WEAK", dict.fromkeys(layers, 1.0))
    monkeypatch.setattr(draws, "convolutions", lambda *_: layers)
    monkeypatch.setattr(torch.backends, "cudnn", cudnn := SimpleNamespace(conv=SimpleNamespace()))
    on_cpu["nbkern"] = 0.5e-3
    assert conv.main(["--suites", suite, "--json", str(tmp_path / "conv.json")]) == 0
    assert cudnn.benchmark and cudnn.conv.fp32_precision == "ieee"
    found = figures.read(tmp_path / f"conv-{suite}.json")[1]
    assert [found[str(layer)].value for layer in layers] == [2.0, 2.0]


def test_a_small_captured_resnet_agrees_with_pytorch(device, monkeypatch):
    for name, value in {"IMAGES": 2, "SIDE": 34, "BLOCKS": (2, 1, 1, 1), "WIDTH": 16}.items():
        monkeypatch.setattr(resnet, name, value)
    infer, ours = resnet.networks("cpu")
    resnet.assert_alike(ours, infer())


@pytest.mark.gpu
def test_resnet_18_has_pytorch_s_top_five(device):
    """NBKERN_TEST_RESNET names the model's folder, or else it is downloaded."""
    from safetensors.numpy import load_file

    example = resnet.EXAMPLE
    weights = load_file(example["file_of"](os.environ.get("NBKERN_TEST_RESNET", example["MODEL"]), "model.safetensors"))
    x = np.random.default_rng(0).standard_normal((4, 14, 14, 3)).repeat(16, 1).repeat(16, 2).astype(np.float16)
    got = nbkern.to_host(example["ResNet"](weights)(nbkern.to_device(x)))
    expected = resnet.InPyTorch(weights, torch.float32, "cpu")(torch.from_numpy(x).float().permute(0, 3, 1, 2)).numpy()
    np.testing.assert_allclose(got, expected, atol=0.03)
    np.testing.assert_array_equal(*(np.sort(np.argsort(-it)[:, :5]) for it in (got, expected)))


def test_the_example_reads_16_bits_of_grey_as_it_does_8(tmp_path):
    image, grey = pytest.importorskip("PIL.Image"), np.random.default_rng(0).integers(256, size=(9, 9))
    settings = {"input_size": [8], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.2] * 3}
    image.fromarray(grey.astype(np.uint8)).save(tmp_path / "8.png")
    image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.png")
    np.testing.assert_array_equal(*(resnet.EXAMPLE["prepared"](tmp_path / it, settings) for it in ("8.png", "16.png")))
