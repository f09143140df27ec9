"""Copies from the card to RAM while the card works on. Touching new pages of RAM alone takes as long as a layer."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor


class Downloads:
    """All have arrived when `with` ends."""

    def __init__(self, in_flight: int) -> None:
        self._in_flight, self._waiting = in_flight, deque[Future[None]]()
        self._worker = ThreadPoolExecutor(1, "thyme-downloads")

    def __enter__(self) -> "Downloads":
        return self

    def __exit__(self, *_: object) -> None:
        with self._worker:
            self.settle()

    def copy(self, place: Tensor, x: Tensor) -> None:
        if x.is_cuda and place.is_cpu:
            self.settle(self._in_flight - 1)
            pinned, arrival = x.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
            arrival.record(torch.cuda.current_stream(x.device))
            self._waiting.append(self._worker.submit(_unload, place, pinned, arrival))
        else:
            place.copy_(x)

    def settle(self, left: int = 0) -> None:
        while len(self._waiting) > left:
            self._waiting.popleft().result()


class Buffer:
    """Stands for a tensor that the host's code slices and copies into. Any other use waits for those copies."""

    def __init__(self, tensor: Tensor, downloads: Downloads) -> None:
        self._tensor, self._downloads, self.shape = tensor, downloads, tensor.shape

    def __getitem__(self, index: Any) -> "Buffer":
        return Buffer(self._tensor[index], self._downloads)

    def __getattr__(self, name: str) -> Any:
        self._downloads.settle()
        return getattr(self._tensor, name)

    def copy_(self, x: Tensor, non_blocking: bool = False) -> None:
        self._downloads.copy(self._tensor, x)


@torch.inference_mode()
def _unload(place: Tensor, pinned: Tensor, arrival: torch.cuda.Event) -> None:
    arrival.synchronize()
    place.copy_(pinned)
