"""The patched VAE gives what ComfyUI's gives."""

import pytest
import torch

from harness import vaes as generated
from harness.compare import relative_error

every_vae = pytest.mark.parametrize("name", generated.NAMES)


def assert_same(vaes, name, entry, *args, **kwargs):
    patched = vaes.patched(name)
    found, expected = (getattr(each, entry)(*args, **kwargs) for each in (patched, vaes.stock(name)))
    assert (found.shape, found.dtype, found.device) == (expected.shape, expected.dtype, expected.device)
    assert relative_error(found, expected) < vaes.close
    assert "by Thyme" in vaes.report(patched)
    return found


@every_vae
@pytest.mark.parametrize(("frames", "height", "width", "batch"), [(1, 5, 7, 1), (2, 3, 2, 2), (8, 1, 2, 1)])
def test_decoding(vaes, name, frames, height, width, batch):
    latent = vaes.latent(vaes.stock(name), frames, height, width, batch)
    before = latent.clone()
    assert_same(vaes, name, "decode", latent)
    assert torch.equal(latent, before)


@every_vae
@pytest.mark.parametrize(("frames", "height", "width"), [(1, 83, 70), (3, 32, 32), (5, 32, 48), (19, 32, 32)])
def test_encoding(vaes, name, frames, height, width):
    pixels = vaes.pixels(frames, height, width)
    assert_same(vaes, name, "encode", pixels)
    assert torch.equal(pixels, vaes.pixels(frames, height, width))


@every_vae
def test_encoding_a_batch_of_clips(vaes, name):
    clips = vaes.pixels(2 * 16, 32, 32).view(2, 16, 32, 32, 3)  # the host crops a batch's frames as it does its sides
    assert len(assert_same(vaes, name, "encode", clips)) == 2


@every_vae
def test_the_tiled_nodes_keep_their_tiles(vaes, name):
    stride = vaes.stock(name).spacial_compression_decode()
    latent = vaes.latent(vaes.stock(name), 2, 4, 2)
    assert_same(vaes, name, "decode_tiled", latent, tile_x=3, tile_y=3, overlap=1, tile_t=4, overlap_t=1)
    pixels = vaes.pixels(5, 4 * stride, 2 * stride)
    assert_same(vaes, name, "encode_tiled", pixels, tile_x=3 * stride, tile_y=3 * stride, overlap=stride)


def test_the_image_to_video_node(vaes):
    from comfy_extras.nodes_wan import WanImageToVideo

    def conditioned(vae):
        prompt = [[torch.zeros(1, 1, 8), {}]]
        return WanImageToVideo.execute(prompt, prompt, vae, 32, 32, 9, 1, vaes.pixels(1))[0][0][1][
            "concat_latent_image"
        ]

    patched = vaes.patched("wan2.1")
    assert relative_error(conditioned(patched), conditioned(vaes.stock("wan2.1"))) < vaes.close
    assert "by Thyme" in vaes.report(patched)


@pytest.mark.gpu
@every_vae
def test_in_16_bits_it_is_no_further_from_float32_than_the_hosts(vaes, name):
    narrow, exact = (vaes.stock(name, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    for method, given in (("decode", vaes.latent(exact, 3, 12, 9)), ("encode", vaes.pixels(9, 96, 80))):
        expected = getattr(exact, method)(given)
        ours, hosts = (
            relative_error(getattr(each, method)(given), expected) for each in (vaes.patched(narrow), narrow)
        )
        assert 0 < ours <= 1.2 * hosts


def test_h3s_decoder_from_an_int8_file(vaes):
    if not generated.loads_int8():
        pytest.skip("this ComfyUI loads no INT8 VAE")
    stock = generated.load("h3", weights=generated.with_int8_decoder(generated.state("h3", small=True)))
    patched, latent = vaes.patched(stock, backend="reference"), vaes.latent(stock, 2, 5, 4)
    assert relative_error(patched.decode(latent), stock.decode(latent)) < 0.01
    assert "In INT8: 8 of 8 linears" in vaes.report(patched)
