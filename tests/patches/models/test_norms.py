"""The RMS norms of a model that has no family are found by what they compute."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness.compare import relative_error


class Norm(nn.Module):
    def __init__(self, form, width=256):
        super().__init__()
        self.form, self.eps, self.gain = form, 1e-5, nn.Parameter(torch.zeros(width))

    def forward(self, x):
        y = x.float() - x.float().mean(-1, keepdim=True) / 2 if self.form == "centred" else x.float()
        y = y.unflatten(-1, (2 if self.form == "halves" else 1, -1))
        size = y.square().mean(-1, keepdim=True)
        y = (y / (size.sqrt() + self.eps) if self.form == "eps outside" else y * (size + self.eps).rsqrt()).flatten(-2)
        return (y * (1 + self.gain)).to(torch.float32 if self.form == "float32" else x.dtype)


@pytest.fixture(scope="module")
def plan(host, thyme, small):
    """A function that gives the plan of a small model with both nodes."""
    return lambda name: host.module("patches.hosts.comfy.host").plan_for(thyme.both(small(name)[1]))


@pytest.fixture(scope="module")
def found(host, plan):
    """A function that gives the forwards for a block of these parts, as if this file were the host's."""
    config = plan("FLUX").config

    def forwards(*parts, dtype=torch.bfloat16):
        own, inspector = dataclasses.replace(config, dtype=dtype), host.module("patches.hosts.foreign").Inspector
        context = host.module("patches.blocks.context").BlockContext(own)
        finder = host.module("patches.models.norms").Norms(own, inspector(("comfy.", __name__)))
        return finder.forwards(nn.ModuleList(parts), context)

    return forwards


@pytest.mark.parametrize(("name", "norms"), [("FLUX", 12), ("FLUX2", 12), ("KREA2", 8)])
def test_the_hosts_are_found(plan, name, norms):
    assert sum(type(each.replacement).__name__ == "NormForward" for each in plan(name).choices) == norms


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    width=st.sampled_from([64, 128, 384]),
    rows=st.lists(st.integers(0, 37), min_size=1, max_size=3),
    size=st.sampled_from([1e-3, 1.0, 300.0]),
    transposed=st.booleans(),
)
def test_any_shape_gives_the_modules_result(found, plan, width, rows, size, transposed):
    config, generator = plan("FLUX").config, torch.Generator().manual_seed(0)
    module = Norm("plain", width)
    module.gain.data = torch.randn(width, generator=generator) / 4
    (forward,) = found(module.to(config.device), dtype=config.dtype)
    x = (torch.randn(*rows, width, generator=generator) * size).to(config.device, config.dtype)
    x = x.transpose(0, -2) if transposed else x
    with torch.no_grad():
        torch.testing.assert_close(forward.forward(x), module(x), rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("form", ["centred", "halves", "eps outside", "float32"])
def test_a_norm_that_differs_stays_the_hosts(found, form):
    plain = Norm("plain")
    assert [each.module for each in found(Norm(form), plain, nn.LayerNorm(128, bias=False))] == [plain]


@pytest.mark.parametrize("name", ["FLUX2", "KREA2"])
def test_the_norms_give_the_hosts_result(host, thyme, small, name):
    architecture, model = small(name)
    patched, errors = thyme.attention(model), []

    def compare(norm, inputs, result):
        assert "forward" in vars(norm)
        errors.append(relative_error(result, type(norm).forward(norm, *inputs)))

    blocks = host.module("patches.models").ANY_TRANSFORMER.blocks(model.model.diffusion_model)
    norms = [each for block in blocks for each in block.modules() if type(each).__name__ == "RMSNorm"]
    hooks = [each.register_forward_hook(compare) for each in norms]
    try:
        architecture.sample(host, patched, cfg=2.0)
    finally:
        for hook in hooks:
            hook.remove()
    assert len(errors) >= len(norms) > 0
    assert max(errors) < 0.004


@pytest.mark.parametrize("part", ["prenorm", "attn.qknorm.qnorm"])
@pytest.mark.parametrize("where", ["module", "class"])
def test_another_packs_patch_keeps_its_effect_and_sees_only_the_models_calls(
    host, thyme, small, monkeypatch, part, where
):
    architecture, model = small("KREA2")
    plain, module = architecture.sample(host, model), model.model.diffusion_model.blocks[0].get_submodule(part)
    patched, forward, calls = thyme.both(model), type(module).forward, []
    if where == "class":
        monkeypatch.setattr(type(module), "forward", lambda self, x: calls.append(x.shape) or -forward(self, x))
    else:
        monkeypatch.setitem(vars(module), "forward", lambda x: calls.append(x.shape) or -forward(module, x))
    expected, seen = architecture.sample(host, model), calls.copy()
    calls.clear()
    assert relative_error(architecture.sample(host, patched), expected) < relative_error(plain, expected) / 3
    assert set(calls) == set(seen)


def test_with_exact_attention_the_sample_is_stocks(host, thyme, small):
    architecture, model = small("KREA2")
    patched = host.module("patches.apply").select_backends(thyme.attention(model), "exact", "exact")
    choices = host.module("patches.hosts.comfy.host").plan_for(patched).choices
    assert choices == []
    assert relative_error(architecture.sample(host, patched), architecture.sample(host, model)) < 1e-4


def test_a_patch_on_a_norms_weight_keeps_its_effect(host, thyme, small):
    architecture, model = small("FLUX2")
    adapted = model.clone()
    keys = [key for key in model.model_state_dict() if "query_norm" in key]
    assert adapted.add_patches({key: ("diff", (torch.full((128,), 2.0),)) for key in keys})
    plain, expected = (architecture.sample(host, each) for each in (model, adapted))
    found = architecture.sample(host, thyme.attention(adapted))
    assert relative_error(found, expected) < relative_error(plain, expected) / 3
