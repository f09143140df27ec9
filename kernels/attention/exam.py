"""Attention's trial: awkward inputs against float32, and then time over heads, queries and keys."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..backend import Call
from ..jit import Variant
from ..trials.exam import Check, Exam, Size
from . import entry_kernel, statistics
from .backend import ACCURATE, STREAMED, WHOLE, AttentionBackend, Sample, precision_of, sample_positions
from .entry import NO_ENTRY, Entry, rope_table
from .exact import ExactAttention
from .thyme import THYME_BACKENDS

_LENGTHS = (256, 1024, 4096, 16384)
LADDER = ((3, 24), _LENGTHS, _LENGTHS, (STREAMED, WHOLE))  # heads, queries, keys, and how the call comes
_CHUNK_TOKENS, _GROUP_HEADS = 8192, 8

# On Gaussian inputs, and with loud channels in K. A right FP8 kernel gives 0.039, and up to 0.09 if it does not rotate.
_BOUNDS = {"fast": (0.05, 0.12), "accurate": (0.025, 0.025)}
_SAGE_GROUPS = {True: (16, 128), False: (32, 64)}  # tokens that share a scale in Q and in K, on Hopper and elsewhere
# Head size, norm, RoPE pairs, split-half, float32 table.
_MODEL_ENTRIES = ((128, entry_kernel.EACH_HEAD, 48, True, False), (128, entry_kernel.ALL_HEADS, 64, False, True))


class AttentionExam(Exam):
    @classmethod
    def of(cls, call: Call) -> "AttentionExam":
        return cls(Call(call.device, call.dtype, call.width, (ACCURATE,) if ACCURATE in call.needs else ()), LADDER)

    def variants(self, arch: int) -> list[Variant]:
        dtype, dim = self.call.dtype, self.call.width
        ours = [backend for backend in THYME_BACKENDS if arch == 90 or not backend.hopper]
        found = [variant for backend in ours for variant in backend.variants(dtype, dim, precision_of(self.call))]
        found += [statistics.variant(dtype, dim), entry_kernel.mean_square_variant(dtype, dim)]
        for _, *steps in ((dim,), *(entry for entry in _MODEL_ENTRIES if entry[0] == dim)):
            targets = entry_kernel.QUERIES, entry_kernel.KEYS, entry_kernel.MEND, *[entry_kernel.PLAIN] * bool(steps)
            entry = partial(entry_kernel.variant, dtype, dim)
            found += [entry(target, *steps) for target in targets]
            found += [entry(entry_kernel.SAGE, *steps, tokens=tokens) for tokens in _SAGE_GROUPS[arch == 90]]
        return found

    def checks(self) -> Iterator[Check]:
        ordinary, loud = _BOUNDS[precision_of(self.call)]
        q, k, v = map(among_nans, self._qkv(193, 321, heads=4, key_heads=2, batch=2))
        yield self._check("ragged views with grouped heads", self._whole, q, k, v, ordinary)
        yield self._check("keys written a range at a time", self._prepared, q, k, v, ordinary)
        q, k, v = self._qkv(130, 2700)
        yield self._check("many keys and very large values", self._whole, q, k, v * 4000, ordinary)
        yield self._check("queries of zeros", self._whole, q * 0, k, v + 1000, ordinary)
        louder = k.clone()
        louder[..., [3, 19, 34, 61]] *= 20
        yield self._check("loud channels", self._whole, q * 0.6, louder, v, loud)
        louder = k.clone()
        louder[:, 77] *= 100
        yield self._check("a loud key", self._whole, q, louder, v, loud)
        q, k, v = self._qkv(300, 300)
        for model, entry in self._entries(300, 2).items() if self.call.width == 128 else ():
            run = partial(self._streamed, q_entry=entry, k_entry=entry)
            yield self._check(f"{model}'s norm and RoPE", run, q, k, v, ordinary, entry)

    def workload(self, size: Size) -> Callable[[AttentionBackend], object]:
        heads, queries, keys, manner = size
        q, k, v = (self.bulk(1, tokens, heads, self.call.width) for tokens in (queries, keys, keys))
        if manner == WHOLE:
            return partial(self._whole, q=q, k=k, v=v)
        # Only a head size of 128 is streamed.
        entry = self._entries(max(queries, keys), heads)["H3"] if self.call.width == 128 else NO_ENTRY
        return partial(self._streamed, q=q, k=k, v=v, q_entry=entry.at(slice(queries)), k_entry=entry.at(slice(keys)))

    def _qkv(self, queries: int, keys: int, heads: int = 2, key_heads: int = 2, batch: int = 1) -> list[Tensor]:
        sizes = (queries, heads), (keys, key_heads), (keys, key_heads)
        return [self.noise(batch, *size, self.call.width) for size in sizes]

    def _entries(self, tokens: int, heads: int) -> dict[str, Entry]:
        angles = torch.arange(tokens * 64, device=self.call.device).view(1, tokens, 64).float()
        rope = rope_table(angles)
        return {
            "H3": Entry(1 + self.noise(128) / 8, 1e-5, rope[:, :, :48].to(self.call.dtype), split_half=True),
            "Wan": Entry(1 + self.noise(heads, 128) / 8, 1e-6, rope),
        }

    def _check(
        self,
        name: str,
        run: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bound: float,
        entry: Entry = NO_ENTRY,
    ) -> Check:
        exact = [x.float().cpu() for x in (entry.apply(q), entry.apply(k), v)]
        expected = ExactAttention().attend(exact[0], exact[1], exact[2], self._scale, "accurate")
        return Check(name, (q, k, v), partial(run, q=q, k=k, v=v), expected, bound)

    @property
    def _scale(self) -> float:
        return float(self.call.width**-0.5)

    def _whole(self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return backend.attend(q, k, v, self._scale, precision_of(self.call))

    def _prepared(self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kv = backend.allocate(Sample.of(k, v), 200, precision_of(self.call))
        for part in (slice(0, 200), slice(150, None)):
            kv.fill(k[:, part], v[:, part], part.start)
        return kv.attend(q, self._scale)

    def _streamed(
        self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor, q_entry: Entry, k_entry: Entry
    ) -> Tensor:
        """As a block does: over chunks of tokens where the backend can, and else over groups of heads."""
        precision = precision_of(self.call)
        if not backend.streams_tokens:
            out = q.new_empty(q.shape)
            for start in range(0, q.shape[2], _GROUP_HEADS):
                group = slice(start, start + _GROUP_HEADS)
                operands = q[:, :, group], k[:, :, group], v[:, :, group]
                out[:, :, group] = backend.attend_entered(*operands, q_entry, k_entry, self._scale, precision)
            return out
        queries, keys = sample_positions(q.shape[1]), sample_positions(k.shape[1])
        entered_q, entered_k = (
            backend.enter(q[:, queries], q_entry.at(queries)),
            backend.enter(k[:, keys], k_entry.at(keys)),
        )
        kv = backend.allocate(Sample(entered_k, v[:, keys], entered_q), k.shape[1], precision)
        for part in _chunks(k):
            kv.fill(k[:, part], v[:, part], part.start, k_entry.at(part))
        # A block hands each chunk on, and joins none. The checks have only one.
        return [kv.attend(q[:, part], self._scale, q_entry.at(part)) for part in _chunks(q)][-1]


def _chunks(x: Tensor) -> list[slice]:
    return [slice(start, start + _CHUNK_TOKENS) for start in range(0, x.shape[1], _CHUNK_TOKENS)]


def among_nans(x: Tensor) -> Tensor:
    buffer = x.new_full((x.shape[0], x.shape[1] + 256, x.shape[2] + 1, x.shape[3]), torch.nan)
    return buffer[:, 128:-128, :-1].copy_(x)
