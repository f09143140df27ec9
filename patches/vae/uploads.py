"""Copies from RAM to the card. They go through pinned RAM, or each would wait for all that the card has yet to do."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .layer import CHUNK

_BATCH_BYTES = 32 << 20  # staged at once, as waking PyTorch's threads takes longer than copying a strip's chunk


def uploaded(clip: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Its first frame, then a chunk at a time."""
    frames, pinned = CHUNK * max(_BATCH_BYTES // clip[:CHUNK].nbytes, 1), device.type == "cuda"
    batches = clip.tensor_split(list(range(1, len(clip), frames)))
    staged = _staged_ahead(batches, pinned) if clip.is_cpu else batches
    return (chunk.to(device, non_blocking=pinned) for batch in staged for chunk in batch.split(CHUNK))


def _staged_ahead(batches: Iterable[Tensor], pinned: bool) -> Iterator[Tensor]:
    """A thread copies the next one while this one's kernels are launched."""
    copy = torch.inference_mode()(Tensor.copy_)
    with ThreadPoolExecutor(1, "thyme-uploads") as worker:
        copies = (worker.submit(copy, batch.new_empty(batch.shape, pin_memory=pinned), batch) for batch in batches)
        current = next(copies)
        for following in copies:
            yield current.result()
            current = following
        yield current.result()
