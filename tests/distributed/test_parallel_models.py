"""A small swapped Llama on two processes, against the losses and gradients of one that is not swapped, in float64."""

import copy
import importlib.util
import os
import tempfile

import pytest
from support.marks import full
from support.pytorch import assert_near, random_tensors, torch
from support.ranks import on_each_rank
from support.sharding import dtensor, placements, whole

import nbkern.torch as nt
from nbkern.torch.swapping import guards

transformers = pytest.importorskip("transformers")
fsdp = pytest.importorskip("torch.distributed.fsdp")
parallel = pytest.importorskip("torch.distributed.tensor.parallel")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = torch.randint(3, 48, (2, 6), generator=torch.Generator().manual_seed(1))
LABELS = TOKENS.where(torch.arange(6) != torch.tensor([[2], [4]]), -100)  # as many in each row, so their means average
FUSED = {"attention": 1, "rope": 2, "norm": 3, "linear": 4, "gated_hidden": 1, "linear_cross_entropy": 1}
BY_LAYERS = {"attention": 1, "rope": 2, "norm": 3, "linear": 8}
COLUMNS = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
ROWS = "self_attn.o_proj", "mlp.down_proj"


def build(family="llama", **settings):
    """The model, and its reference."""
    guards.FEWEST_PRODUCTS = guards.FEWEST_NORMALIZED = guards.FEWEST_ROWS = 0  # this is not pytest's own process
    config = transformers.AutoConfig.for_model(
        family, vocab_size=48, num_hidden_layers=1, use_cache=False, **SIZES, **settings
    )
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **eager).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
    return model, copy.deepcopy(model).double()


def in_order(model, distribute, swaps_first):
    if not swaps_first:
        distribute()
    report = nt.swap_layers(model)
    assert not report.left, report
    if swaps_first:
        distribute()


def count_operations(loss):
    """nbkern's, in its graph. One whose operand was still on its way went through the dispatcher."""
    nodes, waiting, counts = set(), [loss.grad_fn], {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [it for it, _ in node.next_functions]
            if name := node.name().partition("nbkern_")[2].removesuffix("Backward").removesuffix("_default"):
                counts[name] = counts.get(name, 0) + 1
    return counts


def check_steps(model, reference, rows, operations, precision=torch.float32, place="cpu", is_deferred=False):
    """Two steps, so that weights which were freed are gathered again, and new ones are seen."""
    optimizers = [torch.optim.SGD(it.parameters(), 0.05, foreach=False) for it in (model, reference)]
    roundings = 16 if precision == torch.float32 else 8
    for _ in range(2):
        got = model(input_ids=TOKENS[rows].to(place), labels=LABELS[rows].to(place))
        meant = reference(input_ids=TOKENS[rows], labels=LABELS[rows])
        assert count_operations(got.loss).items() >= operations.items(), count_operations(got.loss)
        assert_near(got.loss, meant.loss, precision, roundings)
        got.loss.backward()
        reference(input_ids=TOKENS, labels=LABELS).loss.backward()
        grads = [[whole(it.grad).flatten() for it in each.parameters()] for each in (model, reference)]
        assert_near(*map(torch.cat, grads), precision, roundings)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert not is_deferred or got.logits.recipe.made is None
        assert_near(got.logits, meant.logits, precision, roundings)


def split_layers(model, mesh, by_sequence=False):
    """As PyTorch's tutorial does. Between the layers, a process holds all tokens or, `by_sequence`, its own."""
    (between,) = placements("1" if by_sequence else "R")
    plan = {f"model.layers.*.{it}": parallel.ColwiseParallel() for it in COLUMNS}
    plan |= {f"model.layers.*.{it}": parallel.RowwiseParallel(output_layouts=between) for it in ROWS}
    plan["lm_head"] = parallel.ColwiseParallel(input_layouts=between, output_layouts=dtensor.Replicate())
    if by_sequence:
        norms = "layers.*.input_layernorm", "layers.*.post_attention_layernorm", "norm"
        plan |= {f"model.{it}": parallel.SequenceParallel() for it in norms}
        plan["model.layers.0"] = parallel.PrepareModuleInput(
            input_layouts=placements("R"), desired_input_layouts=(between,), use_local_output=True
        )
        plan["model.layers.*.self_attn"] = parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between},
            desired_input_kwarg_layouts={"hidden_states": dtensor.Replicate()},
        )
        plan["model.layers.*.mlp"] = parallel.PrepareModuleInput(
            input_layouts=(between,), desired_input_layouts=placements("R")
        )
    parallel.parallelize_module(model, mesh, plan)


