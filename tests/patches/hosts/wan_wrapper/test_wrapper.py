import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU

SAMPLE_ERROR = 0.015
BLOCKS = 2


def close(result, expected, bound=SAMPLE_ERROR):
    return 0 < relative_error(result, expected) < bound


@pytest.mark.parametrize(
    ("form", "inputs"),
    [
        ("plain", {}),
        ("plain", {"base_precision": "bf16"}),
        ("fp8", {}),
        ("scaled", {}),
    ],
)
def test_both_patches_run_in_8_bits_and_leave_the_source_alone(wrapper, fused, form, inputs):
    model = wrapper.load(form, **inputs)
    patched = wrapper.both(model)
    result = wrapper.sample(patched)
    stock = wrapper.sample(model)
    assert len(fused) == BLOCKS
    assert close(result, stock)
    assert torch.equal(stock, wrapper.sample(wrapper.load(form, **inputs)))
    assert torch.equal(wrapper.sample(patched), result)


def test_each_patch_works_alone_in_any_order_and_twice_is_once(wrapper, calls):
    model = wrapper.model()
    assert close(wrapper.sample(wrapper.attention(model)), wrapper.stock())
    assert close(wrapper.sample(wrapper.linears(model)), wrapper.stock())
    conversions = calls("patches.weights.convert", "quantized")
    once = wrapper.sample(wrapper.both(model))
    assert torch.equal(wrapper.sample(wrapper.linears(wrapper.attention(model))), once)
    assert torch.equal(wrapper.sample(wrapper.both(wrapper.both(model, keep_exact="ffn"))), once)
    assert not conversions


def test_what_is_kept_exact_gives_the_wrappers_bits(wrapper):
    model = wrapper.attention(wrapper.linears(wrapper.model(), keep_exact="blocks"), "exact")
    assert torch.equal(wrapper.sample(model), wrapper.stock())
    assert torch.equal(wrapper.sample(wrapper.select(wrapper.model())), wrapper.stock())


def test_a_pattern_that_matches_nothing_shows_layer_names(wrapper):
    with pytest.raises(ValueError, match=r"'mlp' matches no layer.*blocks\.0\.self_attn\.q"):
        wrapper.linears(wrapper.model(), keep_exact="mlp")


def test_chunks_change_no_bit(wrapper, host, calls, monkeypatch):
    model = wrapper.both(wrapper.model())
    whole = wrapper.sample(model)
    monkeypatch.setattr(host.module("patches.blocks.chunks"), "MOST_ROWS", 128)
    linears = calls("kernels.linear", "apply")
    assert torch.equal(wrapper.sample(model), whole)
    assert [len(rows.x) for rows, _ in linears if rows.activation] == [128, 128, 64] * BLOCKS


def test_loaded_blocks_take_half_the_bytes(wrapper):
    def block_bytes(model):
        wrapper.sample(model, force_offload=False)
        return sum(parameter.nbytes for parameter in model.model.diffusion_model.blocks.parameters())

    assert block_bytes(wrapper.linears(wrapper.model())) < 0.51 * block_bytes(wrapper.load())


@pytest.mark.parametrize("form", ["plain", "scaled"])
def test_block_swap_changes_no_bit_and_nothing_stays_on_the_card(wrapper, form):
    patched = wrapper.with_lora(wrapper.both(wrapper.model(form)), wrapper.lora())
    resident = wrapper.sample(patched)
    swap = wrapper.node("WanVideoBlockSwap", blocks_to_swap=1, offload_img_emb=False, offload_txt_emb=False)
    swapped = wrapper.node("WanVideoSetBlockSwap", model=patched, block_swap_args=swap)
    assert torch.equal(wrapper.sample(swapped, force_offload=False), resident)
    blocks = swapped.model.diffusion_model.blocks
    assert [block.ffn[0].codes.device.type for block in blocks] == ["cuda" if GPU else "cpu", "cpu"]
    assert {buffer.device.type for name, buffer in blocks[1].named_buffers() if "lora" in name} == {"cpu"}
    wrapper.sample(swapped)
    assert all(parameter.is_meta for parameter in blocks.parameters())


@pytest.mark.parametrize("place", ["merged", "loader", "before", "after"])
def test_stacked_loras_keep_their_effect(wrapper, notices, place):
    with_alpha = models.lora(wrapper.kept, seed=2, only="attn")
    with_alpha |= {name.replace("lora_up.weight", "alpha"): torch.tensor(2.0) for name in with_alpha if "_up" in name}
    merge = place == "merged"
    loras = wrapper.lora(with_alpha, -0.7, merge, previous=wrapper.lora(merge=merge))
    source = wrapper.load(lora=loras) if place in ("merged", "loader") else wrapper.with_lora(wrapper.load(), loras)
    expected = wrapper.sample(source)
    patched = wrapper.with_lora(wrapper.both(wrapper.load()), loras) if place == "after" else wrapper.both(source)
    assert close(wrapper.sample(patched), expected)
    assert relative_error(wrapper.stock(), expected) > 5 * SAMPLE_ERROR
    assert torch.equal(wrapper.sample(source), expected)
    assert "16 bits" not in notices()


@pytest.mark.parametrize("form", ["fp8", "scaled"])
def test_an_unmerged_lora_on_fp8_acts_as_on_16_bits(wrapper, form):
    lora, patched = wrapper.lora(), wrapper.both(wrapper.model(form))
    effect = wrapper.sample(wrapper.with_lora(patched, lora)) - wrapper.sample(patched)
    assert close(effect, wrapper.sample(wrapper.with_lora(wrapper.load(), lora)) - wrapper.stock(), 0.1)


