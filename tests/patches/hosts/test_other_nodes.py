"""The nodes that real workflows put before or after ours, from ComfyUI and from other packs."""

import gc
import importlib.util
import threading

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU

SMALL = (64, 64, 17)
PROMPT = [[torch.randn(1, 16, models.WAN_TEXT_WIDTH, generator=torch.Generator().manual_seed(5)), {}]]


@pytest.fixture(params=["before", "after"])
def combine(request, thyme):
    """A function that applies another node and both of ours to a model, in either order."""
    if request.param == "before":
        return lambda node, model: thyme.both(node(model))
    return lambda node, model: node(thyme.both(model))


@pytest.fixture
def core_node(host):
    """A function that makes one of ComfyUI's extra nodes into a function of a model."""

    def make(file, node_id, **inputs):
        if node_id not in host.nodes.NODE_CLASS_MAPPINGS:
            host.install(host.path / "comfy_extras" / f"nodes_{file}.py")
        return lambda model: host.node(node_id, model, **inputs)

    return make


@pytest.fixture
def keeps_its_effect(thyme, combine):
    """A function that asserts it for a node, and gives the number of blocks that stock ComfyUI ran with it."""

    def check(node, family="wan", **options):
        model, forwards = thyme.load(family), []
        stock, blocks = thyme.sample(model, **options), model.model.diffusion_model.blocks
        with blocks[0].register_forward_hook(lambda *_: forwards.append(None)):
            expected = thyme.sample(node(model), **options)
        assert relative_error(stock, expected) > 0.04
        assert relative_error(thyme.sample(combine(node, model), **options), expected) < 0.02
        return len(forwards) * len(blocks)

    return check


def test_two_experts_each_keep_their_lora_and_are_converted_once(host, thyme, ran, combine, conversions):
    states = thyme.state("wan"), {name: value.flip(-1) for name, value in thyme.state("wan").items()}
    experts = [host.load(f"expert-{index}", state) for index, state in enumerate(states)]
    loras = [lambda model, seed=seed: thyme.with_lora(model, models.lora(states[0], seed=seed)) for seed in (1, 2)]

    @torch.inference_mode()
    def sample(high, low):
        sampler, latent = host.nodes.KSamplerAdvanced(), host.empty_latent(high, SMALL)
        common = 1, 4, 1.0, "euler", "simple", PROMPT, PROMPT
        (latent,) = sampler.sample(high, "enable", *common, latent, 0, 2, "enable")
        return sampler.sample(low, "disable", *common, latent, 2, 4, "disable")[0]["samples"]

    expected = sample(*(lora(expert) for lora, expert in zip(loras, experts, strict=True)))
    assert relative_error(sample(loras[0](experts[0]), loras[0](experts[1])), expected) > 0.1
    patched = [combine(lora, expert) for lora, expert in zip(loras, experts, strict=True)]
    first = sample(*patched)
    assert relative_error(first, expected) < 0.015
    assert torch.equal(sample(*patched), first)
    assert ran == {"block": 4}
    assert len(conversions) == 40


def test_comfyuis_nag_costs_no_speed(thyme, ran, combine, core_node):
    """Wan does not read its patch today. `test_host_changes.py` has the host that does."""
    nag, model = core_node("nag", "NAGuidance"), thyme.model("wan")
    expected = thyme.sample(nag(model))
    assert relative_error(thyme.sample(combine(nag, model)), expected) < 0.015
    assert ran == {"block": 2}


