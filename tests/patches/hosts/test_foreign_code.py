"""Another pack's patch keeps its effect, however and whenever it was put there."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import models
from harness.compare import relative_error

SMALL = {"size": (64, 64, 5)}
ATTENTION = {"wan": "self_attn", "h3": "attn"}
DOWN = {"wan": "ffn.2", "h3": "mlp.fc2"}


def louder(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 6)


def model_file(family):
    import comfy.ldm.minimax.model
    import comfy.ldm.wan.model

    return comfy.ldm.minimax.model if family == "h3" else comfy.ldm.wan.model


def replace_attention(family, block):
    attention = block.get_submodule(ATTENTION[family])
    return mock.patch.object(attention, "forward", louder(attention.forward))


def hook_attention(family, block):
    return block.get_submodule(ATTENTION[family]).register_forward_hook(lambda _, __, result: result * 6)


def patch_attentions_class(family, block):
    kind = type(block.get_submodule(ATTENTION[family]))
    return mock.patch.object(kind, "forward", louder(kind.forward))


def swap_optimized_attention(family, _):
    return mock.patch.object(model_file(family), "optimized_attention", louder(model_file(family).optimized_attention))


def swap_in_an_attention_that_takes_overrides(family, _):
    from comfy.ldm.modules.attention import attention_pytorch, wrap_attn

    return mock.patch.object(model_file(family), "optimized_attention", wrap_attn(louder(attention_pytorch)))


def swap_a_helper(family, _):
    name = "_mod_scale_shift" if family == "h3" else "repeat_e"
    return mock.patch.object(model_file(family), name, functools.partial(louder(getattr(model_file(family), name))))


def replace_a_norm(_, block):
    class Louder(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x) * 3

    return mock.patch.dict(block._modules, norm2=Louder(block.norm2))


def hook_every_module(_, block):
    return torch.nn.modules.module.register_module_forward_hook(lambda part, _, y: y * 3 if part is block.norm2 else y)


def hook_the_last_linear(family, block):
    return block.get_submodule(DOWN[family]).register_forward_hook(lambda _, __, result: result * 6)


def from_a_wrapper(model, patch):
    def wrapper(executor, *args, **kwargs):
        with patch(executor.class_obj.blocks[1]):
            return executor(*args, **kwargs)

    model.add_wrapper("diffusion_model", wrapper)


def from_a_block_replacement(model, patch):
    def replacement(args, extra):
        with patch(model.model.diffusion_model.blocks[1]):
            return extra["original_block"](args)

    model.set_model_patch_replace(replacement, "dit", "double_block", 1)


def assert_keeps_its_effect(thyme, model, theirs):
    stock, expected = thyme.sample(model, **SMALL), thyme.sample(theirs(model), **SMALL)
    effect = relative_error(stock, expected)
    assert effect > 0.04
    assert relative_error(thyme.sample(theirs(thyme.both(model)), **SMALL), expected) < min(0.03, effect / 4)


@pytest.mark.parametrize("family", ["wan", "h3"])
@pytest.mark.parametrize(
    ("patch", "when"),
    [
        (replace_attention, from_a_wrapper),
        (replace_attention, from_a_block_replacement),
        (hook_attention, from_a_wrapper),
        (hook_attention, from_a_block_replacement),
        (patch_attentions_class, from_a_block_replacement),
        (swap_optimized_attention, from_a_wrapper),
        (swap_in_an_attention_that_takes_overrides, from_a_block_replacement),
        (swap_a_helper, from_a_block_replacement),
        (replace_a_norm, from_a_wrapper),
        (hook_every_module, from_a_block_replacement),
        (hook_the_last_linear, from_a_wrapper),
    ],
)
def test_a_patch_for_one_forward_keeps_its_effect_and_is_named(thyme, notices, family, patch, when):
    def theirs(model):
        model = model.clone()
        when(model, functools.partial(patch, family))
        return model

    assert_keeps_its_effect(thyme, thyme.model(family), theirs)
    assert "test_foreign_code.py has patched inside it" in notices()


def test_a_block_is_fused_again_once_the_patch_is_gone(thyme, ran):
    def first_step_only(block):
        steps.append(None)
        return replace_attention("wan", block) if len(steps) == 1 else contextlib.nullcontext()

    model, steps = thyme.unguarded(thyme.model("wan")), []
    from_a_wrapper(model, first_step_only)
    thyme.sample(model, steps=3, **SMALL)
    assert ran["block"] == 5


@pytest.mark.parametrize("family", ["wan", "h3"])
@pytest.mark.parametrize("way", ["hook", "forward"])
def test_a_patch_on_a_linear_that_the_pack_found_before_the_run_keeps_its_effect(thyme, family, way):
    def theirs(model):
        model = model.clone()
        layer = model.get_model_object(f"diffusion_model.blocks.1.{DOWN[family]}")
        patches = {
            "hook": lambda _: layer.register_forward_hook(lambda _, __, result: result * 6),
            "forward": lambda _: mock.patch.object(layer, "forward", louder(layer.forward)),
        }
        from_a_wrapper(model, patches[way])
        return model

    assert_keeps_its_effect(thyme, thyme.model(family), theirs)


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_class_patch_that_feigns_the_hosts_name_keeps_its_effect_and_is_called_only_by_the_model(thyme, family):
    kind, sizes = type(thyme.model(family).model.diffusion_model.blocks[0].get_submodule(ATTENTION[family])), []

    @functools.wraps(kind.forward)
    def forward(self, x, *args, forward=kind.forward, **kwargs):
        sizes.append(x.shape)
        options = kwargs.get("transformer_options", {})
        return forward(self, x, *args, **kwargs) * options.get("gain", 1)

    def theirs(model):
        model = model.clone()
        model.model_options["transformer_options"]["gain"] = 6
        return model

    with mock.patch.object(kind, "forward", forward):
        assert_keeps_its_effect(thyme, thyme.model(family), theirs)
    third = len(sizes) // 3
    assert sizes == sizes[:third] * 3


@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.self_attn", "blocks.1.ffn.0"])
def test_an_object_patch_that_feigns_the_hosts_name_keeps_its_effect(thyme, path):
    def theirs(model):
        model = model.clone()
        module = model.get_model_object(f"diffusion_model.{path}")
        forward = functools.wraps(type(module).forward)(lambda *a, **k: type(module).forward(*a, **k).roll(1, -1) * 3)
        model.add_object_patch(f"diffusion_model.{path}.forward", types.MethodType(forward, module))
        return model

    assert_keeps_its_effect(thyme, thyme.load("wan"), theirs)


@pytest.mark.exhaustive
def test_under_torch_compile_a_pack_inside_the_forward_keeps_its_effect(thyme, notices):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    def wrapper(executor, *args, **kwargs):
        attention = executor.class_obj.blocks[0].self_attn
        forward = attention.forward
        attention.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 6
        result = executor(*args, **kwargs)
        attention.forward = forward
        return result

    model = thyme.host.load("hidden", thyme.weights("wan", layers=1))
    expected = thyme.sample(thyme.wrapped(model, wrapper, "diffusion_model"), **SMALL)
    with torch.inference_mode():
        compiled = TorchCompileModel.execute(thyme.wrapped(thyme.unguarded(model), wrapper, "diffusion_model"), "eager")
    try:
        assert relative_error(thyme.sample(compiled[0], **SMALL), expected) < 0.03
    finally:
        torch.compiler.reset()
    assert "torch.compile hides whether test_foreign_code.py patches it" in notices()


@pytest.mark.exhaustive
def test_under_torch_compile_the_hosts_mlp_on_int8_layers_is_not_traced(thyme):
    """On a GPU, tracing it fails inside comfy-kitchen. The hook is on the loader's layer, and must still be called."""
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    source, traced = thyme.host.load("untraced", thyme.weights("wan", layers=1)), []
    block = source.model.diffusion_model.blocks[0]
    for layer in (block.self_attn.o, block.ffn[0]):
        layer.register_forward_hook(lambda *_: traced.append(torch.compiler.is_compiling()))
    with torch.inference_mode():
        hidden = thyme.wrapped(thyme.unguarded(source), lambda executor, *a, **k: executor(*a, **k), "diffusion_model")
        compiled = TorchCompileModel.execute(hidden, "eager")[0]
    try:
        thyme.sample(compiled, **SMALL)
    finally:
        torch.compiler.reset()
    assert traced == [True, False]


