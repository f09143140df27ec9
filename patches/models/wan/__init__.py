"""ComfyUI's Wan. The plain, causal, VACE and Animate 2 blocks are fused; others stream their attention and MLP."""

from typing import Any

from comfy.ldm.wan import ar_model as causal_host
from comfy.ldm.wan import model as host

from ....kernels.attention.norm_rope import rope_table
from ...blocks.context import BlockContext
from ...settings import Module
from ..family import STREAMED_SHARE, Family, Noise, Tiny
from ..replacement import AttentionForward, MlpForward, Replacement
from . import animate2, body, outer
from .block import BlockForward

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

# The host's loop holds three more residuals for VACE, and eight for Animate 2, which its estimate does not count.
_MEMORY_SHARES = {"VaceWanModel": STREAMED_SHARE + 0.2, "WanAnimate2Model": 1.0}


class Wan(Family):
    network = host.WanModel
    head_sizes = (128,)
    loop_methods = ("forward", "_forward", "forward_orig", "forward_block")
    block_methods = ("forward", "forward_pose", "kv_from_input", "forward_gen")

    def title(self, network: Module) -> str:
        return body.title(network)

    def memory_share(self, network: Module) -> float:
        return _MEMORY_SHARES.get(type(network).__name__, STREAMED_SHARE)

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        settings = context.config.settings
        if settings.precision and type(getattr(block, "self_attn", None)) in _ATTENTIONS:
            forwards.append(AttentionForward(body.self_attention(block.self_attn, context)))
        if settings.linears and body.has_plain_mlp(block):
            forwards.append(MlpForward(body.mlp(block.ffn, context)))
        if len(forwards) == 2 and type(block) in (*_BLOCKS, host.VaceWanAttentionBlock) and body.is_plain(block):
            may_overwrite = block is not network.blocks[0] or type(network).__name__ in _DROP_THE_EMBEDDING
            forwards.append(BlockForward(block, context, may_overwrite))
        if settings.fuses_blocks and type(block).__name__ == animate2.BLOCK_NAME and body.is_plain(block):
            forwards += animate2.forwards(network, block, context)
        return forwards

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        if context.config.settings.fuses_blocks:
            embeddings = filter(None, (network.patch_embedding, getattr(network, "vace_patch_embedding", None)))
            forwards += [outer.EmbeddingForward(each, context) for each in embeddings]
            forwards.append(outer.HeadForward(network.head, context))
        if context.config.settings.precision and isinstance(network, causal_host.CausalWanModel):
            forwards.append(outer.CacheFactory(network, context))
        return forwards

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        block = self.blocks(network)[0]
        animates = type(block).__name__ == animate2.BLOCK_NAME
        kind = type(block) if animates or type(block) in _BLOCKS else host.WanAttentionBlock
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
        return [(tiny, arguments | animate2.tiny_arguments(noise, width) if animates else arguments)]
