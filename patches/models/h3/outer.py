"""H3's embedding and head in chunks. The host's own code runs on each slice."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, in_chunks, split
from ...settings import Module
from ..replacement import Replacement

ModulatedRange = tuple[int, int, int | Tensor]  # start, stop, and the modulation's row: for all, or for each token


class EmbeddingForward(Replacement):
    """Gives the model's dtype at once, so that the float32 result exists only a chunk at a time."""

    result: "weakref.ref[Tensor] | None" = None

    def forward(self, x: Tensor) -> Tensor:
        out = in_chunks(self.host, x, self.module.out_features, self.context.config.dtype)
        if not torch.compiler.is_compiling():
            self.result = weakref.ref(out)
        return out


class EmbeddingRelease(Replacement):
    """The host copies the embedding into the residual and keeps it. It asks for RoPE next, so we empty it then."""

    method = "rope_freqs"

    def __init__(self, network: Module, embedding: EmbeddingForward) -> None:
        super().__init__(network, embedding.context)
        self.embedding = embedding

    def bypassed(self) -> list[Module]:
        return [self.module.video_patch_proj]

    def forward(self, x: Any, **call: Any) -> Any:
        if not torch.compiler.is_compiling() and self.embedding.result is not None:
            embedded, self.embedding.result = self.embedding.result(), None
            if embedded is not None and not self.context.config.loop_patched_by():
                embedded.set_(embedded.new_empty(0).untyped_storage())
        return self.host(x, **call)


class HeadModulation(Replacement):
    """Its weight is large and may be offloaded, so all slices of the head share one call."""

    shared: Any = None

    def forward(self, x: Tensor, **call: Any) -> Any:
        return self.host(x, **call) if self.shared is None else self.shared


class HeadForward(Replacement):
    """Calls the host's head on slices of the video. Whatever else it takes, such as a bank's sigmas, passes through."""

    def __init__(self, module: Module, modulation: HeadModulation) -> None:
        super().__init__(module, modulation.context)
        self.modulation = modulation

    def forward(
        self, x: Tensor, t_emb: Tensor, video_seg: ModulatedRange, audio_seg: ModulatedRange, **call: Any
    ) -> tuple[Tensor, Tensor]:
        results: list[tuple[Tensor, Tensor]] = []
        self.modulation.shared = self.modulation.host(t_emb)
        try:
            for part in split(video_seg[1] - video_seg[0], OUTER_ROWS):
                audio = _within(audio_seg, slice(0, 1)) if results else audio_seg
                results.append(self.host(x, t_emb, _within(video_seg, part), audio, **call))
        finally:
            self.modulation.shared = None
        return torch.cat([video for video, _ in results]), results[0][1]


def _within(whole: ModulatedRange, part: slice) -> ModulatedRange:
    start, stop, row = whole
    return start + part.start, min(start + part.stop, stop), row[part] if isinstance(row, Tensor) and row.ndim else row
