"""A second set of the wrapper's modules over the same weights, to patch without touching the loader's."""

import copy
import functools
from collections.abc import Container
from types import MethodType

import torch
from torch import Tensor, nn

from ...models import uncompiled
from ...settings import Module


def copy_of(source: Module) -> Module:
    """`source["sd"]` is the checkpoint that the sampler loads at each run. It is None once LoRAs are merged."""
    duplicate = _copied(source, {})
    duplicate.pipeline = dict(source.pipeline)
    if source["sd"] is not None:
        duplicate["sd"] = dict(source["sd"])
        if source["gguf_reader"] is None:
            _unload(duplicate.diffusion_model, duplicate["sd"])
    return duplicate


def placeholder(like: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(like, device="meta"), requires_grad=False)


def _copied(module: Module, copies: dict[Module, Module]) -> Module:
    module = uncompiled(module)  # the sampler compiles blocks in place, and will compile the copies
    if module in copies:  # the patch embedding has several names
        return copies[module]
    duplicate = copies[module] = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, dict | list | set):
            vars(duplicate)[name] = copy.copy(value)
        elif isinstance(value, MethodType) and value.__self__ is module:
            vars(duplicate)[name] = MethodType(value.__func__, duplicate)
    if "original_forward" in vars(module):  # the wrapper's fast FP8 forward, which holds its layer as `m`
        duplicate.forward = functools.partial(module.forward, m=duplicate)
    duplicate._modules.update(
        {name: _copied(child, copies) for name, child in module._modules.items() if child is not None}
    )
    return duplicate


def _unload(network: Module, checkpoint: Container[str]) -> None:
    """Lets go of what an earlier run of the source left loaded, which would otherwise stay on the card."""
    for path, parameter in list(network.named_parameters()):
        if path in checkpoint and "loras" not in path:  # the sampler never loads Stand-In's `loras`
            owner, _, name = path.rpartition(".")
            setattr(network.get_submodule(owner), name, placeholder(parameter))
