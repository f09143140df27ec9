"""How one block runs, for the length of a sampling run. The guard may change its precision and its backends."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import attention, linear
from ...kernels.attention.backend import STREAMED, AttentionBackend
from ...kernels.linear.operands import Residual, Rows, Weight
from ..guard.sampler import ErrorSampler
from ..hosts.comfy.formats import plain
from ..hosts.comfy.lease import Layer, WeightLease
from ..settings import Module
from .chunks import ChunkPlanner


@dataclass
class BlockContext:
    budget: ChunkPlanner
    dtype: torch.dtype
    precision: str | None  # None without the attention patch
    int8_linears: bool
    attention_backend: str
    linear_backend: str
    host_attention: Callable[..., Tensor]
    exact_layers: frozenset[Module] = frozenset()
    # Whether only the host's own loop stands between the blocks, so that no other pack can have kept the stream.
    private_stream: bool = False
    hold: type[WeightLease] = WeightLease  # how this host's weights are read
    posted_watch: ErrorSampler | None = None

    @property
    def fuses_blocks(self) -> bool:
        return self.int8_linears and self.precision is not None

    def layer(self, module: Module) -> Layer:
        return Layer(module, module in self.exact_layers)

    def watch(self, like: Tensor) -> ErrorSampler | None:
        """Where the guard is watching. A graph would replay the comparison at every step, so none gets it."""
        if torch.compiler.is_compiling() or self.posted_watch is None:
            return None
        return None if like.is_cuda and torch.cuda.is_current_stream_capturing() else self.posted_watch

    def attention(self, stream: Tensor, heads: int, head_size: int, cached: int | None) -> AttentionBackend:
        """For one sequence's [tokens, width]. A cache of `cached` keys outlives the block, so it must be small."""
        assert self.precision is not None
        size = heads, len(stream), cached or len(stream), STREAMED
        lowest = cached is not None or self.budget.needs_frugality(stream)
        call = attention.call_of(stream.device, stream.dtype, head_size, self.precision, (), size, lowest)
        return attention.dispatcher.choose(self.attention_backend, call)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor | None:
        """For whole NHD tensors. None where the host's own attention is the choice."""
        assert self.precision is not None
        q, k, v = map(plain, (q, k, v))
        if attention.choose_for(q, k, self.attention_backend, self.precision).name == "exact":
            return None
        out = attention.attend(q, k, v, scale=scale, precision=self.precision, backend=self.attention_backend)
        if (watch := self.watch(q)) and watch.checks_attention and out.numel():
            part = watch.tokens(q.shape[1])
            watch.whole_attention(q[0, part], k[0], v[0], q.shape[3] ** -0.5 if scale is None else scale, out[0, part])
        return out

    def project(
        self, rows: Rows, weight: Weight, out: Tensor | None = None, residual: Residual | None = None
    ) -> Tensor:
        y = plain(linear.apply(rows, weight, residual=residual, out=out, backend=self.linear_backend))
        if watch := self.watch(y):  # a pass is at its fullest while a linear's input, codes and output all exist
            watch.readings.note_memory(watch.block)
        return y

    def project_whole(self, x: Tensor, weight: Weight) -> Tensor:
        """For a layer that the host calls, on [..., width]."""
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) and (watch := self.watch(x)):
            watch.linear(Rows(rows[watch.tokens(len(rows))]), weight)
        y = self.project(Rows(rows), weight)
        return y.view(*x.shape[:-1], y.shape[1])
