"""ComfyUI's Wan. The plain block and the causal one are fused; other blocks stream their attention and MLP."""

from typing import Any

import torch
from comfy.ldm.wan import ar_model as causal_host
from comfy.ldm.wan import model as host
from torch import Tensor

from ....kernels.attention.norm_rope import rope_table
from ...blocks.context import BlockContext
from ...settings import Module, Options
from ..family import STREAMED_SHARE, Family, Noise, Tiny
from ..replacement import BLOCK, AttentionForward, Call, MlpForward, Replacement, why_not_attention
from . import body, outer

_ATTENTIONS = (host.WanSelfAttention, causal_host.CausalWanSelfAttention)
_BLOCKS = (host.WanAttentionBlock, causal_host.CausalWanAttentionBlock)
# These have no later use for the first block's input. VACE has, and a variant that we do not know might.
_DROP_THE_EMBEDDING = (
    "WanModel",
    "CausalWanModel",
    "CameraWanModel",
    "WanModel_S2V",
    "AnimateWanModel",
    "SCAILWanModel",
    "SCAIL2WanModel",
)


class BlockForward(Replacement):
    level, reads_weights, reimplements = BLOCK, True, True

    def __init__(self, block: Module, context: BlockContext, may_overwrite_input: bool) -> None:
        super().__init__(block, context)
        self.body, self.may_overwrite_input = body.Body(block, context), may_overwrite_input
        self.patches = ("attn2_patch",) if type(block) is host.WanAttentionBlock else ()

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
        return self.body.run(x, out, e, freqs, context, context_img_len, (kv_cache, crossattn_cache), patches)

    def _owns_input(self, options: Options) -> bool:
        """Whether no other pack can have kept it."""
        config = self.context.config
        seen = options.get("patches_replace", {}).get("dit") or options.get("patches", {}).get("double_block")
        return self.may_overwrite_input and not (seen or config.loop_patched_by() or config.blocks_patched_by())


class Wan(Family):
    network = host.WanModel
    head_sizes = (128,)
    loop_methods = ("forward", "_forward", "forward_orig", "forward_block")

    def title(self, network: Module) -> str:
        return body.title(network)

    def memory_share(self, network: Module) -> float:
        return STREAMED_SHARE

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        settings = context.config.settings
        if settings.precision and type(getattr(block, "self_attn", None)) in _ATTENTIONS:
            forwards.append(AttentionForward(body.self_attention(block.self_attn, context)))
        if settings.linears and body.has_plain_mlp(block):
            forwards.append(MlpForward(body.mlp(block.ffn, context)))
        if len(forwards) == 2 and type(block) in _BLOCKS and body.is_plain(block):
            may_overwrite = block is not network.blocks[0] or type(network).__name__ in _DROP_THE_EMBEDDING
            forwards.append(BlockForward(block, context, may_overwrite))
        return forwards

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        if context.config.settings.fuses_blocks:
            forwards += [
                outer.EmbeddingForward(network.patch_embedding, context),
                outer.HeadForward(network.head, context),
            ]
        if context.config.settings.precision and isinstance(network, causal_host.CausalWanModel):
            forwards.append(outer.CacheFactory(network, context))
        return forwards

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        block = self.blocks(network)[0]
        kind = type(block) if type(block) in _BLOCKS else host.WanAttentionBlock
        cross = body.CROSS_KINDS.get(type(getattr(block, "cross_attn", None)).__name__, "t2v_cross_attn")
        tokens, width = 23, 256
        tiny = kind(cross, width, ffn_dim=256, num_heads=2, cross_attn_norm=True, operation_settings=factory)
        arguments = {
            "x": noise(1, tokens, width),
            "e": noise(1, 3, 6, width) / 2,
            "freqs": rope_table(noise(1, tokens, 1, 64)),
            "context": noise(1, 9, width),
            "context_img_len": 4,
        }
        return [(tiny, arguments)]