def shard(model, mesh, parts=(), **keywords):
    for part in (*parts, *model.model.layers, model):
        fsdp.fully_shard(part, mesh=mesh, reshard_after_forward=True, **keywords)


def own_row(mesh):
    return slice(mesh.get_local_rank(), mesh.get_local_rank() + 1)


@pytest.mark.parametrize(("by_sequence", "swaps_first"), [(True, False), full(False, True), full(True, True)])
@on_each_rank
def test_tensor_parallelism(mesh, by_sequence, swaps_first):
    model, reference = build(attention_bias=not by_sequence, mlp_bias=not by_sequence)
    in_order(model, lambda: split_layers(model, mesh, by_sequence), swaps_first)
    check_steps(model, reference, slice(None), BY_LAYERS)


@pytest.mark.full
@on_each_rank
def test_tensor_parallelism_compiled(mesh):
    model, reference = build()
    in_order(model, lambda: split_layers(model, mesh, by_sequence=True), False)
    called = []

    def backend(graph, inputs):
        called.extend(str(it.target) for it in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model.model.layers[0].compile(backend=backend, fullgraph=True)
    check_steps(model, reference, slice(None), {})
    assert called.count("nbkern.linear.default") == 7, called


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="Transformers loads a sharded model with it")
@pytest.mark.parametrize(
    ("family", "settings", "operations"),
    [
        ("llama", {"tie_word_embeddings": True}, BY_LAYERS),
        ("qwen3", {}, BY_LAYERS | {"norm": 5}),
        ("mixtral", {"num_local_experts": 3}, {"attention": 1, "linear": 5, "experts_forward": 1}),
    ],
)
@on_each_rank
def test_transformers_own_plan(mesh, family, settings, operations):
    saved, reference = build(family, **settings)
    os.environ["LOCAL_RANK"] = str(mesh.get_rank())
    with tempfile.TemporaryDirectory() as folder:
        saved.config.save_pretrained(folder)
        torch.save(saved.state_dict(), f"{folder}/pytorch_model.bin")
        plan = transformers.distributed.DistributedConfig(tp_size=2)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan, device_mesh=mesh)
        nt.swap_layers(model.train())
        check_steps(model, reference, slice(None), operations)
        with torch.no_grad():  # where Transformers gives the layers their own shards
            assert_near(model(TOKENS).logits, reference(TOKENS).logits, torch.float32, 16)


@pytest.mark.parametrize(
    ("parts", "is_tied", "swaps_first"),
    [
        full("", True, False),
        full("", False, True),
        full("model.norm+lm_head", False, True),
        ("model.norm+lm_head", False, False),
        full("lm_head model.norm model.layers.0.mlp model.layers.0.self_attn", False, False),
        full("model.embed_tokens+lm_head", True, False),
    ],
)
@on_each_rank
def test_fsdp(mesh, parts, is_tied, swaps_first):
    """The `parts` are sharded on their own, and those that a plus joins as one."""
    model, reference = build(tie_word_embeddings=is_tied)
    groups = [[model.get_submodule(name) for name in it.split("+")] for it in parts.split()]
    in_order(model, lambda: shard(model, mesh, groups), swaps_first)
    check_steps(model, reference, own_row(mesh), FUSED, is_deferred=True)


