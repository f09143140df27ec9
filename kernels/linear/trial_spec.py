"""A linear's trial: every quantiser and epilogue against float32, and then time over the weight's two sizes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..backend import Call
from ..jit import Variant
from ..trials.spec import Check, Size, TrialSpec
from . import gemm, quantize
from .backend import LinearBackend
from .operands import GROUP, RANK_STEP, DenseWeight, HeadGates, Int8Weight, LowRank, Modulation, Residual, Rows, finish
from .reference import ReferenceLinear
from .rotation import rotate

# Inputs and outputs. The rows are a chunk's: a choice that followed their number would make results depend on it.
LADDER = ((512, 2048, 8192), (512, 2048, 8192))
CHUNK_ROWS = 4096

_BOUND = 0.025  # a right kernel gives about 0.01
_QUANTIZER_INPUTS = (
    (None, None),
    ("gelu_tanh", None),
    ("swiglu", None),
    (None, "layer"),
    (None, "rms"),
    (None, "head_gates"),
)
_EPILOGUES = tuple(
    (low_rank, *added) for low_rank, added in product((False, True), ((False, False), (True, False), (True, True)))
)
_ROWS, _WIDTH, _OUTPUTS = 301, 3 * GROUP, 264


class LinearTrialSpec(TrialSpec):
    @classmethod
    def of(cls, call: Call) -> "LinearTrialSpec":
        return cls(Call(call.device, call.dtype, GROUP), LADDER)

    def variants(self, arch: int) -> list[Variant]:
        tiles = [gemm.HOPPER] * (arch == 90) + [*gemm.MMA_TILES]
        found = [gemm.variant(tile, self.call.dtype, *epilogue) for tile, epilogue in product(tiles, _EPILOGUES)]
        found += [gemm.variant(tile, self.call.dtype, swiglu=True) for tile in tiles]
        if arch == 90:
            dense = partial(gemm.variant, gemm.HOPPER, self.call.dtype, dense=True)
            found += [dense(swiglu=True), dense(residual=True, gate=True)]
            found.append(gemm.variant(gemm.narrow(gemm.HOPPER), self.call.dtype))
        return found + [quantize.variant(self.call.dtype, *inputs) for inputs in _QUANTIZER_INPUTS]

    def checks(self) -> Iterator[Check]:
        for inputs, epilogue in zip(_QUANTIZER_INPUTS, _EPILOGUES, strict=True):
            yield self._check(*inputs, *epilogue)
        yield from self._mlp_checks()

    def workload(self, size: Size) -> Callable[[LinearBackend], object]:
        width, outputs = size
        x, codes = self.bulk(CHUNK_ROWS, width), self.bulk(outputs, width).mul_(30).clamp_(-127, 127).to(torch.int8)
        weight = Int8Weight(codes, x.new_full((outputs, 1), 1e-3, dtype=torch.float32), self.bulk(outputs))
        return lambda backend: backend.multiply(Rows(x), weight, None, None)

    def _check(self, activation: str | None, kind: str | None, low_rank: bool, residual: bool, gate: bool) -> Check:
        x = self.noise(_ROWS, 2 * _WIDTH + 8)[:, : _WIDTH * (2 if activation == "swiglu" else 1)]
        x[:, 5] *= 10
        x[7] = 0
        index = torch.arange(_ROWS, device=x.device, dtype=torch.int32) % 3
        modulation: Modulation | HeadGates | None = None
        if kind == "head_gates":
            modulation = HeadGates(self.noise(_ROWS, _WIDTH // 64))
        elif kind:
            modulation = Modulation(kind, 1e-6, 1 + self.noise(3, _WIDTH) / 4, self.noise(3, _WIDTH) / 4, index)
        weight = replace(self._weight(_OUTPUTS), bias=self.noise(_OUTPUTS) / 4)
        if low_rank:
            weight = replace(weight, low_rank=LowRank(self._weight(RANK_STEP), self.noise(_OUTPUTS, RANK_STEP) / 8))
        stream = self.noise(_ROWS, _OUTPUTS) / 2
        added = (
            Residual(stream, self.noise(3, _OUTPUTS) if gate else None, index if gate else None) if residual else None
        )

        def run(backend: LinearBackend) -> Tensor:
            return backend.multiply(Rows(x, activation, modulation), weight, added, None)

        expected = finish(_in_float32(Rows(x.float(), activation, modulation).dense(), weight), added, None)
        name = (
            f"a layer with {activation or kind or 'plain'} rows"
            + " and a LoRA" * low_rank
            + " and a residual" * residual
        )
        return Check(name, (x, weight.codes, stream), run, expected.cpu(), _BOUND)

    def _mlp_checks(self) -> Iterator[Check]:
        x, up = self.noise(_ROWS, _WIDTH), replace(self._weight(2 * _OUTPUTS), bias=self.noise(2 * _OUTPUTS) / 4)
        dense, y = DenseWeight(rotate(up.codes * up.scales).to(x.dtype), up.bias), _in_float32(x.float(), up)
        stream, gate, widened = self.noise(*y.shape), self.noise(1, y.shape[1]), Rows(y, "swiglu").dense()
        runs: dict[str, tuple[Callable[[LinearBackend], Tensor], Tensor]] = {
            "a layer that ends in SwiGLU": (lambda backend: backend.swiglu(Rows(x), up).dense(), widened),
            "a 16-bit layer that ends in SwiGLU": (lambda backend: backend.swiglu(Rows(x), dense).dense(), widened),
            "a 16-bit layer and a residual": (
                lambda backend: backend.add_dense(Rows(x), dense, Residual(stream.clone(), gate)),
                stream + gate * y,
            ),
        }
        return (
            Check(name, (x, up.codes, dense.weight), run, expected.cpu(), _BOUND)
            for name, (run, expected) in runs.items()
        )

    def _weight(self, outputs: int) -> Int8Weight:
        return Int8Weight(*ReferenceLinear().quantize(Rows(self.noise(outputs, _WIDTH).float() * _WIDTH**-0.5)))


def _in_float32(x: Tensor, weight: Int8Weight) -> Tensor:
    y = x @ rotate(weight.codes * weight.scales).T + (0 if weight.bias is None else weight.bias)
    branch = weight.low_rank
    return y if branch is None else y + _in_float32(x, branch.down) @ branch.up.float().T
