"""What a model does to Q or K between the projection and attention: an RMS norm, then RoPE."""

from typing import NamedTuple

import torch
from torch import Tensor


class NormRope(NamedTuple):
    """Applies to [batch, tokens, heads, dim]. The result of each step is rounded to x's dtype, as the hosts do."""

    weight: Tensor | None = None  # in x's dtype: [dim] norms each head, and [heads, dim] all heads together
    eps: float = 1e-6
    # Matrices for the first 2 * pairs channels: [batch or 1, tokens, pairs, 2, 2], or with heads after the tokens.
    rope: Tensor | None = None
    split_half: bool = False  # pairs are (i, i + pairs), not (2i, 2i + 1)
    # float32 [batch, tokens]: each token's mean square over all heads, for an x that holds only some of them
    mean_square: Tensor | None = None

    @property
    def turns_heads_apart(self) -> bool:
        return self.rope is not None and self.rope.ndim == 6

    def for_heads(self, heads: slice) -> "NormRope":
        weight = self.weight[heads] if self.weight is not None and self.weight.ndim == 2 else self.weight
        rope = self.rope[:, :, heads] if self.rope is not None and self.turns_heads_apart else self.rope
        return self._replace(weight=weight, rope=rope)

    def at(self, tokens: slice | Tensor) -> "NormRope":
        """For some of the tokens."""
        rope, mean_square = (None if x is None else x[:, tokens] for x in (self.rope, self.mean_square))
        return NormRope(self.weight, self.eps, rope, self.split_half, mean_square)

    def apply(self, x: Tensor) -> Tensor:
        """The unfused steps, in plain PyTorch."""
        if self.weight is not None:
            if self.mean_square is not None:
                mean_square = self.mean_square[..., None, None]
            else:
                mean_square = x.float().square().mean((-2, -1)[-self.weight.ndim :], keepdim=True)
            x = (x * (mean_square + self.eps).rsqrt() * self.weight).to(x.dtype)
        if self.rope is None:
            return x
        pairs = self.rope.shape[-3]
        turned, rest = x[..., : 2 * pairs].float(), x[..., 2 * pairs :]
        first, second = turned.chunk(2, -1) if self.split_half else (turned[..., 0::2], turned[..., 1::2])
        matrices = self.rope if self.turns_heads_apart else self.rope[:, :, None]
        halves = [matrices[..., row, 0] * first + matrices[..., row, 1] * second for row in (0, 1)]
        turned = torch.stack(halves, -2 if self.split_half else -1).flatten(-2)
        return torch.cat([turned.to(x.dtype), rest], -1)


NO_NORM_ROPE = NormRope()


def rope_table(angles: Tensor) -> Tensor:
    """The [..., 2, 2] matrix that turns a pair by each angle."""
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
