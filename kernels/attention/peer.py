"""What the attention backends that call another package share."""

from abc import ABC

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..notices import notice
from . import norm_rope_kernel
from .backend import AttentionBackend
from .exact import ExactAttention
from .norm_rope import NormRope

MOST_ELEMENTS = 2**31 - 2**24  # what 32-bit offsets reach, less room for padding
TOO_LARGE = "a tensor is too large for its 32-bit offsets"


def attend_exactly(q: Tensor, k: Tensor, v: Tensor, scale: float, peer: str, cause: str) -> Tensor:
    """For a cause that shows only in the call itself, after dispatch."""
    notice(f"attention runs on exact, not on {peer} ({cause})")
    # Not cuDNN: this may be a graph capture whose warm-up never came here, and cuDNN allocates on first use.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return ExactAttention().attend(q, k, v, scale, "accurate")


def normed(x: Tensor, norm_rope: NormRope, out: Tensor | None = None) -> Tensor:
    if norm_rope_kernel.usable(x):
        return norm_rope_kernel.apply(x, norm_rope, out)
    return norm_rope.apply(x) if out is None else out.copy_(norm_rope.apply(x))


class PeerAttention(AttentionBackend, ABC):
    def apply_norm_rope(self, x: Tensor, norm_rope: NormRope) -> Tensor:
        return normed(x, norm_rope)
