"""SageAttention 2 on NVIDIA cards, through its kernels rather than its public call."""

import torch
from torch import Tensor

from ...backend import HALF_DTYPES, Support
from ...cards import Card, card_of
from ...jit import KernelError
from ..backend import GROUPED, Sample
from ..norm_rope import NO_NORM_ROPE, NormRope
from ..peer import PeerAttention
from ..prepared import PreparedKV
from . import installed, tokens, values
from .archs import LOOPS, LOOPS_BY_ARCH, usable_loop
from .main_loop import attend_quantized
from .prepared import SageKV


class SageAttention(PeerAttention):
    name = "sage"
    # Not ACCURATE: with outlier keys, even the FP16 loop is far past that bound.
    support = Support(("cuda",), LOOPS_BY_ARCH, HALF_DTYPES, (64, 128), (GROUPED,))
    packages = installed.PACKAGES
    cure = f"{installed.REINSTALL}; on Hopper, build its main branch, because the tag v2.2.0 is wrong there"

    def unavailable(self, card: Card) -> str | None:
        if cause := super().unavailable(card):
            return cause
        try:
            if not installed.has_compiled_kernels():
                return "the installed SageAttention is version 1; version 2 is faster, and runs on more cards"
            usable_loop(card.arch)
        except KernelError as error:
            return str(error)
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        return self.attend_with_norm_rope(q, k, v, NO_NORM_ROPE, NO_NORM_ROPE, scale, precision)

    def attend_with_norm_rope(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_norm_rope: NormRope,
        k_norm_rope: NormRope,
        scale: float,
        precision: str,
    ) -> Tensor:
        name = _loop_name(k.device)
        # V first: its scratch is the largest, and then never exists beside K's codes.
        quantized_v, block = values.quantize(v, LOOPS[name]), LOOPS[name].key_block
        quantized_k = tokens.quantize(k, k_norm_rope, block, block, tokens.sampled_mean(k, k_norm_rope))
        return attend_quantized(q, q_norm_rope, scale, quantized_k, quantized_v, name)

    def allocate(self, sample: Sample, capacity: int, precision: str) -> PreparedKV:
        return SageKV(sample.k, _loop_name(sample.k.device))


@torch.compiler.assume_constant_result
def _loop_name(device: torch.device) -> str:
    return usable_loop(card_of(device).arch)
