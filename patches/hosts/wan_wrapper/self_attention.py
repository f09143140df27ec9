"""INT8 self-attention. The wrapper's own forwards still run, with ours as the `attention` that they call."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ....kernels.notices import notice
from ...blocks.context import BlockContext
from ...settings import Module

_FORWARDS = ("forward", "forward_ip", "forward_multitalk", "forward_split")
DENSE_MODES = ("sdpa", "comfy", "sageattn", "sageattn_compiled", "flash_attn_2", "flash_attn_3")
_KNOWN_OPTIONS = ("k_lens", "attention_mode", "heads", "frame_tokens", "transformer_options")


def patch_self_attention(module: Module, run: BlockContext) -> None:
    if module.attention_mode not in DENSE_MODES:
        notice(f"attention stays WanVideoWrapper's own: its loader's attention_mode is {module.attention_mode}")
        return
    for method in _FORWARDS:
        theirs = getattr(type(module), method)
        ours = _calling(theirs, functools.partial(_attend, theirs.__globals__["attention"], run))
        setattr(module, method, functools.partial(_forward, module, theirs, ours))


def leaves_out_keys(mode: str, lengths: Tensor, keys: int) -> bool:
    """Only the wrapper's flash modes mask padding."""
    return "flash" in mode and int(lengths.min()) < keys


def host_attention(module: Module) -> Callable[..., Tensor]:
    """The wrapper's attention with ComfyUI's arguments, as the streamed branches call it."""
    theirs, mode = type(module).forward.__globals__["attention"], module.attention_mode

    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, low_precision_attention: bool = True) -> Tensor:
        q, k, v = (x.unflatten(2, (heads, -1)) for x in (q, k, v))
        return theirs(q, k, v, attention_mode=mode if low_precision_attention else "sdpa", heads=heads).flatten(2)

    return attend


def _calling(function: FunctionType, attend: Callable[..., Tensor]) -> FunctionType:
    """The same code with another `attention` in scope, so that every other model keeps the wrapper's."""
    scope = function.__globals__ | {"attention": attend}
    del scope["__name__"]  # by which torch.compile would find the wrapper's scope instead
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def _forward(module: Module, theirs: FunctionType, ours: FunctionType, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("attention_mode_override") is None:
        return ours(module, *args, **kwargs)
    notice("attention stays WanVideoWrapper's own in the steps and blocks that its attention mode override names")
    return theirs(module, *args, **kwargs)


def _attend(
    theirs: Callable[..., Tensor], run: BlockContext, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    if any(name not in _KNOWN_OPTIONS for name in options):
        notice("attention with an argument that Thyme does not know runs on WanVideoWrapper's own")
    elif leaves_out_keys(options["attention_mode"], options["k_lens"], k.shape[1]):
        notice("attention that leaves out padded keys runs on WanVideoWrapper's own")
    else:
        with torch.autocast(v.device.type, enabled=False):
            if (out := run.attend(q.to(v.dtype), k.to(v.dtype), v)) is not None:
                return out
    return theirs(q, k, v, **options)
