"""A NaN or an Inf stops sampling in its step, with its origin."""

import pytest
import torch

from harness import models

families = pytest.mark.parametrize("family", ["wan", "h3"])
LAST_LINEAR = {"wan": "blocks.1.ffn.2", "h3": "blocks.1.mlp.fc2"}


def spoiled(thyme, model, spoil, good_steps=0):
    """Calls `spoil(block, args)` before each call of the last block, after some good steps. Also gives the steps."""
    steps = []

    def wrapper(executor, x, t, *args, **kwargs):
        steps.append(t.max().item())
        if len(set(steps)) <= good_steps:
            return executor(x, t, *args, **kwargs)
        with executor.class_obj.diffusion_model.blocks[-1].register_forward_pre_hook(spoil, prepend=True):
            return executor(x, t, *args, **kwargs)

    return thyme.wrapped(model, wrapper), steps


@families
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_that_arrives_stops_that_step_and_names_the_block(thyme, family, value):
    def spoil(_, args):
        args[0][..., -1, 5] = value

    patched = thyme.both(thyme.model(family))
    model, steps = spoiled(thyme, patched, spoil, good_steps=1)
    with pytest.raises(RuntimeError, match=r"blocks\.1 is the first block that has it, and received it"):
        thyme.sample(model, steps=4)
    assert len(set(steps)) == 2
    assert thyme.sample(patched).isfinite().all()
    assert not any(block._forward_hooks for block in patched.model.diffusion_model.blocks)


@families
def test_one_that_a_kernel_makes_is_owned_up_to(host, thyme, family, monkeypatch):
    mlp = host.module("patches.blocks.mlp").Mlp

    def faulty(self, branches, stream=mlp.stream):
        stream(self, branches)
        if len(branches[0].target) > 100:  # not in the tiny block that is checked first
            branches[0].target[-1, 5] = torch.nan

    monkeypatch.setattr(mlp, "stream", faulty)
    with pytest.raises(RuntimeError, match=r"made in blocks\.0, from finite inputs and weights"):
        thyme.sample(thyme.both(thyme.model(family)))


@families
def test_one_in_the_checkpoint_is_named(host, thyme, family):
    state, key = dict(thyme.state(family)), f"{LAST_LINEAR[family]}.weight"
    state[key] = state[key].clone().index_fill_(0, torch.tensor(3), torch.nan)
    with pytest.raises(RuntimeError, match=f"checkpoint's own {key}"):
        thyme.sample(thyme.both(host.load(f"damaged-{family}", state)))


def test_one_in_a_lora_is_named(thyme):
    lora = models.lora(thyme.state("wan"))
    next(value for key, value in lora.items() if LAST_LINEAR["wan"] in key and value.ndim == 2)[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match=rf"a LoRA on \S*{LAST_LINEAR['wan']}"):
        thyme.sample(thyme.both(thyme.with_lora(thyme.model("wan"), lora)))


def test_one_from_after_the_blocks_stops_sampling_too(thyme):
    model = thyme.wrapped(thyme.both(thyme.model("wan")), lambda run, *args, **kwargs: run(*args, **kwargs) / 0)
    with pytest.raises(RuntimeError, match="No block that Thyme knows gave one"):
        thyme.sample(model)


@pytest.mark.parametrize("patch", ["both", "linears"])
def test_causal_wan_stops_in_its_last_frame(host, thyme, patch):
    calls = []

    def late(run, *args, **kwargs):
        calls.append(None)
        return run(*args, **kwargs) / (len(calls) < 8)

    model = getattr(thyme, patch)(host.load_causal(f"causal-{patch}", thyme.state("wan")))
    with pytest.raises(RuntimeError, match="Thyme stopped sampling"):
        host.sample_causal(thyme.wrapped(model, late), (240, 160, 9))
