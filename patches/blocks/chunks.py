"""How much of a sequence is worked on at once. No choice here changes a result."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.tensors import ceil_div
from .waves import Tiling, best_size

MIB = 1 << 20
KEY_BLOCK = 128  # K and V are quantised in blocks of this many tokens, which no chunk may split
MOST_ROWS = 16384  # larger chunks are no faster
# The host's kernels may round differently by size, so the chunks that they get never depend on free memory.
OUTER_ROWS = 4096  # for the embedding and the head
CROSS_ROWS = 6144  # for cross-attention

# What a chunk's tensors may take while K and V are held: a share of the residual's size, and at least so many bytes.
_WORKSPACES = {"balanced": (0.8, 128 * MIB), "lowest": (0.3, 48 * MIB)}
MEMORY_MODES = tuple(_WORKSPACES)


@dataclass(frozen=True)
class ChunkPlanner:
    memory: str
    free_bytes: int  # on the card, as sampling began

    def beside_keys(self, residual: Tensor) -> int:
        """The bytes for a chunk, while one sequence's 8-bit K and V, about as large as its residual, are held."""
        share, least = _WORKSPACES[self.memory]
        size = residual.numel() * residual.element_size()
        affordable = max((self.free_bytes - 2 * size) // 2, _WORKSPACES["lowest"][1])
        return min(max(int(share * size), least), affordable)

    def needs_frugality(self, residual: Tensor) -> bool:
        """Whether `lowest` rules out holding 16-bit Q, K and V. It does not where they fit its least workspace."""
        return self.memory == "lowest" and 3 * residual.numel() * residual.element_size() > _WORKSPACES["lowest"][1]

    def fits_beside_keys(self, residual: Tensor, row_bytes: int) -> bool:
        """As one chunk."""
        return residual.shape[0] <= _rows(self.beside_keys(residual), row_bytes)

    def chunks_beside_keys(
        self, residual: Tensor, row_bytes: int, tilings: tuple[Tiling, ...], step: int = KEY_BLOCK, early: int = 0
    ) -> list[slice]:
        return fastest_split(residual, _rows(self.beside_keys(residual), row_bytes), tilings, step, early)

    def chunks(self, residual: Tensor, row_bytes: int, tilings: tuple[Tiling, ...]) -> list[slice]:
        """For a pass that holds no K and V, and so has their memory too."""
        beside = self.beside_keys(residual)
        workspace = beside + residual.numel() * residual.element_size()
        # An image's block waits for Python, so a second chunk's launches cost more than its memory.
        if self.memory == "balanced" and residual.shape[0] <= _rows(workspace + beside, row_bytes):
            workspace += beside
        return fastest_split(residual, _rows(workspace, row_bytes), tilings)

    def head_groups(self, residual: Tensor, heads: int, head_bytes: int) -> list[slice]:
        most = max(2 * self.beside_keys(residual) // head_bytes, 1)
        return split(heads, ceil_div(heads, ceil_div(heads, most)))


def split(count: int, size: int, early: int = 0) -> list[slice]:
    """Parts of `size`, the first of them `early` shorter."""
    return [slice(max(start, 0), min(start + size, count)) for start in range(-early, count, size)]


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    out = rows.new_empty(len(rows), width, dtype=dtype)
    for part in split(len(rows), OUTER_ROWS):
        out[part] = function(rows[part])
    return out


def fastest_split(
    residual: Tensor, most: int, tilings: tuple[Tiling, ...], step: int = KEY_BLOCK, early: int = 0
) -> list[slice]:
    """Parts that end on multiples of `step`, for a sequence that starts `early` tokens past one."""
    tokens = residual.shape[0]
    if tokens <= most:
        return [slice(0, tokens)]
    return split(tokens, best_size(residual.device, tokens + early, most, step, tilings), early)


def _rows(workspace: int, row_bytes: int) -> int:
    return max(min(workspace // row_bytes, MOST_ROWS) // KEY_BLOCK, 1) * KEY_BLOCK
