"""ComfyUI's compile node, before or after ours."""

import pytest
import torch
from torch._dynamo.utils import counters, graph_break_reasons

from harness import ROOT, families, models, weights
from harness.compare import relative_error


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    graph_break_reasons.clear()
    yield
    torch.compiler.reset()


@pytest.fixture(scope="module")
def graphs():
    """A compiler that runs the traced graph as it is, and keeps it."""
    traced = []

    def keep_graph(graph, _inputs, **_options):
        traced.append(graph)
        return graph.forward

    torch._dynamo.register_backend(keep_graph)
    return traced


def compile_node(model, backend):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    with torch.inference_mode():
        return TorchCompileModel.execute(model, backend)[0]


def our_breaks():
    ours = (str(ROOT / "patches"), str(ROOT / "kernels"))
    return [
        each.reason for each in graph_break_reasons if any(frame.filename.startswith(ours) for frame in each.user_stack)
    ]


@pytest.fixture
def untraced_linears(host, monkeypatch):
    """Counts our linears that run outside any graph, as they would if the compiler gave up on a frame."""
    import comfy.ldm.modules.attention as attention

    # The host's default on a CPU asks the system for its free memory, which breaks the graph by itself.
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_pytorch)
    linear, calls = host.module("kernels.linear"), []

    def apply(rows, weight, apply=linear.apply, **options):
        if not torch.compiler.is_compiling() and not isinstance(weight, linear.CalledWeight):
            calls.append(rows.width)
        return apply(rows, weight, **options)

    monkeypatch.setattr(linear, "apply", apply)
    return calls


@pytest.mark.parametrize("backend", ["keep_graph", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "order"), [("wan", "after"), pytest.param("h3", "before", marks=pytest.mark.exhaustive)]
)
def test_it_compiles_with_no_break_of_ours(host, thyme, graphs, untraced_linears, chunk_rows, family, order, backend):
    chunk_rows(256)
    state = thyme.weights(family, layers=1)
    lora = models.lora(state, only={"wan": "ffn.2", "h3": "qkv_proj"}[family])
    model = thyme.with_lora(host.load(f"compiled-{family}", state), lora)
    expected = thyme.sample(thyme.both(model))
    graphs.clear()
    untraced_linears.clear()

    after = order == "after"
    compiled = compile_node(thyme.unguarded(model), backend) if after else thyme.unguarded(compile_node(model, backend))
    assert relative_error(thyme.sample(compiled), expected) < 0.01
    assert our_breaks() == untraced_linears == []
    if backend == "keep_graph":
        assert sum("int8" in graph.code for graph in graphs) == 1


@pytest.mark.exhaustive
def test_w4a8_and_every_kind_of_adapter_compile_too(host, thyme, graphs, untraced_linears):
    from comfy.quant_ops import QUANT_ALGOS

    state = thyme.weights("h3", layers=1)
    model = host.load("compiled-adapters", weights.w4a8(state) if "asym_w4a8_int8" in QUANT_ALGOS else state)
    model = thyme.unguarded(thyme.with_lora(model, weights.joined_lora(state, 64)))
    model = thyme.with_lora(model, weights.lokr(state, only="fc2"))
    expected = thyme.sample(model, size=(64, 64, 5))
    untraced_linears.clear()
    assert relative_error(thyme.sample(compile_node(model, "keep_graph"), size=(64, 64, 5)), expected) < 0.01
    assert our_breaks() == untraced_linears == []


@pytest.mark.exhaustive
def test_a_model_without_a_family_compiles_too(host, thyme, graphs, untraced_linears):
    flux = families.FLUX2.but(depth=1, depth_single_blocks=1)
    dtype = flux.load(host, "flux").model.get_dtype_inference()  # a compiled clone does not cast what it loads
    model = thyme.unguarded(flux.load(host, "compiled-flux", flux.state(dtype)))
    expected = flux.sample(host, model)
    untraced_linears.clear()
    assert relative_error(flux.sample(host, compile_node(model, "keep_graph")), expected) < 0.01
    assert our_breaks() == untraced_linears == []


@pytest.mark.exhaustive
def test_a_new_resolution_gets_a_graph_with_fixed_sizes(host, thyme, graphs, untraced_linears):
    model = thyme.unguarded(host.load("resized", thyme.weights("wan", layers=1)))
    expected = thyme.sample(model, size=(96, 64, 9))
    compiled = compile_node(model, "keep_graph")
    thyme.sample(compiled, size=(64, 64, 5))
    graphs.clear()
    untraced_linears.clear()
    assert relative_error(thyme.sample(compiled, size=(96, 64, 9)), expected) < 0.01
    assert graphs
    assert not any("SymInt" in graph.code for graph in graphs)
    assert untraced_linears == []


@pytest.mark.exhaustive
def test_the_guards_forward_alone_runs_outside_the_graph(host, thyme, graphs, untraced_linears):
    model, size = thyme.both(host.load("guarded", thyme.weights("wan", layers=1))), (64, 64, 5)
    untraced_linears.clear()
    thyme.sample(model, size=size)
    in_a_watched_forward = len(untraced_linears)
    compiled = compile_node(model, "keep_graph")
    graphs.clear()
    untraced_linears.clear()
    thyme.sample(compiled, size=size, steps=3)
    assert len(untraced_linears) == in_a_watched_forward
    assert sum("int8" in graph.code for graph in graphs) == 1
    assert len(host.module("patches.report.text").error_plot(compiled)) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["keep_graph", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("untraced_linears", "graphs")
def test_the_second_and_third_of_three_equal_runs_compile_nothing(host, thyme, backend):
    state = thyme.weights("wan", layers=1)
    model = thyme.with_lora(host.load("thrice", state), models.lora(state, only="ffn"))
    compiled, traced = compile_node(thyme.both(model), backend), []
    for _ in range(3):
        counters.clear()
        thyme.sample(compiled, size=(64, 64, 5), steps=2)
        traced.append(counters["stats"]["unique_graphs"])
    assert traced[0] > traced[1] == traced[2] == 0


def test_a_nan_is_traced_to_its_block_in_a_compiled_model(host, thyme):
    state = dict(thyme.state("wan"))
    state["blocks.1.ffn.2.bias"] = state["blocks.1.ffn.2.bias"] * torch.nan
    with pytest.raises(RuntimeError, match=r"checkpoint's own blocks\.1\.ffn\.2\.bias"):
        thyme.sample(compile_node(thyme.both(host.load("damaged-bias", state)), "eager"))
