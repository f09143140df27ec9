"""Checks, before each run, that our forwards still compute what this version of the host's compute.

It runs both on a tiny block of the host's own classes. Nothing is quantised, so a small difference shows.
"""

import logging
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
from comfy.ldm.modules.attention import attention_basic
from torch import Tensor, nn

from .family import Family, Noise
from .override import SLOT
from .replacement import Replacement
from .run import Run
from .settings import Module

TOLERANCE = 0.04  # BF16's rounding alone gives about 0.01


def seeded_noise(device: torch.device, dtype: torch.dtype) -> Noise:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def mismatched_forwards(
    family: Family, network: Module, block: Module, run: Run, device: torch.device
) -> set[type[Replacement]] | None:
    """The kinds of forward that differ from the host's, or None if they cannot be compared."""
    noise = seeded_noise(device, run.dtype)
    try:
        operations = comfy.ops.mixed_precision_ops({}, run.dtype)
        specimen, arguments = family.specimen(block, noise, operations=operations, device=device, dtype=run.dtype)
        _fill(specimen, noise)
        # Both sides use the plainest attention: the host's usual one may be inexact, and cuDNN is slow to start.
        exact = replace(run, attention_backend="exact", host_attention=attention_basic)
        arguments["transformer_options"] = {SLOT: lambda _, *args, **kwargs: attention_basic(*args, **kwargs)}
        forwards = family.block_forwards(network, specimen, exact)
        calls = _host_calls(specimen, arguments, [forward.module for forward in forwards])
        return {type(forward) for forward in forwards if not _agrees(forward, *calls[forward.module])}
    except (TypeError, AttributeError, KeyError, ValueError, RuntimeError):
        logging.getLogger("thyme").debug("Thyme cannot compare its block with ComfyUI's", exc_info=True)
        return None


def _fill(specimen: Module, noise: Noise) -> None:
    for module in specimen.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = noise(*parameter.shape) / 2 + (name == "weight")
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        if hasattr(module, "in_features"):
            weight = noise(module.out_features, module.in_features) * module.in_features**-0.5
            module.weight = nn.Parameter(weight, requires_grad=False)


def _host_calls(specimen: Module, arguments: dict[str, Any], modules: list[Module]) -> dict[Module, Any]:
    """Each module's positional arguments, keyword arguments and result, as the host's block runs."""
    calls = {}

    def before(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[module] = [(args[0].clone(), *args[1:]), kwargs]

    for module in modules:
        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(lambda module, _, result: calls[module].append(result.clone()))
    specimen(arguments.pop("x"), **arguments)
    return calls


def _agrees(forward: Replacement, args: tuple[Any, ...], kwargs: dict[str, Any], expected: Tensor) -> bool:
    x, *rest = args
    kwargs = {name: value for name, value in kwargs.items() if name != "transformer_options"}
    found, expected, x = (each.cpu().float() for each in (forward(x.clone(), *rest, **kwargs), expected, x))
    # A block passes its input on, which would hide an error in what it adds.
    return bool((found - expected).norm() <= TOLERANCE * torch.minimum(expected.norm(), (expected - x).norm()))
