"""The node among others: the loader's VAE, other packs, a changed host, Cancel and the report."""

import copy
import functools

import pytest
import torch

from harness import vaes as generated
from harness.compare import relative_error


@pytest.fixture
def stock(vaes):
    """Of its own, so that a test may patch it."""
    return generated.load("wan2.1")


def state_of(vae):
    return [type(vae), dict(vars(vae)), *((type(part), set(vars(part))) for part in vae.first_stage_model.modules())]


@pytest.mark.parametrize("name", ["wan2.1", "h3"])
def test_the_loaders_vae_is_never_changed(vaes, name):
    vae = vaes.stock(name)
    latent, pixels = vaes.latent(vae, 2), vaes.pixels(5)  # so that dynamic VRAM has made its notes on every layer
    before, state = (vae.decode(latent), vae.encode(pixels)), state_of(vae)
    patched = vaes.patched(vae, precision="fast", backend="reference")
    patched.decode(latent), patched.encode(pixels)
    assert state_of(vae) == state
    assert all(map(torch.equal, before, (vae.decode(latent), vae.encode(pixels))))


def test_twice_is_the_same_as_once_and_a_copy_is_patched_too(vaes):
    once = vaes.patched("wan2.1")
    twice, latent = copy.copy(vaes.patched(vaes.patched("wan2.1", precision="fast"))), vaes.latent(once, 1)
    assert type(twice) is type(once)
    assert torch.equal(twice.decode(latent), once.decode(latent))
    assert "precision accurate" in vaes.report(twice)
    assert "by Thyme" in vaes.report(twice)


def test_another_vae_passes_through_with_a_notice(vaes, notices):
    import comfy.sd

    for other in (comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}), comfy.sd.VAE(sd={})):
        assert vaes.patched(other) is other
        assert "passes through" in vaes.report(other)
    assert "passes through" in notices()


def test_a_bad_choice_is_named(vaes):
    with pytest.raises(ValueError, match="precision must be one of"):
        vaes.patched("wan2.1", precision="fastest")


def doubling(original):
    return functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))


def hook(vae, monkeypatch):
    vae.first_stage_model.decoder.middle[0].residual[2].register_forward_hook(lambda module, args, out: -out)


def forward(vae, monkeypatch):
    block = vae.first_stage_model.decoder.upsamples[1]
    block.forward = lambda x, *args: x


def class_patch(vae, monkeypatch):
    kind = type(vae.first_stage_model.decoder.head[0])
    monkeypatch.setattr(kind, "forward", doubling(kind.forward))


def networks_decode(vae, monkeypatch):
    vae.first_stage_model.decode = doubling(vae.first_stage_model.decode)


def seamless(vae, monkeypatch):
    vae.first_stage_model.decoder.upsamples[3].resample[1].padding_mode = "circular"


def another_layer(vae, monkeypatch):
    vae.first_stage_model.decoder.head[1] = torch.nn.Tanh()


def output_range(vae, monkeypatch):
    vae.process_output = lambda images: images.sub_(images.mean())


@pytest.mark.parametrize("patch", [hook, forward, class_patch, networks_decode, seamless, another_layer, output_range])
def test_another_packs_patch_keeps_its_effect(vaes, stock, monkeypatch, patch):
    patched, latent = vaes.patched(stock), vaes.latent(stock, 2, 2, 2)
    plain = patched.decode(latent)
    patch(stock, monkeypatch)
    patched.process_output = stock.process_output
    expected = stock.decode(latent)
    assert relative_error(plain, expected) > 2 * vaes.close
    assert relative_error(patched.decode(latent), expected) < vaes.close
    assert ("ComfyUI's own code does the decoding" in vaes.report(patched)) == (patch is not output_range)


def test_a_host_that_computes_something_else_is_found_out(vaes, stock, monkeypatch):
    kind = type(stock.first_stage_model.decoder.head[0])
    changed = type(kind.forward)(
        doubled_norm.__code__.replace(co_filename=kind.forward.__code__.co_filename), kind.forward.__globals__
    )
    monkeypatch.setattr(kind, "forward", changed)
    patched, latent = vaes.patched(stock), vaes.latent(stock, 1)
    assert torch.equal(patched.decode(latent), stock.decode(latent))
    assert "computes something else" in vaes.report(patched)


def doubled_norm(self, x):
    return torch.nn.functional.normalize(x) * self.scale * self.gamma.to(x) * 1.05


def test_an_unknown_argument_goes_to_the_hosts_code(vaes):
    patched = vaes.patched("wan2.1")
    with pytest.raises(TypeError, match=r"WanVAE\.decode.*novelty"):
        patched.decode(vaes.latent(patched, 1), vae_options={"novelty": 1})
    assert "Thyme does not know" in vaes.report(patched)


@pytest.mark.parametrize("name", ["wan2.1", "h3"])
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_it_shows_progress_and_can_be_cancelled(vaes, monkeypatch, name, method):
    import comfy.model_management
    import comfy.utils

    patched, shares = vaes.patched(name), []
    given = vaes.latent(patched, 2, 5, 1) if method == "decode" else vaes.pixels(9 if name == "wan2.1" else 1, 80, 32)
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: shares.append(done / total))
    expected = getattr(patched, method)(given)
    assert shares[0] < shares[-1] == 1
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: comfy.model_management.interrupt_current_processing()
    )
    if name == "h3" and method == "decode":
        given = torch.cat([given] * 6, 2)  # so that a batch of tiles is yet to come
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        getattr(patched, method)(given)
    assert "Stopped before its end" in vaes.report(patched)
    monkeypatch.undo()
    assert torch.equal(getattr(patched, method)(given[:, :, :2] if method == "decode" else given), expected)


def test_the_report_takes_the_vae(host, vaes, thyme):
    report, patched = host.nodes.NODE_CLASS_MAPPINGS["ThymeReport"], vaes.patched("wan2.1")

    def text(**inputs):
        return report.execute(thyme.model("wan"), **inputs)[1]

    assert "VAE" not in text()
    assert "has not passed through Thyme VAE" in text(vae=vaes.stock("wan2.1"))
    assert "None yet. Connect the decoded images" in text(vae=patched)
    patched.decode(vaes.latent(patched, 1))
    assert "Wan 2.1, " in text(vae=patched)
    assert "by Thyme, in whole frames" in text(vae=patched)
