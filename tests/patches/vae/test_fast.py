"""`fast` runs in INT8 only where it has proved itself on the clip."""

import math
import re

import pytest
import torch

from harness import vaes as generated
from harness.measure import GPU

BACKEND = "thyme" if GPU else "reference"


def psnr(found, expected):
    return -10 * math.log10((found - expected).square().mean())


def reported_psnr(vaes, vae):
    return float(re.search(r"this clip: (\S+) dB", vaes.report(vae))[1])


@pytest.mark.parametrize("name", generated.NAMES)
def test_it_runs_in_int8_and_reports_the_psnr_that_the_clip_gets(vaes, name):
    vae = vaes.patched(name, precision="fast", backend=BACKEND)
    latent = vaes.latent(vae, 2, 3, 2)
    found = psnr(vae.decode(latent), vaes.stock(name).decode(latent))
    assert 40 <= found < 75
    assert reported_psnr(vaes, vae) == pytest.approx(found, abs=3)
    assert "In INT8" in vaes.report(vae)


@pytest.mark.parametrize("name", generated.NAMES)
def test_the_clip_runs_on_the_kernels_that_were_proved(host, vaes, monkeypatch, name):
    """`auto` chooses by a call's size, and the piece is smaller than the clip."""
    call, vae = host.module("patches.hosts.comfy.vae_call"), vaes.patched(name, precision="fast", backend=BACKEND)
    prove, proved = call.psnr_of_fast, set()

    def decided():
        journal = host.module("patches.hosts.comfy.vae").record_of(vae).runs["decode"].journal
        return {(operation, key) for operation, decisions in journal.decisions.items() for key in decisions}

    def watched(*args):
        psnr = prove(*args)
        proved.update(decided())
        return psnr

    monkeypatch.setattr(call, "psnr_of_fast", watched)
    monkeypatch.setattr(host.module("patches.vae.proof"), "_PIECE_PIXELS", 32)
    vae.decode(vaes.latent(vae, 2, 5, 4))
    assert "In INT8" in vaes.report(vae)
    assert decided() == proved


def test_the_steps_hold_for_pieces_that_they_have_not_seen(host, vaes, monkeypatch):
    monkeypatch.setattr(host.module("patches.vae.proof"), "_PIECE_PIXELS", 24)
    vae = vaes.patched("wan2.1", precision="fast", backend=BACKEND)
    latent = vaes.latent(vae, 2, 9, 4)
    latent[..., :3, :] = 0
    assert psnr(vae.decode(latent), vaes.stock("wan2.1").decode(latent)) >= 40
    assert "In INT8" in vaes.report(vae)


def test_h3s_mlp_gives_the_same_in_chunks(host, vaes, monkeypatch):
    vae = vaes.patched("h3", precision="fast", backend=BACKEND)
    latent = vaes.latent(vae, 2, 5, 4)
    whole = vae.decode(latent)
    monkeypatch.setattr(host.module("patches.models.h3.vae_blocks"), "_MLP_ROWS", 128)
    assert torch.equal(vae.decode(latent), whole)
    assert "In INT8" in vaes.report(vae)


def test_under_40_db_it_is_accurate_and_says_so(vaes, notices):
    weights = generated.state("wan2.1", small=True)
    weights["decoder.head.2.weight"] *= 12
    stock = generated.load("wan2.1", weights=weights)
    fast, accurate = (vaes.patched(stock, precision=each, backend=BACKEND) for each in ("fast", "accurate"))
    latent = vaes.latent(stock, 2)
    assert torch.equal(fast.decode(latent), accurate.decode(latent))
    assert reported_psnr(vaes, fast) < 40
    assert "under 40 dB" in notices()
    assert "under 40 dB" in vaes.report(fast)
    assert "In INT8" not in vaes.report(fast)


@pytest.mark.parametrize("name", ["wan2.1", "h3"])
def test_without_an_int8_kernel_it_is_accurate_and_says_so(vaes, name):
    fast, accurate = (vaes.patched(name, precision=each, backend="exact") for each in ("fast", "accurate"))
    latent = vaes.latent(fast, 1)
    assert torch.equal(fast.decode(latent), accurate.decode(latent))
    assert "no INT8 kernel" in vaes.report(fast)


def test_encoding_is_never_in_8_bits(vaes):
    fast, accurate = (vaes.patched("wan2.1", precision=each, backend=BACKEND) for each in ("fast", "accurate"))
    assert torch.equal(fast.encode(vaes.pixels(1)), accurate.encode(vaes.pixels(1)))
