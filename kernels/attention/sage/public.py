"""SageAttention through its public call: version 1 on NVIDIA cards, and any version on AMD's.

Version 1 writes into K, sums V in FP16, and lets the keys that pad its last tile take part in the softmax. So it gets
copies: centred, padded with zeros, and with V scaled. A padding key then scores 0, and by Jensen's inequality a real
key weighs at least as much on average. So the padding only draws the output toward V's mean, by at most its share of
the keys. Where that share could matter, a second call measures it, and it is divided out.
"""

import torch
from torch import Tensor

from ...backend import HALF_DTYPES, Support
from ...cards import Card
from ...jit import KernelError, kernel_op
from ..backend import GROUPED
from ..peer import PeerAttention, attend_exactly
from . import installed
from .launching import obstacle, on_default_stream, reachable
from .values import SMALLEST_SCALE

_KEY_TILE = 64
_HARMLESS_PADDING = 1 / 256  # of the keys: one rounding to BF16
_VALUE_PEAK = 128  # twice this, after centring, for each key of a tile fits an FP16 sum


class PublicCallAttention(PeerAttention):
    packages = installed.PACKAGES
    cure = f"{installed.REINSTALL}, with the Triton that fits this PyTorch"

    def unavailable(self, card: Card) -> str | None:
        if cause := super().unavailable(card):
            return cause
        try:
            installed.module()
        except KernelError as error:
            return str(error)
        return None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, precision: str) -> Tensor:
        out = q.new_empty(q.shape)
        _sage_public(q, k, v, out, scale)
        return out


class SageTritonAttention(PublicCallAttention):
    name = "sage-triton"
    # Past sm90, its kernels can abort the process.
    support = Support(("cuda",), range(80, 91), HALF_DTYPES, (64, 128), (GROUPED,))

    def unavailable(self, card: Card) -> str | None:
        if cause := super().unavailable(card):
            return cause
        return "the installed SageAttention is version 2" if installed.has_compiled_kernels() else None


class SageHipAttention(PublicCallAttention):
    name = "sage-hip"
    support = Support(("hip",), None, HALF_DTYPES, (64, 128), (GROUPED,))


@kernel_op("out")
def _sage_public(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float) -> None:
    if cause := obstacle(q, k):
        out.copy_(attend_exactly(q, k, v, scale, "sage", cause))
        return
    batch, length, heads, dim = k.shape
    padding = -length % _KEY_TILE
    q, (keys, values) = reachable(q), k.new_empty(2, batch, length + padding, heads, dim)
    keys[:, length:] = values[:, length:] = 0
    torch.sub(k, k.mean(1, keepdim=True, dtype=torch.float32), out=keys[:, :length])
    mean = v.mean(1, keepdim=True, dtype=torch.float32)
    step = (torch.linalg.vector_norm(v, torch.inf, 1, keepdim=True).float() / _VALUE_PEAK).clamp(min=SMALLEST_SCALE)
    torch.addcdiv(-mean / step, v, step, out=values[:, :length])
    mean, step = (x.repeat_interleave(q.shape[2] // heads, 2) for x in (mean, step))
    sageattn = installed.module().sageattn
    with on_default_stream(q):
        centred = sageattn(q, keys, values, tensor_layout="NHD", sm_scale=scale)
        if padding > length * _HARMLESS_PADDING:
            values[:, :length] = 1
            centred /= sageattn(q, keys, values, tensor_layout="NHD", sm_scale=scale)
        torch.addcmul(mean, centred, step, out=out)
