"""Masks, layers and models of the kinds that an adapter could misread. Each gives eager's result or a refusal."""

import copy
import random
import sys

import pytest
from support.pytorch import assert_near, random_tensors, torch

import nbkern.torch as nt

transformers = pytest.importorskip("transformers")

from support.families import build  # noqa: E402
from transformers import masking_utils  # noqa: E402

INTERFACE = transformers.AttentionInterface()
TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def registered():
    nt.register_transformers()
    with torch.no_grad():
        yield


def layer_with(eager):
    """A layer of a new class, written as those of Transformers are, that hands on its keywords."""
    names = {"INTERFACE": INTERFACE, "eager": eager}
    forward = eval(
        "lambda self, *given, **kwargs: INTERFACE.get_interface('nbkern', eager)(self, *given, **kwargs)", names
    )
    return type("Layer", (torch.nn.Module,), {"forward": forward, "is_causal": True})().eval()


def by_softmax(scores, v):
    return (scores.softmax(-1) @ v).transpose(1, 2), None


def plain(module, q, k, v, attention_mask, scaling, **kwargs):
    scores = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
    return by_softmax(scores if attention_mask is None else scores + attention_mask, v)


def operands(place, queries=5, keys=7):
    return random_tensors(place, torch.float32, (2, 2, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8))


def both_masks(place, queries=5, keys=7, **request):
    request = {
        "batch_size": 2,
        "q_length": queries,
        "kv_length": keys,
        "q_offset": keys - queries,
        "device": place,
    } | request
    return [transformers.AttentionMaskInterface()[name](**request) for name in ("nbkern", "eager")]


def assert_as_eager(place, ours, eager, queries=5, keys=7):
    """A query with no key is left out."""
    q, k, v = operands(place, queries, keys)
    got, expected = layer_with(plain)(q, k, v, ours)[0], plain(None, q.double(), k.double(), v.double(), eager, None)[0]
    has_key = ... if eager is None else (eager[:, 0] > -1e30).any(-1).expand(2, queries)
    assert_near(got[has_key], expected[has_key], torch.float32)


def draw_request(place, seed):
    draw = random.Random(seed)
    queries, size, kv_offset = draw.choice([1, 2, 5]), draw.randint(1, 8), draw.choice([0, 0, 2])
    q_offset = kv_offset + draw.randint(0, 3)
    keys = max(1, q_offset - kv_offset + queries + draw.choice([0, 0, 0, 2, -1]))
    is_causal, local_size, function = draw.choice(
        [
            (True, None, masking_utils.causal_mask_function),
            (True, size, masking_utils.sliding_window_causal_mask_function(size)),
            (True, size, masking_utils.chunked_causal_mask_function(size, torch.zeros(2, dtype=int, device=place))),
            (False, None, masking_utils.bidirectional_mask_function),
            (False, size, masking_utils.sliding_window_bidirectional_mask_function(size)),
            (False, 0, lambda batch, head, i, j: (j <= i) | (j == 3)),
        ]
    )
    is_real = torch.tensor([[draw.random() < 0.8 for _ in range(q_offset + queries)] for _ in range(2)], device=place)
    return {
        "queries": queries,
        "keys": keys,
        "q_offset": draw.choice([q_offset, torch.tensor(q_offset, device=place)]),
        "kv_offset": kv_offset,
        "mask_function": function,
        "local_size": local_size,
        "attention_mask": draw.choice([None, is_real, torch.ones_like(is_real)]),
        "allow_is_causal_skip": is_causal,
        "allow_is_bidirectional_skip": not is_causal,
    }


def test_a_model_that_reads_the_mask_finds_eager_s(place):
    for seed in range(500):
        ours, eager = both_masks(place, **draw_request(place, seed))
        if ours is None:
            assert eager is None or not eager.any(), seed
        else:
            assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), seed
            assert torch.equal(ours, eager), seed


@pytest.mark.full
def test_attention_under_any_mask_is_eager_s(place):
    for seed in range(100):
        request = draw_request(place, seed)
        assert_as_eager(place, *both_masks(place, **request), request["queries"], request["keys"])


def packed_masks(place, labels, size=9):
    by_label = masking_utils.packed_sequence_mask_function(torch.tensor(labels, device=place))
    function = masking_utils.and_masks(masking_utils.sliding_window_causal_mask_function(size), by_label)
    return both_masks(place, 5, 5, mask_function=function, allow_is_causal_skip=False)


