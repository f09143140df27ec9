"""INT8 self-attention. The wrapper's own forwards still run, with ours as the `attention` that they call."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ....kernels.notices import notice
from ...blocks.context import BlockContext
from ...models.replacement import Call, Replacement
from ...settings import Module

METHODS = ("forward", "forward_ip", "forward_multitalk", "forward_split")
_DENSE_MODES = ("sdpa", "comfy", "sageattn", "sageattn_compiled", "flash_attn_2", "flash_attn_3")
_KNOWN_OPTIONS = ("k_lens", "attention_mode", "heads", "frame_tokens", "transformer_options")


def why_mode_stays(module: Module) -> str | None:
    return None if module.attention_mode in _DENSE_MODES else f"its loader's attention_mode is {module.attention_mode}"


def leaves_out_keys(mode: str, lengths: Tensor, keys: int) -> bool:
    """Only the wrapper's flash modes mask padding."""
    return "flash" in mode and int(lengths.min()) < keys


class AttentionForward(Replacement):
    def __init__(self, module: Module, method: str, context: BlockContext) -> None:
        super().__init__(module, context)
        self.method, self.ours = method, getattr(type(module), method)
        if "attention" in getattr(self.ours, "__globals__", ()):  # else another pack has replaced it
            self.ours = _calling(self.ours, functools.partial(_attend, self.ours.__globals__["attention"], context))

    def bypassed(self) -> list[Module]:
        return []

    def why_unfit(self) -> str | None:
        return why_mode_stays(self.module)

    def declines(self, x: Tensor, call: Call) -> str | None:
        return call.get("attention_mode_override") and "its attention mode override names this step and block"

    def forward(self, x: Tensor, **call: Any) -> Any:
        return self.ours(self.module, x, **call)


def _calling(function: FunctionType, attend: Callable[..., Tensor]) -> FunctionType:
    """The same code with another `attention` in scope, so that every other model keeps the wrapper's."""
    scope = function.__globals__ | {"attention": attend}
    del scope["__name__"]  # by which torch.compile would find the wrapper's scope instead
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def _attend(
    theirs: Callable[..., Tensor], context: BlockContext, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    if any(name not in _KNOWN_OPTIONS for name in options):
        notice("attention with an argument that Thyme does not know runs on WanVideoWrapper's own")
    elif leaves_out_keys(options["attention_mode"], options["k_lens"], k.shape[1]):
        notice("attention that leaves out padded keys runs on WanVideoWrapper's own")
    else:
        with torch.autocast(v.device.type, enabled=False):
            if (out := context.attend(q.to(v.dtype), k.to(v.dtype), v)) is not None:
                return out
        options["attention_mode"] = "sdpa"
    return theirs(q, k, v, **options)
