"""Checks, before each run, that our forwards still compute what this version of the host's compute.

It runs both on tiny blocks of the host's own classes. Nothing is quantised, so a small difference shows. It
runs on the CPU, since a card takes a tenth of a second to load the kernels that only this would use.
"""

import inspect
import logging
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
from comfy.ldm.modules.attention import attention_basic
from torch import Tensor, nn

from ..blocks.context import BlockContext, Config, torch_attention
from ..models.family import Family, Noise
from ..models.replacement import BLOCK, Replacement
from ..settings import Module
from .foreign import Inspector

_TOLERANCE = 0.01  # leaves room for a host that rounds something to 16 bits
_FACTORY = {"operations": comfy.ops.mixed_precision_ops({}, torch.float32), "device": "cpu", "dtype": torch.float32}
# The host's usual attention may be inexact, or need a card.
_EXACT = {"optimized_attention_override": lambda _, *args, **kwargs: attention_basic(*args, **kwargs)}


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def passing_forwards(family: Family, network: Module, config: Config, inspector: Inspector) -> set[type] | None:
    """The kinds of forward that agree with the host's. None where it has changed so much that none can be compared."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    settings = replace(config.settings, attention_backend="exact")
    context = BlockContext(replace(config, settings=settings, dtype=torch.float32, exact_attention=torch_attention))
    try:
        calls = family.tiny_outer_forwards(network, noise, context)
        for block, arguments in family.tiny_blocks(network, noise, **_FACTORY):
            forwards = family.block_forwards(network, with_random_weights(block, noise), context)
            calls += [(each, arguments | {"transformer_options": _EXACT}) for each in forwards if each.reimplements]
        failed = {type(each) for each, call in calls if not _agrees(each, call, inspector)}
        return {type(each) for each, _ in calls} - failed
    except (TypeError, AttributeError, KeyError, ValueError, RuntimeError):
        logging.getLogger("thyme").debug("Thyme cannot compare its forward with the host's", exc_info=True)
        return None


def with_random_weights(tiny: Module, noise: Noise) -> Module:
    for module in tiny.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = noise(*parameter.shape) / 2 + (name == "weight")
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        if hasattr(module, "in_features"):
            weight = noise(module.out_features, module.in_features) * module.in_features**-0.5
            module.weight = nn.Parameter(weight, requires_grad=False)
    return tiny


def _agrees(forward: Replacement, arguments: dict[str, Any], inspector: Inspector) -> bool:
    """`arguments` are the block's, of which each part takes its own."""
    if inspector.watch(forward.module, forward.method, forward.bypassed())():
        return False  # another pack's code is not run, as it may count its calls
    x, taken = arguments["x"], inspect.signature(forward.hosts_method).parameters
    x = x[0] if isinstance(x, tuple) and forward.level != BLOCK else x
    call = {name: value for name, value in arguments.items() if name in taken and name != "x"}
    found, expected = (_as_tuple(run(_copy(x), **call)) for run in (forward.forward, forward.host))
    inputs = [each for each in (*_as_tuple(x), *call.values()) if isinstance(each, Tensor)]
    return all(_is_close(*pair, inputs) for pair in zip(found, expected, strict=False) if pair[0] is not None)


def _is_close(found: Tensor, expected: Tensor, inputs: list[Tensor]) -> bool:
    # A block passes on its input, which would hide an error in what it adds.
    sizes = [expected.norm(), *((expected - each).norm() for each in inputs if each.shape == expected.shape)]
    return bool((found - expected).norm() <= _TOLERANCE * min(sizes))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _copy(x: Any) -> Any:
    return tuple(map(_copy, x)) if isinstance(x, tuple) else x.clone()