def test_a_pack_is_named_by_its_folder(host):
    scope = {}
    exec(compile("def patch(): pass", "/ComfyUI/custom_nodes/Some Pack/nodes/wan.py", "exec"), scope)  # noqa: S102
    assert host.module("patches.hosts.foreign").pack_of(functools.partial(scope["patch"])) == "Some Pack"


@given(data=st.data())
def test_a_patch_on_any_part_is_seen_for_just_as_long_as_it_is_there(host, thyme, data):
    block = thyme.model("wan_i2v").model.diffusion_model.blocks[0]
    parts = list(block.modules())[1:]
    watch = host.module("patches.hosts.foreign").Inspector(("comfy.",)).watch(block, "forward", parts)
    part = data.draw(st.sampled_from(parts))
    patch = data.draw(
        st.sampled_from(
            [
                lambda: part.register_forward_pre_hook(lambda *_: None),
                lambda: mock.patch.object(part, "forward", louder(part.forward)),
                lambda: mock.patch.object(type(part), "forward", torch.no_grad()(louder(type(part).forward))),
            ]
        )
    )
    assert watch() is None
    with patch():
        assert watch()
    assert watch() is None


def with_option(model, name, value):
    model.model_options["transformer_options"][name] = value


def patch_as_it_loads(model):
    def on_load(patcher, *_):
        norm = patcher.model.diffusion_model.blocks[1].norm2
        norm.forward = functools.partial(type(norm).forward, norm)

    model.add_callback("on_load_after", on_load)


