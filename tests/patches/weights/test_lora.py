import logging

import pytest
import torch

from harness import models, weights
from harness.compare import relative_error
from harness.measure import GPU
from harness.wiring import BACKEND

PLACES = ["resident", "classic", pytest.param("dynamic", marks=pytest.mark.gpu)]
LAYER = "blocks.0.ffn.0"


def effect_error(thyme, family, patched, stock, base=None):
    """How far the change that a LoRA makes to our sample is from the change that it makes to the stock one."""
    expected = thyme.sample(stock) - thyme.stock(family)
    assert expected.norm() > 0.1 * thyme.stock(family).norm()
    return relative_error(thyme.sample(patched) - thyme.sample(base or thyme.both(thyme.model(family))), expected)


@pytest.mark.parametrize("form", ["plain", "int8"])
@pytest.mark.parametrize("family", ["wan", "h3"])
def test_stacked_loras_before_and_after_the_patches_keep_their_effect(thyme, ran, notices, family, form):
    first, second = (models.lora(thyme.state(family), rank, seed=rank) for rank in (4, 70))
    stock = thyme.with_lora(thyme.with_lora(thyme.model(family), first), second, -0.7)
    model = thyme.load(family, form)
    around = thyme.with_lora(thyme.both(thyme.with_lora(model, first)), second, -0.7)
    before = thyme.both(thyme.with_lora(thyme.with_lora(model, first), second, -0.7))
    assert effect_error(thyme, family, around, stock, thyme.both(model)) < 0.1
    assert torch.equal(thyme.sample(before), thyme.sample(around))
    assert ran == {"block": 2}
    assert "16 bits" not in notices()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", ["plain", "int8"])
def test_a_lora_of_a_fifth_of_an_int8_step_moves_a_layer_by_the_right_amount(thyme, form, place):
    state = thyme.state("wan")
    lora = models.lora(state, size=0.005, only=LAYER)  # a step is about 0.025 of the weights' spread
    lora[f"diffusion_model.{LAYER}.alpha"] = torch.tensor(2.0)
    args, kwargs, _ = thyme.first_call(thyme.model("wan"), LAYER)
    down, up = (lora[f"diffusion_model.{LAYER}.lora_{name}.weight"] for name in ("down", "up"))
    change = args[0].float().cpu() @ (up @ down).T

    base = thyme.linears(thyme.load("wan", form))
    with_lora = thyme.with_lora(base, lora, 2.0)
    if place != "resident":
        with_lora = thyme.offloaded(with_lora, place)
    moved = (thyme.replay(with_lora, LAYER, args, kwargs) - thyme.replay(base, LAYER, args, kwargs)).float().cpu()

    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)
    assert relative_error(moved, change) < 0.15  # FP16's rounding of the output is a tenth of so small a change


@pytest.mark.parametrize("place", PLACES[1:])
def test_an_offloaded_model_with_a_lora_gives_the_same_bits(thyme, chunk_rows, place):
    chunk_rows(128)
    model = thyme.with_lora(thyme.both(thyme.load("h3")), models.lora(thyme.state("h3")))
    offloaded = thyme.offloaded(model, place)
    resident = thyme.sample(model)
    assert torch.equal(thyme.sample(offloaded), resident)


def test_a_new_strength_reads_no_file_and_leaves_the_codes_alone(host, thyme):
    def codes(network, _):
        return network.get_submodule(LAYER).weight._qdata.clone()

    model, lora = thyme.load("wan", "int8"), models.lora(thyme.state("wan"))
    host.base_directory.joinpath(model.cached_patcher_init[1][0]).unlink()
    base = thyme.both(model)
    strong, weak, off = (thyme.both(thyme.with_lora(model, lora, strength)) for strength in (1.0, 0.3, 0.0))
    unchanged = thyme.sample(base)
    assert relative_error(thyme.sample(strong), unchanged) > 2 * relative_error(thyme.sample(weak), unchanged) > 0.02
    assert torch.equal(thyme.sample(off), unchanged)
    assert torch.equal(thyme.during(strong, codes), thyme.during(base, codes))


