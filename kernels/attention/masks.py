"""The masks that 8-bit attention takes: a bias for each key, which may differ between a few ranges of queries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST = 1024.0  # in base 2, as csrc/attention_softmax.cuh takes a bias; the negative of it hides a key
_FAR = 8.0  # float16 resolves a bias up to this well
_MOST_RANGES = 8  # each is a launch of its own


class KeyBias(NamedTuple):
    """What is added to each key's logit, alike in all heads."""

    base2: Tensor  # float16 [batch or 1, keys]

    @classmethod
    def of(cls, mask: Tensor) -> "KeyBias":
        """From [batch or 1, keys], boolean or additive."""
        if mask.dtype == torch.bool:
            return cls((mask.half() - 1) * _LARGEST)
        bias = mask.float().clamp(min=torch.finfo(torch.float32).min)
        top = bias.amax(1, keepdim=True)  # softmax ignores what all keys share
        bias = bias - top * (top.abs() > _FAR)
        return cls((bias * math.log2(math.e)).clamp(min=-_LARGEST).half())

    def item(self, item: int) -> "KeyBias":
        return self if len(self.base2) == 1 else KeyBias(self.base2[item, None])

    def hidden(self) -> Tensor:
        return self.base2 <= -_LARGEST

    def as_mask(self, dtype: torch.dtype) -> Tensor:
        """Additive, [batch or 1, 1, 1, keys]."""
        return (self.base2.float() * math.log(2)).to(dtype)[:, None, None]


class BiasedQueries(NamedTuple):
    queries: slice
    bias: KeyBias
    sees_keys: Tensor  # [batch or 1]; where it does not, PyTorch's attention gives zeros


def key_biases(mask: Tensor, queries: int, keys: int) -> list[BiasedQueries] | None:
    """None if the mask, which broadcasts to [batch, heads, queries, keys], is of another kind.

    Finding ranges waits for the card. Traced and captured code cannot, so there the queries must share one row.
    """
    mask = mask[(None,) * (4 - mask.ndim)]
    for axis in (1, 2):  # an expanded view
        mask = mask.narrow(axis, 0, 1) if mask.shape[axis] > 1 and mask.stride(axis) == 0 else mask
    if mask.shape[1] != 1 or not (queries and keys and len(mask)):
        return None
    rows, starts = mask[:, 0].expand(-1, -1, keys), [0]
    if rows.shape[1] > 1:
        if torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        starts += ((rows[:, 1:] != rows[:, :-1]).any(2).any(0).nonzero()[:_MOST_RANGES, 0] + 1).tolist()
    if len(starts) > _MOST_RANGES:
        return None
    stops = [*starts[1:], queries]
    return [_range(slice(start, stop), rows[:, start]) for start, stop in zip(starts, stops, strict=True)]


def _range(queries: slice, row: Tensor) -> BiasedQueries:
    return BiasedQueries(queries, KeyBias.of(row), (row if row.dtype == torch.bool else row > -torch.inf).any(1))


def without_hidden(k: Tensor, v: Tensor, ranges: list[BiasedQueries]) -> tuple[Tensor, Tensor]:
    """Padding may hold anything, which would set the scales. So tokens that are attended to take its place."""
    hidden = torch.stack([each.bias.hidden() for each in ranges]).all(0).expand(len(k), -1)
    places = torch.arange(k.shape[1], device=k.device)
    seen = hidden.byte().argsort(dim=1, stable=True).gather(1, places % (~hidden).sum(1, keepdim=True).clamp(min=1))
    index = torch.arange(len(k), device=k.device)[:, None], torch.where(hidden, seen, places)
    return k[index], v[index]


def bias_of_queries(ranges: Sequence[tuple[slice, KeyBias | None]], positions: Sequence[int]) -> Tensor | None:
    """Additive float32 [positions, keys], for the first sequence of the batch. None if no range has a bias."""
    if (some := next((bias for _, bias in ranges if bias is not None), None)) is None:
        return None
    zeros = KeyBias(torch.zeros_like(some.base2))
    rows = [(queries, (bias or zeros).as_mask(torch.float32)[0, 0]) for queries, bias in ranges]
    return torch.cat([row for at in positions for queries, row in rows if queries.start <= at < queries.stop])
