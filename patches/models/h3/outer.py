"""H3's embedding and head in chunks. The host's own code runs on each slice."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ...blocks.chunks import OUTER_ROWS, split
from ...blocks.context import BlockContext
from ...hosts.foreign import is_replaced
from ...replacement import OuterForward, Replacement
from ...settings import Module

Segment = tuple[int, int, int | Tensor]  # start, stop, and the modulation's row: one for all, or one for each token


class EmbeddingForward(Replacement):
    """Gives the model's dtype at once, so that the float32 result exists only a chunk at a time."""

    arguments = ("rows",)

    def __init__(self, module: Module, run: BlockContext) -> None:
        super().__init__(module, run)
        self.result: weakref.ref[Tensor] | None = None

    def why_unfit(self) -> str | None:
        return None

    def forward(self, rows: Tensor) -> Tensor:
        out = rows.new_empty(len(rows), self.module.out_features, dtype=self.run.dtype)
        for part in split(len(rows), OUTER_ROWS):
            out[part] = self.host(rows[part])
        if not torch.compiler.is_compiling():
            self.result = weakref.ref(out)
        return out


class EmbeddingRelease(Replacement):
    """The host copies the embedding into the stream and never drops it. It asks for RoPE next, so we empty it then."""

    method = "rope_freqs"

    def __init__(self, network: Module, embedding: EmbeddingForward) -> None:
        super().__init__(network, embedding.run)
        self.embedding = embedding

    def bypassed_modules(self) -> list[Module]:
        return [self.module.video_patch_proj]

    def why_unfit(self) -> str | None:
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self.embedding.result is not None:
            embedded, self.embedding.result = self.embedding.result(), None
            if embedded is not None and not self.patched_inside and not is_replaced(self.module, "_forward"):
                embedded.set_(embedded.new_empty(0).untyped_storage())
        return self.host(*args, **kwargs)


class HeadModulation(OuterForward):
    """Its weight is large and may be offloaded, so all slices of the head share one call."""

    def __init__(self, module: Module, run: BlockContext) -> None:
        super().__init__(module, run)
        self.shared: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs) if self.shared is None else self.shared


class HeadForward(OuterForward):
    """Calls the host's head on slices of the video. Whatever else it takes, such as a bank's sigmas, passes through."""

    arguments = ("x", "t_emb", "video_seg", "audio_seg")

    def __init__(self, module: Module, modulation: HeadModulation) -> None:
        super().__init__(module, modulation.run)
        self.modulation = modulation

    def __call__(
        self, x: Tensor, t_emb: Tensor, video_seg: Segment, audio_seg: Segment, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        results: list[tuple[Tensor, Tensor]] = []
        self.modulation.shared = self.modulation.host(t_emb)
        try:
            for part in split(video_seg[1] - video_seg[0], OUTER_ROWS):
                audio = _within(audio_seg, slice(0, 1)) if results else audio_seg
                results.append(self.host(x, t_emb, _within(video_seg, part), audio, *args, **kwargs))
        finally:
            self.modulation.shared = None
        return torch.cat([video for video, _ in results]), results[0][1]


def _within(segment: Segment, part: slice) -> Segment:
    start, stop, row = segment
    return start + part.start, min(start + part.stop, stop), row[part] if isinstance(row, Tensor) and row.ndim else row
