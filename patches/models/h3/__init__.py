"""MiniMax H3: one packed sequence, modulated by segment, with the residual updated in place."""

from typing import Any

import torch
from comfy.ldm.minimax import model as host
from torch import Tensor

from ....kernels.linear.operands import Modulation
from ...blocks.context import BlockContext
from ...blocks.layout import UNKNOWN, Layout
from ...blocks.mlp import Mlp
from ...blocks.self_attention import Projections, SelfAttention, segments_of_batch
from ...blocks.sublayer import Sublayer
from ...settings import Module, Options
from ..family import STREAMED_SHARE, Family, Noise, Tiny
from ..replacement import AttentionForward, BlockReplacement, Call, MlpForward, Replacement, why_not_attention
from .outer import EmbeddingForward, EmbeddingRelease, HeadForward, HeadModulation, ModulatedRange


class BlockForward(BlockReplacement):
    called = ("adaln_proj",)

    def __init__(self, block: Module, attention: SelfAttention, mlp: Mlp) -> None:
        super().__init__(block, attention.context)
        self.attention, self.mlp, self.lease = attention, mlp, attention.context.host.lessor()

    def declines(self, x: Tensor, call: Call) -> str | None:
        if call.get("attention") is not None and call["attention"] is not self.module.attn:
            return "it was given another attention to run"
        return why_not_attention(self.attention, x, call)

    def forward(
        self,
        x: Tensor,
        t_emb: Tensor,
        mod_segments: list[ModulatedRange],
        rope_freqs: Tensor,
        transformer_options: Options | None = None,
        attention: Any = None,
    ) -> Tensor:
        tables = self.module.adaln_proj(t_emb)
        index = x.new_empty(len(x), dtype=torch.int32)
        for start, stop, row in mod_segments:
            index[start:stop] = row
        # The host's block writes into x too, so whoever wants the input has copied it.
        self.attention.stream(segments_of_batch([self._gated(x, self.module.norm1, index, *tables[:3])], rope_freqs))
        self.mlp.stream([self._gated(x, self.module.norm2, index, *tables[3:])])
        return x

    def _gated(self, x: Tensor, norm: Module, index: Tensor, shift: Tensor, scale: Tensor, gate: Tensor) -> Sublayer:
        with self.lease(x) as lease:
            weight, _ = lease.norm(norm)
            scale, shift = torch.stack([(1 + scale.float()) * weight, shift.float()]).to(x.dtype)
        return Sublayer(x, x, Modulation("rms", norm.eps, scale, shift, index), residual=True, gate=gate.to(x.dtype))


class H3(Family):
    network = host.MiniMaxH3Model
    head_sizes = (128,)
    loop_methods = ("_forward",)

    def title(self, network: Module) -> str:
        return "MiniMax H3"

    def layout(self, call: dict[str, Any]) -> Layout:
        segments = getattr((call.get("minimax_payload") or {}).get("layout"), "segments", None)
        if not segments or segments[-1][2] != "video":
            return UNKNOWN
        return Layout.ending_in_video(tuple((kind, start, stop) for start, stop, kind in segments))

    def memory_share(self, network: Module) -> float:
        return STREAMED_SHARE

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        forwards: list[Replacement] = []
        settings, attention, mlp = context.config.settings, None, None
        if settings.precision and type(getattr(block, "attn", None)) is host.Attention:
            projections = Projections(
                [block.attn.qkv_proj], (block.attn.q_norm, block.attn.k_norm), block.attn.out_proj
            )
            attention = SelfAttention(block.attn, [projections], block.attn.heads, True, context)
            forwards.append(AttentionForward(attention))
        if settings.linears and type(getattr(block, "mlp", None)) is host.MLP:
            mlp = Mlp(block.mlp, [block.mlp.fc1], "swiglu", block.mlp.fc2, context)
            forwards.append(MlpForward(mlp))
        if attention and mlp and type(block) is host.DiTBlock:
            forwards.append(BlockForward(block, attention, mlp))
        return forwards

    def outer_forwards(self, network: Module, context: BlockContext) -> list[Replacement]:
        if not context.config.settings.fuses_blocks:
            return []
        embedding = EmbeddingForward(network.video_patch_proj, context)
        modulation = HeadModulation(network.final_layer.adaln_proj, context)
        return [
            embedding,
            EmbeddingRelease(network, embedding),
            modulation,
            HeadForward(network.final_layer, modulation),
        ]

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        tokens, width = 24, 256
        block = host.DiTBlock(width, heads=2, head_dim=128, ffn=256, t_dim=32, eps=1e-5, qk_eps=1e-5, **factory)
        arguments = {
            "x": noise(tokens, width),
            "t_emb": noise(2, 32),
            "mod_segments": [(0, 5, 1), (5, 11, 5), (11, tokens, 0)],
            "rope_freqs": host.rope_rotation_table(noise(tokens, 96), torch.float32),
        }
        return [(block, arguments)]
