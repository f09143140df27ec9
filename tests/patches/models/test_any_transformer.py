"""INT8 linears by the one rule, on models for which Thyme has no code."""

import pytest
import torch
from safetensors.torch import load_file

from harness import families, models
from harness.compare import relative_error


def errors_by_block(host, model):
    plots = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model).ui["thyme_errors"]
    return {plot["kind"]: {block["name"]: block for block in plot["blocks"]} for plot in plots}


@pytest.mark.parametrize("name", ["FLUX", "FLUX2", "KREA2", "QWEN_IMAGE", "Z_IMAGE", "LTX2", "VACE"])
def test_the_rule_finds_the_blocks_linears_and_no_modulation_or_text_adapter(host, small, name):
    _, model = small(name)
    network = model.model.diffusion_model
    found = host.module("patches.models").ANY_TRANSFORMER.layers(network)
    assert sorted(found) == sorted(families.block_linears(network.state_dict()))


@pytest.mark.parametrize(
    ("name", "linears", "blocks"),
    [
        ("FLUX2", 20, ["double_blocks.0", "double_blocks.1", "single_blocks.0", "single_blocks.1"]),
        ("KREA2", 16, ["blocks.0", "blocks.1"]),
    ],
)
def test_it_runs_in_int8_under_the_guard_and_leaves_the_loaders_model(
    host, thyme, small, report, name, linears, blocks
):
    architecture, model = small(name)
    stock, patched = architecture.sample(host, model), thyme.both(model)
    state = architecture.state()
    hosts_int8 = architecture.load(host, "int8", models.int8_convrot(state, families.block_linears(state)))
    ours, hosts = (
        relative_error(architecture.sample(host, each), stock) for each in (thyme.linears(model), hosts_int8)
    )
    assert 0 < ours < 1.1 * hosts
    assert ours != relative_error(architecture.sample(host, patched), stock) < 2 * hosts
    assert report(patched)["Block linears"] == [f"{linears} INT8"]
    assert report(patched)["Block attention"] == [f"{len(blocks)} INT8, fast"]
    seen = errors_by_block(host, patched)
    assert list(seen["linears"]) == blocks == [each for each in seen["attention"] if "txtfusion" not in each]
    assert torch.equal(architecture.sample(host, model), stock)


def test_the_guard_moves_a_blocks_linears(host, thyme, small, report):
    architecture, model = small("FLUX2")
    patched = thyme.linears(model, error_budget=0.001)
    architecture.sample(host, patched)
    assert errors_by_block(host, patched)["linears"]["single_blocks.1"]["moves"] == ["exact"]
    assert report(patched)["Block linears"] == ["20 with INT8 weights and 16-bit inputs, by the guard"]


def test_keep_exact_takes_the_models_own_names(host, thyme, small, report):
    architecture, model = small("FLUX2")
    patched = thyme.linears(model, keep_exact="single_blocks.1, txt_mlp")
    architecture.sample(host, patched)
    assert report(patched)["Block linears"] == ["14 INT8", "6 exact, by keep_exact"]


def test_a_small_lora_keeps_its_effect(host, thyme, small, report):
    architecture, model = small("FLUX2")
    state = architecture.state()
    lora = models.lora(state, size=0.1, layers=families.block_linears(state))
    stock, adapted = (architecture.sample(host, each) for each in (model, thyme.with_lora(model, lora)))
    patched = thyme.with_lora(thyme.linears(model), lora)
    assert relative_error(architecture.sample(host, patched), adapted) < relative_error(stock, adapted) / 4
    assert report(patched)["Block linears"] == ["20 INT8"]


@pytest.mark.parametrize("name", ["FLUX2", "LTX2"])
def test_a_saved_model_is_the_hosts_int8_and_samples_as_the_converted_one(host, thyme, small, name):
    architecture, model = small(name)
    with torch.inference_mode():
        host.nodes.NODE_CLASS_MAPPINGS["ThymeSaveCheckpoint"].execute(model, f"any/{name}")
    (file,) = (host.base_directory / "output").rglob(f"{name}*.safetensors")
    state = load_file(file)
    assert {key for key, value in state.items() if value.dtype == torch.int8} == {
        f"{layer}.weight" for layer in families.block_linears(state)
    }
    saved = architecture.load(host, "saved", state)
    assert relative_error(architecture.sample(host, saved), architecture.sample(host, model)) < 0.025
    found, expected = (architecture.sample(host, thyme.linears(each)) for each in (saved, model))
    assert relative_error(found, expected) < 0.005  # the host's unquantised layers differ in their last bits


def test_a_model_with_nothing_to_gain_passes_through_with_a_notice(host, thyme, notices):
    narrow = families.FLUX2.but(hidden_size=128, num_heads=1)
    model = narrow.load(host, "narrow")
    assert torch.equal(narrow.sample(host, thyme.linears(model, keep_exact="blocks.0")), narrow.sample(host, model))
    assert "leaves Flux2 as it is" in notices()
    with pytest.raises(ValueError, match="no repeated blocks with large linears"):
        host.node("ThymeSaveCheckpoint", model)


def test_cross_attention_is_known_by_its_module_and_not_its_lengths(host, thyme, ran):
    model = thyme.attention(thyme.model("wan"))
    model.set_model_patch(lambda arguments: arguments["x"], "attn1_patch")  # so all attention meets the override
    for text in (16, 32, 100):  # for 32 tokens of video
        thyme.sample(model, size=(64, 64, 5), text=text)
        assert ran == {"override": 2}
