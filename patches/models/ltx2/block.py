"""LTX-2's block. Video and audio each attend to themselves, to the prompt and to each other, and then have an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...blocks.context import BlockContext
from ...blocks.cross_attention import Rope
from ...blocks.mlp import Mlp
from ...blocks.sublayer import Sublayer, columns, modulated, row_of_each_token
from ...settings import Module, Options
from ..replacement import UNKNOWN_MASK, UNKNOWN_ROPE, BlockReplacement, Call
from .attention import AttentionForward, cross_attention, is_table

_VIDEO, _AUDIO = range(2)
_ATTENTION, _MLP, _PROMPT = 0, 3, 6  # where each sublayer's shift, scale and gate begin in a stream's table
_TIMESTEPS = ("timestep", "cross_scale_shift_timestep", "cross_gate_timestep", "prompt_timestep")
_EACH_STREAM_HAS = ("context", "pe", "cross_pe", *_TIMESTEPS)


class Stream:
    """The video's or the audio's. Its timesteps are for all its tokens, for each frame, or for each token."""

    def __init__(self, block: Module, at: int, x: Tensor, call: Call, context: BlockContext) -> None:
        prefix, side = (("", "video"), ("audio_", "audio"))[at]
        names = f"{prefix}scale_shift_table", f"scale_shift_table_a2v_ca_{side}", f"{prefix}prompt_scale_shift_table"
        self.x: Tensor = context.host.plain(x)
        self.given: Call = {name: call.get(f"{side[0]}_{name}") for name in _EACH_STREAM_HAS}
        table, self.cross_table, self.prompt_table = (context.host.plain(getattr(block, each, None)) for each in names)
        if x.numel():  # a run may have no audio
            self.own = columns(self._timed(table, "timestep"), x.dtype)
        if self.given["cross_scale_shift_timestep"] is not None:
            # The scale and shift towards the video, and the same towards the audio.
            timed = self._timed(self.cross_table[:4], "cross_scale_shift_timestep")
            self.cross = columns(timed, x.dtype, slice(0, None, 2))
        self._indices: dict[int, Tensor | None] = {}

    def gated(self, first: int) -> list[Sublayer]:
        return self._sublayers(self.x, self.own[first:])

    def towards(self, stream: int, source: Tensor | None = None) -> tuple[list[Sublayer], Rope]:
        """Given a `source`, it is only read."""
        tables = [self.cross[2 * stream + 1], self.cross[2 * stream]]
        if source is None:
            tables.append(self._timed(self.cross_table[4:], "cross_gate_timestep")[:, :, 0].to(self.x.dtype))
        return self._sublayers(self.x if source is None else source, tables), Rope(*self.given["cross_pe"])

    def with_prompt(self) -> tuple[list[Sublayer], Tensor]:
        """From LTX-2.3 on, both sides are modulated."""
        x, prompt = self.x, self.given["context"]
        if self.prompt_table is None:
            return self._sublayers(x, columns(x.new_zeros(1, 1, 2, x.shape[2]), x.dtype)), prompt
        shift, scale = columns(self._timed(self.prompt_table, "prompt_timestep"), x.dtype)
        return self.gated(_PROMPT), torch.addcmul(shift, prompt, scale)

    def _timed(self, table: Tensor, name: str) -> Tensor:
        """A CompressedTimestep holds a row for each frame."""
        timestep = self.given[name]
        rows = (timestep if isinstance(timestep, Tensor) else timestep.data).unflatten(2, (table.shape[0], -1))
        return table.to(rows) + rows

    def _sublayers(self, x: Tensor, tables: Sequence[Tensor]) -> list[Sublayer]:
        if (rows := tables[0].shape[1]) not in self._indices:
            self._indices[rows] = row_of_each_token(rows, x.shape[1], x.device)
        return modulated(x, x, ("rms", 1e-6), tables, self._indices[rows])


class BlockForward(BlockReplacement):
    arguments = tuple(f"{side}_{name}" for side in "va" for name in _EACH_STREAM_HAS)
    audio_hears_first = False  # whether it attends to the video before the video has attended to it

    def __init__(self, block: Module, attention: AttentionForward, mlps: list[Mlp], context: BlockContext) -> None:
        super().__init__(block, context)
        self.attention, self.mlps = attention, mlps
        self.audio_attention = cross_attention(block.audio_attn1, context)  # it has few tokens, so it is exact too
        self.prompts = [cross_attention(each, context) for each in (block.attn2, block.audio_attn2)]
        self.crosses = [
            cross_attention(each, context) for each in (block.audio_to_video_attn, block.video_to_audio_attn)
        ]

    def declines(self, x: tuple[Tensor, Tensor], call: Call) -> str | None:
        sides = zip("va", x, strict=True)
        if not all(is_table(call.get(f"{side}_{pe}"), each) for side, each in sides for pe in ("pe", "cross_pe")):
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
        options, has_audio = transformer_options or {}, x[_AUDIO].numel() > 0
        video, audio = streams = [Stream(self.module, at, x[at], of_streams, self.context) for at in (_VIDEO, _AUDIO)]
        runs = [at for at in range(1 + has_audio) if options.get(("run_vx", "run_ax")[at], True)]
        for at in runs:
            if at == _VIDEO:
                self.attention.stream(video.gated(_ATTENTION), video.given["pe"], self_attention_mask)
            else:
                itself = audio.gated(_ATTENTION), Rope(*audio.given["pe"])
                self.audio_attention.to_residual(*itself, *itself)
            self.prompts[at].to_prompt(*streams[at].with_prompt(), attention_mask)
        crosses = [at for at in runs if has_audio and options.get(("a2v_cross_attn", "v2a_cross_attn")[at], True)]
        heard = [audio.x.clone() if self.audio_hears_first else audio.x, video.x]
        for at in reversed(crosses) if self.audio_hears_first else crosses:
            self.crosses[at].to_residual(*streams[at].towards(at), *streams[1 - at].towards(at, heard[at]))
        for at in runs:
            self.mlps[at].stream(streams[at].gated(_MLP))
        return video.x, audio.x


class EarlyBlockForward(BlockForward):
    """As ComfyUI 0.30 has it."""

    audio_hears_first = True
