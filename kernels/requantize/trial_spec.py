"""Requantising's trial: every format against the reference, which it must match but for a rare tie."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..backend import Call
from ..jit import Variant
from ..linear.operands import GROUP
from ..trials.spec import Check, Size, TrialSpec
from . import thyme
from .backend import RequantizeBackend
from .gguf import FORMATS
from .reference import ReferenceRequantize

_BOUND = 0.002  # another rounding of the same values gives 0.01
_OUTPUTS, _WIDTH = 261, 9 * GROUP  # three warps, whose second round is half empty


class RequantizeTrialSpec(TrialSpec):
    @classmethod
    def of(cls, call: Call) -> "RequantizeTrialSpec":
        return cls(Call(call.device, torch.float16, GROUP), ((2048,),))

    def variants(self, arch: int) -> list[Variant]:
        return [*map(thyme.variant, (*FORMATS, thyme.DENSE)), thyme.W4A8]

    def checks(self) -> Iterator[Check]:
        for form in FORMATS:
            yield _check(f"a weight in {form}", "widen_gguf", self.gguf(form, _OUTPUTS, _WIDTH), form, _WIDTH)
        nibbles = self._bytes(_OUTPUTS, _WIDTH // 2).view(torch.int8)
        for size, dtype, levels in ((16, torch.float8_e4m3fn, self.noise(16).float() * 4), (64, torch.float32, None)):
            scales = (torch.randn(_OUTPUTS, _WIDTH // size, generator=self.generator) * 8).to(dtype).to(nibbles.device)
            yield _check(f"a weight in W4A8, in groups of {size}", "widen_w4a8", nibbles, scales, levels)
        dense = self.noise(_OUTPUTS, _WIDTH)
        dense[7] = 0
        base = self._bytes(_OUTPUTS, _WIDTH).view(torch.int8), self.noise(_OUTPUTS, 1).float().abs() / 32
        yield _check("a patched weight", "merge", dense, None)
        yield _check("a difference added to a weight", "merge", dense, base)

    def workload(self, size: Size) -> Callable[[RequantizeBackend], object]:
        dense = self.bulk(*size, *size)
        return lambda backend: backend.merge(dense, None)

    def gguf(self, form: str, outputs: int, width: int) -> Tensor:
        """Random in every bit, but that its factors are finite."""
        layout = FORMATS[form]
        blocks = self._bytes(outputs * width // layout.block_channels, layout.block_bytes)
        factors = blocks[:, layout.factors]
        factors.copy_((self.noise(len(blocks), factors.shape[1] // 2) / 256).view(torch.uint8))
        return blocks.view(outputs, -1)

    def _bytes(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self.generator, dtype=torch.uint8).to(self.call.device)


def _check(name: str, method: str, first: Tensor, *rest: Any) -> Check:
    """The reference runs on the CPU, where no setting makes its float32 products coarser."""

    def run(backend: RequantizeBackend, operands: Any = (first, *rest)) -> Tensor:
        result = getattr(backend, method)(*operands)
        return result.float() if isinstance(result, Tensor) else result[0] * result[1]

    return Check(name, (first,), run, run(ReferenceRequantize(), _on_cpu((first, *rest))), _BOUND)


def _on_cpu(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value
