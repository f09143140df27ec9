"""The fused RMS norm, RoPE, rotation and quantisation, beside the same steps one after another.

`kv` cases fill a PreparedKV from a projection's output. `q` cases attend to only 128 keys, so that preparing Q is most
of the work. `kitchen+sage` is what Sage users run on H3: kitchen's norm and RoPE in place, then Sage's quantisers, for
Q, K and V together, so it compares with a `kv` and a `q` row summed. A row on our own kernels is right if attention
gives the same bits as after the unfused steps.
"""

import sys
from functools import cache, partial
from importlib.util import find_spec

import comfy_kitchen
import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_thyme.kernels import PreparedKV, attention
from comfy_thyme.kernels.attention.backend import AttentionBackend, Sample, sample_positions
from comfy_thyme.kernels.attention.norm_rope import NormRope, rope_table
from harness.compare import relative_error
from harness.measure import DEVICE, GPU

from .contest import OURS, contest
from .inputs import gaussian
from .report import DTYPES, Figures, Report, option_parser

SHAPES = {"h3": (37810, 56), "wan": (32760, 40)}  # tokens, heads
HEAD_SIZE = 128
FEW_TOKENS = 128


class Projection:
    """Q, K and V as views of one buffer, and the family's norm and RoPE."""

    def __init__(self, family: str, tokens: int, heads: int, dtype: torch.dtype) -> None:
        self.buffer = gaussian(1, tokens, 3, heads, HEAD_SIZE, dtype=dtype)
        self.q, self.k, self.v = self.buffer.unbind(2)
        h3 = family == "h3"
        weight = 1 + 0.1 * gaussian(*((HEAD_SIZE,) if h3 else (heads, HEAD_SIZE)), dtype=dtype, seed=1)
        angles = 10 * gaussian(1, tokens, 48 if h3 else 64, dtype=torch.float32, seed=2)
        rope = rope_table(angles)
        self.norm_rope = NormRope(weight, rope=rope.to(dtype) if h3 else rope, split_half=h3)
        sampled = sample_positions(tokens)
        q, k = (self._norm_rope_of(sampled).apply(x[:, sampled]) for x in (self.q, self.k))
        self.sample = Sample(k, self.v[:, sampled], q)

    def prepare(self, backend: AttentionBackend, fused: bool, tokens: int | None = None) -> PreparedKV:
        k, v, norm_rope = self.k[:, :tokens], self.v[:, :tokens], self._norm_rope_of(slice(tokens))
        kv = backend.allocate(self.sample, k.shape[1], "fast")
        if fused:
            kv.fill(k, v, 0, norm_rope)
        else:
            kv.fill(backend.apply_norm_rope(k, norm_rope), v, 0)
        return kv

    def attend(self, backend: AttentionBackend, fused: bool, kv: PreparedKV) -> Tensor:
        if fused:
            return kv.attend(self.q, HEAD_SIZE**-0.5, self.norm_rope)
        return kv.attend(backend.apply_norm_rope(self.q, self.norm_rope), HEAD_SIZE**-0.5)

    def _norm_rope_of(self, tokens: slice) -> NormRope:
        return self.norm_rope._replace(rope=self.norm_rope.rope[:, tokens])


def compare(report: Report, family: str, dtype: torch.dtype, part: str) -> None:
    projection = Projection(family, *((300, 2) if report.options.tiny else SHAPES[family]), dtype)
    sage = GPU and find_spec("sageattention") is not None
    backends = OURS | ({"thyme-sage": "sage"} if sage else {})

    def run(backend_name: str, fused: bool) -> PreparedKV | Tensor:
        backend = attention.dispatcher.choose(backend_name, attention.call_of(DEVICE, dtype, HEAD_SIZE, "fast"))
        if part == "kv":
            return projection.prepare(backend, fused)
        return projection.attend(backend, fused, few_keys(backend))

    @cache
    def few_keys(backend: AttentionBackend) -> PreparedKV:
        return projection.prepare(backend, False, FEW_TOKENS)

    def attended(result: PreparedKV | Tensor) -> Tensor:
        return result.attend(projection.q[:, :FEW_TOKENS], HEAD_SIZE**-0.5) if part == "kv" else result

    def check(name: str, result: PreparedKV | Tensor) -> Figures:
        if name not in backends:
            return {}
        fused, unfused = attended(result), attended(run(backends[name], fused=False))
        right = torch.equal(fused, unfused) if name in OURS else None
        return {"difference": relative_error(fused, unfused), "right": right}

    calls = {name.replace("thyme", "unfused"): partial(run, backend, False) for name, backend in backends.items()}
    calls |= {name: partial(run, backend, True) for name, backend in backends.items()}
    if sage and (family, part) == ("h3", "kv"):
        calls["kitchen+sage"] = partial(_kitchen_then_sage, projection.buffer.clone(), projection.norm_rope)
    contest(report, calls, check, against=["unfused"])


def _kitchen_then_sage(buffer: Tensor, norm_rope: NormRope) -> object:
    """With the block sizes and the padding of Sage's sm90 kernel."""
    from sageattention.quant import per_channel_fp8, per_warp_int8

    q, k, v = buffer.unbind(2)
    rope, weight = norm_rope.rope[:, :, None], norm_rope.weight
    comfy_kitchen.rms_rope_split_half_(q, k, rope, weight, weight, epsilon=norm_rope.eps, rot_dim=2 * rope.shape[3])
    qk = per_warp_int8(q, k, k.mean(1, keepdim=True), BLKQ=64, WARPQ=16, BLKK=128, tensor_layout="NHD")
    return qk, per_channel_fp8(F.pad(v, (0, 0, 0, 0, 0, -v.shape[1] % 128)), tensor_layout="NHD", smooth_v=False)


def main() -> int:
    report = Report(option_parser("norm_rope", __doc__).parse_args())
    return report.run(
        {
            f"{family}-{part}-{label}": partial(compare, report, family, dtype, part)
            for family in SHAPES
            for label, dtype in DTYPES.items()
            for part in ("kv", "q")
        }
    )


if __name__ == "__main__":
    sys.exit(main())
