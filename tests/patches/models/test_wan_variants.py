"""Each variant is built from the host's own class with random weights, saved, and loaded as a user would."""

import types

import pytest
import torch

from harness import models
from harness.compare import relative_error

SIZE, FRAMES, SIDE = (128, 128, 9), 3, 16
FUSED, STREAMED = {"block": 5}, {"attention": 5, "mlp": 5}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def checkpoint(network_class, **config):
    import comfy.ops

    operations = comfy.ops.mixed_precision_ops({}, torch.float32)
    network = network_class(dim=256, ffn_dim=256, num_heads=2, num_layers=5, operations=operations, **config)
    generator = torch.Generator().manual_seed(0)
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
    for name, layer in network.named_modules():
        if hasattr(layer, "in_features"):
            shapes[f"{name}.weight"] = (layer.out_features, layer.in_features)
    state = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        if name.endswith("weight") and len(shape) > 1:
            state[name] = values * values[0].numel() ** -0.5
        else:
            state[name] = values / 10 + name.endswith("weight")
    return dict(network.named_buffers()) | state


def variant(name):
    """The checkpoint, what its conditioning holds, and the levels that should run."""
    from comfy.ldm.wan import model as wan
    from comfy.ldm.wan import model_animate

    latent = noise(1, 16, FRAMES, SIDE, SIDE)
    if name == "vace":
        control = {
            "vace_frames": [noise(1, 32, FRAMES, SIDE, SIDE)],
            "vace_mask": [noise(1, 64, FRAMES, SIDE, SIDE)],
            "vace_strength": [1.0],
        }
        return checkpoint(wan.VaceWanModel, vace_layers=1, vace_in_dim=96), control, FUSED | {"attention": 1, "mlp": 1}
    if name == "camera":
        state = checkpoint(wan.CameraWanModel, model_type="camera_2.2", in_dim=36)
        return state, {"camera_conditions": noise(1, 24, FRAMES, 8 * SIDE, 8 * SIDE)}, FUSED
    if name == "s2v":
        inputs = {"audio_embed": noise(1, 25, 1024, 4 * FRAMES), "reference_latents": [latent[:, :, :1]]}
        return checkpoint(wan.WanModel_S2V), inputs | {"reference_motion": latent}, FUSED
    if name == "humo":
        return checkpoint(wan.HumoWanModel), {"audio_embed": noise(1, FRAMES, 8, 5, 1280)}, STREAMED
    return checkpoint(model_animate.AnimateWanModel, in_dim=36), {"pose_video_latent": latent}, FUSED


@torch.inference_mode()
def sample(host, model, conditioning):
    prompt = [[noise(1, 16, models.WAN_TEXT_WIDTH), conditioning]]
    latent = host.empty_latent(model, SIZE)
    return host.nodes.KSampler().sample(model, 1, 1, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


@pytest.mark.parametrize("name", ["vace", "camera", "s2v", "humo", "animate"])
def test_a_variant_is_right_and_fused_wherever_its_block_is_plain(host, thyme, ran, chunk_rows, name):
    chunk_rows(128)
    state, conditioning, levels = variant(name)
    model = host.load(name, state)
    assert name in type(model.model).__name__.lower()
    stock = sample(host, model, conditioning)
    assert 0 < relative_error(sample(host, thyme.both(model), conditioning), stock) < 0.025
    assert {level: count for level, count in ran.items() if level != "linear"} == levels


@pytest.mark.parametrize("speakers", [1, 2])
def test_multitalk_hears_its_audio(host, thyme, ran, speakers):
    from comfy.ldm.wan import model_multitalk as talk

    model = thyme.model("wan").clone()
    placement = {"device": model.load_device, "dtype": model.model.get_dtype_inference()}
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        attention = talk.SingleStreamMultiAttention(256, 768, num_heads=2, qkv_bias=True, operations=torch.nn)
    block = types.SimpleNamespace(
        audio_cross_attn=attention.to(**placement), norm_x=torch.nn.LayerNorm(256, **placement)
    )
    audio_model = types.SimpleNamespace(model=types.SimpleNamespace(blocks=[block, block]))
    masks = None
    if speakers == 2:
        masks = (torch.arange(64) % 3 == torch.arange(3)[:, None]).float()
        model.set_model_attn1_patch(talk.MultiTalkGetAttnMapPatch(masks))
    model.set_model_attn2_patch(talk.MultiTalkCrossAttnPatch(audio_model, 20.0, masks).__call__)
    model.model_options["transformer_options"]["audio_embeds"] = noise(1, FRAMES, 32 * speakers, 768).to(**placement)

    expected = sample(host, model, {})
    assert relative_error(sample(host, thyme.model("wan"), {}), expected) > 0.1
    assert relative_error(sample(host, thyme.both(model), {}), expected) < 0.025
    assert (ran["block"], ran["override"]) == ((2, 0) if speakers == 1 else (0, 2))
