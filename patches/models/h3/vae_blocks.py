"""The transformer blocks of H3's decoder, on the fused linears, for a batch of tiles.

A 16-bit weight that `fast` wants in INT8 is quantised each time: that costs a thirtieth of its block, and no memory.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ....kernels import attention, linear
from ....kernels.attention import cudnn
from ....kernels.attention.backend import WHOLE
from ....kernels.attention.norm_rope import NormRope
from ....kernels.backend import Call
from ....kernels.linear.backend import LinearBackend
from ....kernels.linear.operands import GROUP, DenseWeight, Int8Weight, Modulation, Residual, Rows
from ....kernels.notices import Journal
from ....kernels.trials import Trial
from ...blocks.chunks import fastest_split
from ...blocks.host import WeightLease
from ...blocks.waves import of_linear
from ...settings import Module
from ...vae.context import VaeContext

HEAD_SIZE, HEADS, TILE_TOKENS = 64, 32, 1797
MOST_TILES = 16  # at once, if free memory allows
_PRECISION = "accurate"
_MLP_ROWS = 9216
# Attention's backend is chosen for a full batch of tiles, so that the one which proves `fast` runs as the clip does.
_FULL_BATCH = (MOST_TILES * HEADS, TILE_TOKENS, TILE_TOKENS, WHOLE)

Weight = Int8Weight | DenseWeight


def linears_of(block: Module) -> list[Module]:
    return [block.attn.to_qkv, block.attn.to_out, block.ff.w1, block.ff.w2]


def trials(context: VaeContext) -> list[Trial | None]:
    device, dtype, backend = context.device, context.dtype, context.backend
    return [
        attention.dispatcher.trial(backend, attention.call_of(device, dtype, HEAD_SIZE, _PRECISION)),
        linear.dispatcher.trial(backend, Call(device, dtype, GROUP)),
    ]


def runs_in_int8(context: VaeContext, layer: Module) -> bool:
    if not (context.host.is_int8(layer) or (context.fast and layer.in_features % GROUP == 0)):
        return False
    return _backend(context, layer) is not linear.EXACT


def run(context: VaeContext, blocks: Sequence[Module], x: Tensor, table: Tensor) -> Tensor:
    """x is [tiles, tokens, width], and is updated in place. `table` is the host's RoPE, the same for every tile."""
    rope, order = _interleaved(table, x.shape[2] // HEAD_SIZE)
    x, ones = x.contiguous(), x.new_ones(HEAD_SIZE)
    with Journal(quiet=True).open():  # for 16-bit layers none is a fallback, and INT8 ones tell their own
        fusing = _backend(context, blocks[0].ff.w1)
    for block in blocks:
        context.host.check_interrupt()
        with context.host.lessor(block)(x) as lease:
            qkv, out, up, down = (_weight(context, lease, layer) for layer in linears_of(block))
            rows = x.view(-1, x.shape[2])
            heads = linear.apply(
                _normed(lease, block.norm1, qkv)(rows), _reordered(qkv, order), backend=context.backend
            )
            attended = _attended(
                context, heads.view(*x.shape[:2], -1, 3, HEAD_SIZE), NormRope(ones, block.attn.norm_q.eps, rope)
            )
            gates = [each.to(x, non_blocking=True)[None] for each in (block.scale1, block.scale2)]
            _add(context, fusing, Rows(attended.nan_to_num_(0.0).reshape(rows.shape)), out, Residual(rows, gates[0]))
            del heads, attended
            normed = _normed(lease, block.norm2, up)
            for part in fastest_split(rows, _MLP_ROWS, (of_linear(block.ff.w1), of_linear(block.ff.w2))):
                wide = fusing.swiglu(normed(rows[part]), up)
                _add(context, fusing, wide, down, Residual(rows[part], gates[1]))
                del wide
    return x


def _weight(context: VaeContext, lease: WeightLease, layer: Module) -> Weight:
    weight = lease.linear(context.host.layer(layer))
    if type(weight) is DenseWeight and runs_in_int8(context, layer):
        return Int8Weight(*linear.quantize_weight(weight.weight), weight.bias)
    assert isinstance(weight, Weight)
    return weight


def _backend(context: VaeContext, layer: Module) -> LinearBackend:
    call = Call(context.device, context.dtype, layer.in_features, (), (layer.in_features, layer.out_features))
    return linear.dispatcher.choose(context.backend, call)


def _normed(lease: WeightLease, norm: Module, reader: Weight) -> Callable[[Tensor], Rows]:
    weight, _ = lease.norm(norm)
    if isinstance(reader, DenseWeight):
        return lambda x: Rows(F.rms_norm(x, weight.shape, weight, norm.eps))
    modulation = Modulation("rms", norm.eps, weight[None], torch.zeros_like(weight)[None])
    return lambda x: Rows(x, None, modulation)


def _add(context: VaeContext, fusing: LinearBackend, rows: Rows, weight: Weight, residual: Residual) -> None:
    if isinstance(weight, DenseWeight):
        fusing.add_dense(rows, weight, residual)
    else:
        linear.apply(rows, weight, residual=residual, out=residual.stream, backend=context.backend)


def _attended(context: VaeContext, heads: Tensor, norm_rope: NormRope) -> Tensor:
    q, k, v = heads.unbind(3)
    call = attention.call_of(q.device, q.dtype, HEAD_SIZE, _PRECISION, size=_FULL_BATCH)
    backend = attention.dispatcher.choose(context.backend if context.fast else "exact", call)
    if backend is not attention.EXACT:
        return backend.attend_with_norm_rope(q, k, v, norm_rope, norm_rope, HEAD_SIZE**-0.5, _PRECISION)
    # The norm and RoPE are still the INT8 backend's, which does both in one kernel.
    fusing = attention.dispatcher.choose(context.backend, call._replace(size=()))
    q, k = (fusing.apply_norm_rope(each, norm_rope) for each in (q, k))
    attended = cudnn.attend_if_faster(q, k, v)
    return backend.attend(q, k, v, HEAD_SIZE**-0.5, _PRECISION) if attended is None else attended


def _interleaved(table: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """The host turns channels i and i + 24. Our kernel turns neighbours, all of them, so Q's and K's are reordered."""
    pairs, device = table.shape[3], table.device
    rope = torch.eye(2, device=device, dtype=table.dtype).repeat(1, table.shape[1], HEAD_SIZE // 2, 1, 1)
    rope[:, :, :pairs] = table[:1, :, 0]
    order = torch.arange(heads * 3 * HEAD_SIZE, device=device).view(heads, 3, HEAD_SIZE)
    turned = order[:, :2, : 2 * pairs]
    turned.copy_(turned.unflatten(2, (2, pairs)).mT.flatten(2).clone())
    return rope, order.flatten()


def _reordered(weight: Weight, order: Tensor) -> Weight:
    def moved(x: Tensor) -> Tensor:
        return x.index_select(0, order)

    if isinstance(weight, Int8Weight):
        return Int8Weight(
            moved(weight.codes), moved(weight.scales), None if weight.bias is None else moved(weight.bias)
        )
    return DenseWeight(moved(weight.weight), None if weight.bias is None else moved(weight.bias))
