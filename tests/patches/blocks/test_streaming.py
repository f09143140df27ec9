"""The streamed block against the host's own, and its chunks against each other."""

import types

import pytest
import torch

from harness import models
from harness.compare import relative_error
from harness.measure import GPU, metered

SUBLAYERS = {"wan": ("self_attn", "ffn"), "h3": ("attn", "mlp")}
ATTENTION_ERROR, MLP_ERROR, UPDATE_ERROR = 0.05, 0.025, 0.03
MIB = 1 << 20


def attention_error(thyme, family, **inputs):
    path = f"blocks.1.{SUBLAYERS[family][0]}"
    args, kwargs, expected = thyme.first_call(thyme.model(family), path)
    return relative_error(thyme.replay(thyme.both(thyme.model(family), **inputs), path, args, kwargs), expected)


@pytest.mark.parametrize("family", SUBLAYERS)
def test_the_attention_sublayer_is_close_to_the_hosts(thyme, chunk_rows, family):
    chunk_rows(128)
    fast, accurate = (attention_error(thyme, family, precision=precision) for precision in ("fast", "accurate"))
    assert 0 < accurate <= fast < ATTENTION_ERROR


@pytest.mark.parametrize("family", SUBLAYERS)
def test_that_bound_catches_attention_scaled_by_087(host, thyme, monkeypatch, family):
    for kind in host.module("kernels.attention.prepared").PreparedKV.__subclasses__():
        monkeypatch.setattr(kind, "attend", lambda *args, attend=kind.attend: attend(*args) * 0.87)
    assert attention_error(thyme, family) > 2 * ATTENTION_ERROR


@pytest.mark.parametrize("family", SUBLAYERS)
def test_the_mlp_sublayer_is_close_to_the_hosts(thyme, chunk_rows, family):
    chunk_rows(128)
    path = f"blocks.1.{SUBLAYERS[family][1]}"
    args, kwargs, expected = thyme.first_call(thyme.model(family), path)
    assert 0 < relative_error(thyme.replay(thyme.both(thyme.model(family)), path, args, kwargs), expected) < MLP_ERROR


@pytest.mark.parametrize("family", ["wan", "wan_i2v", "h3"])
def test_a_blocks_update_is_close_to_the_hosts(thyme, chunk_rows, family):
    chunk_rows(128)
    args, kwargs, expected = thyme.first_call(thyme.model(family), "blocks.1")
    result = thyme.replay(thyme.both(thyme.model(family)), "blocks.1", args, kwargs)
    assert 0 < relative_error(result.float() - args[0], expected.float() - args[0]) < UPDATE_ERROR


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_chunk_sizes_never_change_the_result(thyme, chunk_rows, family):
    model = thyme.both(thyme.model(family))
    size = {"wan": (176, 144, 33), "h3": (320, 320, 22)}[family]  # about 800 tokens
    whole = thyme.sample(model, size=size)
    assert torch.equal(thyme.sample(thyme.attention(model, memory="lowest"), size=size), whole)
    for rows in (128, 256, 384):
        chunk_rows(rows)
        assert torch.equal(thyme.sample(model, size=size), whole)


def test_batch_1_then_2_then_a_new_resolution(host, thyme, chunk_rows, monkeypatch):
    chunk_rows(128)
    monkeypatch.setattr(host.module("patches.blocks.cross_attention"), "CROSS_ROWS", 128)
    model = thyme.model("wan_i2v")
    patched = thyme.both(model)
    for options in ({}, {"batch": 2, "cfg": 1.5}, {"size": (80, 48, 9)}):
        assert relative_error(thyme.sample(patched, **options), thyme.sample(model, **options)) < 0.02


def test_a_start_image_modulates_each_frame_on_its_own(host, thyme, chunk_rows, ran, monkeypatch):
    chunk_rows(128)
    monkeypatch.setattr(host.module("patches.models.wan.outer"), "OUTER_ROWS", 200)
    model = thyme.model("wan_5b")
    latent = host.empty_latent(model, thyme.sizes["wan_5b"], batch=2)
    latent["noise_mask"] = torch.ones(1, 1, *latent["samples"].shape[2:])
    latent["noise_mask"][:, :, 0] = 0
    _, kwargs, _ = thyme.first_call(model, "blocks.0", latent=latent)
    assert not torch.equal(kwargs["e"][:, 0], kwargs["e"][:, 1])
    stock = thyme.sample(model, latent=latent)
    assert relative_error(thyme.sample(thyme.both(model), latent=latent), stock) < 0.015
    assert ran == {"block": 2}


@pytest.mark.parametrize(("frames", "tokens"), [(2, 10), (3, 10), (4, 9), (7, 7), (5, 64), (1, 3)])
def test_tokens_fall_in_the_frames_that_the_host_gives_them(host, frames, tokens):
    from comfy.ldm.wan.model import repeat_e

    expected = repeat_e(torch.arange(frames).view(1, -1, 1), torch.empty(1, tokens, 1)).flatten().tolist()
    index = host.module("patches.blocks.sublayer").row_of_each_token(frames, tokens, torch.device("cpu"))
    assert ([0] if index is None else index.tolist()) == expected


