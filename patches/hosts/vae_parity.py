"""Checks that our encoder or decoder still computes what this version of the host's does, on a tiny one, on the CPU."""

import logging
from types import FunctionType, MethodType

import torch
from comfy.ldm.modules.attention import attention_basic
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from torch import Tensor, nn

from ...kernels.notices import Journal
from ..blocks.host import Host
from ..settings import Module
from ..vae.coder import Coder, UnknownLayerError
from ..vae.context import VaeContext

_TOLERANCE = 0.002
_ATTENTION = "optimized_attention"


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def agrees(coder: Coder, host: Host) -> bool:
    context = VaeContext(host, torch.device("cpu"), torch.float32, "exact", lambda: 1 << 40, 0)
    try:
        network, x = tiny_network(coder)
        with Journal(quiet=True).open():
            found = getattr(type(coder)(network).stand_in(context, lambda _: None), coder.method)(x)
        expected = getattr(network, coder.method)(x)
        return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())
    except (TypeError, AttributeError, KeyError, IndexError, ValueError, RuntimeError, UnknownLayerError):
        logging.getLogger("thyme").debug("Thyme cannot compare its VAE with the host's", exc_info=True)
        return False


def tiny_network(coder: Coder) -> tuple[Module, Tensor]:
    """And an input."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("meta"):
        network, shape = coder.tiny()
    for module in network.eval().modules():
        _randomise(module, generator)
        _make_attention_exact(module)
    return network, torch.randn(tuple(shape), generator=generator)


def _randomise(module: Module, generator: torch.Generator) -> None:
    shapes = {name: each.shape for name, each in module.named_parameters(recurse=False)}
    if hasattr(module, "in_features"):  # under dynamic VRAM, a linear has no weights until they are loaded
        shapes = {
            "weight": torch.Size([module.out_features, module.in_features]),
            "bias": torch.Size([module.out_features]),
        }
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        is_matrix = name == "weight" and len(shape) > 1
        values = values * shape[1:].numel() ** -0.5 if is_matrix else values / 4 + (name != "bias")
        setattr(module, name, nn.Parameter(values, requires_grad=False))
    for name, buffer in list(module.named_buffers(recurse=False)):
        # Constants, such as a norm's weight of ones, which the meta device has lost.
        setattr(module, name, torch.full(buffer.shape, 1.0 if "norm" in name else 0.3))


def _make_attention_exact(module: Module) -> None:
    """The host's usual attention may be inexact, or need a card. Only this module's methods are given another."""
    if _ATTENTION in vars(module):
        setattr(module, _ATTENTION, pytorch_attention)
    for name, method in vars(type(module)).items():
        if isinstance(method, FunctionType) and _ATTENTION in method.__code__.co_names:
            scope = method.__globals__ | {_ATTENTION: attention_basic}
            exact = FunctionType(method.__code__, scope, name, method.__defaults__, method.__closure__)
            setattr(module, name, MethodType(exact, module))
