"""Checks, before each run, that our forwards still compute what this version of the host's compute.

It runs both on a tiny block of the host's own classes. Nothing is quantised, so a small difference shows. It
runs on the CPU, since a card takes a tenth of a second to load the kernels that only this would use.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import comfy.ops
import torch
from comfy.ldm.modules.attention import attention_basic
from torch import Tensor, nn

from ..blocks.context import BlockContext
from ..models.family import Family, Noise
from ..replacement import Replacement
from ..settings import Module
from .comfy.override import SLOT

_TOLERANCE = 0.01  # leaves room for a host that rounds something to 16 bits

T = TypeVar("T")


@torch.no_grad()
def attempt(comparison: Callable[[Noise], T]) -> T | None:
    """None where the host has changed so much that nothing can be compared."""
    generator = torch.Generator().manual_seed(0)
    try:
        return comparison(lambda *shape: torch.randn(shape, generator=generator))
    except (TypeError, AttributeError, KeyError, ValueError, RuntimeError):
        logging.getLogger("thyme").debug("Thyme cannot compare its forward with the host's", exc_info=True)
        return None


def unquantized(run: BlockContext, attention: Callable[..., Tensor]) -> BlockContext:
    return replace(run, dtype=torch.float32, attention_backend="exact", host_attention=attention)


def is_close(found: Tensor, expected: Tensor, x: Tensor) -> bool:
    """A block passes on its input, `x`, which would hide an error in what it adds."""
    return bool((found - expected).norm() <= _TOLERANCE * torch.minimum(expected.norm(), (expected - x).norm()))


def mismatched_forwards(
    family: Family, network: Module, block: Module, run: BlockContext
) -> set[type[Replacement]] | None:
    """The kinds of forward that differ from the host's, or None if they cannot be compared."""

    def compare(noise: Noise) -> set[type[Replacement]]:
        operations = comfy.ops.mixed_precision_ops({}, torch.float32)
        specimen, arguments = family.specimen(block, noise, operations=operations, device="cpu", dtype=torch.float32)
        _fill(specimen, noise)
        # The host's usual attention may be inexact, or need a card.
        arguments["transformer_options"] = {SLOT: lambda _, *args, **kwargs: attention_basic(*args, **kwargs)}
        forwards = family.block_forwards(network, specimen, unquantized(run, attention_basic))
        calls = _host_calls(specimen, arguments, [forward.module for forward in forwards])
        return {type(forward) for forward in forwards if not _agrees(forward, *calls[forward.module])}

    return attempt(compare)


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
    return is_close(forward(x.clone(), *rest, **kwargs), expected, x)
