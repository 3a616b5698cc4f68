"""A tiny random model of every family in Transformers gives eager attention's results, or is refused by name.

`pytest --full` on this file ends with the counts, and with `-v`, with each family's outcome.
"""

import pytest
from support.pytorch import torch

import nbkern
import nbkern.torch as nt

pytest.importorskip("transformers")

import huggingface_hub
from support import families

# Of the largest element. Float32 models differ by their roundings only, and a wrong mask shows in the first digits.
TOLERANCE = 1e-3
MOST_EMULATED_PRODUCTS = 20_000_000
# All that nbkern may refuse a model of Transformers for. Anything new is to be understood first.
REASONS = {
    "computes its attention itself": "refused: it does not use AttentionInterface",
    "passes sinks": "refused: sinks by another name",
    "sparse attention": "refused: sparse attention",
}
AS_EAGER, WITHOUT_CALLS = "as eager, on nbkern", "as eager, with no attention or only its own"


@pytest.fixture
def calls(device, monkeypatch, record_property):
    """It has an entry once nbkern's attention has run."""
    made, attention = [], nbkern.attention

    def counted(q, k, *others, **keywords):
        if device != "gpu" and q.numel() * k.shape[1] > MOST_EMULATED_PRODUCTS:
            record_property("outcome", "too large for the emulator")
            pytest.skip("too large for the emulator")
        made.append(q.shape)
        return attention(q, k, *others, **keywords)

    monkeypatch.setattr(nbkern, "attention", counted)
    return made


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    nt.register_transformers()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # some defaults name a model on the Hub
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the models are tiny, and the workers many
    with torch.backends.cudnn.flags(enabled=False):  # its TF32 would magnify roundings
        yield
    torch.set_num_threads(threads)


def compare(specimen, place):
    model = families.build(specimen.kind, specimen.config, "nbkern", place)
    for way, results in specimen.results.items():
        for got, expected in zip(families.run(way, model, specimen.inputs), results, strict=True):
            got = torch.where(expected.isnan(), expected, got)  # eager gives NaN for a row of -inf
            largest = expected[expected.abs() < 1e30].abs().max().item() if (expected.abs() < 1e30).any() else 0.0
            where = f"{specimen.kind.__name__}, {way.__name__}: {{}}".format
            torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True, msg=where)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_is_as_eager_or_refused(place, calls, record_property, family):
    errors, refusals, compared = [], [], 0
    for specimen in families.specimens(family, place, errors):
        try:
            compare(specimen, place)
            compared += 1
        except nt.UnsupportedError as refusal:
            reason = next((it for words, it in REASONS.items() if words in str(refusal)), None)
            assert reason is not None, refusal
            refusals.append(reason)
    if not (compared or refusals):
        record_property("outcome", "could not be built")
        pytest.skip(f"could not be built: {errors[0][:200] if errors else 'it has no model'}")
    record_property("outcome", refusals[0] if refusals else AS_EAGER if calls else WITHOUT_CALLS)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "gemma3", "t5", "whisper", "qwen2_vl"])
def test_the_models_are_built_and_would_show_a_lost_mask(place, monkeypatch, family):
    attention = nbkern.attention
    unmasked = {"is_causal": False, "window": None}
    monkeypatch.setattr(nbkern, "attention", lambda q, k, v, _, **named: attention(q, k, v, **named | unmasked))
    specimen = next(it for it in families.specimens(family, place, []) if len(it.results) == len(families.WAYS))
    with pytest.raises(AssertionError, match="not close"):
        compare(specimen, place)
