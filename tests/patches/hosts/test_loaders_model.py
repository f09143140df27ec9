"""Whatever is done with the loader's model after a run of ours gives what a fresh start gives."""

import gc
import weakref

import pytest
import torch

from harness import models
from harness.compare import relative_error

SMALL = {"size": (64, 64, 5)}
MODES = ["classic", pytest.param("dynamic", marks=pytest.mark.gpu)]


@pytest.fixture(params=MODES)
def load(request, thyme):
    @torch.inference_mode()
    def loaded(family, form="plain"):
        model = thyme.load(family, form)
        if request.param == "dynamic" and not model.is_dynamic():
            pytest.skip("needs dynamic VRAM")
        return model.clone(disable_dynamic=request.param == "classic")

    return loaded


@torch.inference_mode()
def with_bypass(model, lora):
    import comfy.sd

    return comfy.sd.load_bypass_lora_for_models(model, None, lora, 1.0, 0.0)[0]


@pytest.mark.parametrize("ending", ["done", "failed"])
def test_the_module_tree_is_as_it_was(thyme, load, ending):
    def tree():
        modules = list(model.model.named_modules())
        return modules, [type(part) for _, part in modules], ["forward" in vars(part) for _, part in modules]

    model = load("wan")
    before, patched = tree(), thyme.with_lora(thyme.both(model), models.lora(thyme.state("wan")))
    if ending == "done":
        thyme.sample(patched, **SMALL)
    else:
        with pytest.raises(ZeroDivisionError):
            thyme.sample(thyme.wrapped(patched, lambda *_, **__: 1 / 0), **SMALL)
    assert tree() == before


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_bypass_lora_on_the_loaders_model(thyme, load, family):
    lora, model = models.lora(thyme.state(family)), load(family)
    thyme.sample(patched := thyme.both(model), **SMALL)
    assert torch.equal(
        thyme.sample(with_bypass(model, lora), **SMALL), thyme.sample(with_bypass(load(family), lora), **SMALL)
    )
    del patched


def test_a_merge_with_the_loaders_model(host, thyme, load):
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    @torch.inference_mode()
    def merged(second):
        return thyme.sample(ModelMergeSimple().merge(first, second, 0.5)[0], **SMALL)

    first = host.load("other", {name: value.flip(-1) for name, value in thyme.state("wan").items()})
    expected, model = merged(load("wan")), load("wan")
    thyme.sample(patched := thyme.both(model), **SMALL)
    assert torch.equal(merged(model), expected)
    del patched


def test_a_bypass_lora_on_h3s_last_linear_after_a_run(thyme, load):
    lora, model = models.lora(thyme.state("h3"), size=3.0, only="fc2"), load("h3")
    plain = thyme.sample(patched := thyme.both(model), **SMALL)
    expected = thyme.sample(with_bypass(load("h3"), lora), **SMALL)
    assert relative_error(thyme.sample(with_bypass(patched, lora), **SMALL), expected) < 0.1 * relative_error(
        plain, expected
    )
    assert torch.equal(thyme.sample(patched, **SMALL), plain)


@pytest.mark.parametrize("form", ["plain", "int8"])
def test_unloading_as_the_button_does_changes_no_bit(thyme, load, form):
    import comfy.model_management

    model = thyme.with_lora(thyme.both(load("wan", form)), models.lora(thyme.state("wan")))
    expected = thyme.sample(model, **SMALL)
    for _ in range(2):
        comfy.model_management.unload_all_models()
        assert torch.equal(thyme.sample(model, **SMALL), expected)


def test_a_second_run_loads_nothing_again_and_another_clone_lets_ours_go(thyme, load, monkeypatch):
    import comfy.model_patcher

    def layer(network, _):
        return weakref.ref(network.blocks[0].ffn[0])

    model = load("wan")
    first = thyme.during(patched := thyme.both(model), layer, **SMALL)
    with monkeypatch.context() as forbidden:
        forbidden.setattr(comfy.model_patcher.ModelPatcher, "load", None)  # dynamic VRAM's moves no large weight
        assert thyme.during(thyme.attention(patched, memory="lowest"), layer, **SMALL)() is first()
    thyme.sample(model, **SMALL)
    gc.collect()
    assert model.is_dynamic() or first() is None


@pytest.mark.parametrize("form", ["plain", "int8"])
def test_a_hook_lora_that_also_changes_a_norm_and_a_bias(host, thyme, form):
    import comfy.hooks

    others = {
        "diffusion_model.blocks.0.norm3.diff": torch.full((256,), 2.0),
        "diffusion_model.blocks.1.ffn.2.diff_b": torch.linspace(-2, 2, 256),
    }
    lora = models.lora(thyme.state("wan"), size=0.1)
    text = torch.randn(1, 16, models.WAN_TEXT_WIDTH, generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def sample(model, patches):
        positive = [[text, {"hooks": comfy.hooks.create_hook_lora(patches, 1.0, 0.0)}]]
        latent, sampler = host.empty_latent(model, (64, 64, 5)), host.nodes.KSampler()
        return sampler.sample(model, 1, 2, 2.0, "euler", "simple", positive, [[text, {}]], latent)[0]["samples"]

    stock, patched = thyme.load("wan"), thyme.both(thyme.load("wan", form))
    expected = sample(stock, lora | others)
    assert relative_error(sample(patched, lora | others), expected) < 0.1 * relative_error(
        sample(stock, lora), expected
    )


def test_a_dropped_model_is_freed_at_once_or_the_host_would_warn_of_a_leak(thyme):
    patched = thyme.both(thyme.load("wan"))
    thyme.sample(patched, **SMALL)
    alive = [weakref.ref(patched.model), weakref.ref(patched.model.diffusion_model)]
    gc.disable()
    try:
        del patched
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()
