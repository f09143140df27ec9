"""INT8 attention through the host's override slot: for any model, and for fused blocks where they fall back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....kernels.attention.checks import broadcasts
from ....kernels.attention.masks import BiasedQueries, key_biases
from ....kernels.notices import notice
from ...blocks.context import BlockContext
from ...blocks.layout import Layout
from ...guard.guard import Guard
from ...settings import Options
from ..foreign import Inspector
from .callers import Callers
from .other_packs import SLOT, author_of, exact_attention, hosts_dense_choice, is_hosts_sparse_node

_POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_KNOWN = (*_POSITIONAL, "scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper")


class Override:
    """Another pack's override goes first, and gets ours as the attention that it may call."""

    def __init__(
        self, guard: Guard, inspector: Inspector, found: Callable[..., Tensor] | None, callers: Callers | None = None
    ) -> None:
        self.guard, self.inspector, self.unmoved = guard, inspector, guard.post(BlockContext(guard.config))
        self.hosts_choice = found if hosts_dense_choice(found) else None
        self.theirs = None if self.hosts_choice else found
        self.author = author_of(self.theirs) if self.theirs else None
        # Traced code knows a call only by its place in the forward. Counting always would make compiled blocks differ.
        self.callers, self.counts = callers, guard.tells_blocks_apart
        self.dense = is_hosts_sparse_node(self.theirs)

    def __call__(self, host: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self.theirs is None:
            return self.attend(host, *args, **kwargs)
        notice(f"the attention of {self.author} goes first; Thyme's runs only where it passes a call on")
        return self.theirs(functools.partial(self.attend, host), *args, **kwargs)

    def attend(self, host: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        call = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        if pack := _author_of_traced(host) if torch.compiler.is_compiling() else self.inspector.watch_function(host)():
            notice(f"attention stays as {pack} has patched it")
        elif len(args) > len(_POSITIONAL) or any(name not in _KNOWN for name in call):
            notice("attention with an argument that Thyme does not know runs on ComfyUI's own")
        elif (inputs := _operands(call)) is None or (context := self._context(*inputs[:2])) is None:
            return exact_attention(host)(*args, **kwargs)
        elif (ranges := _key_biases(call.get("mask"), *inputs[:2])) is None and context.attention_backend != "exact":
            notice("attention with a mask that is more than a bias for each key runs on ComfyUI's own")
        elif ranges is None or (out := self._in_8_bits(context, inputs, ranges, call)) is None:
            return exact_attention(host)(*args, **kwargs)
        else:
            return out.transpose(1, 2) if call.get("skip_output_reshape") else out.flatten(2)
        return host(*args, **kwargs) if self.hosts_choice is None else self.hosts_choice(host, *args, **kwargs)

    def _in_8_bits(
        self, context: BlockContext, inputs: list[Tensor], ranges: list[BiasedQueries], call: dict[str, Any]
    ) -> Tensor | None:
        q, k, v = inputs
        image = (call.get("transformer_options") or {}).get("img_slice")
        if image and image[0] and self.guard.layout is None:
            context.posted_layout = Layout.ending_in_video((("text", 0, image[0]), ("image", image[0], q.shape[1])))
        if ranges:
            return context.attend_biased(q, k, v, call.get("scale"), ranges)
        return context.attend(q, k, v, call.get("scale"), self.dense)

    def _context(self, q: Tensor, k: Tensor) -> BlockContext | None:
        """None for cross-attention, whose softmax stays exact. Fewer keys than queries are another sequence's too."""
        if k.shape[1] < q.shape[1]:
            return None
        traced, guard = torch.compiler.is_compiling(), self.guard
        if traced and not self.counts:
            return self.unmoved
        guard.calls += 1
        name: str | None = f"attention call {guard.calls}"
        if traced:
            name = guard.names_of_calls.get(guard.calls, name)
        elif caller := self.callers and self.callers.current():
            name = guard.names_of_calls[guard.calls] = None if caller.stays_exact else caller.name
        return None if name is None else guard.context_of(name)


def foreign_attention(options: Options) -> str | None:
    override = options.get(SLOT)
    if override is None or isinstance(override, Override):
        return None if override is None else override.author
    return (
        "another pack"
        if torch.compiler.is_compiling()
        else None
        if hosts_dense_choice(override)
        else author_of(override)
    )


@torch.compiler.assume_constant_result
def _author_of_traced(function: Callable[..., Tensor]) -> str | None:
    return Inspector(("comfy.",)).watch_function(function)()


def _operands(call: dict[str, Any]) -> list[Tensor] | None:
    """None for a call that is to stay exact."""
    if not call.get("low_precision_attention", True) or call.get("attn_precision") == torch.float32:
        return None
    if (inputs := _as_heads(call)) is None:
        notice("attention whose Q, K and V differ in shape or type runs on ComfyUI's own")
    return inputs


def _key_biases(mask: Tensor | None, q: Tensor, k: Tensor) -> list[BiasedQueries] | None:
    """No ranges where there is no mask, and None where it is of another kind."""
    if mask is None:
        return []
    mask = mask[:, None] if mask.ndim == 3 else mask
    return key_biases(mask, q.shape[1], k.shape[1]) if mask.device == q.device and broadcasts(mask, q, k) else None


def _as_heads(call: dict[str, Any]) -> list[Tensor] | None:
    """Q, K and V as [batch, tokens, heads, dim], if they are ordinary."""
    q, k, v = call["q"], call["k"], call["v"]
    rank = 4 if call.get("skip_reshape") else 3
    if (q.ndim, k.ndim) != (rank, rank) or k.shape != v.shape or len(q) != len(k) or not q.dtype == k.dtype == v.dtype:
        return None
    if rank == 4:
        return [x.transpose(1, 2) for x in (q, k, v)]
    size = q.shape[2] // call["heads"]
    return None if k.shape[2] % size else [x.unflatten(2, (-1, size)) for x in (q, k, v)]
