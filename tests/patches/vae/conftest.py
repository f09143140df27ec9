"""Narrow VAEs of ComfyUI's own classes. On a GPU they run in its 16-bit type, and else in float32."""

import functools

import pytest
import torch

from harness import vaes as generated
from harness.measure import GPU


class Vaes:
    close = 0.03 if GPU else 1e-4  # the relative error within which two results are the same

    def __init__(self, host):
        self.host = host
        self.stock = functools.cache(generated.load)

    def patched(self, vae, **inputs):
        vae = self.stock(vae) if isinstance(vae, str) else vae
        return self.host.nodes.NODE_CLASS_MAPPINGS["ThymeVaePatch"].execute(vae, **inputs)[0]

    def latent(self, vae, frames=3, height=3, width=2, batch=1):
        shape = batch, vae.latent_channels, frames, height, width
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def pixels(self, frames=5, height=32, width=48):
        return torch.rand(frames, height, width, 3, generator=torch.Generator().manual_seed(0))

    def report(self, vae):
        return self.host.module("patches.report.vae").vae_report(
            self.host.module("patches.hosts.comfy.vae").record_of(vae)
        )


@pytest.fixture(scope="session")
def vaes(host):
    return Vaes(host)


@pytest.fixture(autouse=True)
def as_in_a_workflow():
    with torch.inference_mode():
        yield


@pytest.fixture
def free_memory(monkeypatch):
    """Sets what a VAE's card has free."""
    return lambda vae, size: monkeypatch.setattr(vae.patcher, "get_free_memory", lambda device: size)
