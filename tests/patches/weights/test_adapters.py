"""Adapters are where their layers are, and the host knows of their size."""

import pytest
import torch

from harness import models, weights


@pytest.fixture
def adapters(host):
    return host.module("patches.hosts.comfy.adapters")


@pytest.fixture
def model(thyme):
    state = thyme.state("h3")
    lokr = {name: value.half() for name, value in weights.lokr(state).items()}
    return thyme.with_lora(thyme.with_lora(thyme.both(thyme.model("h3")), lokr), models.lora(state))


@pytest.fixture
def watched(host, thyme):
    """A function that samples, and also gives `look(patches)` for each layer in each step."""
    patches_on = host.module("patches.weights.lora").patches_on

    def sample(model, look, steps):
        seen = []

        def wrapper(executor, *args, **kwargs):
            seen.append([look(each) for each in patches_on(executor.class_obj)])
            return executor(*args, **kwargs)

        return thyme.sample(thyme.wrapped(model, wrapper), steps=steps, size=(64, 64, 5)), seen

    return sample


def test_they_leave_and_return_with_their_layers_and_give_the_same_bits(model, adapters, watched, monkeypatch):
    """A CPU has no card to leave, so here the layers only say that they have."""
    resident, seen = watched(model, lambda each: each.on_card, 3)
    assert seen == [[True] * 8] * 3
    monkeypatch.setattr(adapters.Adapters, "_is_on_card", lambda self, _: self._predictions != 1)
    result, seen = watched(model, lambda each: each.on_card, 3)
    assert seen == [[True] * 8, [False] * 8, [True] * 8]
    assert torch.equal(result, resident)


def test_a_card_for_half_the_model_is_asked_for_half_of_them(model, adapters, watched, monkeypatch):
    whole = adapters.needs(model).adapters
    _, (held,) = watched(model, lambda each: sum(x.numel() * min(x.itemsize, 2) for x in each.tensors_in_use()), 1)
    assert sum(held) == pytest.approx(whole, rel=0.01)
    monkeypatch.setattr(adapters, "_room", lambda model: (model.model_size() + whole) // 2)
    assert adapters.needs(model).adapters == pytest.approx(whole / 2, abs=2)
    _, (on_card,) = watched(model, lambda each: each.on_card, 1)
    assert 0.3 * whole < sum(size for size, on in zip(held, on_card, strict=True) if on) <= whole / 2


def test_the_host_is_told_of_them_and_of_a_merges_copies(thyme, model, adapters, memory_need):
    needs = adapters.needs(model)
    assert needs.one_pass > 2 * max(x.numel() for name, x in thyme.state("h3").items() if "qkv_proj" in name)
    assert memory_need(model) - memory_need(thyme.both(thyme.model("h3"))) == pytest.approx(sum(needs))


def test_a_nan_in_a_lokr_is_named(thyme):
    lokr = weights.lokr(thyme.state("wan"), only="1.ffn.0")
    lokr["diffusion_model.blocks.1.ffn.0.lokr_w2"][3, 3] = torch.nan
    with pytest.raises(RuntimeError, match=r"in a LoRA on diffusion_model\.blocks\.1\.ffn\.0"):
        thyme.sample(thyme.with_lora(thyme.both(thyme.model("wan")), lokr))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["classic", "dynamic"])
def test_an_offloaded_layers_are_in_ram_and_nothing_stays_pinned(thyme, model, watched, mode):
    import comfy.model_management

    resident, seen = watched(model, lambda each: each.tensors_in_use(), 2)
    assert all(x.is_cuda for tensors in seen[-1] for x in tensors)
    result, seen = watched(thyme.offloaded(model, mode), lambda each: each.tensors_in_use(), 2)
    assert all(x.is_cpu for tensors in seen[-1] for x in tensors)
    assert not {x.data_ptr() for tensors in seen[-1] for x in tensors} & comfy.model_management.PINNED_MEMORY.keys()
    assert torch.equal(result, resident)
