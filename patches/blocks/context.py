"""What holds for a whole run, and apart from it, what the guard may change for one block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import attention, linear, sparse
from ...kernels.attention.backend import KEY_BIAS, STREAMED, AttentionBackend
from ...kernels.attention.exact_rows import exact_rows
from ...kernels.attention.masks import BiasedQueries, bias_of_queries
from ...kernels.backend import Call
from ...kernels.linear.operands import Residual, Rows, Weight
from ...kernels.notices import notice
from ...kernels.sparse.backend import SparseBackend, Sparsity
from ..guard.sampler import ErrorSampler
from ..settings import Settings
from .chunks import ChunkPlanner
from .host import Host
from .layout import UNKNOWN, Layout


def torch_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)) for x in (q, k, v))
    return attention.EXACT.attend_masked(q, k, v, q.shape[3] ** -0.5, mask, False).flatten(2)


@dataclass(frozen=True)
class Config:
    settings: Settings
    host: Host
    device: torch.device
    dtype: torch.dtype
    chunks: ChunkPlanner
    exact_attention: Callable[..., Tensor] = torch_attention  # on [batch, tokens, width]
    may_use_cudnn: bool = False  # in its place, for cross-attention
    loop_patched_by: Callable[[], str | None] = str  # the network's methods that pass the residual on
    blocks_patched_by: Callable[[], str | None] = str  # the blocks' own forwards and hooks


class BlockContext:
    def __init__(self, config: Config) -> None:
        self.config, self.host, settings = config, config.host, config.settings
        self.precision = settings.precision or "fast"
        self.attention_backend, self.linear_backend = settings.attention_backend, settings.linear_backend
        self.may_be_sparse = settings.sparse is not None
        self.least_shares: Tensor | None = None  # of key blocks, for each head
        # What last ran, outside compiled code.
        self.dense_call: Call | None = None
        self.dense_backend: AttentionBackend | None = None
        self.was_sparse = False
        # The guard posts these for each forward.
        self.posted_sampler: ErrorSampler | None = None
        self.posted_layout: Layout | None = None
        self.in_sparse_step = False

    def layout(self, tokens: int) -> Layout:
        """A model may have shorter sequences too, such as its text alone."""
        posted = self.posted_layout
        return posted if posted is not None and posted.tokens == tokens else Layout.plain(tokens)

    def sampler(self, like: Tensor) -> ErrorSampler | None:
        """Where the guard is sampling. A graph would replay the comparison at every step, so none gets it."""
        if torch.compiler.is_compiling() or self.posted_sampler is None:
            return None
        return None if like.is_cuda and torch.cuda.is_current_stream_capturing() else self.posted_sampler

    def attention(
        self, like: Tensor, heads: int, head_size: int, tokens: int, cached: int | None, biased: bool = False
    ) -> AttentionBackend:
        """For one sequence. A cache of `cached` keys outlives the block, so it must be small."""
        lowest = cached is not None or self.config.chunks.needs_frugality(like)
        size = heads, tokens, cached or tokens, STREAMED
        needs = (KEY_BIAS,) if biased else ()
        return self._dense(attention.call_of(like.device, like.dtype, head_size, self.precision, needs, size, lowest))

    def sparse(
        self, like: Tensor, queries: int, keys: int, heads: int, key_heads: int, head_size: int, layout: Layout
    ) -> tuple[SparseBackend, Sparsity] | None:
        """None where this attention is to be dense."""
        asked = self.config.settings.sparse
        if asked is None or not (self.in_sparse_step and self.may_be_sparse) or asked.keep == 1:
            return None
        if self.attention_backend == "exact":
            notice("attention is not sparse, as the selector chose exact")
        elif self.posted_layout is UNKNOWN:
            notice("attention is not sparse, as the model does not say which of its tokens are text and audio")
        elif layout.dense < min(queries, keys) and (self.posted_layout is None or self.posted_layout.tokens == queries):
            call = sparse.call_of(like, queries, keys, heads, key_heads, head_size, asked.keep, self.precision)
            if backend := sparse.choose_if_faster(self.config.settings.sparse_backend, call):
                if not torch.compiler.is_compiling():
                    self.was_sparse = True
                sampler = self.sampler(like)
                kept = sampler.begin_sparse(heads, backend.shares_by_head) if sampler else None
                return backend, Sparsity(asked.keep, layout.dense, self.least_shares, kept)
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, dense: bool = False) -> Tensor | None:
        """For whole NHD tensors. None where exact attention is the choice."""
        q, k, v = map(self.host.plain, (q, k, v))
        (_, queries, heads, size), (_, keys, key_heads, _) = q.shape, k.shape
        layout, scale = self.layout(queries), attention.softmax_scale(scale, q)
        if (
            chosen := not dense
            and q.numel()
            and queries == keys
            and self.sparse(q, queries, keys, heads, key_heads, size, layout)
        ):
            out = chosen[0].attend(q, k, v, chosen[1], scale, self.precision)
        elif self._dense(attention.call_for(q, k, self.precision)) is attention.EXACT:
            return None
        else:
            out = attention.attend(q, k, v, scale=scale, precision=self.precision, backend=self.attention_backend)
        if (sampler := self.sampler(q)) and sampler.checks_attention and out.numel():
            sampled = sampler.tokens(layout)
            sampled.whole_attention(q[0, sampled.index], k[0], v[0], scale, out[0, sampled.index])
        return out

    def attend_biased(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, ranges: list[BiasedQueries]
    ) -> Tensor | None:
        """Likewise, with a mask."""
        q, k, v = map(self.host.plain, (q, k, v))
        self.stay_dense("it has a mask")
        scale = attention.softmax_scale(scale, q)
        backend = self._dense(attention.call_for(q, k, "accurate", (KEY_BIAS,)))
        if backend is attention.EXACT:
            return None
        out = backend.attend_biased(q, k, v, scale, ranges)
        if (sampler := self.sampler(q)) and sampler.checks_attention:
            sampled = sampler.tokens(self.layout(q.shape[1]))
            bias = bias_of_queries([(each.queries, each.bias) for each in ranges], sampled.positions)
            sampled.attention(out[0, sampled.index], exact_rows(q[0, sampled.index], k[0], v[0], scale, bias))
        return out

    def stay_dense(self, cause: str) -> None:
        if self.in_sparse_step and self.may_be_sparse:
            notice(f"attention is not sparse, as {cause}")

    def _dense(self, call: Call) -> AttentionBackend:
        backend = attention.dispatcher.choose(self.attention_backend, call)
        if not torch.compiler.is_compiling():
            self.dense_call, self.dense_backend = call, backend
        return backend

    def project(
        self, rows: Rows, weight: Weight, out: Tensor | None = None, residual: Residual | None = None
    ) -> Tensor:
        self.host.check_interrupt()
        y = self.host.plain(linear.apply(rows, weight, residual=residual, out=out, backend=self.linear_backend))
        self.note_memory(y)  # a pass is at its fullest while a linear's input, codes and output all exist
        return y

    def note_memory(self, like: Tensor) -> None:
        """For the report, in a forward that the guard watches."""
        if sampler := self.sampler(like):
            sampler.samples.note_memory(sampler.block)