@pytest.mark.full
@on_each_rank
def test_fsdp_around_a_part_of_an_mlp(mesh):
    model, reference = build()
    in_order(model, lambda: shard(model, mesh, [model.model.layers[0].mlp.up_proj]), False)
    check_steps(model, reference, own_row(mesh), {"linear": 7, "linear_cross_entropy": 1})


@pytest.mark.full
@on_each_rank
def test_fsdp_with_mixed_precision_and_checkpoints(mesh):
    model, reference = build(tie_word_embeddings=True)
    model.gradient_checkpointing_enable()
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    in_order(model, lambda: shard(model, mesh, mp_policy=policy), False)
    check_steps(model, reference, own_row(mesh), FUSED, torch.bfloat16, is_deferred=True)


@pytest.mark.full
@on_each_rank
def test_fsdp_with_a_loss_outside_the_model(mesh):
    """No output of the model is then on the gradient's way."""
    model, reference = build()
    in_order(model, lambda: shard(model, mesh), True)
    loss = torch.nn.functional.cross_entropy(model(TOKENS[own_row(mesh)]).logits.view(6, 48), LABELS[mesh.get_rank()])
    assert count_operations(loss).items() >= FUSED.items()
    loss.backward()
    torch.nn.functional.cross_entropy(reference(TOKENS).logits.view(12, 48), LABELS.flatten()).backward()
    grads = [[whole(it.grad).flatten() for it in each.parameters()] for each in (model, reference)]
    assert_near(*map(torch.cat, grads), torch.float32, 16)


@pytest.mark.full
@on_each_rank
def test_fsdp_over_tensor_parallelism(square):
    model, reference = build()
    split_layers(model, square["tp"], by_sequence=True)
    in_order(model, lambda: shard(model, square["dp"]), False)
    check_steps(model, reference, own_row(square["dp"]), BY_LAYERS)


@pytest.mark.full
@on_each_rank
def test_a_sharded_module_is_swapped_once_and_keeps_its_ways(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.SiLU(), torch.nn.Linear(48, 32))
    nt.swap_layers(fsdp.fully_shard(model, mesh=mesh))
    kind = type(model)
    assert len(nt.swap_layers(model).swapped) == 3
    assert type(model) is kind and isinstance(model, fsdp.FSDPModule)
    assert len(model[:2]) == 2
    assert "hidden" in count_operations(model(*random_tensors("cpu", torch.float32, (5, 32))))


@pytest.mark.full
@pytest.mark.parametrize("keywords", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
@on_each_rank
def test_ddp(mesh, keywords):
    """gloo is sure to add up CUDA tensors."""
    place = "cuda" if os.environ["NBKERN_DEVICE"] == "gpu" else "cpu"
    model, reference = build(tie_word_embeddings=True)
    nt.swap_layers(model.to(place))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **keywords)
    check_steps(wrapped, reference, own_row(mesh), FUSED, place=place, is_deferred=not keywords)


@pytest.mark.full
def test_saved_weights_may_move(device):
    """As FSDP does between the passes. The old memory holds NaN."""
    place = "cuda" if device == "gpu" else "cpu"
    x, *weights = operands = random_tensors(place, torch.bfloat16, (16, 64), (64, 64), (64,))
    grads = []
    for moves in (False, True, True):
        result = nt.linear(nt.rms_norm(x, weights[1]), weights[0]).sum()
        for weight in weights * moves:
            storage, values, address = weight.untyped_storage(), weight.detach().clone(), weight.data_ptr()
            weight.data.fill_(torch.nan)
            storage.resize_(storage.nbytes() + 16)  # which takes the new memory before it frees the old
            assert weight.data_ptr() != address
            weight.data.copy_(values)
        grads.append(torch.autograd.grad(result, operands))
    torch.testing.assert_close(grads[1:], grads[:1] * 2, rtol=0, atol=0)
