"""Strips and passes give the whole frame's result, in the memory that was planned."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import vaes as generated
from harness.compare import relative_error
from harness.measure import MIB, weighed

every_wan = pytest.mark.parametrize("name", generated.NAMES[:2])


@pytest.fixture(scope="module")
def parts(host):
    """A coder's layers, and a context for them."""

    def of(network, method, dtype=torch.float32, backend="exact"):
        coder = host.module("patches.models.vae").coders_of(network)[method](network)
        context = host.module("patches.vae.context").VaeContext(
            host.module("patches.hosts.comfy.vae_call").HOST,
            torch.device("cpu"),
            dtype,
            backend,
            lambda: 1 << 40,
            1 << 32,
        )
        return coder, context

    return of


@settings(max_examples=12)
@given(name=st.sampled_from(generated.NAMES[:2]), method=st.sampled_from(["encode", "decode"]), data=st.data())
def test_any_passes_of_any_strips_give_the_hosts_result(host, vaes, parts, name, method, data):
    layer, strips, passes, parity = map(
        host.module, (*(f"patches.vae.{each}" for each in ("layer", "strips", "passes")), "patches.hosts.vae_parity")
    )
    coder, _ = parts(vaes.stock(name).first_stage_model, method)
    network, _ = parity.tiny_network(coder)
    coder, context = parts(network, method)
    frames, height = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 14))
    x = torch.randn(
        (1, 4, frames, height, 2) if method == "decode" else (1, 3, 4 * frames - 3, height * coder.stride, 16)
    )
    expected = getattr(network, method)(x)[0].movedim(0, 3)

    plan, shape = [], layer.Shape(*x.shape[2:], x.shape[1])
    cuts = data.draw(st.sets(st.integers(1, len(coder.layers) - 1), max_size=3))
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(coder.layers)]):
        chain = layer.Chain(coder.layers[start:stop], shape)
        shape = chain.shapes[-1]
        borders = {0, shape.height} | data.draw(st.sets(st.integers(0, shape.height), min_size=1, max_size=3))
        plan.append(strips.Pass(chain, [range(*ends) for ends in itertools.pairwise(sorted(borders))], 1, 0))
    found = torch.full_like(expected, torch.nan)
    passes.run(context, plan, x[0].movedim(0, 3), found, torch.clone, torch.clone)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@every_wan
@pytest.mark.parametrize("method", ["decode", "encode"])
def test_a_short_card_gets_strips_in_the_memory_that_it_has(vaes, free_memory, name, method):
    vae = vaes.patched(name)
    rows = 512 // vae.spacial_compression_decode()
    given = vaes.latent(vae, 2, rows, 2) if method == "decode" else vaes.pixels(5, 512, 32)
    getattr(vae, method)(given[:1, :32, :32] if method == "encode" else given[:, :, :1, :1])  # loads it
    whole, peak = weighed(lambda: getattr(vae, method)(given))
    assert "whole frames" in vaes.report(vae)
    free_memory(vae, int(0.6 * peak * MIB))
    found, lower = weighed(lambda: getattr(vae, method)(given))
    assert "strips" in vaes.report(vae)
    assert lower < 0.7 * peak
    assert relative_error(found, whole) < vaes.close


@pytest.mark.gpu
@every_wan
def test_ten_times_the_frames_take_no_more_vram(vaes, name):
    vae = vaes.patched(name)
    for method, short, long in (
        (vae.decode, vaes.latent(vae, 5, 24, 24), vaes.latent(vae, 50, 24, 24)),
        (vae.encode, vaes.pixels(17, 256, 256), vaes.pixels(173, 256, 256)),
    ):
        method(short)
        assert weighed(lambda: method(long))[1] < 1.1 * weighed(lambda: method(short))[1]  # noqa: B023


@pytest.mark.parametrize(
    ("name", "method", "shape", "ram_mib"),
    [
        ("wan2.1", "decode", (1, 16, 21, 60, 104), 128),
        ("wan2.1", "encode", (1, 3, 81, 720, 1280), 1024),
        ("wan2.2", "decode", (1, 48, 31, 44, 80), 512),
    ],
)
def test_a_real_clips_plan_fits_its_room_and_half_of_it_too(host, vaes, parts, name, method, shape, ram_mib):
    coder, context = parts(generated.network(name, small=False), method, torch.bfloat16)
    room, strips = coder.memory(None, shape, torch.bfloat16), host.module("patches.vae.strips")
    assert room < 0.4 * getattr(vaes.stock(name), f"memory_used_{method}")(shape, torch.bfloat16)
    whole = host.module("patches.vae.layer").Shape(*shape[2:], shape[1])
    plans = [strips.plan(context, coder.layers, whole, each) for each in (room, room * 0.55)]
    assert max(each.peak for each in plans[0]) <= room
    assert max(each.peak for each in plans[1]) <= room * 0.55
    assert sum(each.work for each in plans[1]) < 1.4 * sum(each.work for each in plans[0])
    waiting = [math.prod(each.chain.shapes[0]) * torch.bfloat16.itemsize for plan in plans for each in plan[1:]]
    assert max(waiting) < ram_mib * MIB, "the clip waits in RAM where it is small"


@every_wan
def test_the_host_is_told_the_lower_need(vaes, monkeypatch, name):
    import comfy.model_management

    asked, load = [], comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management,
        "load_models_gpu",
        lambda models, **options: asked.append(options["memory_required"]) or load(models, **options),
    )
    vae, large = vaes.patched(name), (1, 16, 21, 90, 160)
    assert (
        vae.memory_used_decode(large, torch.bfloat16) < vaes.stock(name).memory_used_decode(large, torch.bfloat16) / 3
    )
    latent = vaes.latent(vae, 1, 1, 1)
    vae.decode(latent)
    assert asked == [vae.memory_used_decode(latent.shape, vae.vae_dtype)]


def test_running_out_of_memory_begins_again_before_any_tiles(host, vaes, notices, monkeypatch):
    vae, passes, rooms = vaes.patched("wan2.1"), host.module("patches.vae.passes"), []
    latent, run = vaes.latent(vae, 2), passes.run
    expected = vae.decode(latent)

    def failing_once(context, *args):
        rooms.append(context.free_bytes())
        if len(rooms) == 1:
            raise torch.OutOfMemoryError
        run(context, *args)

    monkeypatch.setattr(passes, "run", failing_once)
    assert relative_error(vae.decode(latent), expected) < vaes.close
    assert rooms[1] <= vae.memory_used_decode(latent.shape, vae.vae_dtype) / 2
    assert "ran out of memory" in notices()
