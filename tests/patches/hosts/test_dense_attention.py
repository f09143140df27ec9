"""ComfyUI's own dense attention, however the user chose it, gives way to ours."""

import pytest
import torch

from harness import models


@pytest.fixture
def report(host):
    return lambda model: host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]


@pytest.fixture
def sage_calls(host, monkeypatch):
    """As with --use-sage-attention. Gives the number of queries in each call that reaches the library."""
    from comfy.ldm.minimax import model as h3
    from comfy.ldm.modules import attention
    from comfy.ldm.wan import model as wan

    def sageattn(q, k, v, tensor_layout, **_):
        calls.append(q.shape[1 if tensor_layout == "NHD" else 2])
        axes = (1, 2) if tensor_layout == "NHD" else (0, 0)
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(*axes) for x in (q, k, v))).transpose(
            *axes
        )

    calls = []
    monkeypatch.setattr(attention, "sageattn", sageattn, raising=False)
    for module in (attention, wan, h3):
        monkeypatch.setattr(module, "optimized_attention", attention.attention_sage)
    return calls


def in_blocks(calls):
    return [queries for queries in calls if queries > 100]  # H3 refines its prompt before the run


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("family", ["wan", "h3"])
def test_the_node_that_chooses_a_backend_changes_nothing(host, thyme, ran, report, memory_need, family, order):
    from comfy_extras import nodes_model_advanced

    if not hasattr(nodes_model_advanced, "ModelAttentionBackend"):
        pytest.skip("needs ComfyUI 0.33 or later")

    def choose(model):
        return nodes_model_advanced.ModelAttentionBackend().patch(model, "comfy kitchen attention")[0]

    model = thyme.model(family)
    chosen = thyme.both(choose(model)) if order == "before" else choose(thyme.both(model))
    assert torch.equal(thyme.sample(thyme.both(model)), thyme.sample(chosen))
    assert ran == {"block": 2}
    assert "which the node ModelAttentionBackend chose" in report(chosen)
    assert memory_need(chosen) == memory_need(thyme.both(model))


@pytest.mark.parametrize("family", ["wan_i2v", "h3"])
def test_the_command_lines_choice_is_replaced_and_the_report_says_so(thyme, ran, report, sage_calls, family):
    thyme.sample(thyme.model(family))
    assert in_blocks(sage_calls)
    sage_calls.clear()
    thyme.sample(model := thyme.both(thyme.model(family)))
    assert (ran, in_blocks(sage_calls)) == ({"block": 2}, [])
    assert "in place of SageAttention, which a command-line option chose" in report(model)


@pytest.mark.parametrize("level", ["block", "attention", "override"])
def test_exact_is_exact_at_every_level(thyme, ran, sage_calls, level):
    model = (thyme.both if level == "block" else thyme.attention)(thyme.model("wan"), "exact")
    if level == "override":
        model.set_model_attn1_patch(lambda call: call["x"])
    thyme.sample(model)
    assert (ran[level], sage_calls) == (0 if level == "override" else 2, [])


def test_the_guards_last_move_is_exact(host, thyme, report, sage_calls):
    model = thyme.both(host.load("outliers-sage", models.with_outliers(thyme.weights("wan"), block=1)))
    thyme.sample(model, steps=3)
    assert "blocks.1 to exact" in report(model)
    assert sage_calls == []


@pytest.mark.parametrize("patched", [None, "comfy.ops", "comfy.ldm.modules.attention"])
def test_cudnn_stands_in_only_for_attention_that_no_pack_has_patched(host, monkeypatch, patched):
    from comfy.ldm.modules import attention

    if patched:
        name = "scaled_dot_product_attention" if patched == "comfy.ops" else "attention_pytorch"
        monkeypatch.setattr(f"{patched}.{name}", lambda q, *_, **__: q)
    is_pytorchs = host.module("patches.hosts.comfy.other_packs").is_pytorchs
    assert (is_pytorchs(attention.attention_pytorch), is_pytorchs(attention.attention_basic)) == (not patched, False)