OBSTACLES = {
    "an override": lambda model: with_option(model, "optimized_attention_override", lambda f, *a, **k: f(*a, **k)),
    "a hook": lambda model: model.model.diffusion_model.blocks[1].norm2.register_forward_hook(lambda *_: None),
    "a wrapper": lambda model: from_a_wrapper(model, functools.partial(hook_attention, "wan")),
    "a patch as it loads": patch_as_it_loads,
    "a sparse checkpoint": lambda model: vars(model.model.diffusion_model.blocks[0].self_attn).update(
        comfy_attention=types.SimpleNamespace(method="vsa", function=print)
    ),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_the_host_is_not_told_the_lower_need_if_a_block_cannot_be_fused(thyme, memory_need, obstacle):
    model = thyme.load("wan")
    stock, patched = memory_need(model), thyme.both(model)
    OBSTACLES[obstacle](patched)
    assert memory_need(patched) == stock


def test_nor_if_the_host_has_changed(thyme, memory_need, monkeypatch):
    stock = memory_need(thyme.model("wan"))
    monkeypatch.setattr(thyme.host.module("patches.hosts.parity"), "_TOLERANCE", -1)
    assert memory_need(thyme.both(thyme.model("wan"))) == stock


def test_nor_if_a_block_fell_back_in_the_last_run(thyme, memory_need):
    def wrapper(executor, *args, **kwargs):
        with hook_attention("wan", executor.class_obj.diffusion_model.blocks[1]):
            return executor(*args, **kwargs)

    stock, model = memory_need(thyme.model("wan")), thyme.wrapped(thyme.both(thyme.model("wan")), wrapper)
    assert memory_need(model) < stock == memory_need(model)


def test_a_bypass_lora_is_not_fused_and_so_not_told_the_lower_need(thyme, memory_need):
    import comfy.sd

    model = thyme.load("wan")
    with torch.inference_mode():
        bypassed = comfy.sd.load_bypass_lora_for_models(model, None, models.lora(thyme.state("wan")), 1.0, 0.0)[0]
    assert memory_need(thyme.both(bypassed)) == memory_need(model)
