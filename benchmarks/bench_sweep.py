"""Seeded random shapes, strides, dtypes and value ranges through the public functions, each against float32.

Each case has a seed, and `details` names the wrong ones. `worst` is the largest error as a share of its bound.
"""

import math
import random
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from comfy_thyme.kernels import attend, attend_prepared, int8_linear, prepare_kv, quantize_weight
from comfy_thyme.kernels.linear.operands import ACTIVATIONS, Rows
from harness.compare import relative_error
from harness.measure import DEVICE, GPU

from .report import Figures, Report, option_parser

BACKENDS = ("auto", "auto", "thyme", "thyme", "thyme-mma", "thyme-mma-small") if GPU else ("auto", "reference")
ATTENTION_BOUNDS = {"fast": 0.040, "accurate": 0.020}
LINEAR_BOUND = 0.020


class Draw(random.Random):
    def __init__(self, seed: int, longest: int) -> None:
        super().__init__(seed)
        self.longest, self.generator = longest, torch.Generator(DEVICE).manual_seed(seed)
        self.dtype = self.choices((torch.bfloat16, torch.float16, torch.float32), (10, 10, 1))[0]
        self.backend = self.choice(BACKENDS)

    def length(self) -> int:
        return round(self.longest ** self.random() ** 0.5)

    def size(self) -> float:
        """A magnitude that leaves the dtype room for outliers and sums."""
        return float(10 ** (self.uniform(-2.5, 2) if self.dtype == torch.float16 else self.uniform(-8, 8)))

    def gaussian(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=DEVICE)

    def laid_out(self, x: Tensor) -> Tensor:
        """In the dtype, as a view among NaNs: with its dimensions in any order, gaps, and an odd start."""
        order = list(range(x.ndim))
        if self.random() < 0.3:
            self.shuffle(order)
        start, padded = self.choice((0, 0, 1, 8)), [x.shape[at] + self.choice((0, 0, 0, 1, 8)) for at in order]
        buffer = x.new_full((start + math.prod(padded),), torch.nan, dtype=self.dtype)[start:].view(padded)
        view = buffer.permute(*(order.index(at) for at in range(x.ndim)))
        return view[tuple(map(slice, x.shape))].copy_(x)


def attention_case(draw: Draw) -> tuple[Tensor, Tensor, float]:
    batch, key_heads, group = draw.choice((1, 1, 2, 3)), draw.randint(1, 6), draw.choice((1, 1, 1, 2, 7))
    queries, keys, dim = draw.length(), draw.length(), draw.choice((64, 128, 128, 128, 64, 40, 160))
    q, (k, v) = draw.gaussian(batch, queries, key_heads * group, dim), draw.gaussian(2, batch, keys, key_heads, dim)
    oddity = draw.choice(("none", "none", "key offset", "value offset", "value channel", "outlier key", "flat"))
    if oddity == "key offset":
        k += 8 * draw.gaussian(dim)
    elif oddity == "value offset":
        v += 30
    elif oddity == "value channel":
        v[..., draw.randrange(dim)] *= 3
    elif oddity == "outlier key":
        k[:, draw.randrange(keys)] *= 100
    elif oddity == "flat":
        q *= draw.choice((0, 0.1))
    balance = draw.size() ** 0.5
    q, k, v = map(draw.laid_out, (q * balance, k / balance, v * draw.size()))
    precision, scale = draw.choice(tuple(ATTENTION_BOUNDS)), draw.choice((None, None, draw.uniform(-1, 1) * dim**-0.5))
    options = {"precision": precision, "backend": draw.backend}
    if draw.random() < 0.25:
        cut = draw.randint((keys + 1) // 2, keys)
        kv = prepare_kv(k[:, :cut], v[:, :cut], **options)
        kv.write(k[:, cut:], v[:, cut:])
        found = attend_prepared(q, kv, scale=scale)
    elif draw.random() < 0.3:
        found = attend(*(x.transpose(1, 2) for x in (q, k, v)), layout="HND", scale=scale, **options).transpose(1, 2)
    else:
        found = attend(q, k, v, scale=scale, **options)
    q, k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    expected = ((q @ k.mT * (dim**-0.5 if scale is None else scale)).softmax(-1) @ v).transpose(1, 2)
    # Queries of one head can share their errors, as when one key dominates.
    return found, expected, ATTENTION_BOUNDS[precision] * _chance(batch * key_heads * dim / 8)


def linear_case(draw: Draw) -> tuple[Tensor, Tensor, float]:
    rows, outputs = draw.length(), draw.choice((8 * draw.randint(8, 200), draw.randint(64, 600)))
    width, activation = (
        draw.choice((256 * draw.randint(1, 24),) * 3 + (draw.randint(200, 900),)),
        draw.choice(ACTIVATIONS),
    )
    x = draw.gaussian(rows, 2 * width if activation == "swiglu" else width)
    x[:, draw.randrange(width)] *= draw.choice((1, 10))
    size = draw.size() if activation is None else draw.uniform(0.1, 4)
    x, weight = draw.laid_out(x * size), draw.laid_out(draw.gaussian(outputs, width) * width**-0.5)
    bias = draw.choice((None, draw.laid_out(draw.gaussian(outputs) * size / 4)))
    found = int8_linear(x, *quantize_weight(weight), bias, activation=activation, backend=draw.backend)
    expected = F.linear(Rows(x.float(), activation).dense(), weight.float(), None if bias is None else bias.float())
    return found, expected, LINEAR_BOUND * _chance(outputs)


def _chance(samples: float) -> float:
    """How far the measured error of so few independent numbers may lie above the mode's own."""
    return float(1 + samples**-0.5)


def sweep(report: Report, case: Callable[[Draw], tuple[Tensor, Tensor, float]], seeds: range) -> None:
    seeds, longest = (seeds[::50], 200) if report.options.tiny else (seeds, 6000)

    def share_of_bound(seed: int) -> float:
        found, expected, bound = case(Draw(seed, longest))
        return relative_error(found, expected) / bound if found.isfinite().all() else math.inf

    shares = {seed: report.attempt(f"case {seed}", partial(share_of_bound, seed)) for seed in seeds}
    wrong = {seed: share for seed, share in shares.items() if share is None or not share <= 1}
    figures: Figures = {"cases": len(seeds), "wrong": len(wrong), "worst": max(share or 0 for share in shares.values())}
    report.add("thyme", **figures, right=not wrong, details=wrong)


def main() -> int:
    report = Report(option_parser("sweep", __doc__).parse_args())
    cases = {f"attention-{start}": (attention_case, range(start, start + 350)) for start in range(0, 1400, 350)}
    cases["linear"] = linear_case, range(600)
    return report.run({name: partial(sweep, report, *case) for name, case in cases.items()})


if __name__ == "__main__":
    sys.exit(main())
