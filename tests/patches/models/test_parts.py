"""The MLPs and RMS norms of a model that has no family are found by what they compute."""

import collections
import dataclasses
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from harness.compare import relative_error

WIDTH = 256


class Mlp(nn.Module):
    """Its layers are made in any order, so only what `forward` does tells them apart."""

    def __init__(self, form, order=("a", "b", "down"), hidden=512):
        super().__init__()
        self.form = form
        sizes = {"a": (WIDTH, hidden * (1 + (form == "joined"))), "b": (WIDTH, hidden), "down": (hidden, WIDTH)}
        for name in order:
            if name != "b" or form in ("swiglu", "geglu", "clamped", "finite"):
                self.add_module(name, nn.Linear(*sizes[name]))

    def forward(self, x):
        a = self.a(x * 2 if self.form == "scaled" else x)
        if self.form == "joined":
            wide = F.silu(a.chunk(2, -1)[0]) * a.chunk(2, -1)[1]
        elif hasattr(self, "b"):
            wide = (F.gelu if self.form == "geglu" else F.silu)(a) * self.b(x)
        else:
            wide = F.gelu(a, approximate="none" if self.form == "erf" else "tanh")
        wide = wide.clamp(-3e4, 3e4) if self.form == "clamped" else wide
        y = self.down(wide.nan_to_num() if self.form == "finite" else wide)
        return x + y if self.form == "residual" else y


class Norm(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.eps, self.gain = form, 1e-5, nn.Parameter(torch.zeros(WIDTH))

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
        finder = host.module("patches.hosts.parts").Parts(own, inspector(("comfy.", __name__)))
        return finder.forwards(nn.ModuleList(parts), context)

    return forwards


@pytest.mark.parametrize(("name", "mlps", "norms"), [("FLUX", 4, 12), ("FLUX2", 4, 12), ("KREA2", 2, 8)])
def test_the_hosts_are_found(plan, name, mlps, norms):
    kinds = collections.Counter(type(each.replacement).__name__ for each in plan(name).choices if not each.barred)
    assert (kinds["FoundMlpForward"], kinds["NormForward"]) == (mlps, norms)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    form=st.sampled_from(["gelu", "swiglu", "joined"]),
    order=st.permutations(["a", "b", "down"]),
    hidden=st.sampled_from([256, 512]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_an_mlps_layers_are_told_apart(found, form, order, hidden, dtype):
    module = Mlp(form, order, hidden)
    (forward,) = found(module, dtype=dtype)
    assert forward.mlp.linears == (module.a, *[getattr(module, "b", None)] * (form == "swiglu"), module.down)
    assert forward.mlp.activation == ("gelu_tanh" if form == "gelu" else "swiglu")


@pytest.mark.parametrize("form", ["erf", "geglu", "clamped", "finite", "scaled", "residual"])
def test_an_mlp_that_differs_stays_the_hosts_beside_one_of_its_class_that_does_not(found, form):
    plain = Mlp("swiglu")
    assert [each.module for each in found(Mlp(form), plain, dtype=torch.float16)] == [plain]


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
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


@pytest.mark.parametrize(
    ("part", "where"),
    [*product(["mlp", "prenorm", "attn.qknorm.qnorm"], ["module", "class"]), ("mlp.up", "module"), ("mlp", "function")],
)
def test_another_packs_patch_keeps_its_effect_and_sees_only_the_models_calls(
    host, thyme, small, monkeypatch, part, where
):
    architecture, model = small("KREA2")
    plain, module = architecture.sample(host, model), model.model.diffusion_model.blocks[0].get_submodule(part)
    patched, forward, calls = thyme.both(model), type(module).forward, []
    if where == "function":
        monkeypatch.setattr(F, "silu", lambda x, *_, **__: calls.append(x.shape) or x.relu())
    elif where == "class":
        monkeypatch.setattr(type(module), "forward", lambda self, x: calls.append(x.shape) or -forward(self, x))
    else:
        monkeypatch.setitem(vars(module), "forward", lambda x: calls.append(x.shape) or -forward(module, x))
    expected, seen = architecture.sample(host, model), calls.copy()
    calls.clear()
    assert relative_error(architecture.sample(host, patched), expected) < relative_error(plain, expected) / 3
    assert set(calls) == set(seen)


def test_a_patch_on_a_norms_weight_keeps_its_effect(host, thyme, small):
    architecture, model = small("FLUX2")
    adapted = model.clone()
    keys = [key for key in model.model_state_dict() if "query_norm" in key]
    assert adapted.add_patches({key: ("diff", (torch.full((128,), 2.0),)) for key in keys})
    plain, expected = (architecture.sample(host, each) for each in (model, adapted))
    found = architecture.sample(host, thyme.attention(adapted))
    assert relative_error(found, expected) < relative_error(plain, expected) / 3


def test_an_expert_that_gets_no_tokens_gives_none(found):
    (forward,) = found(Mlp("swiglu"))
    assert forward.forward(torch.empty(0, WIDTH)).shape == (0, WIDTH)
