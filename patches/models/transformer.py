"""Finds the repeated blocks of any transformer, and the linears in them that gain from INT8."""

import re
from collections.abc import Iterator

from torch import nn

from ...kernels.linear.operands import GROUP
from ..settings import Module

_LISTS = (nn.ModuleList, nn.ModuleDict)
# These read the timestep, a single row, so INT8 would gain nothing, and its error would reach every token.
_MODULATION = re.compile(r"mod(?!ule|el)|ada(?!pter)|norm|emb|scale_shift|film", re.IGNORECASE)


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def module_names(network: Module) -> dict[Module, str]:
    """As the checkpoint has them, whether or not a part is compiled."""
    return {part: name.replace("._orig_mod", "") for name, part in uncompiled(network).named_modules()}


def linear_names(network: Module) -> list[str]:
    return [name for part, name in module_names(network).items() if is_linear(part)]


def is_linear(module: Module) -> bool:
    """Some of the host's linears are no subclass of PyTorch's."""
    return hasattr(module, "in_features") and hasattr(module, "out_features") and hasattr(module, "bias")


def repeated_blocks(network: Module) -> list[Module]:
    """Those of the kind of module that holds the most weights in blocks. So a text adapter's own are left out."""
    by_owner: dict[type, list[Module]] = {}
    for owner, block in _listed(uncompiled(network), uncompiled(network)):
        by_owner.setdefault(type(owner), []).append(block)
    return max(by_owner.values(), key=lambda blocks: sum(map(_weights, blocks)), default=[])


def large_linears(block: Module) -> list[Module]:
    """Less modulation."""
    return [
        part
        for part, name in module_names(block).items()
        if is_linear(part) and min(part.in_features, part.out_features) >= GROUP and not _MODULATION.search(name)
    ]


def _listed(module: Module, owner: Module) -> Iterator[tuple[Module, Module]]:
    """The outermost entries of lists that hold several linears, each after the module that has the list."""
    for child in map(uncompiled, module.children()):
        is_container = isinstance(child, (*_LISTS, nn.Sequential))
        if isinstance(module, _LISTS) and not is_container and sum(map(is_linear, child.modules())) > 1:
            yield owner, child
        else:
            yield from _listed(child, owner if is_container else child)


def _weights(block: Module) -> int:
    return sum(part.in_features * part.out_features for part in block.modules() if is_linear(part))
