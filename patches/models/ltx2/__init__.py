"""LTX-2, with audio and video."""

from typing import Any

from comfy.ldm.lightricks import av_model as host
from comfy.ldm.lightricks.model import CrossAttention, FeedForward, GuideAttentionMask

from ....kernels.attention.norm_rope import rope_table
from ...blocks.context import BlockContext
from ...blocks.mlp import Mlp
from ...settings import Module
from ..family import Family, Noise, Tiny
from ..replacement import MlpForward, Replacement
from .attention import AttentionForward
from .block import BlockForward, EarlyBlockForward
from .outer import HeadForward, TimestepForward


class Ltx2(Family):
    network = host.LTXAVModel
    head_sizes = (128,)

    def title(self, network: Module) -> str:
        return "LTX-2"

    def linears(self, block: Module) -> list[Module]:
        """The heads' gates are small, but in 16 bits each would need a pass of its own for the norm and modulation."""
        gates = (getattr(part, "to_gate_logits", None) for part in block.children())
        return [*super().linears(block), *(each for each in gates if each is not None and each.out_features % 8 == 0)]

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        settings, attention = context.config.settings, None
        if type(block) is not host.BasicAVTransformerBlock:
            return []
        plain = (each for each in (block.ff, block.audio_ff) if settings.linears and type(each) is FeedForward)
        mlps = [Mlp(each, [each.net[0].proj], "gelu_tanh", each.net[2], context) for each in plain]
        forwards: list[Replacement] = [*map(MlpForward, mlps)]
        if settings.precision and type(block.attn1) is CrossAttention:
            forwards.append(attention := AttentionForward(block.attn1, context))
        if (
            attention
            and len(mlps) == 2
            and all(type(each) in (CrossAttention, FeedForward) for each in block.children())
        ):
            forwards += [kind(block, attention, mlps, context) for kind in (BlockForward, EarlyBlockForward)]
        return forwards

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        kinds = (TimestepForward, HeadForward) if context.config.settings.fuses_blocks else ()
        return [kind(network, context) for kind in kinds]

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        like, frames, width = self.blocks(network)[0], 3, 256
        options = {"cross_attention_adaln": like.cross_attention_adaln}
        options["apply_gated_attention"] = like.attn1.to_gate_logits is not None
        block = host.BasicAVTransformerBlock(width, width, 2, 4, 128, 64, width, width, **options, **factory)
        arguments: dict[str, Any] = {"x": (noise(1, 6 * frames, width), noise(1, 5, width))}
        for side, tokens, heads in (("v", 6 * frames, 2), ("a", 5, 4)):
            columns = {
                "timestep": len(block.scale_shift_table),
                "cross_scale_shift_timestep": 4,
                "cross_gate_timestep": 1,
            }
            for name, count in columns.items():
                rows = noise(1, frames if side == "v" else tokens, count * width) / 2
                arguments[f"{side}_{name}"] = host.CompressedTimestep(rows, 6, per_frame=True) if side == "v" else rows
            arguments |= {
                f"{side}_context": noise(1, 9, width),
                f"{side}_prompt_timestep": noise(1, 1, 2 * width) / 2,
                f"{side}_pe": (rope_table(noise(1, tokens, heads, width // heads // 2)), True),
                f"{side}_cross_pe": (rope_table(noise(1, tokens, 4, 32)), True),
            }
        guides = GuideAttentionMask(6 * frames, 12, 6, noise(1, 2).sigmoid().repeat_interleave(3, 1))
        arguments |= {"attention_mask": noise(1, 1, 1, 9), "self_attention_mask": guides}
        return [(block, arguments | {"pe": arguments["v_pe"], "mask": guides})]
