"""`torch.compile` steps around the plain functions and users' kernels."""

import inspect

import pytest
from support.marks import full
from support.processes import run_script
from support.pytorch import assert_near, random_tensors, torch

import nbkern
from nbkern import sources, tile


@nbkern.kernel(tile.Block(warps=1))
def double(x: tile.Input(tile.float32), out: tile.Output(tile.float32)):
    row, column = tile.block_index(), tile.thread_index()
    out[row, column] = 2 * x[row, column]


@nbkern.epilogue
def shifted(acc, shift: nbkern.PerColumn):
    return acc + shift


def with_a_kernel(x, w):
    out = torch.empty_like(x)
    double[8](x + w, out)
    return out


def with_options(x, w):
    with nbkern.options(sms=2):
        return nbkern.matmul(x, w)


def with_device_arrays(x, w):
    return torch.from_numpy(nbkern.to_host(nbkern.to_device(x) @ nbkern.to_device(w)[:8])).to(x.device)


CALLS = {
    "options": (with_options, lambda x, w: x @ w),
    "kernel": (with_a_kernel, lambda x, w: 2 * (x + w)),
    "copies": (with_device_arrays, torch.matmul),
    "epilogue": (lambda x, w: nbkern.matmul(x, w, epilogue=shifted(shift=w[0])), lambda x, w: x @ w + w[0]),
    "gated": (lambda x, w: nbkern.gated_linear(x, w, w), lambda x, w: torch.nn.functional.silu(x @ w.T) * (x @ w.T)),
}


@pytest.fixture
def traced(monkeypatch):
    """The package's functions that the compiler has begun to trace, as frames or inline."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    names, run = [], InstructionTranslatorBase.run

    def noting(self):
        if self.f_code.co_filename.startswith(str(sources.PACKAGE)):
            names.append(self.f_code.co_qualname)
        return run(self)

    monkeypatch.setattr(InstructionTranslatorBase, "run", noting)
    torch.compiler.reset()
    return names


@pytest.mark.parametrize("name", ["options", "kernel", "copies", full("epilogue"), full("gated")])
def test_a_call_is_a_graph_break(place, traced, name):
    (call, reference), graphs = CALLS[name], []
    compiled = torch.compile(
        lambda x, w: call(x.sin(), w).cos(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    for seed in range(3):
        x, w = (it.detach() for it in random_tensors(place, torch.float32, (8, 8), (8, 8), seed=seed))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            got = compiled(x, w)
        assert_near(got, reference(x.double().sin(), w.double()).cos(), torch.float32, roundings=20)
    binding = "MarkedFunction.__call__", "Signature.by_title"  # which nbkern.torch needs inside its graphs
    assert not [it for it in traced if not it.startswith(binding)]
    assert {"sin", "cos"} <= {node.target for it in graphs for node in it.graph.nodes}


def test_a_whole_graph_is_refused_with_advice(traced):
    functions = [getattr(nbkern, name) for name in nbkern.__all__]
    functions = [it for it in functions if inspect.isfunction(it) and "stream" in inspect.signature(it).parameters]
    assert len(functions) >= 15
    for function in functions:
        torch.compiler.reset()
        with pytest.raises(Exception, match=r"nbkern\.torch has operations that stay"):
            torch.compile(lambda x, call=function: call(x), backend="eager", fullgraph=True)(torch.ones(1))
    assert not traced


@pytest.mark.full
@pytest.mark.parametrize("imports", ["nbkern, torch", "torch, nbkern", "torch._dynamo, nbkern"])
def test_the_order_of_imports_does_not_matter(device, place, imports):
    script = f"""
        import sys, {imports}
        x = torch.ones(8, 8, device={place!r})
        assert ("torch._dynamo" in sys.modules) == {"_dynamo" in imports}
        def f(x):
            try:
                nbkern.quantize(x, "no dtype")  # its module is imported only now
            except (TypeError, ValueError):
                pass
            return nbkern.matmul(x + 1, x) + 1
        with nbkern.options(device={device!r}):
            print(torch.compile(lambda x: f(x * 2) * 2, backend="eager")(x).unique().item())
        seen = [it.co_filename for it in (ref() for ref in torch._dynamo.convert_frame.input_codes.seen) if it]
        print(sum(name.startswith(nbkern.__path__[0]) for name in seen), "<string>" in seen)
    """
    assert run_script(script).split() == ["98.0", "0", "True"]
