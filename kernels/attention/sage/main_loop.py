"""Launches SageAttention 2's main loop on K and V that are already in its layout."""

import torch
from torch import Tensor

from ...jit import kernel_op
from ...tensors import ceil_div
from ..norm_rope import NormRope
from ..peer import attend_exactly
from . import installed, tokens, values
from .archs import LOOPS
from .launching import NHD, obstacle, on_default_stream

_PER_WARP_SCALES = 2
_NOT_CAUSAL = _NO_LOG_SUM = 0


def attend_quantized(
    q: Tensor, norm_rope: NormRope, scale: float, k: tuple[Tensor, Tensor], v: tuple[Tensor, Tensor], loop_name: str
) -> Tensor:
    """k and v are each codes and scales."""
    loop = LOOPS[loop_name]
    codes, scales = tokens.quantize(q, norm_rope, loop.query_group, loop.query_block)
    # The loops take their maximum, and mask their padding, before they apply a scale of their own.
    codes, scales = -codes if scale < 0 else codes, scales * abs(scale)
    out = q.new_empty(q.shape)
    _sage_main_loop(codes, k[0], v[0], out, scales, k[1], v[1], loop_name)
    return out


@kernel_op("out")
def _sage_main_loop(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, q_scales: Tensor, k_scales: Tensor, v_scales: Tensor, loop_name: str
) -> None:
    """`q_scales` include the softmax's scale. `k_scales` and `v` may go on past the last key."""
    loop, length = LOOPS[loop_name], k.shape[1]
    if cause := obstacle(q, k, v):
        q, k = tokens.decode(q, q_scales, loop.query_group), tokens.decode(k, k_scales, loop.key_block)
        out.copy_(attend_exactly(q, k, values.decode(v, length).float() * v_scales[:, None], 1.0, "sage", cause))
        return
    k_scales = k_scales[..., : ceil_div(length, loop.key_block)]
    if loop.fp8_peak is None:
        v = v[:, :length]
        if length < loop.key_block:
            # Older builds read leftover shared memory as the rest of a lone tile. Repeating all keys changes nothing.
            k, v = (x.repeat(1, ceil_div(loop.key_block, length), 1, 1) for x in (k, v))
            k_scales = k_scales.expand(-1, -1, ceil_div(k.shape[1], loop.key_block))
    operands = [q, k.contiguous(), v, out, q_scales, k_scales.contiguous()]
    if loop.fp8_peak is not None:
        operands.append(v_scales)
    with on_default_stream(out):
        installed.kernel(loop.extension, loop.kernel)(*operands, NHD, _NOT_CAUSAL, _PER_WARP_SCALES, 1.0, _NO_LOG_SUM)
    if loop.fp8_peak is None:
        by_key_head = out.unflatten(2, (k.shape[2], -1))
        torch.mul(by_key_head, v_scales[:, None, :, None], out=by_key_head)
