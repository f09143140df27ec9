"""GGUF checkpoints, through the real ComfyUI-GGUF."""

import collections

import pytest
import torch

from harness import models, weights
from harness.compare import relative_error
from harness.measure import GPU

BACKENDS, WAYS = ["thyme" if GPU else "reference", "exact"], ["over tokens", "over heads"]


def format_of(name):
    """Published files mix them. Q5_1 is one that only ComfyUI-GGUF decodes."""
    mixed = {"attn.k": "F16", "ffn.2": "Q8_0", "attn.v": "Q4_0", "attn.o": "Q5_1"}
    return next((form for part, form in mixed.items() if part in name), "Q4_K")


@pytest.fixture
def model(host, thyme, checkout, host_keeps_the_files_tensors):
    """Its tensors keep the pack's class, which spreads from them to the activations."""
    host.install(checkout("THYME_GGUF_PATH"))
    return weights.load_gguf(host, "wan", models.wan(), format_of)


@pytest.fixture
def widenings(host, monkeypatch):
    lease, counts = host.module("patches.hosts.comfy.lease"), collections.Counter()
    widen = lease.widen_gguf
    monkeypatch.setattr(lease, "widen_gguf", lambda layer, *rest: counts.update([layer]) or widen(layer, *rest))
    return counts


def report(host, model):
    return host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]


@pytest.mark.parametrize("backend", BACKENDS, ids=WAYS)
def test_it_keeps_its_size_and_gets_the_fused_block_in_int8(host, thyme, model, ran, backend):
    stock, size = thyme.sample(model), model.model_size()
    patched = thyme.both(model, backend)
    assert relative_error(thyme.sample(patched), stock) < 0.015
    assert ran == {"block": 2}
    assert patched.model_size() == size
    assert "16 INT8" in report(host, patched)
    assert "4 not converted: their weights stay in GGUF" in report(host, patched)
    assert torch.equal(thyme.sample(model), stock)


@pytest.mark.parametrize(("patch", "levels"), [("attention", {"attention": 2}), ("linears", {"mlp": 2, "linear": 12})])
def test_either_patch_streams_it_alone(thyme, model, ran, patch, levels):
    stock = thyme.sample(model)
    assert relative_error(thyme.sample(getattr(thyme, patch)(model)), stock) < 0.015
    assert ran == levels


def test_nothing_is_widened_unless_it_is_asked_for_and_pays(host, thyme, model, widenings, notices):
    thyme.sample(thyme.attention(model))
    assert not widenings
    thyme.sample(thyme.both(model, keep_exact="ffn"))
    assert len(widenings) == 12
    if not GPU:  # where `auto` finds no INT8 kernel
        widenings.clear()
        thyme.sample(host.node("ThymeConvRotPatch", model))
        assert not widenings
        assert "not widened" in notices()


def test_a_lora_before_or_after_the_patches_runs_beside_it(host, thyme, model, ran):
    lora = models.lora(thyme.state("wan"))
    stock, expected = thyme.sample(model), thyme.sample(thyme.with_lora(model, lora))
    assert relative_error(stock, expected) > 0.1
    for patched in (thyme.both(thyme.with_lora(model, lora)), thyme.with_lora(thyme.both(model), lora)):
        assert relative_error(thyme.sample(patched), expected) < 0.015
        assert ran == {"block": 2}
        assert "16 as a 16-bit side branch" in report(host, patched)
    assert relative_error(thyme.sample(thyme.both(model)), stock) < 0.015
    assert torch.equal(thyme.sample(thyme.with_lora(model, lora)), expected)


def test_a_lokr_and_a_bias_keep_their_effect(thyme, model):
    adapter = weights.lokr(thyme.state("wan")) | {"diffusion_model.blocks.0.ffn.2.diff_b": torch.ones(256)}
    expected = thyme.sample(stock := thyme.with_lora(model, adapter))
    assert relative_error(thyme.sample(thyme.both(stock)), expected) < 0.015


def test_the_packs_own_cast_still_gives_a_lora_once(thyme, model):
    def cast(network, _):
        return network.blocks[0].ffn[0].cast_bias_weight(dtype=torch.float32, device=model.load_device)[0]

    stock = thyme.with_lora(model, models.lora(thyme.state("wan")))
    assert torch.equal(thyme.during(thyme.both(stock), cast), thyme.during(stock, cast))


def test_a_lora_outlasts_a_load_in_mid_run(thyme, model, notices):
    def load_again(executor, *args, **kwargs):
        executor.class_obj.current_patcher.load(model.load_device, full_load=True)
        return executor(*args, **kwargs)

    expected = thyme.sample(stock := thyme.with_lora(model, models.lora(thyme.state("wan"))))
    assert relative_error(thyme.sample(thyme.wrapped(thyme.both(stock), load_again)), expected) < 0.015
    assert "run in 16 bits" in notices()


def test_an_offloaded_weight_is_fetched_and_widened_once_a_forward(thyme, model, chunk_rows, widenings):
    chunk_rows(128)
    patched = thyme.with_lora(thyme.unguarded(model), models.lora(thyme.state("wan"), only="ffn"))
    resident = thyme.sample(patched, batch=2, steps=2)
    widenings.clear()
    assert torch.equal(thyme.sample(thyme.offloaded(patched, "classic"), batch=2, steps=2), resident)
    assert list(widenings.values()) == [2] * 16
    assert all(layer.weight.is_cpu for layer in widenings)


@pytest.mark.parametrize("patch", ["both", "attention"])
@pytest.mark.parametrize("backend", BACKENDS, ids=WAYS)
def test_the_packs_tensor_class_reaches_no_attention_kernel(host, thyme, model, monkeypatch, patch, backend):
    """Its `new_empty` gives a wrong shape, and its `clone` no copy."""
    run, kinds = host.module("patches.blocks.context").BlockContext, set()

    def project(self, rows, *args, project=run.project):
        result = project(self, rows, *args)
        kinds.update([type(rows.x), type(result)])
        return result

    monkeypatch.setattr(run, "project", project)
    thyme.sample(getattr(thyme, patch)(model, backend))
    assert kinds == {torch.Tensor}