def other_kind(state, kind, size=0.4, only=""):
    if kind == "lokr":
        return weights.lokr(state, 4, size, only)
    generator, patches = torch.Generator().manual_seed(2), {}

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    for layer in (layer for layer in models.block_linears(state) if only in layer):
        weight, key = state[f"{layer}.weight"].float(), f"diffusion_model.{layer}"
        outputs, inputs = weight.shape
        if kind == "loha":
            for pair in "12":
                patches[f"{key}.hada_w{pair}_a"] = noise(outputs, 4) / 2
                patches[f"{key}.hada_w{pair}_b"] = noise(4, inputs) * (size * inputs**-0.5) ** 0.5
        elif kind == "difference":
            patches[f"{key}.diff"] = noise(outputs, inputs) * size * inputs**-0.5
        elif kind == "dora":
            patches |= models.lora(state, size=size, only=layer)
            patches[f"{key}.dora_scale"] = (1 + size) * weight.norm(dim=1, keepdim=True)
        elif kind == "oft":
            patches[f"{key}.oft_blocks"] = noise(outputs // 16, 16, 16) * size / 8
        else:
            patches[f"{key}.diff_b"] = noise(outputs) * size
    return patches


def report(host, model):
    return host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"].execute(model)[1]


@pytest.mark.parametrize("kind", ["lokr", "loha", "difference", "dora", "oft", "bias"])
def test_other_kinds_of_patch_keep_their_effect_and_the_int8_product(host, thyme, notices, kind):
    if kind == "oft" and GPU:
        pytest.skip("ComfyUI's own OFT fails in FP16, so there is nothing to compare with")
    model, patches = thyme.model("wan"), other_kind(thyme.state("wan"), kind)
    patched = thyme.with_lora(thyme.both(model), patches)
    assert effect_error(thyme, "wan", patched, thyme.with_lora(model, patches)) < 0.1
    assert "20 INT8" in report(host, patched)
    assert ("20 merged into a copy" in report(host, patched)) == (kind != "bias")
    assert "16 bits" not in notices()


@pytest.mark.parametrize("kind", ["lokr", "loha", "difference", "dora"])
def test_a_merged_patch_of_a_fifth_of_an_int8_step_moves_a_layer_by_the_right_amount(thyme, kind):
    import comfy.lora

    base, key = thyme.linears(thyme.model("wan", "int8")), f"diffusion_model.{LAYER}.weight"
    patched = thyme.with_lora(base, other_kind(thyme.state("wan"), kind, 0.005, LAYER))
    weight = thyme.state("wan")[f"{LAYER}.weight"].float()
    x = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
    change = x @ (comfy.lora.calculate_weight(patched.patches[key], weight.clone(), key) - weight).T
    args = (x.to(base.load_device, base.model.get_dtype_inference()),)
    moved = (thyme.replay(patched, LAYER, args, {}) - thyme.replay(base, LAYER, args, {})).float().cpu()
    # The host's DoRA adds FP16's epsilon to a norm, which here is a tenth of the change.
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.15 if kind == "dora" else 0.05)


@pytest.mark.parametrize("order", [("lora", "dora", "lokr"), ("lokr", "dora", "lora"), ("lora", "lokr")], ids="-".join)
def test_patches_of_several_kinds_apply_in_their_order(thyme, order):
    state, stock = thyme.state("wan"), thyme.model("wan")
    for kind in order:
        stock = thyme.with_lora(stock, models.lora(state, seed=5) if kind == "lora" else other_kind(state, kind))
    args, kwargs, expected = thyme.first_call(stock, LAYER)
    assert relative_error(thyme.replay(thyme.linears(stock), LAYER, args, kwargs), expected) < 0.02


def test_a_model_merge_keeps_the_int8_product(host, thyme):
    state = thyme.state("wan")
    other = host.load("other", {name: value.flip(0) if "blocks" in name else value for name, value in state.items()})
    with torch.inference_mode():
        stock = thyme.model("wan").clone()
        stock.add_patches(other.get_key_patches("diffusion_model."), 0.3, 0.7)
    assert effect_error(thyme, "wan", patched := thyme.both(stock), stock) < 0.1
    assert "20 INT8" in report(host, patched)


@pytest.mark.parametrize("patch", ["both", "linears"])
def test_joined_adapters_multiply_by_none_of_their_zeros(host, thyme, monkeypatch, patch):
    backend, ranks = type(host.module("kernels.linear").dispatcher.backends[BACKEND]), set()

    def multiply(self, rows, weight, *rest, multiply=backend.multiply):
        ranks.update([weight.low_rank.up.shape[1]] if weight.low_rank else [])
        return multiply(self, rows, weight, *rest)

    monkeypatch.setattr(backend, "multiply", multiply)
    stock, wire = (
        thyme.with_lora(thyme.model("h3"), weights.joined_lora(thyme.state("h3"), 64, 0.6)),
        getattr(thyme, patch),
    )
    assert effect_error(thyme, "h3", wire(stock), stock, wire(thyme.model("h3"))) < 0.1
    assert ranks == {64}


