"""The table of docs/models.md. Each model is built from the host's own class, saved, and loaded as a user would."""

import functools
import types

import pytest
import torch

from harness import ROOT, families, models
from harness.compare import relative_error
from harness.families import noise

SIZE, FRAMES, SIDE = (128, 128, 9), 3, 16
CORE = {"MiniMax H3": "h3", "Wan text to video": "wan", "Wan image to video": "wan_i2v", "Wan 2.2 5B": "wan_5b"}
VARIANTS = {f"Wan {name}": name.lower() for name in ("Camera", "S2V", "HuMo", "Animate")}
FAMILIES = {
    "Wan VACE": "VACE",
    "Wan Animate 2": "ANIMATE2",
    "LTX-2": "LTX2",
    "LTX-2.3": "LTX2_3",
    "Qwen-Image": "QWEN_IMAGE",
    "Z-Image": "Z_IMAGE",
    "Flux": "FLUX",
    "Flux.2": "FLUX2",
    "Krea 2": "KREA2",
}
BLOCKS = {
    "fused": "fused",
    "on ComfyUI's forward, with attention and MLP streamed": "streamed",
    "on ComfyUI's forward, with nothing streamed": "ComfyUI's",
}


def table():
    lines = (ROOT / "docs" / "models.md").read_text("utf-8").split("|---|---|---|---|\n")[1].split("\n\n")[0]
    return {name: cells for name, *cells in (line.strip("| ").split(" | ") for line in lines.splitlines())}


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
    """The checkpoint, and what its conditioning holds."""
    from comfy.ldm.wan import model as wan
    from comfy.ldm.wan import model_animate

    latent = noise(1, 16, FRAMES, SIDE, SIDE)
    if name == "camera":
        state = checkpoint(wan.CameraWanModel, model_type="camera_2.2", in_dim=36)
        return state, {"camera_conditions": noise(1, 24, FRAMES, 8 * SIDE, 8 * SIDE)}
    if name == "s2v":
        inputs = {"audio_embed": noise(1, 25, 1024, 4 * FRAMES), "reference_latents": [latent[:, :, :1]]}
        return checkpoint(wan.WanModel_S2V), inputs | {"reference_motion": latent}
    if name == "humo":
        return checkpoint(wan.HumoWanModel), {"audio_embed": noise(1, FRAMES, 8, 5, 1280)}
    return checkpoint(model_animate.AnimateWanModel, in_dim=36), {"pose_video_latent": latent}


@torch.inference_mode()
def sample(host, model, conditioning):
    prompt = [[noise(1, 16, models.WAN_TEXT_WIDTH), conditioning]]
    latent = host.empty_latent(model, SIZE)
    return host.nodes.KSampler().sample(model, 1, 1, 1.0, "euler", "simple", prompt, prompt, latent)[0]["samples"]


@pytest.fixture
def loaded(host, thyme, small):
    """A function from a row's name to its model, and a function that samples it."""

    def load(name):
        if name in CORE:
            return thyme.model(CORE[name]), thyme.sample
        if name in VARIANTS:
            state, conditioning = variant(VARIANTS[name])
            model = host.load(VARIANTS[name], state)
            assert VARIANTS[name] in type(model.model).__name__.lower()
            return model, functools.partial(sample, host, conditioning=conditioning)
        architecture, model = small(FAMILIES[name])
        control = families.with_control(architecture) if name.startswith("Wan") else None
        return model, functools.partial(architecture.sample, host, conditioning=control)

    return load


def test_the_table_has_no_row_that_is_not_sampled():
    assert sorted(table()) == sorted(CORE | VARIANTS | FAMILIES)


@pytest.mark.parametrize("name", CORE | VARIANTS | FAMILIES)
def test_a_model_is_right_and_runs_as_its_row_says(thyme, loaded, report, chunk_rows, name):
    chunk_rows(128)
    model, run = loaded(name)
    patched = thyme.both(model)
    assert 0 < relative_error(run(patched), run(model)) < 0.025
    found = report(patched)
    linears, attention, blocks = (
        " and ".join(line.partition(" ")[2] for line in found[title])
        for title in ("Block linears", "Block attention", "Blocks")
    )
    assert [linears, attention.removesuffix(", fast"), BLOCKS[blocks]] == table()[name]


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
