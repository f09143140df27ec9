"""Conversion and offloading."""

import gc
import weakref

import psutil
import pytest
import torch

from harness import models
from harness.compare import relative_error

MODES = ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)]


def block_weights(network, _options):
    return {name: layer.weight for name, layer in network.blocks.named_modules() if hasattr(layer, "in_features")}


def storage_types(thyme, model):
    weights = thyme.during(model, block_weights)
    return {name: getattr(weight, "storage_dtype", weight.dtype) for name, weight in weights.items()}


def test_each_layer_is_converted_once_with_a_progress_bar(thyme, conversions, monkeypatch):
    import comfy.utils

    progress = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: progress.append((done, total)))
    model, lora = thyme.load("wan"), models.lora(thyme.state("wan"))
    patched = thyme.both(model)
    assert progress[-1] == (20, 20)
    for again in (patched, thyme.both(thyme.with_lora(model, lora, 0.5)), thyme.both(model, keep_exact="ffn")):
        thyme.sample(again)
    assert len(conversions) == len(set(conversions)) == 20


@pytest.mark.usefixtures("host_keeps_the_files_tensors")
def test_conversion_leaves_the_source_mapped_and_holds_one_layer_at_a_time(host, thyme, monkeypatch):
    convert, copies, alive = host.module("patches.weights.convert"), [], []

    def quantize_weight(weight, quantize=convert.quantize_weight):
        copies.append(weakref.ref(weight))
        alive.append(sum(copy() is not None for copy in copies))
        return quantize(weight)

    monkeypatch.setattr(convert, "quantize_weight", quantize_weight)
    state = thyme.state("wan")
    linears = {f"{layer}.weight": state[f"{layer}.weight"].bfloat16() for layer in models.block_linears(state)}
    model = host.load("mapped", state | linears)
    sources = [layer for layer in model.model.diffusion_model.blocks.modules() if hasattr(layer, "in_features")]
    thyme.sample(thyme.both(model))
    assert alive == [1] * 20

    if psutil.LINUX:
        maps = psutil.Process().memory_maps(grouped=False)
        maps = [each for each in maps if each.path.endswith("mapped.safetensors")]
        spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps]
        assert all(any(layer.weight.data_ptr() in span for span in spans) for layer in sources)
        assert not any(each.anonymous for each in maps)  # a page that was written to is private RAM


def test_an_int8_checkpoint_is_used_as_it_is(thyme, conversions):
    model = thyme.load("h3", "int8")
    patched = thyme.both(model)
    assert storage_types(thyme, patched)["0.attn.qkv_proj"] == torch.int8
    assert patched.model_size() == model.model_size()
    assert not conversions


def test_a_converted_layer_is_what_the_host_loads_from_an_int8_checkpoint(thyme):
    def describe(network, _):
        layer = network.blocks[0].self_attn.q
        return type(layer).__qualname__, {
            name: (value.shape, value.dtype) for name, value in layer.state_dict().items()
        }

    converted, loaded = thyme.linears(thyme.model("wan")), thyme.load("wan", "int8")
    assert thyme.during(converted, describe) == thyme.during(loaded, describe)


def test_conversion_ignores_a_lora_that_the_host_has_merged_into_the_source(thyme):
    expected = thyme.sample(thyme.both(thyme.model("wan")))
    model = thyme.load("wan")
    with_lora = thyme.with_lora(model, models.lora(thyme.state("wan")))
    thyme.sample(with_lora)
    assert torch.equal(thyme.sample(thyme.both(model)), expected)


@pytest.mark.gpu
def test_a_dropped_model_leaves_no_ram_pinned(thyme):
    import comfy.model_management

    pinned = comfy.model_management.PINNED_MEMORY
    before, model = set(pinned), thyme.offloaded(thyme.both(thyme.load("wan")), "classic")
    thyme.sample(model)
    assert len(pinned.keys() - before) >= 20
    del model
    gc.collect()
    assert pinned.keys() <= before


