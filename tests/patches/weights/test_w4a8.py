"""ComfyUI's W4A8 stays 4-bit, and multiplies on the INT8 GEMM."""

import pytest
import torch

from harness import models, weights
from harness.compare import relative_error


@pytest.fixture(scope="module")
def model(host, thyme):
    from comfy.quant_ops import QUANT_ALGOS

    if "asym_w4a8_int8" not in QUANT_ALGOS:
        pytest.skip("this ComfyUI does not load W4A8")
    return host.load("w4a8", weights.w4a8(thyme.state("h3")))


def report(host, model):
    return host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]


def test_it_keeps_its_size_and_gets_the_fused_block_in_int8(host, thyme, model, ran, notices):
    stock, patched = thyme.sample(model), thyme.both(model)
    assert relative_error(thyme.sample(patched), stock) < 0.02
    assert ran == {"block": 2}
    assert patched.model_size() == model.model_size()
    assert "8 INT8" in report(host, patched)
    assert not notices()
    assert torch.equal(thyme.sample(model), stock)


@pytest.mark.parametrize(
    ("adapter", "means"), [(models.lora, "as a 16-bit side branch"), (weights.lokr, "merged into")]
)
def test_an_adapter_is_never_rounded_to_4_bits(host, thyme, model, adapter, means):
    dequantized = thyme.state("h3") | {
        f"{layer}.weight": model.model.diffusion_model.get_submodule(layer).weight.dequantize().float()
        for layer in models.block_linears(thyme.state("h3"))
    }
    patches = adapter(thyme.state("h3"))
    expected = thyme.sample(thyme.with_lora(host.load("dequantized", dequantized), patches))
    assert relative_error(thyme.sample(patched := thyme.with_lora(thyme.both(model), patches)), expected) < 0.02
    assert f"8 {means}" in report(host, patched)
    kept = thyme.with_lora(thyme.both(model, keep_exact="mlp"), patches)
    assert relative_error(thyme.sample(kept), expected) < 0.02


@pytest.mark.parametrize("mode", ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)])
def test_offloaded_it_crosses_once_a_forward_and_gives_the_same_bits(thyme, model, chunk_rows, crossings, mode):
    chunk_rows(128)
    patched = thyme.with_lora(thyme.both(model), models.lora(thyme.state("h3")))
    offloaded, resident = thyme.offloaded(patched, mode), thyme.sample(patched, steps=2)
    result, counts = crossings(offloaded, steps=2)
    assert counts == {2}
    assert torch.equal(result, resident)