@pytest.mark.parametrize("family", ["wan", "wan_i2v"])
def test_kjnodes_nag_keeps_its_effect_with_attention_and_mlp_streamed(
    host, checkout, keeps_its_effect, ran, monkeypatch, family
):
    # The whole pack needs ComfyUI's web server.
    spec = importlib.util.spec_from_file_location(
        "kj", checkout("THYME_KJNODES_PATH") / "nodes/model_optimization_nodes.py"
    )
    spec.loader.exec_module(pack := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(host.nodes.NODE_CLASS_MAPPINGS, "WanVideoNAG", pack.WanVideoNAG)
    keeps_its_effect(lambda model: host.node("WanVideoNAG", model, conditioning=PROMPT, nag_alpha=0.5), family)
    assert ran.keys() == {"attention", "mlp", "linear"}
    assert ran["attention"] == ran["mlp"] == 2


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_easycache_skips_the_same_steps(core_node, keeps_its_effect, ran, family):
    cache = core_node("easycache", "EasyCache", reuse_threshold=1e3, start_percent=0.0, end_percent=1.0)
    blocks = keeps_its_effect(cache, family, size=SMALL, steps=6)
    assert ran == {"block": blocks}
    assert blocks < 12


def test_teacache_skips_the_same_steps_and_keeps_its_copy_of_the_stream(
    host, checkout, keeps_its_effect, ran, monkeypatch
):
    # The pack imports this for another model, and ComfyUI no longer has it. Its users delete that line.
    monkeypatch.setattr("comfy.ldm.lightricks.model.precompute_freqs_cis", None, raising=False)
    host.install(checkout("THYME_TEACACHE_PATH") / "nodes.py")
    inputs = {"model_type": "wan2.1_t2v_14B", "rel_l1_thresh": float("inf"), "start_percent": 0.3}
    blocks = keeps_its_effect(lambda model: host.node("TeaCache", model, **inputs), size=SMALL, steps=4, cfg=2.0)
    assert ran == {"block": blocks}
    assert blocks == 4


@pytest.mark.parametrize("schedule", ["standard_static", "standard_uniform"])
def test_context_windows_are_each_fused(core_node, keeps_its_effect, ran, schedule):
    inputs = {"context_length": 9, "context_overlap": 4, "context_schedule": schedule, "freenoise": False}
    blocks = keeps_its_effect(core_node("context_windows", "WanContextWindowsManual", **inputs), size=(64, 64, 29))
    assert ran == {"block": blocks}
    assert blocks > 2


def test_a_pack_that_parks_blocks_as_they_load_moves_the_int8_weights(host, thyme, checkout, ran, combine):
    host.install(checkout("THYME_BLOCKSWAP_PATH"))

    def swap(model):  # it moves each later block to CUDA, by name
        return host.node("nativeWanVideoBlockSwap", model, blocks_to_swap=0 if GPU else 1)

    def places(network, _):
        return [(block.ffn[0].weight.storage_dtype, block.ffn[0].weight.is_cpu) for block in network.blocks]

    lora = models.lora(thyme.state("wan"))
    expected = thyme.sample(thyme.with_lora(thyme.both(thyme.model("wan")), lora))
    swapped = thyme.with_lora(combine(swap, thyme.load("wan")), lora)
    assert torch.equal(thyme.sample(swapped), expected)
    assert ran == {"block": 2}
    assert thyme.during(swapped, places) == [(torch.int8, True), (torch.int8, not GPU)]


def test_a_pack_that_moves_each_block_in_and_out_moves_the_int8_weights(thyme, ran, combine):
    def swap(model):
        def moved(args, extra, block):
            block.to(args["img"].device)
            kinds.append(block.ffn[0].weight.storage_dtype)
            result = extra["original_block"](args)
            block.to("cpu")
            return result

        model = model.clone()
        for index, block in enumerate(model.model.diffusion_model.blocks):
            model.set_model_patch_replace(lambda *args, block=block: moved(*args, block), "dit", "double_block", index)
        return model

    kinds, lora = [], models.lora(thyme.state("wan"))
    expected = thyme.sample(thyme.with_lora(thyme.both(thyme.model("wan")), lora), steps=2)
    assert torch.equal(thyme.sample(thyme.with_lora(combine(swap, thyme.load("wan")), lora), steps=2), expected)
    assert ran == {"block": 4}
    assert kinds == [torch.int8] * 4


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_each_multi_gpu_clone_runs_fused_int8_blocks_with_the_lora_in_its_thread(
    host, thyme, core_node, combine, monkeypatch, family
):
    import comfy.model_management

    def on_one_card(model):
        """The clone then takes all the work, on a worker thread."""
        model = model.clone()
        with torch.inference_mode():
            clone = model.deepclone_multigpu()
        clone.is_multigpu_base_clone = True
        model.set_additional_models("multigpu", [clone])
        return model

    def watch(executor, *args, **kwargs):
        result = executor(*args, **kwargs)
        block = executor.class_obj.diffusion_model.blocks[0]
        layer = block.mlp.fc1 if family == "h3" else block.ffn[0]
        seen[executor.class_obj] = (
            block.forward.choices[0].fell_back,
            layer.weight.storage_dtype,
            threading.current_thread(),
        )
        return result

    # The node fails on the entry that an earlier test's clones leave in this list.
    loaded = comfy.model_management.current_loaded_models
    gc.collect()
    loaded[:] = [entry for entry in loaded if entry.model is not None]
    cpus = [torch.device("cpu"), torch.device("cpu", 1)]
    if not GPU:
        monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda **_: cpus)
    split = on_one_card if GPU else core_node("multigpu", "MultiGPU_WorkUnits", max_gpus=2)
    lora, seen = models.lora(thyme.state(family)), {}
    expected = thyme.sample(thyme.with_lora(thyme.both(thyme.model(family)), lora), cfg=2.0)
    model = thyme.wrapped(thyme.with_lora(combine(split, thyme.load(family)), lora), watch)
    assert relative_error(thyme.sample(model, cfg=2.0), expected) < 0.015
    assert len(seen) == (1 if GPU else 2)
    for fell_back, kind, thread in seen.values():
        assert (fell_back, kind) == (False, torch.int8)
        assert thread is not threading.main_thread()
