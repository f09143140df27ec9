"""LTX-2's block. Video and audio each attend to themselves, to the prompt and to each other, and then have an MLP."""

from typing import Any

import torch
from torch import Tensor

from ...blocks.context import BlockContext
from ...blocks.cross_attention import CrossAttention, Rope
from ...blocks.mlp import Mlp
from ...blocks.sublayer import Sublayer, modulated, row_of_each_token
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


class Stream:
    """The video's or the audio's. Its timesteps are for all its tokens, for each frame, or for each token."""

    def __init__(self, x: Tensor, table: Tensor, cross_table: Tensor, prompt_table: Tensor | None, given: Call) -> None:
        """`cross_table` has the scale and shift towards the video, the same towards the audio, and the gate."""
        self.x, self.pe, self.cross_pe, self.given = x, given["pe"], given["cross_pe"], given
        self.gate_table, self.prompt_table = cross_table[4:], prompt_table
        if x.numel():  # a run may have no audio
            self.own = self._columns(table, "timestep", slice(1, None, 3))
        if given["cross_scale_shift_timestep"] is not None:
            self.cross = self._columns(cross_table[:4], "cross_scale_shift_timestep", slice(0, None, 2))
        self._indices: dict[int, Tensor | None] = {}

    def gated(self, first: int) -> list[Sublayer]:
        shift, scale, gate = self.own[first : first + 3]
        return self._sublayers(self.x, scale, shift, gate)

    def towards(self, stream: int, source: Tensor | None = None) -> list[Sublayer]:
        """Given a `source`, it is only read."""
        gate = self._columns(self.gate_table, "cross_gate_timestep")[0] if source is None else None
        return self._sublayers(
            self.x if source is None else source, self.cross[2 * stream], self.cross[2 * stream + 1], gate
        )

    def with_prompt(self) -> tuple[list[Sublayer], Tensor]:
        """From LTX-2.3 on, both sides are modulated."""
        if self.prompt_table is None:
            ones = self.x.new_ones(1, 1, self.x.shape[2])
            return self._sublayers(self.x, ones, torch.zeros_like(ones), None), self.given["context"]
        shift, scale = self._columns(self.prompt_table, "prompt_timestep", slice(1, 2))
        return self.gated(_PROMPT), torch.addcmul(shift, self.given["context"], scale)

    def _columns(self, table: Tensor, name: str, scales: slice | None = None) -> tuple[Tensor, ...]:
        """Each [batch, rows, width], with 1 added to the `scales`. A CompressedTimestep holds a row for each frame."""
        timestep = self.given[name]
        timed = (timestep if isinstance(timestep, Tensor) else timestep.data).unflatten(2, (table.shape[0], -1))
        columns = (table.to(timed) + timed).to(self.x.dtype)
        if scales is not None:
            columns[:, :, scales].add_(1)
        return columns.unbind(2)

    def _sublayers(self, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor | None) -> list[Sublayer]:
        if (rows := scale.shape[1]) not in self._indices:
            self._indices[rows] = row_of_each_token(rows, x.shape[1], x.device)
        return modulated(x, x, _NORM, (scale, shift, gate), self._indices[rows])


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
        heard = [audio.x.clone() if self.audio_hears_first else audio.x, video.x]
        for at in reversed(crosses) if self.audio_hears_first else crosses:
            own, other = streams[at], streams[1 - at]
            self._attend(
                *self.to_other[at], own.towards(at), own.cross_pe, other.towards(at, heard[at]), other.cross_pe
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
        x, table, cross, prompt = map(plain, (x, *tables))
        return Stream(x, table, cross, prompt, {name: call.get(f"{'va'[at]}_{name}") for name in _EACH_STREAM_HAS})

    @staticmethod
    def _attend(
        attention: CrossAttention, lease: Any, own: list[Sublayer], pe: Any, other: list[Sublayer], other_pe: Any
    ) -> None:
        with lease(own[0].source) as leased:
            attention.stream(leased, own, [attention.memory_of(leased, other, Rope(*other_pe))], Rope(*pe))


class EarlyBlockForward(BlockForward):
    """As ComfyUI 0.30 has it."""

    audio_hears_first = True
