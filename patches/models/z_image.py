"""Z-Image, which has Lumina's block: one sequence, with an RMS norm both before and after each sublayer."""

from typing import Any

import torch
from comfy.ldm.lumina import model as host
from torch import Tensor

from ...kernels.attention.norm_rope import rope_table
from ..blocks.context import BlockContext
from ..blocks.mlp import Mlp
from ..blocks.self_attention import Projections, SelfAttention, segments_of_batch
from ..blocks.sublayer import Sublayer, modulated
from ..settings import Module, Options
from .family import Family, Noise, Tiny
from .replacement import BlockReplacement, Call, MlpForward, Replacement, why_not_attention


class Clamped(Replacement):
    def why_unfit(self) -> str | None:
        overflows = self.context.config.dtype == torch.float16
        return "in FP16 it overflows, and only ComfyUI's code clamps it" if overflows else super().why_unfit()


class ClampedMlpForward(Clamped, MlpForward):
    pass


class BlockForward(Clamped, BlockReplacement):
    called = ("adaLN_modulation",)

    def __init__(self, block: Module, mlp: Mlp) -> None:
        super().__init__(block, mlp.context)
        attn = block.attention
        projections = Projections([attn.qkv], (attn.q_norm, attn.k_norm), attn.out)
        self.attention = SelfAttention(attn, [projections], attn.n_local_heads, False, mlp.context)
        self.mlp, self.lease = mlp, mlp.context.host.lessor()

    def declines(self, x: Tensor, call: Call) -> str | None:
        return "it has a mask" if call.get("x_mask") is not None else why_not_attention(self.attention, x, call)

    def forward(
        self,
        x: Tensor,
        x_mask: None,
        freqs_cis: Tensor,
        adaln_input: Tensor | None = None,
        timestep_zero_index: list[tuple[int, int]] | None = None,
        transformer_options: Options | None = None,
    ) -> Tensor:
        """Into a new residual, as the host's loop keeps the first for ControlNets."""
        block, out, index = self.module, x.new_empty(x.shape), None
        before, after = (block.attention_norm1, block.ffn_norm1), (block.attention_norm2, block.ffn_norm2)
        with self.lease(x) as lease:
            scales, gates = torch.stack([lease.norm(norm)[0] for norm in before + after]).view(2, 2, 1, 1, -1)
        if block.modulation:
            # With reference images, `adaln_input` has a second half for the tokens in these ranges.
            rows = 1 if timestep_zero_index is None else 2
            table = self.context.host.plain(block.adaLN_modulation(adaln_input))
            table = table.view(rows, -1, 2, 2, x.shape[2]).permute(3, 2, 1, 0, 4)
            # Each step is rounded as the host's is.
            scales, gates = ((1 + table[0]) * scales).to(x.dtype), (table[1].tanh() * gates).to(x.dtype)
            if timestep_zero_index is not None:
                index = x.new_zeros(x.shape[1], dtype=torch.int32)
                for start, stop in timestep_zero_index:
                    index[start:stop] = 1
        shifts = torch.zeros_like(scales)

        def gated(source: Tensor, half: int) -> list[Sublayer]:
            tables = shifts[half], scales[half], gates[half]
            return modulated(source, out, ("rms", before[half].eps), tables, index, after[half].eps)

        self.attention.stream(segments_of_batch(gated(x, 0), freqs_cis))
        self.mlp.stream(gated(out, 1))
        return out


class ZImage(Family):
    network = host.NextDiT
    head_sizes = (128,)
    why_accurate = "this model normalises attention's output, which magnifies its error"

    def title(self, network: Module) -> str | None:
        return "Z-Image" if network.pad_tokens_multiple else None

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        settings, ffn = context.config.settings, getattr(block, "feed_forward", None)

        if not settings.linears or ffn is None or type(ffn) is not host.FeedForward:
            return []
        mlp = Mlp(ffn, [ffn.w1, ffn.w3], "swiglu", ffn.w2, context)
        plain = type(block) is host.JointTransformerBlock and type(block.attention) is host.JointAttention
        fuses = settings.precision and plain and block.attention.n_rep == 1  # Lumina 2 has grouped heads
        return [ClampedMlpForward(mlp), BlockForward(block, mlp)] if fuses else [ClampedMlpForward(mlp)]

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        tokens, width = 23, 256
        plain = {"x": noise(1, tokens, width), "x_mask": None, "freqs_cis": rope_table(noise(1, tokens, 1, 64))}
        timed = plain | {"adaln_input": noise(2, width), "timestep_zero_index": [(15, tokens), (2, 6)]}
        sizes = (0, width, 2, 2, 256, 1.0, 1e-5, True)
        return [
            (host.JointTransformerBlock(*sizes, each is timed, True, operation_settings=factory), each)
            for each in (plain, timed)
        ]
