"""Our forward for Wan's block in ComfyUI."""

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.wan import ar_model as causal_host
from comfy.ldm.wan import model as host
from torch import Tensor

from ...blocks.context import BlockContext
from ...blocks.self_attention import Segment
from ...settings import Module, Options
from ..replacement import BlockReplacement, Call, why_not_attention
from .body import Body


class BlockForward(BlockReplacement):
    called = ("before_proj", "after_proj")  # by VACE's block, around the plain one

    def __init__(self, block: Module, context: BlockContext, may_overwrite_input: bool) -> None:
        super().__init__(block, context)
        self.body, self.may_overwrite_input = Body(block, context), may_overwrite_input
        self.patches = () if type(block) is causal_host.CausalWanAttentionBlock else ("attn2_patch",)
        self.owner = host.WanAttentionBlock if type(block) is host.VaceWanAttentionBlock else None

    def declines(self, x: Tensor, call: Call) -> str | None:
        return why_not_attention(self.body.attention, x, call)

    def forward(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        context: Tensor,
        context_img_len: int | None = 257,
        transformer_options: Options | None = None,
        kv_cache: Any = None,
        crossattn_cache: Any = None,
    ) -> Tensor:
        return self.run(x, e, freqs, context, context_img_len, transformer_options, None, (kv_cache, crossattn_cache))

    def run(
        self,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        prompt: Tensor,
        image_tokens: int | None,
        transformer_options: Options | None,
        attend: Callable[[list[list[Segment]]], None] | None,
        caches: tuple[Any, Any] = (None, None),
    ) -> Tensor:
        options = transformer_options or {}
        if not x.is_contiguous():
            x = out = x.contiguous()
        else:
            out = x if self._owns_input(options) else torch.empty_like(x)
        patches = [
            lambda x, patch=patch: patch({"x": x, "transformer_options": options})
            for kind in self.patches
            for patch in options.get("patches", {}).get(kind, ())
        ]
        e = e if e.ndim == 4 else e[:, None]
        return self.body.run(x, out, e, freqs, prompt, image_tokens, caches, patches, attend)

    def _owns_input(self, options: Options) -> bool:
        """Whether no other pack can have kept it."""
        config = self.context.config
        seen = options.get("patches_replace", {}).get("dit") or options.get("patches", {}).get("double_block")
        return self.may_overwrite_input and not (seen or config.loop_patched_by() or config.blocks_patched_by())
