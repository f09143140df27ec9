"""The fused block against the wrapper's own, and the calls that it passes on."""

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import DEVICE

BLOCKS = 2
UPDATE_ERROR = 0.03


def updates(wrapper, model, per_frame=False, **inputs):
    """What the first block adds to the stream, and the sample. The latter alone barely shows attention."""
    network, seen = model.model.diffusion_model, []

    def timestep_for_each_frame(_, args, kwargs):
        return args, kwargs | {"t": kwargs["t"][:, None] * torch.linspace(0, 1, 5, device=kwargs["t"].device)}

    with (
        network.register_forward_pre_hook(timestep_for_each_frame if per_frame else lambda *_: None, with_kwargs=True),
        network.blocks[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].clone().float())),
        network.blocks[0].register_forward_hook(lambda _, __, results: seen.append(results[0].clone().float())),
    ):
        sample = wrapper.sample(model, **inputs)
    return seen[1] - seen[0], sample


def assert_agrees(wrapper, model, patch_inputs=None, **inputs):
    results = updates(wrapper, wrapper.both(model, **patch_inputs or {}), **inputs)
    for result, expected in zip(results, updates(wrapper, model, **inputs), strict=True):
        assert 0 < relative_error(result, expected) < UPDATE_ERROR


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "inputs", [{}, {"rope_function": "comfy_chunked"}, {"per_frame": True}, {"riflex_freq_index": 4}], ids=str
)
def test_the_plain_block_is_fused(wrapper, fused, notices, inputs):
    assert_agrees(wrapper, wrapper.model(), **inputs)
    assert len(fused) == BLOCKS
    assert "own forward" not in notices()


@pytest.mark.parametrize("clip", [True, False])
def test_image_to_video_is_fused(wrapper, fused, clip):
    image = {
        "image_embeds": noise(16, 5, 16, 16),
        "mask": torch.ones(4, 5, 16, 16),
        "clip_context": noise(1, 257, models.WAN_IMAGE_WIDTH) if clip else None,
        "num_frames": 17,
        "lat_h": 16,
        "lat_w": 16,
    }
    assert_agrees(wrapper, wrapper.model("i2v"), image_embeds=image)
    assert len(fused) == BLOCKS


def test_vaces_blocks_are_fused_and_still_add_their_hints(wrapper, fused):
    control = {
        "vace_context": [noise(96, 5, 16, 16).to(DEVICE)],
        "vace_scale": 1.0,
        "has_ref": False,
        "num_frames": 17,
        "target_shape": (16, 5, 16, 16),
        "vace_start_percent": 0.0,
        "vace_end_percent": 1.0,
        "vace_seq_len": 320,
        "additional_vace_inputs": [],
    }
    assert_agrees(wrapper, wrapper.model("vace"), image_embeds=control)
    assert [type(block).__name__ for block in fused] == ["VaceWanAttentionBlock"] + ["BaseWanAttentionBlock"] * BLOCKS


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"rope_function": "default"}, "rope_function"),
        ({"prompts": 2}, "one prompt"),
        ({"feta_args": {"weight": 2.0, "start_percent": 0.0, "end_percent": 1.0}}, "enhance_enabled"),
        ({"patch_inputs": {"keep_exact": "ffn.2"}}, "not INT8"),
    ],
    ids=str,
)
def test_an_extra_runs_the_wrappers_forward_with_int8_attention(wrapper, fused, calls, notices, inputs, cause):
    attentions = calls("kernels.attention", "attend")
    assert_agrees(wrapper, wrapper.model(), **inputs)
    assert (len(fused), len(attentions)) == (0, BLOCKS)
    assert cause in notices()


def test_a_patch_on_a_method_that_the_block_calls_keeps_its_effect(wrapper, fused, notices, monkeypatch):
    kind = type(wrapper.model().model.diffusion_model.blocks[0])
    monkeypatch.setattr(kind, "modulate", lambda _, x, shift, scale, seg_idx: x * scale + shift)
    assert_agrees(wrapper, wrapper.model())
    assert not fused
    assert "test_block.py has patched inside it" in notices()


@pytest.mark.parametrize("timesteps", [(1,), (1, 300)], ids=["one", "each token's"])
def test_the_head_is_the_wrappers(wrapper, host, monkeypatch, timesteps):
    monkeypatch.setattr(host.module("patches.hosts.wan_wrapper.outer"), "OUTER_ROWS", 128)
    model = wrapper.both(wrapper.model())
    wrapper.sample(model, force_offload=False)
    head = model.model.diffusion_model.head
    x, e = (noise(*shape, head.dim).to(head.head.weight) for shape in ((1, 300), timesteps))
    forward = host.module("patches.hosts.wan_wrapper.outer").HeadForward(head, None).forward
    with torch.inference_mode():
        assert relative_error(forward(x, e), head(x, e)) < 0.002


def test_slicing_the_head_leaves_the_sample_as_it_is(wrapper, host, monkeypatch):
    model = wrapper.both(wrapper.model())
    _, whole = updates(wrapper, model, per_frame=True)  # with one timestep, the head is never sliced
    monkeypatch.setattr(host.module("patches.hosts.wan_wrapper.outer"), "OUTER_ROWS", 128)
    assert relative_error(updates(wrapper, model, per_frame=True)[1], whole) < 0.001


def test_a_wrapper_whose_head_has_changed_keeps_it(wrapper, notices, monkeypatch):
    kind = type(wrapper.model().model.diffusion_model.head)
    monkeypatch.setattr(kind, "forward", lambda *args, forward=kind.forward, **kwargs: 2 * forward(*args, **kwargs))
    assert_agrees(wrapper, wrapper.model())
    assert "Head runs WanVideoWrapper's own forward" in notices()


def test_an_embedding_that_does_more_than_cut_patches_stays_the_wrappers(wrapper, notices, monkeypatch):
    model = wrapper.model()
    monkeypatch.setattr(model.model.diffusion_model.original_patch_embedding, "dilation", (2, 1, 1))
    assert_agrees(wrapper, model)
    assert "it does more than cut patches" in notices()


def test_a_block_with_a_hook_inside_is_not_fused(wrapper, fused, notices):
    model = wrapper.model()
    with model.model.diffusion_model.blocks[0].cross_attn.register_forward_hook(lambda _, __, result: 3 * result):
        assert_agrees(wrapper, model)
    assert len(fused) == BLOCKS - 1
    assert "patched inside" in notices()
