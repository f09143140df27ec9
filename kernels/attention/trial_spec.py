"""Attention's trial: awkward inputs against float32, and then time over heads, queries and keys."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller

import torch
from torch import Tensor

from ..backend import Call
from ..jit import Variant
from ..trials.spec import Check, Size, TrialSpec
from . import norm_rope_kernel, statistics
from .backend import ACCURATE, KEY_BIAS, STREAMED, WHOLE, AttentionBackend, Sample, precision_of
from .exact import ExactAttention
from .hard_inputs import HARD_INPUTS
from .masks import KeyBias, key_biases
from .norm_rope import NO_NORM_ROPE, NormRope, rope_table
from .thyme import THYME_BACKENDS

_LENGTHS = (256, 1024, 4096, 16384)
LADDER = ((3, 24), _LENGTHS, _LENGTHS, (STREAMED, WHOLE))  # heads, queries, keys, and how the call comes
_CHUNK_TOKENS, _GROUP_HEADS = 8192, 8

# On Gaussian inputs, and with outlier channels in K. A right FP8 kernel gives 0.039, and up to 0.09 without a rotation.
_BOUNDS = {"fast": (0.05, 0.12), "accurate": (0.025, 0.025)}
_HARD_TOKENS, _HARD_QUERIES, _HARD_BOUND = 1536, 128, 0.06
_SAGE_GROUPS = {True: (16, 128), False: (32, 64)}  # tokens that share a scale in Q and in K, on Hopper and elsewhere
_PADDED, _GUIDED = "Qwen-Image and Z-Image", "LTX-2"  # the latter has a RoPE table for each head
_AUDIO_HEAD_SIZE = 64  # LTX-2's
# Head size, norm, RoPE pairs, split-half, float32 table.
_MODEL_NORM_ROPES = {
    "H3": (128, norm_rope_kernel.EACH_HEAD, 48, True, False),
    "Wan": (128, norm_rope_kernel.ALL_HEADS, 64, False, True),
    _PADDED: (128, norm_rope_kernel.EACH_HEAD, 64, False, True),
    _GUIDED: (128, norm_rope_kernel.ALL_HEADS, 64, True, False),
    "H3's decoder": (64, norm_rope_kernel.EACH_HEAD, 32, False, False),
}


def heads_as_queries(size: Size) -> Size:
    """Heads beyond the ladder's are as much work as more queries."""
    return (size[0], size[1] * max(size[0], LADDER[0][-1]) // LADDER[0][-1], *size[2:]) if size else size


class AttentionTrialSpec(TrialSpec):
    on_ladder = staticmethod(heads_as_queries)

    def variants(self, arch: int) -> list[Variant]:
        dtype, dim = self.call.dtype, self.call.width
        ours = [backend for backend in THYME_BACKENDS if arch == 90 or not backend.hopper]
        found = [variant for backend in ours for variant in backend.variants(dtype, dim, precision_of(self.call))]
        found += [statistics.variant(dtype, dim), norm_rope_kernel.mean_square_variant(dtype, dim)]
        for _, *steps in ((dim,), *(norm_rope for norm_rope in _MODEL_NORM_ROPES.values() if norm_rope[0] == dim)):
            targets = (
                norm_rope_kernel.QUERIES,
                norm_rope_kernel.KEYS,
                norm_rope_kernel.CORRECT,
                *[norm_rope_kernel.PLAIN] * bool(steps),
            )
            norm_rope = partial(norm_rope_kernel.variant, dtype, dim)
            found += [norm_rope(target, *steps) for target in targets]
            found += [norm_rope(norm_rope_kernel.SAGE, *steps, tokens=tokens) for tokens in _SAGE_GROUPS[arch == 90]]
        audio = norm_rope_kernel.variant(dtype, _AUDIO_HEAD_SIZE, norm_rope_kernel.PLAIN, pairs=32, split_half=True)
        norm = norm_rope_kernel.variant(dtype, dim, norm_rope_kernel.PLAIN, norm_rope_kernel.EACH_HEAD)
        return [*found, norm, *[audio] * (dim == 128)]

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
        yield self._check("outlier channels", self._whole, q * 0.6, louder, v, loud)
        louder = k.clone()
        louder[:, 77] *= 100
        yield self._check("an outlier key", self._whole, q, louder, v, loud)
        for name, harden in HARD_INPUTS.items():
            q, k, v = (x.float() for x in self._qkv(_HARD_TOKENS, _HARD_TOKENS))
            rows = harden(q, k, v)
            q, k, v = (x.to(self.call.dtype) for x in (q[:, rows][:, :_HARD_QUERIES], k, v))
            yield self._check(name, self._whole, q, k, v, _HARD_BOUND)._replace(hard=True)
        q, k, v = self._qkv(300, 300)
        for model, norm_rope in self._norm_ropes(300, 2).items():
            run = partial(self._streamed, q_norm_rope=norm_rope, k_norm_rope=norm_rope)
            yield self._check(f"the norm and RoPE of {model}", run, q, k, v, ordinary, norm_rope)
        yield self._norm_rope_check("a norm alone", q.transpose(1, 2), NormRope(self.noise(self.call.width)))
        yield from self._ltx_checks()

    def _ltx_checks(self) -> Iterator[Check]:
        """Wherever its audio takes part, attention is exact, and only the RoPE is ours."""
        if self.call.width == 128:
            x, angles = self.noise(1, 75, 3, _AUDIO_HEAD_SIZE), 3 * self.noise(1, 75, 3, _AUDIO_HEAD_SIZE // 2)
            norm_rope = NormRope(rope=rope_table(angles), split_half=True)
            yield self._norm_rope_check("the RoPE of LTX-2's audio", x, norm_rope)

    @staticmethod
    def _norm_rope_check(name: str, x: Tensor, norm_rope: NormRope) -> Check:
        return Check(name, (x,), methodcaller("apply_norm_rope", x, norm_rope), norm_rope.apply(x).float().cpu(), 0.01)

    def workload(self, size: Size) -> Callable[[AttentionBackend], object]:
        heads, queries, keys, manner = size
        q, k, v = (self.bulk(1, tokens, heads, self.call.width) for tokens in (queries, keys, keys))
        if manner == WHOLE:
            return partial(self._whole, q=q, k=k, v=v)
        norm_rope = next(iter(self._norm_ropes(max(queries, keys), heads).values()), NO_NORM_ROPE)
        return partial(
            self._streamed,
            q=q,
            k=k,
            v=v,
            q_norm_rope=norm_rope.at(slice(queries)),
            k_norm_rope=norm_rope.at(slice(keys)),
        )

    def _qkv(self, queries: int, keys: int, heads: int = 2, key_heads: int = 2, batch: int = 1) -> list[Tensor]:
        sizes = (queries, heads), (keys, key_heads), (keys, key_heads)
        return [self.noise(batch, *size, self.call.width) for size in sizes]

    def _norm_ropes(self, tokens: int, heads: int) -> dict[str, NormRope]:
        angles = torch.arange(tokens * 64, device=self.call.device).view(1, tokens, 64).float()
        rope, found = rope_table(angles), {}
        for model, (dim, norm, pairs, split_half, float_table) in _MODEL_NORM_ROPES.items():
            if dim == self.call.width:
                weight = self.noise(heads, dim) if norm == norm_rope_kernel.ALL_HEADS else self.noise(dim)
                table = rope[:, :, :pairs].to(torch.float32 if float_table else self.call.dtype)
                table = torch.stack([table.roll(head, 1) for head in range(heads)], 2) if model == _GUIDED else table
                found[model] = NormRope(1 + weight / 8, 1e-5, table, split_half)
        return found

    def _check(
        self,
        name: str,
        run: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bound: float,
        norm_rope: NormRope = NO_NORM_ROPE,
    ) -> Check:
        exact = [x.float().cpu() for x in (norm_rope.apply(q), norm_rope.apply(k), v)]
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
        self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor, q_norm_rope: NormRope, k_norm_rope: NormRope
    ) -> Tensor:
        """As a block does: over chunks of tokens where the backend can, and else over groups of heads."""
        precision = precision_of(self.call)
        if not backend.streams_tokens:
            out = q.new_empty(q.shape)
            for start in range(0, q.shape[2], _GROUP_HEADS):
                group = slice(start, start + _GROUP_HEADS)
                operands = q[:, :, group], k[:, :, group], v[:, :, group]
                out[:, :, group] = backend.attend_with_norm_rope(
                    *operands, q_norm_rope, k_norm_rope, self._scale, precision
                )
            return out
        kv = backend.allocate(backend.sample_of(q, k, v, q_norm_rope, k_norm_rope), k.shape[1], precision)
        for part in _chunks(k):
            kv.fill(k[:, part], v[:, part], part.start, k_norm_rope.at(part))
        # A block hands each chunk on, and joins none. The checks have only one.
        return [kv.attend(q[:, part], self._scale, q_norm_rope.at(part)) for part in _chunks(q)][-1]


class KeyBiasTrialSpec(AttentionTrialSpec):
    """Masks have kernels of their own. Only a run that has a mask waits for them, or can lose them."""

    def variants(self, arch: int) -> list[Variant]:
        dtype, dim, precision = self.call.dtype, self.call.width, precision_of(self.call)
        ours = [backend for backend in THYME_BACKENDS if arch == 90 or not backend.hopper]
        correction = partial(norm_rope_kernel.variant, dtype, dim, norm_rope_kernel.CORRECT, key_biases=True)
        found = [variant for backend in ours for variant in backend.variants(dtype, dim, precision, True)]
        masked = (_MODEL_NORM_ROPES[model] for model in (_PADDED, _GUIDED))
        return [*found, correction(), *(correction(*steps) for size, *steps in masked if size == dim)]

    def checks(self) -> Iterator[Check]:
        ordinary, loud = _BOUNDS[precision_of(self.call)]
        q, k, v = map(among_nans, self._qkv(193, 1400, heads=4, key_heads=2, batch=2))
        keys = torch.arange(1400, device=q.device)
        padding = torch.stack([keys >= 140, (keys < 300) | (keys > 1390)])[:, None, None]
        yield self._biased_check("padding", q, k, v, padding, ordinary)
        biases = self.noise(2, 1, 1, 1400) * (keys // 128 % 3 != 1)
        yield self._biased_check("a bias for each key", q, k, v, biases, ordinary)
        guides = self.noise(1, 1, 193, 1400).zero_()
        guides[..., :150, 1000:], guides[..., 150:, :1000] = -1.5, 1.5
        yield self._biased_check("biases for ranges of queries and keys", q, k, v, guides, ordinary)
        uneven = v * torch.where(keys % 300 == 7, 0.01, 1)[:, None, None].to(v.dtype)
        yield self._biased_check("biases in uneven blocks", q, k, uneven, biases, ordinary)
        louder, hiding = k.clone(), guides.clone()
        louder[:, 1077] *= 100
        hiding[..., :150, 1077] = -torch.inf
        yield self._biased_check("an outlier key that some queries do not see", q, louder, v, hiding, loud)
        for model, norm_rope in self._norm_ropes(193, 4).items():
            if model not in (_PADDED, _GUIDED):
                continue
            run = partial(self._prepared_biased, q=q, k=louder, v=v, mask=hiding[:, :, :1], norm_rope=norm_rope)
            expected = self._expected(norm_rope.apply(q), louder, v, hiding[:, :, :1])
            yield Check(f"a mask with the norm and RoPE of {model}", (q, louder, v), run, expected, loud)
        yield from self._ltx_checks()

    def workload(self, size: Size) -> Callable[[AttentionBackend], object]:
        heads, queries, keys = size
        q, k, v = (self.bulk(1, tokens, heads, self.call.width) for tokens in (queries, keys, keys))
        return partial(self._biased, q=q, k=k, v=v, mask=torch.arange(keys, device=q.device) < keys - keys // 8)

    def _biased_check(self, name: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bound: float) -> Check:
        run = partial(self._biased, q=q, k=k, v=v, mask=mask)
        return Check(name, (q, k, v), run, self._expected(q, k, v, mask), bound)

    def _expected(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (x.float().cpu() for x in (q, k, v))
        return ExactAttention().attend_masked(q, k, v, self._scale, mask.cpu(), False)

    def _biased(self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        ranges = key_biases(mask, q.shape[1], k.shape[1])
        assert ranges is not None
        return backend.attend_biased(q, k, v, self._scale, ranges)

    def _prepared_biased(
        self, backend: AttentionBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, norm_rope: NormRope
    ) -> Tensor:
        if not backend.streams_tokens:
            return self._biased(backend, backend.apply_norm_rope(q, norm_rope), k, v, mask)
        kv = backend.allocate(Sample.of(k, v), k.shape[1], precision_of(self.call))
        kv.fill(k, v, 0)
        return kv.attend_biased(q, self._scale, KeyBias.of(mask[:, 0, 0]), norm_rope)


def spec_for(call: Call) -> AttentionTrialSpec:
    needs = tuple(each for each in (KEY_BIAS, ACCURATE) if each in call.needs)
    shared = Call(call.device, call.dtype, call.width, needs)
    return KeyBiasTrialSpec(shared, LADDER[:3]) if KEY_BIAS in call.needs else AttentionTrialSpec(shared, LADDER)


def _chunks(x: Tensor) -> list[slice]:
    return [slice(start, start + _CHUNK_TOKENS) for start in range(0, x.shape[1], _CHUNK_TOKENS)]


def among_nans(x: Tensor) -> Tensor:
    buffer = x.new_full((x.shape[0], x.shape[1] + 256, x.shape[2] + 1, x.shape[3]), torch.nan)
    return buffer[:, 128:-128, :-1].copy_(x)