def test_the_host_counts_converted_weights_at_one_byte(thyme):
    model = thyme.model("wan")
    source = thyme.during(model, block_weights).values()
    saved = sum(weight.nbytes - weight.numel() for weight in source)
    assert model.model_size() - thyme.linears(model).model_size() == pytest.approx(saved, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_converted_weights_take_half_the_vram(host, thyme, mode):
    with torch.device("cuda"):
        state = thyme.weights("wan", dim=2048, ffn=8192, layers=12)
    with torch.inference_mode():
        model = host.load("large", state).clone(disable_dynamic=mode == "classic")
    patched, loaded = thyme.both(model), []
    for each in (model, patched):
        thyme.sample(each)
        loaded.append(each.loaded_size())
    assert 0.45 < loaded[1] / loaded[0] < 0.6


def test_a_width_that_cannot_be_rotated_stays_exact_and_says_so(host, thyme, notices, ran):
    model = host.load("odd", models.wan(ffn=320))
    stock, patched = thyme.sample(model), thyme.both(model)
    assert relative_error(thyme.sample(patched), stock) < 0.015
    assert ran == {"block": 2}
    assert {name for name, kind in storage_types(thyme, patched).items() if kind != torch.int8} == {
        "0.ffn.2",
        "1.ffn.2",
    }
    assert "320, is no multiple of 256" in notices()


@pytest.mark.parametrize("form", ["plain", "int8"])
def test_keep_exact_leaves_activations_unquantised_with_the_best_weight_at_hand(thyme, form):
    model = thyme.load("wan", form)
    args, kwargs, _ = thyme.first_call(model, "blocks.0.ffn.0")
    layer = model.model.diffusion_model.blocks[0].ffn[0]
    weight = layer.weight.dequantize() if form == "int8" else layer.weight
    expected = torch.nn.functional.linear(args[0], weight.to(args[0]), layer.bias.to(args[0]))
    kept, quantized = (
        relative_error(thyme.replay(thyme.linears(model, keep_exact=text), "blocks.0.ffn.0", args, kwargs), expected)
        for text in ("blocks.0.ffn", "blocks.1")
    )
    assert kept < 1e-3 < quantized


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("family", "patch"), [("wan_i2v", "both"), ("h3", "both"), ("wan", "attention"), ("h3", "linears")]
)
def test_offloaded_weights_cross_once_a_forward_and_give_the_same_bits(
    thyme, crossings, chunk_rows, family, patch, mode
):
    chunk_rows(128)
    patched = getattr(thyme, patch)(thyme.load(family))
    options = {"batch": 1 if family == "h3" else 2, "steps": 2}
    offloaded, resident = thyme.offloaded(patched, mode), thyme.sample(patched, **options)
    result, counts = crossings(offloaded, **options)
    assert counts == {2}
    assert torch.equal(result, resident)


@pytest.mark.parametrize("way", ["without dynamic VRAM", "for another GPU"])
def test_a_clone_with_a_model_of_its_own_is_converted_too(thyme, ran, way):
    patched = thyme.with_lora(thyme.both(thyme.load("wan")), models.lora(thyme.state("wan")))
    expected = thyme.sample(patched)
    with torch.inference_mode():
        if way == "for another GPU":
            clone = patched.deepclone_multigpu()
        else:
            clone = patched.clone(disable_dynamic=True, force_deepcopy=True)
    assert clone.model is not patched.model
    assert torch.equal(thyme.sample(clone), expected)
    assert ran == {"block": 2}
    assert set(storage_types(thyme, clone).values()) == {torch.int8}


@pytest.mark.gpu
def test_a_resident_weight_skips_the_hosts_cast_until_it_is_evicted(thyme, monkeypatch):
    import comfy.ops

    model = thyme.both(thyme.model("wan", "int8"))
    if not model.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    cast, host_cast = [], comfy.ops.cast_bias_weight
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda s, *a, **k: cast.append(s) or host_cast(s, *a, **k))
    seen = []

    def three_times(executor, *args, **kwargs):
        layer = executor.class_obj.diffusion_model.blocks[0].ffn[0]
        vbar = layer._v[0]
        for evict in (False, False, True):
            if evict:
                torch.cuda.synchronize()
                vbar.free_memory(1 << 40)
            cast.clear()
            result = executor(*args, **kwargs)
            seen.append((result, layer in cast, any(page & 2 for page in vbar.get_residency())))
        return result

    thyme.sample(thyme.wrapped(model, three_times))
    results, was_cast, left_pinned = zip(*seen, strict=True)
    assert was_cast[1:] == (False, True)
    assert not any(left_pinned)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("change", [torch.Tensor.bfloat16, torch.Tensor.half, torch.Tensor.flatten])
@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_files_scales_may_have_another_type_or_shape(host, thyme, ran, family, change):
    state = models.int8_convrot(thyme.state(family))
    state |= {name: change(value) for name, value in state.items() if name.endswith("weight_scale")}
    assert relative_error(thyme.sample(thyme.both(host.load("odd-scales", state))), thyme.stock(family)) < 0.02
    assert ran == {"block": 2}


def test_quantised_weights_whose_private_state_has_changed_are_left_to_the_host(thyme, notices, monkeypatch):
    monkeypatch.setattr(thyme.host.module("patches.hosts.comfy.native"), "_REARRANGEMENTS", None)
    assert relative_error(thyme.sample(thyme.both(thyme.load("wan", "int8"))), thyme.stock("wan")) < 0.02
    assert "keeps its weights in a way that Thyme does not know" in notices()


@pytest.mark.gpu
def test_dynamic_vram_whose_private_state_has_changed_goes_by_the_hosts_cast(thyme, notices, ran, monkeypatch):
    model = thyme.both(thyme.model("wan"))
    if not model.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    expected = thyme.sample(model, steps=2)
    monkeypatch.setattr(thyme.host.module("patches.hosts.comfy.dynamic_vram"), "model_vbar", object())
    assert torch.equal(thyme.sample(model, steps=2), expected)
    assert ran == {"block": 4}
    assert "go through ComfyUI's own cast" in notices()
