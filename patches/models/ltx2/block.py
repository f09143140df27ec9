"""LTX-2's block. Video and audio each attend to themselves, to the prompt and to each other, and then have an MLP."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...blocks.context import BlockContext
from ...blocks.cross_attention import CrossAttention, Rope
from ...blocks.mlp import Mlp
from ...blocks.sublayer import Sublayer, modulated
from ...settings import Module, Options
from ..replacement import UNKNOWN_MASK, UNKNOWN_ROPE, BlockReplacement, Call
from .attention import AttentionForward, cross_attention, is_table

_NORM = ("rms", 1e-6)
_VIDEO, _AUDIO = range(2)
# Where each sublayer's shift, scale and gate begin in a stream's table.
_ATTENTION, _MLP, _PROMPT = 0, 3, 6
_EACH_STREAM_HAS = (
    "context",
    "timestep",
    "pe",
    "cross_pe",
    "cross_scale_shift_timestep",
    "cross_gate_timestep",
    "prompt_timestep",
)


class Stream(NamedTuple):
    """The video's or the audio's. Its timesteps are for all its tokens, for each frame, or for each token."""

    x: Tensor
    table: Tensor
    cross_table: Tensor  # the scale and shift towards the video, the same towards the audio, and the gate
    prompt_table: Tensor | None
    context: Tensor
    timestep: Any
    pe: Any
    cross_pe: Any
    cross_scale_shift_timestep: Any
    cross_gate_timestep: Any
    prompt_timestep: Any

    def gated(self, first: int) -> list[Sublayer]:
        shift, scale, gate = _columns(self.table, self.timestep, first, 3)
        return self._sublayers(scale, shift, gate)

    def towards(self, stream: int, gated: bool) -> list[Sublayer]:
        scale, shift = _columns(self.cross_table[:4], self.cross_scale_shift_timestep, 2 * stream, 2)
        return self._sublayers(
            scale, shift, _columns(self.cross_table[4:], self.cross_gate_timestep, 0, 1)[0] if gated else None
        )

    def with_prompt(self) -> tuple[list[Sublayer], Tensor]:
        """From LTX-2.3 on, both sides are modulated."""
        if self.prompt_table is None:
            zeros = self.x.new_zeros(1, 1, self.x.shape[2])
            return self._sublayers(zeros, zeros, None), self.context
        shift, scale = _columns(self.prompt_table, self.prompt_timestep, 0, 2)
        return self.gated(_PROMPT), torch.addcmul(shift, self.context, 1 + scale)

    def _sublayers(self, scale: Tensor, shift: Tensor, gate: Tensor | None) -> list[Sublayer]:
        rows, tokens = scale.shape[1], self.x.shape[1]
        index = (
            None if rows == 1 else torch.arange(tokens, dtype=torch.int32, device=scale.device) // -(-tokens // rows)
        )
        return modulated(self.x, self.x, _NORM, (1 + scale, shift, gate), index)


def _columns(table: Tensor, timestep: Any, first: int, count: int) -> tuple[Tensor, ...]:
    """Each [batch, rows, width]. The host's CompressedTimestep holds a row for each frame."""
    timed = (timestep if isinstance(timestep, Tensor) else timestep.data).unflatten(2, (len(table), -1))
    return (table[first : first + count].to(timed) + timed[:, :, first : first + count]).unbind(2)


class BlockForward(BlockReplacement):
    arguments = tuple(f"{side}_{name}" for side in "va" for name in _EACH_STREAM_HAS)
    audio_hears_first = False  # whether it attends to the video before the video has attended to it

    def __init__(self, block: Module, attention: AttentionForward, mlps: list[Mlp], context: BlockContext) -> None:
        super().__init__(block, context)
        self.attention, self.mlps = attention, mlps
        # The audio has few tokens, so its self-attention is exact too.
        names = ("attn2", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn", "audio_attn1")
        parts = [
            (cross_attention(each, context), context.host.lessor(each)) for each in map(block.get_submodule, names)
        ]
        self.to_prompt, self.to_other, self.audio_to_itself = parts[:2], parts[2:4], parts[4]

    def declines(self, x: tuple[Tensor, Tensor], call: Call) -> str | None:
        tables = [
            (call.get(f"{side}_{name}"), each)
            for side, each in zip("va", x, strict=True)
            for name in ("pe", "cross_pe")
        ]
        if not all(is_table(*each) for each in tables):
            return UNKNOWN_ROPE
        if (mask := call.get("attention_mask")) is not None and (mask.ndim != 4 or mask.shape[1:3] != (1, 1)):
            return UNKNOWN_MASK
        if self.module.cross_attention_adaln and call.get("v_prompt_timestep") is None:
            return "its prompt's modulation has no timestep"
        own = {"pe": call["v_pe"], "mask": call.get("self_attention_mask")}
        return self.attention.declines(x[_VIDEO], call | own)

    def forward(
        self,
        x: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        self_attention_mask: Any = None,
        transformer_options: Options | None = None,
        **of_streams: Any,
    ) -> tuple[Tensor, Tensor]:
        """In place, as the host's."""
        options = transformer_options or {}
        video, audio = streams = [self._stream(at, x[at], of_streams) for at in (_VIDEO, _AUDIO)]
        has_audio = audio.x.numel() > 0
        runs = [
            at for at, on in enumerate((options.get("run_vx", True), has_audio and options.get("run_ax", True))) if on
        ]
        for at in runs:
            sublayers = streams[at].gated(_ATTENTION)
            if at == _VIDEO:
                self.attention.stream(sublayers, video.pe, self_attention_mask)
            else:
                self._attend(*self.audio_to_itself, sublayers, audio.pe, sublayers, audio.pe)
            attention, lease = self.to_prompt[at]
            sublayers, prompt = streams[at].with_prompt()
            with lease(video.x) as leased:
                attention.stream(leased, sublayers, [attention.projection(leased, 0)(prompt)], mask=attention_mask)
            del sublayers
        crosses = [at for at in runs if has_audio and options.get(("a2v_cross_attn", "v2a_cross_attn")[at], True)]
        others = [audio._replace(x=audio.x.clone()) if self.audio_hears_first else audio, video]
        for at in reversed(crosses) if self.audio_hears_first else crosses:
            own, other = streams[at], others[at]
            self._attend(
                *self.to_other[at], own.towards(at, True), own.cross_pe, other.towards(at, False), other.cross_pe
            )
        for at in runs:
            self.mlps[at].stream(streams[at].gated(_MLP))
        return video.x, audio.x

    def _stream(self, at: int, x: Tensor, call: Call) -> Stream:
        block, prefix, plain = self.module, ("", "audio_")[at], self.context.host.plain
        cross = (block.scale_shift_table_a2v_ca_video, block.scale_shift_table_a2v_ca_audio)[at]
        tables = (
            getattr(block, f"{prefix}scale_shift_table"),
            cross,
            getattr(block, f"{prefix}prompt_scale_shift_table", None),
        )
        return Stream(*map(plain, (x, *tables)), *(call.get(f"{'va'[at]}_{name}") for name in _EACH_STREAM_HAS))

    @staticmethod
    def _attend(
        attention: CrossAttention, lease: Any, own: list[Sublayer], pe: Any, other: list[Sublayer], other_pe: Any
    ) -> None:
        with lease(own[0].source) as leased:
            attention.stream(leased, own, [attention.memory_of(leased, other, Rope(*other_pe))], Rope(*pe))


class EarlyBlockForward(BlockForward):
    """As ComfyUI 0.30 has it."""

    audio_hears_first = True
