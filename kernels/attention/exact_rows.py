"""Exact attention for a few queries, to keys and values that stream by and are never all at hand."""

import functools

import torch
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS
from ..cards import card_of
from ..tensors import vectorizable
from .backend import with_positive_scale

_RUN = 1024  # keys that are attended to on their own: so few queries would not fill the card otherwise


class ExactRows:
    """All tensors are one sequence's [tokens, heads, dim], after their norm and RoPE."""

    def __init__(self, q: Tensor, scale: float) -> None:
        self.q, self.scale = with_positive_scale(q.transpose(0, 1).contiguous(), scale)
        self.parts: list[Tensor] = []  # [runs, key heads, queries, dim]
        self.log_totals: list[Tensor] = []  # [runs, key heads, queries]

    def add(self, k: Tensor, v: Tensor, bias: Tensor | None = None) -> None:
        """`bias` is finite, [queries, keys]."""
        fused = bias is None and k.dtype in HALF_DTYPES and card_of(k.device).arch in TENSOR_CORE_ARCHS
        q = self.q.view(1, k.shape[1], -1, k.shape[2])  # query heads that share a key head are more of its queries
        count = k.shape[0]
        size = _run_for(count)
        whole = count // size * size
        for tokens, run in ((slice(whole), size), (slice(whole, None), count - whole)):
            if run and tokens.stop != 0:
                keys, values = (x[tokens].unflatten(0, (-1, run)).transpose(1, 2) for x in (k, v))
                if fused:
                    part, log_total = _fused(q, keys, values, self.scale)
                else:
                    biases = None if bias is None else bias[:, tokens].repeat(q.shape[2] // len(bias), 1)
                    part, log_total = _in_float32(q, keys, values, self.scale, biases)
                self.parts.append(part)
                self.log_totals.append(log_total)

    def result(self) -> Tensor:
        """In float32. The parts are merged by their shares of softmax's denominator."""
        merged = (torch.cat(self.parts) * torch.cat(self.log_totals).softmax(0)[..., None]).sum(0)
        return merged.view(self.q.shape).transpose(0, 1)


def exact_rows(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """Where K and V are at hand."""
    rows = ExactRows(q, scale)
    rows.add(k, v, bias)
    return rows.result()


@functools.lru_cache(maxsize=64)
def _run_for(keys: int) -> int:
    """One that leaves no rest, if there is one of about the right size."""
    return next((run for run in range(3 * _RUN // 2, _RUN // 4, -1) if keys % run == 0), _RUN)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel that PyTorch has on every system, called by its own name, as only so does it give the totals."""
    operands = q.repeat(len(k), 1, 1, 1), vectorizable(k), vectorizable(v)
    out, log_totals, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*operands, None, True, scale=scale)
    return out, log_totals[..., : q.shape[2]]


def _in_float32(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = torch.stack([q[0].float() @ run.float().mT for run in k]) * scale
    if bias is not None:
        logits += bias.unflatten(1, (len(k), -1)).transpose(0, 1)[:, None]
    parts = [weights @ run.float() for weights, run in zip(logits.softmax(-1), v, strict=True)]
    return torch.stack(parts), logits.logsumexp(-1)