@pytest.mark.parametrize(
    ("labels", "offsets"),
    [([[0, 0, 0, 0, 1], [1, 1, 4, 4, 4]], [0, 4, 5, 7, 10]), ([[0, 0, 1, 1, 0], [0, 0, 0, 0, 0]], None)],
    ids=["in order", "one comes back"],
)
def test_the_labels_of_packed_sequences_become_offsets(place, labels, offsets):
    ours, eager = packed_masks(place, labels, size=3)
    assert (ours.pattern.offsets if offsets is None else ours.pattern.offsets.tolist()) == offsets
    assert torch.equal(ours, eager)


@pytest.mark.full
def test_packed_sequences_beside_a_position_bias(place):
    def with_bias(module, q, k, v, attention_mask, scaling, position_bias=None):
        return plain(module, q, k, v, attention_mask + position_bias, scaling)

    (ours, eager), (bias,) = packed_masks(place, [[0, 0, 1, 1, 1]] * 2), random_tensors(place, torch.float32, (2, 5, 5))
    got = layer_with(with_bias)(*operands(place, 5, 5), ours, position_bias=bias)[0]
    assert_near(got, with_bias(None, *operands(place, 5, 5), eager, None, bias)[0], torch.float32)


EDITS = {
    "assigned": lambda mask: (mask.__setitem__((..., 6), 0.0), mask)[1],
    "through a view": lambda mask: (mask[:, :, 0].zero_(), mask)[1],
    "through out=": lambda mask: (torch.clamp(mask, min=-1.0, out=mask), mask)[1],
    "through an alias": lambda mask: (mask.detach().contiguous().to(mask.device).clamp_(min=-1.0), mask)[1],
    "joined": lambda mask: torch.cat([mask[..., 3:], mask[..., :3]], -1),
    "narrowed": lambda mask: mask.to(torch.float16),
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_model_may_edit_the_mask(place, edit, is_inference):
    with torch.inference_mode(is_inference):
        assert_as_eager(place, *map(EDITS[edit], both_masks(place)))


def test_no_flag_or_hint_stands_in_for_the_mask(place):
    q, k, v = operands(place)
    got = layer_with(plain)(
        q, k, v, None, is_causal=True, sliding_window=2, softcap=0.1, dropout=0.5, token_type_ids=q
    )[0]
    assert_near(got, plain(None, q, k, v, None, None)[0], torch.float32)


def with_gate(module, q, k, v, attention_mask, scaling, gate=None, **kwargs):
    return plain(module, q, k, v if gate is None else v * gate, attention_mask, scaling)


def with_window(module, q, k, v, attention_mask, scaling, **kwargs):
    return with_gate(module, q, k, v, attention_mask, scaling, kwargs.get("sliding_window"))


def with_parameter(module, q, k, v, attention_mask, scaling, **kwargs):
    return with_gate(module, q, k, v, attention_mask, scaling, module.gate)


def with_own_cap(module, q, k, v, attention_mask, scaling, **kwargs):
    return by_softmax((q @ k.mT * (scaling or q.shape[-1] ** -0.5)).clamp(max=50) + attention_mask, v)


def with_own_causality(module, q, k, v, attention_mask, scaling, **kwargs):
    later = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    return plain(module, q, k, v, later if attention_mask is None else attention_mask, scaling)


@pytest.mark.parametrize(
    ("eager", "keywords", "named"),
    [
        (with_gate, {"gate": 2.0}, "passes gate"),
        (with_window, {"sliding_window": 2}, "passes sliding_window"),
        (with_window, {"anything": 2}, "passes anything"),
        (with_parameter, {}, "the layer's gate"),
        (with_own_cap, {}, "with_own_cap, that computes something else"),
        (with_own_causality, {}, "with_own_causality, that computes something else"),
        (None, {"anything": 2}, "passes anything"),
        (None, {}, "is_causal"),
        (plain, {"s_aux": 0}, "s_aux.*sinks"),
        (plain, {"cache": object()}, "cache.*paged"),
        (plain, {"indices": 0}, "indices.*sparse"),
        (plain, {"output_attentions": True}, "output_attentions"),
        (plain, {"cu_seq_lens_q": [0, 1, 5]}, "cu_seq_lens_q"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(place, eager, keywords, named):
    layer = layer_with(eager)
    layer.gate = 2.0
    with pytest.raises(nt.UnsupportedError, match=named):
        layer(*operands(place), None, **keywords)


def test_dropout_of_anything_but_the_weights_is_refused(place):
    def of_the_result(module, q, k, v, attention_mask, scaling, dropout=0.0):
        result, _ = plain(module, q, k, v, attention_mask, scaling)
        return torch.nn.functional.dropout(result, dropout, module.training), None

    layer = layer_with(of_the_result)
    assert torch.equal(layer(*operands(place), None, dropout=0.1)[0], layer(*operands(place), None)[0])
    with pytest.raises(nt.UnsupportedError, match="computes something else"):
        layer.train()(*operands(place), None, dropout=0.1)


def test_a_keyword_of_the_layer_s_own_is_refused_though_eager_ignores_it(place):
    class Layer(torch.nn.Module):
        def forward(self, *given):
            return INTERFACE.get_interface("nbkern", plain)(self, *given, chosen_blocks=[0])

    with pytest.raises(nt.UnsupportedError, match="Layer passes chosen_blocks"):
        Layer()(*operands(place), None)


def config_of(model_type, **fields):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **fields)


def both_models(name, config, place):
    return [build(getattr(transformers, name), config, it, place) for it in ("nbkern", "eager")]


def tokens_of(place, length):
    return torch.arange(3, 3 + length, device=place)[None]


def test_a_decoder_whose_layers_do_not_say_so_is_causal(place, paths):
    config = config_of("umt5", vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    ours, eager = both_models("UMT5Model", config, place)
    tokens, changed = tokens_of(place, 6), tokens_of(place, 6).index_fill(1, torch.tensor(5, device=place), 20)
    first, second = (ours(tokens, decoder_input_ids=it).last_hidden_state for it in (tokens, changed))
    assert_near(first, eager(tokens, decoder_input_ids=tokens).last_hidden_state, torch.float32)
    assert_near(first[:, :5], second[:, :5], torch.float32)
    assert set(paths) == {"attention"}


def test_a_window_that_the_mask_does_not_have_is_not_applied(place, paths):
    sizes = {
        "num_hidden_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "global_head_dim": 8,
        "intermediate_size": 16,
    }
    experts = {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16}
    vision = TINY | {"intermediate_size": 16, "position_embedding_size": 4}
    config = config_of(
        "diffusion_gemma", text_config=TINY | sizes | experts | {"sliding_window": 8}, vision_config=vision
    )
    models = both_models("DiffusionGemmaModel", config, place)
    results = [it(tokens_of(place, 12), decoder_input_ids=tokens_of(place, 6)).last_hidden_state for it in models]
    assert_near(*results, torch.float32, roundings=16)
    assert set(paths) == {"attention"}


def test_a_part_with_its_own_attention_gets_an_additive_mask(place):
    config = config_of("pp_doclayout_v2").reading_order_config
    config.num_hidden_layers = 1
    boxes = torch.tensor([[10, 10, 50, 50], [60, 10, 90, 40], [5, 70, 40, 90]], device=place).expand(2, 3, 4)
    is_real = torch.tensor([[True, True, True], [True, False, False]], device=place)
    results = [it(boxes, mask=is_real) for it in both_models("PPDocLayoutV2ReadingOrder", config, place)]
    assert_near(*(it.clamp(min=-10) for it in results), torch.float32, roundings=16)  # -1e4 marks impossible orders


def test_sinks_by_another_name_are_refused(place):
    config = config_of("inkling2_text", **TINY)
    with pytest.raises(nt.UnsupportedError, match="passes sinks"):
        build(transformers.Inkling2TextModel, config, "nbkern", place)(tokens_of(place, 4))


@pytest.mark.parametrize("model_type", ["falcon", "gptj", "gpt_neo", "bloom"])
def test_a_model_that_never_calls_the_interface_is_refused(place, model_type):
    layers = {"num_layers": 1, "attention_types": [[["global"], 1]]} if model_type == "gpt_neo" else {}
    config = config_of(model_type, **TINY, **layers, rotary_dim=4)
    modeling = sys.modules[transformers.MODEL_MAPPING[type(config)].__module__]
    if hasattr(modeling, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip(f"in Transformers {transformers.__version__}, it calls the interface")
    with pytest.raises(nt.UnsupportedError, match=f"The {model_type} model computes its attention itself"):
        transformers.AutoModel.from_config(config, attn_implementation="nbkern").to(place)(tokens_of(place, 4))
