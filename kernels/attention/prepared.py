"""K and V that are prepared once, a range at a time, and attended to many times."""

from abc import ABC, abstractmethod

from torch import Tensor

from .checks import check_keys_and_values, check_like, to_nhd
from .masks import KeyBias
from .norm_rope import NO_NORM_ROPE, NormRope


class PreparedKV(ABC):
    """`length` keys and values. What a backend learns from the first of them, such as K's mean, stays frozen."""

    def __init__(self, k: Tensor) -> None:
        self.batch, _, self.heads, self.dim = k.shape
        self.device, self.dtype = k.device, k.dtype
        self.length = 0

    def write(self, k: Tensor, v: Tensor, start: int | None = None, *, layout: str = "NHD") -> None:
        """Puts k and v at token `start`, by default the end. It overwrites what is there, and grows as needed."""
        k, v = to_nhd(layout, k=k, v=v)
        check_keys_and_values(k, v)
        check_like("k", k, self.batch, self.dim, self.dtype, self.device)
        if k.shape[2] != self.heads:
            raise ValueError(f"k has {k.shape[2]} heads, but the prepared keys have {self.heads}")
        start = self.length if start is None else start
        if not 0 <= start <= self.length:
            raise ValueError(f"start must be from 0 to the present length, {self.length}, not {start}")
        self.fill(k, v, start)

    def truncate(self, length: int) -> None:
        """Forgets the tokens from `length` on, and keeps their memory."""
        if not 0 <= length <= self.length:
            raise ValueError(f"length must be from 0 to the present length, {self.length}, not {length}")
        self.length = length

    def fill(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope = NO_NORM_ROPE) -> None:
        """`write` for NHD tensors that are known to fit, with K's norm and RoPE on the way in."""
        if k.shape[0] and k.shape[1]:
            self._store(k, v, start, norm_rope)
        self.length = max(self.length, start + k.shape[1])

    @abstractmethod
    def _store(self, k: Tensor, v: Tensor, start: int, norm_rope: NormRope) -> None:
        """`self.length` is still the length before this range."""

    @abstractmethod
    def attend(self, q: Tensor, scale: float, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        """Contiguous NHD attention of at least one query to at least one key, with Q's norm and RoPE on the way in."""

    def attend_biased(self, q: Tensor, scale: float, bias: KeyBias, norm_rope: NormRope = NO_NORM_ROPE) -> Tensor:
        """`attend`, for a backend that declares KEY_BIAS, and keys prepared for the accurate precision."""
        raise NotImplementedError

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory held."""
