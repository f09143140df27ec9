"""Qwen-Image: text and image each have weights and a residual of their own, and attend to each other."""

from typing import Any

import torch
from comfy.ldm.qwen_image import model as host
from torch import Tensor

from ...kernels.attention.masks import KeyBias
from ...kernels.attention.norm_rope import rope_table
from ..blocks.context import BlockContext
from ..blocks.mlp import Mlp
from ..blocks.self_attention import Projections, Segment, SelfAttention
from ..blocks.sequence import QueryRange
from ..blocks.sublayer import Sublayer, columns, modulated, of_item
from ..settings import Module, Options
from .family import Family, Noise, Tiny
from .replacement import UNKNOWN_MASK, UNKNOWN_ROPE, BlockReplacement, Call, MlpForward, Replacement

_TEXT, _IMAGE = range(2)


class BlockForward(BlockReplacement):
    called = ("img_mod", "txt_mod")

    def __init__(self, block: Module, mlps: list[Mlp], context: BlockContext) -> None:
        super().__init__(block, context)
        attn = block.attn
        text = [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj], (attn.norm_added_q, attn.norm_added_k)
        image = [attn.to_q, attn.to_k, attn.to_v], (attn.norm_q, attn.norm_k)
        projections = [Projections(*text, attn.to_add_out), Projections(*image, attn.to_out[0])]
        self.attention, self.mlps = SelfAttention(attn, projections, attn.heads, False, context), mlps

    def declines(self, x: Tensor, call: Call) -> str | None:
        text, rope, mask = map(call.get, ("encoder_hidden_states", "image_rotary_emb", "encoder_hidden_states_mask"))
        if text is None or not text.shape[1]:
            return "it has no text"
        if rope is None or rope.ndim != 6 or rope.shape[1:3] != (1, text.shape[1] + x.shape[1]):
            return UNKNOWN_ROPE
        return UNKNOWN_MASK if mask is not None and mask.shape[1:] != text.shape[1:2] else None

    def forward(
        self,
        x: Tensor,
        encoder_hidden_states: Tensor,
        encoder_hidden_states_mask: Tensor | None,
        temb: Tensor,
        image_rotary_emb: Tensor,
        timestep_zero_index: int | None = None,
        transformer_options: Options | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Into new residuals, as the host's: an image's are small."""
        inputs = [encoder_hidden_states, x]
        outputs, (batch, length, _) = [each.new_empty(each.shape) for each in inputs], inputs[_TEXT].shape
        # With reference images at timestep zero, `temb` has a second half for their tokens.
        halves, index = 1, None
        if timestep_zero_index is not None:
            halves, index = 2, (torch.arange(x.shape[1], device=x.device) >= timestep_zero_index).int()
        timed = [
            self.context.host.plain(self.module.txt_mod(temb[: len(temb) // halves]))[:, None],
            self.context.host.plain(self.module.img_mod(temb)).unflatten(0, (halves, -1)).transpose(0, 1),
        ]
        tables = [columns(each.unflatten(2, (6, -1)).clone(), x.dtype) for each in timed]

        def gated(stream: int, source: Tensor, half: int) -> list[Sublayer]:
            norm, own = ("layer", self.module.img_norm1.eps), tables[stream][3 * half :]
            return modulated(source, outputs[stream], norm, own, index if stream else None)

        bias = None
        if encoder_hidden_states_mask is not None:
            bias = KeyBias.of(torch.nn.functional.pad(encoder_hidden_states_mask.to(x), (0, x.shape[1])))
        ropes = image_rotary_emb[:, 0].float().split([length, x.shape[1]], 1)

        def segment(item: int, stream: int, sublayer: Sublayer) -> Segment:
            ranges = () if bias is None else (QueryRange(slice(0, len(sublayer.source)), bias.item(item)),)
            return Segment(sublayer, of_item(ropes[stream], item)[None], stream, ranges=ranges)

        sublayers = [gated(stream, inputs[stream], 0) for stream in (_TEXT, _IMAGE)]
        self.attention.stream(
            [[segment(item, stream, sublayers[stream][item]) for stream in (_TEXT, _IMAGE)] for item in range(batch)]
        )
        for stream, mlp in enumerate(self.mlps):
            mlp.stream(gated(stream, outputs[stream], 1))
        return outputs[_TEXT], outputs[_IMAGE]


class QwenImage(Family):
    network = host.QwenImageTransformer2DModel
    head_sizes = (128,)

    def title(self, network: Module) -> str:
        return "Qwen-Image"

    def block_forwards(self, network: Module, block: Module, context: BlockContext) -> list[Replacement]:
        settings = context.config.settings
        if not settings.linears or type(block) is not host.QwenImageTransformerBlock:
            return []
        plain = (each for each in (block.txt_mlp, block.img_mlp) if type(each) is host.FeedForward)
        mlps = [Mlp(each, [each.net[0].proj], "gelu_tanh", each.net[2], context) for each in plain]
        forwards: list[Replacement] = [*map(MlpForward, mlps)]
        if settings.precision and len(mlps) == 2 and type(block.attn) is host.Attention:
            forwards.append(BlockForward(block, mlps, context))
        return forwards

    def tiny_blocks(self, network: Module, noise: Noise, **factory: Any) -> list[Tiny]:
        text, tokens, width = 7, 19, 256
        arguments = {
            "x": noise(1, tokens, width),
            "encoder_hidden_states": noise(1, text, width),
            "encoder_hidden_states_mask": noise(1, text),
            "temb": noise(2, width),
            "image_rotary_emb": rope_table(noise(1, 1, text + tokens, 64)),
            "timestep_zero_index": 12,
        }
        return [(host.QwenImageTransformerBlock(width, 2, 128, **factory), arguments)]
