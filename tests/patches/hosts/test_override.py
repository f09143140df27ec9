"""Any model gets INT8 attention through the host's override slot."""

import pytest
import torch

from harness.compare import relative_error
from harness.measure import DEVICE, GPU

HEADS, SIZE, TOKENS = 4, 64, 150


def noise(*shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
    return values.to(DEVICE, torch.float16 if GPU else torch.float32)


@pytest.fixture(scope="module")
def other_model(host):
    """A small Flux."""
    import comfy.ops
    from comfy.ldm.flux.model import Flux

    network = Flux(
        operations=comfy.ops.mixed_precision_ops({}, torch.float32),
        in_channels=16,
        out_channels=16,
        vec_in_dim=768,
        context_in_dim=4096,
        hidden_size=256,
        mlp_ratio=4.0,
        num_heads=2,
        depth=1,
        depth_single_blocks=1,
        axes_dim=[16, 56, 56],
        theta=10000,
        patch_size=2,
        qkv_bias=True,
        guidance_embed=False,
        txt_ids_dims=[],
    )
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.full(each.shape, float("norm" in name)) for name, each in network.named_parameters()}
    for name, layer in network.named_modules():
        if hasattr(layer, "in_features"):
            weight = torch.randn(layer.out_features, layer.in_features, generator=generator)
            state[f"{name}.weight"] = weight * layer.in_features**-0.5
    return host.load("flux", state)


def test_another_model_gets_int8_attention(host, thyme, other_model, ran):
    @torch.inference_mode()
    def sample(model):
        prompt, latent = (
            [[noise(1, 16, 4096).float().cpu(), {"pooled_output": torch.ones(1, 768)}]],
            torch.zeros(1, 16, 24, 24),
        )
        sampler = host.nodes.KSampler()
        return sampler.sample(model, 1, 1, 1.0, "euler", "simple", prompt, prompt, {"samples": latent})[0]["samples"]

    stock = sample(other_model)
    assert 0 < relative_error(sample(thyme.attention(other_model)), stock) < 0.015
    assert ran == {"override": 2}
    assert torch.equal(sample(other_model), stock)


@pytest.fixture
def attend(host):
    """The host's attention with our override, and without."""
    from comfy.ldm.modules.attention import attention_pytorch

    settings = host.module("patches.settings").Settings("fast", attention_backend="thyme" if GPU else "reference")
    comfy = host.module("patches.hosts.comfy.host").Comfy(set(), {})
    config = host.module("patches.blocks.context").Config(settings, comfy, DEVICE, None, None)
    override = host.module("patches.hosts.comfy.override").Override(
        host.module("patches.guard.guard").Guard(config, {}),
        host.module("patches.hosts.foreign").Inspector(comfy.packages),
        None,
    )
    options = {"optimized_attention_override": override}
    return lambda *args, **kwargs: [
        attention_pytorch(*args, **kwargs, transformer_options=each) for each in (options, {})
    ]


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize(("key_heads", "options"), [(HEADS, {}), (HEADS, {"scale": 0.05}), (2, {"enable_gqa": True})])
def test_every_layout_of_the_hosts_is_honoured(attend, key_heads, options, skip_reshape, skip_output_reshape):
    q, (k, v) = noise(2, TOKENS, HEADS, SIZE), noise(2, 2, TOKENS, key_heads, SIZE)
    inputs = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v)]
    ours, exact = attend(*inputs, HEADS, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape, **options)
    assert ours.shape == exact.shape
    assert 0 < relative_error(ours, exact) < 0.05


@pytest.mark.parametrize("shape", [(1, TOKENS), (2, 1, TOKENS), (2, 1, 1, TOKENS)])
def test_a_bias_for_each_key_stays_in_8_bits_in_each_of_the_hosts_shapes(attend, notices, shape):
    q, k, v = noise(3, 2, TOKENS, HEADS * SIZE)
    assert 0 < relative_error(*attend(q, k, v, HEADS, mask=noise(*shape))) < 0.025
    assert notices() == ""


@pytest.mark.parametrize(
    ("keys", "heads", "options", "told"),
    [
        (77, HEADS, {}, ""),
        (TOKENS, HEADS, {"low_precision_attention": False}, ""),
        (TOKENS, HEADS, {"attn_precision": torch.float32}, ""),
        (TOKENS, HEADS, {"mask": True}, "a mask"),
        (TOKENS, HEADS, {"window": 5}, "an argument"),
        (TOKENS, 16, {}, "a width of 16"),
    ],
)
def test_what_we_should_not_quantise_is_left_to_the_host(attend, notices, keys, heads, options, told):
    q, (k, v) = noise(1, TOKENS, HEADS * SIZE), noise(2, 1, keys, HEADS * SIZE)
    if "mask" in options:
        options = {"mask": noise(TOKENS, keys)}
    assert torch.equal(*attend(q, k, v, heads, **options))
    assert told in notices() if told else notices() == ""