@pytest.mark.parametrize(
    "backend", ["exact", "reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("kitchen", "sage"))]
)
@pytest.mark.parametrize("keep_exact", ["", "blocks.1"])
@pytest.mark.parametrize("family", SUBLAYERS)
def test_groups_of_heads_give_the_hosts_block(host, thyme, monkeypatch, chunk_rows, ran, family, keep_exact, backend):
    chunk_rows(128)
    monkeypatch.setattr(host.module("kernels.attention.reference").ReferenceAttention, "streams_tokens", False)
    monkeypatch.setitem(host.module("patches.blocks.chunks")._WORKSPACES, "balanced", (0, 1))  # one head at a time
    args, kwargs, expected = thyme.first_call(thyme.model(family), "blocks.1")
    try:
        model = thyme.both(thyme.model(family), backend, keep_exact)
    except host.module("kernels").BackendUnavailableError as error:
        pytest.skip(str(error))
    result = thyme.replay(model, "blocks.1", args, kwargs)
    assert ran == {"block": 3}
    unquantized = keep_exact and backend == "exact" and expected.dtype == torch.float32
    assert relative_error(result.float() - args[0], expected.float() - args[0]) < (
        1e-5 if unquantized else UPDATE_ERROR
    )


@pytest.mark.parametrize(("family", "size"), [("wan", (256, 256, 61)), ("h3", (768, 768, 22))])
def test_the_embedding_and_the_head_run_in_chunks(host, thyme, monkeypatch, family, size):
    for module in (f"models.{family}.outer", "blocks.chunks"):
        monkeypatch.setattr(host.module(f"patches.{module}"), "OUTER_ROWS", 256)
    make = {"wan": lambda: models.wan(1024, 256, 1), "h3": lambda: models.h3(1024, 2, 256, 1)}[family]
    model = host.load(f"wide-{family}", make())
    model.add_object_patch("diffusion_model.blocks.0.forward", lambda x, *_, **__: x)
    (stock, stock_forwards), (patched, forwards) = metered(model), metered(thyme.both(model))
    options = {"size": size, "steps": 2 if GPU else 1}  # on a GPU the first step also makes workspaces
    assert relative_error(thyme.sample(patched, **options), thyme.sample(stock, **options)) < (2e-3 if GPU else 1e-5)
    assert forwards[-1].peak_mib < 0.7 * stock_forwards[-1].peak_mib


@pytest.mark.parametrize("narrows", [False, True])
@pytest.mark.parametrize("patch", [(1, 2, 2), (2, 3, 1)])
def test_the_embedding_is_the_convolution_with_channels_last(host, monkeypatch, patch, narrows):
    monkeypatch.setattr(host.module("patches.blocks.chunks"), "OUTER_ROWS", 7)
    conv, latent = torch.nn.Conv3d(5, 12, patch, patch), torch.randn(2, 5, 5, 7, 6)
    kind = host.module("patches.models.wan.outer").EmbeddingForward
    embedding = kind(conv, types.SimpleNamespace(config=types.SimpleNamespace(dtype=torch.float64)))
    embedding.narrows = narrows
    with torch.no_grad():
        out = embedding.forward(latent, conv.weight, conv.bias)
        assert relative_error(out, conv(latent)) < 1e-6
    assert out.dtype == (torch.float64 if narrows else latent.dtype)
    assert out.flatten(2).transpose(1, 2).is_contiguous()
    assert embedding.why_unfit() is None
    assert kind(torch.nn.Conv3d(5, 12, patch, padding=1), None).why_unfit()


def test_h3_lets_go_of_its_embedding_before_the_blocks(host, thyme):
    def size_in_first_block(executor, *args, **kwargs):
        network = executor.class_obj.diffusion_model
        embedding = network.video_patch_proj.forward.choices[0].replacement

        def look(*_):
            held.append(kept[0].numel())

        with (
            network.audio_patch_proj.register_forward_pre_hook(lambda *_: kept.append(embedding.result())),
            network.audio_patch_proj.register_forward_hook(look),
            network.blocks[0].register_forward_pre_hook(look),
        ):
            return executor(*args, **kwargs)

    kept, held = [], []
    thyme.sample(thyme.wrapped(thyme.both(thyme.model("h3")), size_in_first_block))
    assert held[0] > 0 == held[1]


def test_wan_updates_one_residual_in_place(thyme, host, monkeypatch):
    block, addresses = host.module("patches.models.wan").BlockForward, []

    def forward(self, x, forward=block.forward, **kwargs):
        out = forward(self, x, **kwargs)
        addresses.append((x.data_ptr(), out.data_ptr()))
        return out

    monkeypatch.setattr(block, "forward", forward)
    thyme.sample(thyme.both(thyme.model("wan")))
    assert len({*addresses[-2], *addresses[-1]}) == 1


def test_the_host_is_told_of_the_lower_memory_need(thyme, memory_need):
    model = thyme.model("wan")
    stock = memory_need(model)
    assert memory_need(thyme.both(model)) < stock / 2
    assert memory_need(model) == stock
