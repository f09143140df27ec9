"""Exact attention for a few queries, to keys and values that stream by and are never all at hand."""

import torch
from torch import Tensor

_KEYS_AT_ONCE = 8192


class ExactRows:
    """All tensors are one sequence's [tokens, heads, dim], after their norm and RoPE."""

    def __init__(self, q: Tensor, scale: float) -> None:
        self.q, self.scale = q.transpose(0, 1), scale
        self.parts: list[Tensor] = []
        self.log_totals: list[Tensor] = []

    def add(self, k: Tensor, v: Tensor) -> None:
        # Query heads that share a key head are just more of its queries.
        q = self.q.reshape(k.shape[1], -1, k.shape[2])
        for keys, values in zip(k.split(_KEYS_AT_ONCE), v.split(_KEYS_AT_ONCE), strict=True):
            log_weights, log_total = self._log_softmax(q, keys.permute(1, 2, 0))
            self.parts.append(log_weights.exp_().to(v.dtype) @ values.transpose(0, 1))
            self.log_totals.append(log_total)

    def result(self) -> Tensor:
        """In float32. The parts are merged by their shares of softmax's denominator."""
        merged = (torch.stack(self.parts) * torch.stack(self.log_totals).softmax(0)).sum(0)
        return merged.view(self.q.shape).transpose(0, 1)

    def _log_softmax(self, q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """A 16-bit product rounds its logits. A second one gives what was lost, with no float32 copy of the keys."""
        rounded = torch.baddbmm(q.new_zeros(()), q, keys, beta=0, alpha=self.scale)
        logits = torch.baddbmm(rounded, q, keys, beta=-1, alpha=self.scale).float().add_(rounded)
        del rounded
        log_weights = logits.log_softmax(-1)
        return log_weights, logits[..., :1] - log_weights[..., :1]
