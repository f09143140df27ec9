"""GGUF checkpoints, through the real ComfyUI-GGUF."""

import collections

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU

BACKENDS, WAYS = ["thyme" if GPU else "reference", "exact"], ["over tokens", "over heads"]


@pytest.fixture
def model(host, thyme, checkout, host_keeps_the_files_tensors):
    """Wan in Q4_0, but for one kind of linear in F16 and one in Q8_0, as published files mix them.

    Its tensors keep the pack's class, which spreads from them to the activations.
    """
    host.install(checkout("THYME_GGUF_PATH"))
    import gguf

    path = host.base_directory / "models" / "diffusion_models" / "wan.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    state, writer = models.wan(), gguf.GGUFWriter(path, "wan")
    linears = {f"{layer}.weight" for layer in models.block_linears(state)}
    for name, tensor in state.items():
        form = "F32" if name not in linears else "F16" if "attn.k" in name else "Q8_0" if "ffn.2" in name else "Q4_0"
        kind = gguf.GGMLQuantizationType[form]
        writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with torch.inference_mode():
        return host.nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(path.name)[0]


@pytest.mark.parametrize("backend", BACKENDS, ids=WAYS)
def test_it_keeps_its_size_and_gets_the_fused_block(thyme, model, ran, notices, backend):
    stock, size = thyme.sample(model), model.model_size()
    patched = thyme.both(model, backend)
    assert relative_error(thyme.sample(patched), stock) < 0.015
    assert ran == {"block": 2}
    assert patched.model_size() == size
    assert "stay in GGUF" in notices()
    assert torch.equal(thyme.sample(model), stock)


@pytest.mark.parametrize(("patch", "levels"), [("attention", {"attention": 2}), ("linears", {"mlp": 2})])
def test_either_patch_streams_it_alone(thyme, model, ran, patch, levels):
    stock = thyme.sample(model)
    assert relative_error(thyme.sample(getattr(thyme, patch)(model)), stock) < 0.015
    assert ran == levels


def test_a_lora_before_or_after_the_patches_keeps_its_effect(thyme, model, ran):
    lora = models.lora(thyme.state("wan"))
    stock, expected = thyme.sample(model), thyme.sample(thyme.with_lora(model, lora))
    assert relative_error(stock, expected) > 0.1
    for patched in (thyme.both(thyme.with_lora(model, lora)), thyme.with_lora(thyme.both(model), lora)):
        assert relative_error(thyme.sample(patched), expected) < 0.015
        assert ran == {"block": 2}
    assert relative_error(thyme.sample(thyme.both(model)), stock) < 0.015


def test_an_offloaded_weight_is_fetched_and_dequantised_once_a_forward(thyme, model, chunk_rows, monkeypatch):
    chunk_rows(128)
    patched = thyme.with_lora(thyme.both(model), models.lora(thyme.state("wan"), only="ffn"))
    resident = thyme.sample(patched, batch=2, steps=2)
    linear, casts = type(model.model.diffusion_model.blocks[0].ffn[0]), collections.Counter()
    cast = linear.cast_bias_weight
    monkeypatch.setattr(linear, "cast_bias_weight", lambda s, *a, **k: casts.update([s]) or cast(s, *a, **k))
    assert torch.equal(thyme.sample(thyme.offloaded(patched, "classic"), batch=2, steps=2), resident)
    assert list(casts.values()) == [2] * 16
    assert all(layer.weight.is_cpu for layer in casts)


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