@pytest.mark.parametrize("form", ["fp8", "scaled"])
def test_a_lora_merged_into_fp8_keeps_its_effect(wrapper, form):
    # On every layer: the wrapper's loader scales the others in place, and dynamic VRAM maps the file read-only.
    source = wrapper.load(form, lora=wrapper.lora(models.lora(wrapper.state), merge=True))
    assert close(wrapper.sample(wrapper.both(source)), wrapper.sample(source))


def test_a_lora_follows_its_schedule(wrapper):
    lora = wrapper.lora(strength=[0.0, 1.0, 1.0])
    expected = wrapper.sample(wrapper.with_lora(wrapper.load(), lora), steps=3)
    assert close(wrapper.sample(wrapper.with_lora(wrapper.both(wrapper.model()), lora), steps=3), expected)
    assert relative_error(wrapper.sample(wrapper.model(), steps=3), expected) > 3 * SAMPLE_ERROR


def test_loras_are_stacked_once_a_run_and_leave_with_the_run(wrapper, calls):
    patched = wrapper.both(wrapper.model())
    plain, stackings = wrapper.sample(patched), calls("kernels.linear", "low_rank")
    wrapper.sample(wrapper.with_lora(patched, wrapper.lora(strength=[0.5, 1.0])), steps=2, force_offload=False)
    assert len(stackings) == len(models.block_linears(wrapper.kept))
    assert torch.equal(wrapper.sample(patched), plain)
    assert not [name for name, _ in patched.model.named_buffers() if "lora_diff" in name]


def test_a_full_difference_is_merged_into_the_int8_weight(wrapper, calls):
    merges = calls("kernels.requantize", "merge")
    lora = wrapper.lora({"diffusion_model.blocks.0.ffn.2.diff": 3 * wrapper.kept["blocks.1.ffn.2.weight"]})
    expected = wrapper.sample(wrapper.with_lora(wrapper.load(), lora))
    assert close(wrapper.sample(wrapper.with_lora(wrapper.both(wrapper.model()), lora)), expected)
    assert relative_error(wrapper.stock(), expected) > 3 * SAMPLE_ERROR
    assert merges


def test_the_wrappers_attention_override_wins(wrapper, notices):
    inputs = {"attention_mode": "sdpa", "start_step": 0, "end_step": 1, "verbose": False}
    model = wrapper.node("WanVideoSetAttentionModeOverride", model=wrapper.attention(wrapper.model()), **inputs)
    assert torch.equal(wrapper.sample(model), wrapper.stock())
    assert "attention mode override" in notices()


def test_gguf_keeps_its_weights_and_gets_int8_attention(wrapper, notices, calls):
    model, linears = wrapper.load("gguf"), calls("kernels.linear", "apply")
    result = wrapper.sample(wrapper.both(model))
    assert close(result, wrapper.sample(model))
    assert torch.equal(wrapper.sample(wrapper.both(model)), result)
    assert {type(weight).__name__ for _, weight in linears} == {"CalledLayer"}
    assert "GGUF" in notices()


def test_vram_management_is_refused(wrapper):
    management = wrapper.node("WanVideoVRAMManagement", offload_percent=0.5)
    # The wrapper's loader takes this option only with weights that a merge has loaded.
    model = wrapper.load(vram_management_args=management, lora=wrapper.lora(merge=True))
    with pytest.raises(ValueError, match="Use its Block Swap node"):
        wrapper.linears(model)


def test_fast_fp8_layers_that_are_kept_exact_use_the_patched_models_weights(wrapper):
    if GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 matrix instructions")
    model = wrapper.load("fp8", quantization="fp8_e4m3fn_fast")
    assert torch.equal(wrapper.sample(wrapper.linears(model, keep_exact="blocks")), wrapper.sample(model))


def test_a_control_lora_is_refused(wrapper):
    control = {
        "diffusion_model.patch_embedding.lora_A.weight": torch.zeros(4, 32, 1, 2, 2),
        "diffusion_model.patch_embedding.lora_B.weight": torch.zeros(768, 4, 1, 1, 1),
    }
    with pytest.raises(ValueError, match="control LoRA"):
        wrapper.attention(wrapper.load(lora=wrapper.lora(control, merge=True)))


def test_the_wrappers_compile_settings_trace_whole_blocks(wrapper):
    settings = wrapper.node(
        "WanVideoTorchCompileSettings",
        backend="eager",
        fullgraph=True,
        mode="default",
        dynamic=False,
        dynamo_cache_size_limit=torch._dynamo.config.recompile_limit,
        dynamo_recompile_limit=torch._dynamo.config.recompile_limit,
        compile_transformer_blocks_only=True,
    )
    lora = wrapper.lora()
    expected = wrapper.sample(wrapper.both(wrapper.load(lora=lora)))
    # The wrapper sets these for the whole process.
    changed = ("force_parameter_static_shapes", "allow_unspec_int_on_nn_module")
    with torch._dynamo.config.patch({name: getattr(torch._dynamo.config, name) for name in changed}):
        model = wrapper.load(lora=lora, compile_args=settings)
        wrapper.sample(model)  # leaves its blocks compiled
        result = wrapper.sample(wrapper.both(model))
    assert torch.equal(result, expected)
