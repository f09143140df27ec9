"""Sparse attention's trial: inputs whose attention is concentrated, against float32, and then time."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..attention import EXACT, norm_rope_kernel, statistics
from ..attention.backend import ACCURATE, precision_of
from ..attention.trial_spec import among_nans, heads_as_queries
from ..backend import Call
from ..jit import Variant
from ..trials.spec import Check, Size, TrialSpec
from .backend import SparseBackend, Sparsity
from .thyme import THYME_SPARSE_BACKENDS

_LENGTHS = (4096, 16384)
LADDER = ((3, 24), _LENGTHS, _LENGTHS, (10, 60))  # heads, queries, keys, and the percentage kept
_TOKENS, _TOPICS, _BOUND = 3001, 8, 0.07


def add_topics(q: Tensor, k: Tensor, topics: Tensor) -> None:
    """Each token attends to those of its own topic, a number for each. Of float32 Gaussians, in place."""
    directions = k[:, : int(topics.max()) + 1].roll(1, 3)
    directions = directions / directions.norm(dim=3, keepdim=True) * (10 * k.shape[3] ** 0.5) ** 0.5
    for x in (q, k):
        x.mul_(0.5).add_(directions[:, topics[: x.shape[1]]].repeat_interleave(x.shape[2] // k.shape[2], 2))


class SparseTrialSpec(TrialSpec):
    on_ladder = staticmethod(heads_as_queries)

    @classmethod
    def of(cls, call: Call) -> "SparseTrialSpec":
        return cls(Call(call.device, call.dtype, call.width, (ACCURATE,) if ACCURATE in call.needs else ()), LADDER)

    def variants(self, arch: int) -> list[Variant]:
        dtype, dim = self.call.dtype, self.call.width
        ours = [backend for backend in THYME_SPARSE_BACKENDS if arch == 90 or not backend.dense.hopper]
        targets = (norm_rope_kernel.QUERIES, norm_rope_kernel.KEYS, norm_rope_kernel.CORRECT)
        found = [variant for backend in ours for variant in backend.variants(dtype, dim, precision_of(self.call))]
        return [
            *found,
            statistics.variant(dtype, dim),
            *(norm_rope_kernel.variant(dtype, dim, each) for each in targets),
        ]

    def checks(self) -> Iterator[Check]:
        places = torch.arange(_TOKENS, device=self.call.device)
        yield self._check("ragged views whose tokens attend to their neighbours", places * _TOPICS // _TOKENS)
        yield self._check("tokens that attend to others far away", places % _TOPICS)._replace(hard=True)

    def workload(self, size: Size) -> Callable[[SparseBackend], object]:
        heads, queries, keys, percentage = size
        q, k, v = (self.bulk(1, tokens, heads, self.call.width) for tokens in (queries, keys, keys))
        # More queries than keys take as long in several calls.
        parts = q.split(keys, 1)
        return lambda backend: [self._run(backend, part, k, v, Sparsity(percentage / 100)) for part in parts]

    def _check(self, name: str, topics: Tensor) -> Check:
        q, k, v = (self.noise(1, _TOKENS, 2, self.call.width).float() for _ in range(3))
        add_topics(q, k, topics)
        q, k, v = (among_nans(x.to(self.call.dtype)) for x in (q, k, v))
        expected = EXACT.attend(q.float(), k.float(), v.float(), self.call.width**-0.5, "accurate").cpu()
        return Check(name, (q, k, v), partial(self._run, q=q, k=k, v=v, sparsity=Sparsity(0.6, 130)), expected, _BOUND)

    def _run(self, backend: SparseBackend, q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity) -> Tensor:
        return backend.attend(q, k, v, sparsity, self.call.width**-0.5, precision_of(self.call))
