"""What holds for a whole run, and apart from it, what the guard may change for one block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import attention, linear
from ...kernels.attention.backend import STREAMED, AttentionBackend
from ...kernels.linear.operands import Residual, Rows, Weight
from ..guard.sampler import ErrorSampler
from ..settings import Settings
from .chunks import ChunkPlanner
from .host import Host


def torch_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)) for x in (q, k, v))
    return attention.EXACT.attend(q, k, v, q.shape[3] ** -0.5, "accurate").flatten(2)


@dataclass(frozen=True)
class Config:
    settings: Settings
    host: Host
    device: torch.device
    dtype: torch.dtype
    chunks: ChunkPlanner
    exact_attention: Callable[[Tensor, Tensor, Tensor, int], Tensor] = torch_attention  # on [batch, tokens, width]
    loop_patched_by: Callable[[], str | None] = str  # the network's methods that pass the residual on
    blocks_patched_by: Callable[[], str | None] = str  # the blocks' own forwards and hooks


class BlockContext:
    def __init__(self, config: Config) -> None:
        self.config, self.host, settings = config, config.host, config.settings
        self.precision = settings.precision or "fast"
        self.attention_backend, self.linear_backend = settings.attention_backend, settings.linear_backend
        self.posted_sampler: ErrorSampler | None = None

    def sampler(self, like: Tensor) -> ErrorSampler | None:
        """Where the guard is sampling. A graph would replay the comparison at every step, so none gets it."""
        if torch.compiler.is_compiling() or self.posted_sampler is None:
            return None
        return None if like.is_cuda and torch.cuda.is_current_stream_capturing() else self.posted_sampler

    def attention(self, like: Tensor, heads: int, head_size: int, tokens: int, cached: int | None) -> AttentionBackend:
        """For one sequence. A cache of `cached` keys outlives the block, so it must be small."""
        lowest = cached is not None or self.config.chunks.needs_frugality(like)
        size = heads, tokens, cached or tokens, STREAMED
        call = attention.call_of(like.device, like.dtype, head_size, self.precision, (), size, lowest)
        return attention.dispatcher.choose(self.attention_backend, call)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor | None:
        """For whole NHD tensors. None where exact attention is the choice."""
        q, k, v = map(self.host.plain, (q, k, v))
        if attention.choose_for(q, k, self.attention_backend, self.precision).name == "exact":
            return None
        out = attention.attend(q, k, v, scale=scale, precision=self.precision, backend=self.attention_backend)
        if (sampler := self.sampler(q)) and sampler.checks_attention and out.numel():
            index = sampler.tokens(q.shape[1]).index
            sampler.whole_attention(q[0, index], k[0], v[0], scale, out[0, index])
        return out

    def project(
        self, rows: Rows, weight: Weight, out: Tensor | None = None, residual: Residual | None = None
    ) -> Tensor:
        self.host.check_interrupt()
        y = self.host.plain(linear.apply(rows, weight, residual=residual, out=out, backend=self.linear_backend))
        if sampler := self.sampler(y):  # a pass is at its fullest while a linear's input, codes and output all exist
            sampler.samples.note_memory(sampler.block)
        return y
