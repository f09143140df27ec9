"""What an attention backend provides. All tensors here are NHD, checked and not empty."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import Backend, Call
from .masks import BiasedQueries, without_hidden
from .norm_rope import NO_NORM_ROPE, NormRope
from .prepared import PreparedKV

PRECISIONS = ("fast", "accurate")
SAMPLE_TOKENS = 256

# What a call may need beyond plain attention.
MASK = "a mask"
KEY_BIAS = "a bias for each key"  # always with ACCURATE
CAUSAL = "causal attention"
GROUPED = "grouped heads"
ACCURATE = "the accurate precision"

STREAMED, WHOLE = range(2)  # from a block, with its norm and RoPE still to do; or as finished tensors


def precision_of(call: Call) -> str:
    return "accurate" if ACCURATE in call.needs else "fast"


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """For a kernel that takes its maximum, and masks its padding, before it scales."""
    return (q, scale) if scale > 0 else (-q, -scale) if scale else (q * 0, 1.0)


def sample_positions(tokens: int, most: int = SAMPLE_TOKENS) -> slice:
    """Tokens that speak for all. They depend on the length alone, so chunking never changes a result."""
    # An odd step does not keep hitting one column of a video's grid.
    step = (tokens + most - 1) // most | 1
    return slice(step // 2, tokens, step)


class Sample(NamedTuple):
    """A few tokens, after their norm and RoPE."""

    k: Tensor
    v: Tensor
    q: Tensor | None = None

    @classmethod
    def of(cls, k: Tensor, v: Tensor, q: Tensor | None = None) -> "Sample":
        keys = sample_positions(k.shape[1])
        return cls(k[:, keys], v[:, keys], None if q is None else q[:, sample_positions(q.shape[1])])


class AttentionBackend(Backend, ABC):
    # Whether its PreparedKV quantises each range as it arrives, so that 16-bit K and V never exist in full.
    streams_tokens = False
    query_tile = 128  # the queries of one head that a multiprocessor takes at a time

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        """Attention with no mask."""

    def attend_with_norm_rope(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_norm_rope: NormRope,
        k_norm_rope: NormRope,
        scale: float,
        precision: str,
    ) -> Tensor:
        """`attend`, for a Q and K that still need their norm and RoPE."""
        return self.attend(
            self.apply_norm_rope(q, q_norm_rope), self.apply_norm_rope(k, k_norm_rope), v, scale, precision
        )

    def attend_masked(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
        """Only for a backend that declares MASK or CAUSAL."""
        raise NotImplementedError

    def attend_biased(self, q: Tensor, k: Tensor, v: Tensor, scale: float, ranges: list[BiasedQueries]) -> Tensor:
        """Only for a backend that declares KEY_BIAS."""
        parts = [self.attend_masked(q[:, part], k, v, scale, bias.as_mask(q.dtype), False) for part, bias, _ in ranges]
        return joined(parts)

    def allocate(self, sample: Sample, capacity: int, precision: str) -> PreparedKV:
        """An empty PreparedKV with room for `capacity` tokens like the sample's."""
        return PlainKV(self, sample.k, capacity, precision)

    def arithmetic(self, precision: str) -> str:
        """Backends and precisions that give the same name round alike."""
        return self.name

    def apply_norm_rope(self, x: Tensor, norm_rope: NormRope) -> Tensor:
        """Q or K after its norm and RoPE, unquantised."""
        return norm_rope.apply(x)

    def sample_of(self, q: Tensor, k: Tensor, v: Tensor, q_norm_rope: NormRope, k_norm_rope: NormRope) -> Sample:
        """For a Q and K that still need their norm and RoPE."""
        queries, keys = sample_positions(q.shape[1]), sample_positions(k.shape[1])
        normed_k = self.apply_norm_rope(k[:, keys], k_norm_rope.at(keys))
        return Sample(normed_k, v[:, keys], self.apply_norm_rope(q[:, queries], q_norm_rope.at(queries)))


class StreamingBackend(AttentionBackend, ABC):
    streams_tokens = frugal = True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        return self.attend_with_norm_rope(q, k, v, NO_NORM_ROPE, NO_NORM_ROPE, scale, precision)

    def attend_with_norm_rope(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_norm_rope: NormRope,
        k_norm_rope: NormRope,
        scale: float,
        precision: str,
    ) -> Tensor:
        kv = self.allocate(self.sample_of(q, k, v, q_norm_rope, k_norm_rope), k.shape[1], precision)
        kv.fill(k, v, 0, k_norm_rope)
        return kv.attend(q, scale, q_norm_rope)

    def attend_biased(self, q: Tensor, k: Tensor, v: Tensor, scale: float, ranges: list[BiasedQueries]) -> Tensor:
        k, v = without_hidden(k, v, ranges)
        kv = self.allocate(Sample.of(k, v, q), k.shape[1], "accurate")
        kv.fill(k, v, 0)
        del k, v
        return joined(
            [kv.attend_biased(q[:, part], scale, bias).mul_(sees.view(-1, 1, 1, 1)) for part, bias, sees in ranges]
        )


class PlainKV(PreparedKV):
    """K and V as they came, for a backend that has no prepared form."""

    def __init__(self, backend: AttentionBackend, k: Tensor, capacity: int, precision: str) -> None:
        super().__init__(k)
        self.backend, self.precision = backend, precision
        self.both = k.new_empty(2, self.batch, capacity, self.heads, self.dim)

    def _store(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope) -> None:
        stop = start + k.shape[1]
        self.both = grown(self.both, stop)
        self.both[0, :, start:stop] = self.backend.apply_norm_rope(k, norm_rope)
        self.both[1, :, start:stop] = v

    def attend(self, q: Tensor, scale: float, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        k, v = self.both[:, :, : self.length]
        return self.backend.attend(self.backend.apply_norm_rope(q, norm_rope), k, v, scale, self.precision).contiguous()

    @property
    def nbytes(self) -> int:
        return self.both.nbytes


def joined(parts: list[Tensor]) -> Tensor:
    """Along the tokens."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def grown(storage: Tensor, size: int) -> Tensor:
    """`storage` with room for `size` along its third dimension, and some to spare if it has to move."""
    held = storage.shape[2]
    if size <= held:
        return storage
    larger = storage.new_empty(*storage.shape[:2], max(size, held + held // 2), *storage.shape[3:])
    larger[:, :, :held] = storage
    return larger