def test_a_lora_on_part_of_a_fused_projection_keeps_its_effect(thyme, notices):
    from comfy.weight_adapter import LoRAAdapter

    generator = torch.Generator().manual_seed(0)
    up, down = torch.randn(512, 4, generator=generator) * 2, torch.randn(4, 256, generator=generator) / 16
    values = {
        ("diffusion_model.blocks.0.attn.qkv_proj.weight", (0, 1024, 512)): LoRAAdapter(set(), (up, down, *[None] * 4))
    }
    stock, patched = thyme.model("h3").clone(), thyme.both(thyme.model("h3"))
    for model in (stock, patched):
        model.add_patches(values)
    expected = thyme.sample(stock)
    assert relative_error(thyme.sample(patched), expected) < 0.3 * relative_error(thyme.stock("h3"), expected)
    assert "16 bits" not in notices()


def test_code_that_reads_the_weight_itself_still_gets_the_lora(thyme):
    import comfy.ops

    def with_own_mlp(model):
        model = model.clone()
        for index, block in enumerate(model.model.diffusion_model.blocks):
            model.add_object_patch(
                f"diffusion_model.blocks.{index}.mlp.forward",
                lambda x, mlp=block.mlp: comfy.ops.linear_input_act(mlp.fc2, mlp.fc1(x), "swiglu"),
            )
        return model

    model, lora = thyme.model("h3"), models.lora(thyme.state("h3"), size=3.0, only="fc2")
    assert (
        effect_error(thyme, "h3", with_own_mlp(thyme.with_lora(thyme.both(model), lora)), thyme.with_lora(model, lora))
        < 0.1
    )


def test_a_hooked_lora_applies_to_its_own_prompt_alone(host, thyme):
    import comfy.hooks

    hooks = comfy.hooks.create_hook_lora(models.lora(thyme.state("wan")), 1.0, 0.0)
    text = torch.randn(1, 16, models.WAN_TEXT_WIDTH, generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def sample(model, positive):
        latent, sampler = host.empty_latent(model, (64, 64, 9)), host.nodes.KSampler()
        return sampler.sample(model, 1, 2, 2.0, "euler", "simple", [[text, positive]], [[text, {}]], latent)[0][
            "samples"
        ]

    model = thyme.load("wan")
    plain, hooked = sample(model, {}), sample(model, {"hooks": hooks})
    assert relative_error(sample(thyme.both(model), {"hooks": hooks}), hooked) < 0.1 * relative_error(plain, hooked)


@pytest.mark.parametrize("moment", ["before any run", "after a run"])
def test_a_bypass_lora_keeps_its_effect(thyme, moment):
    import comfy.sd

    def bypass(model):
        with torch.inference_mode():
            return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0.0)[0]

    lora, model = models.lora(thyme.state("wan"), only="attn"), thyme.load("wan")
    patched = thyme.both(model)
    if moment == "after a run":
        thyme.sample(patched)
    with_lora = bypass(patched)
    assert effect_error(thyme, "wan", with_lora, thyme.with_lora(thyme.model("wan"), lora)) < 0.1
    assert torch.equal(thyme.sample(model), thyme.stock("wan"))


@pytest.mark.parametrize("kind", ["lora", "lokr", "difference"])
def test_a_patch_made_for_another_width_is_ignored_as_the_host_ignores_it(host, thyme, ran, caplog, kind):
    def logged(model):
        caplog.clear()
        result = thyme.sample(model, steps=2)
        return result, sum(record.levelno >= logging.WARNING for record in caplog.records)

    wider = thyme.weights("wan", dim=512, ffn=1024)
    patches = models.lora(wider) if kind == "lora" else other_kind(wider, kind)
    expected, _ = logged(thyme.both(thyme.model("wan")))
    _, hosts_lines = logged(thyme.with_lora(thyme.load("wan"), patches))
    result, lines = logged(model := thyme.with_lora(thyme.both(thyme.load("wan")), patches))
    assert torch.equal(result, expected)
    assert lines <= hosts_lines
    assert "20 INT8" in report(host, model)
    assert "20 ignored, as by ComfyUI" in report(host, model)


def test_the_reference_backend_with_a_lora_reports_no_fallback(host, thyme, notices):
    model = host.node("ThymeBackendSelector", thyme.both(thyme.load("wan")), attention="reference", linear="reference")
    thyme.sample(model := thyme.with_lora(model, models.lora(thyme.state("wan"))))
    assert "Fallbacks\n  none" in report(host, model)
    assert not notices()
