"""Launches csrc/norm_rope.cu: the norm, RoPE and quantisation of Q or K in one pass."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import HALF_DTYPES, TENSOR_CORE_ARCHS
from ..cards import card_of
from ..jit import Variant, compiler_fault, launch, launch_op
from ..jit.launcher import Field
from ..notices import notice
from ..tensors import ceil_div, vectorizable
from .blocks import BLOCK, HEAD_DIMS, Blocks
from .norm_rope import NO_NORM_ROPE, NormRope

PLAIN, QUERIES, KEYS, SAGE, CORRECT = range(5)
NO_NORM, EACH_HEAD, ALL_HEADS = range(3)
_TOKENS_A_BLOCK = 32
_MOST_HEADS_A_BLOCK = 8  # enough to make a token's RoPE table cheap
_BLOCKS_A_MULTIPROCESSOR = 12


@functools.cache
def variant(
    dtype: torch.dtype,
    dim: int,
    target: int,
    norm: int = NO_NORM,
    pairs: int = 0,
    split_half: bool = False,
    float_table: bool = False,
    tokens: int = _TOKENS_A_BLOCK,
    key_biases: bool = False,
) -> Variant:
    options = {"pairs": pairs, "split_half": split_half, "float_table": float_table, "key_biases": key_biases}
    return Variant.of("norm_rope", dtype, 4 * tokens, 0, head_dim=dim, target=target, head_norm=norm, **options)


@functools.cache
def mean_square_variant(dtype: torch.dtype, dim: int) -> Variant:
    return Variant.of("mean_square", dtype, 128, head_dim=dim)


def usable(x: Tensor) -> bool:
    return x.dtype in HALF_DTYPES and x.shape[-1] in HEAD_DIMS and _compiles_for(x.device)


@torch.compiler.assume_constant_result
def _compiles_for(device: torch.device) -> bool:
    arch = card_of(device).arch
    return arch in TENSOR_CORE_ARCHS and compiler_fault(arch) is None


def mean_square(x: Tensor) -> Tensor:
    """float32 [batch, tokens], over all heads."""
    out = x.new_empty(x.shape[:2], dtype=torch.float32)
    _mean_square(x, out)
    return out


def apply(x: Tensor, norm_rope: NormRope, out: Tensor | None = None) -> Tensor:
    """`norm_rope.apply(x)`, in one kernel. `out` is contiguous."""
    if out is None and norm_rope.weight is None and norm_rope.rope is None:
        return x
    out = x.new_empty(x.shape) if out is None else out
    _write_tokens(*_steps(x, norm_rope), PLAIN, _TOKENS_A_BLOCK, out, None, 0.0, None, None)
    return out


def quantize_queries(q: Tensor, norm_rope: NormRope, statistics: Tensor, multiplier: float) -> tuple[Tensor, Tensor]:
    """Codes like q, and float32 scales [batch, tokens, heads] that include `multiplier`."""
    codes, scales = q.new_empty(q.shape, dtype=torch.int8), q.new_empty(q.shape[:3], dtype=torch.float32)
    _write_tokens(*_steps(q, norm_rope), QUERIES, _TOKENS_A_BLOCK, codes, scales, multiplier, None, statistics)
    return codes, scales


def write_keys(
    k: Tensor, norm_rope: NormRope, blocks: Blocks, start: int, length: int, order: Tensor | None = None
) -> None:
    """Puts k at `start` among `length` keys, its own included. Only a finished K can be taken in an `order`."""
    _write_keys(*_steps(k, norm_rope), *blocks, start, length, order)


def correct(
    q: Tensor,
    norm_rope: NormRope,
    blocks: Blocks,
    length: int,
    fp8: bool,
    multiplier: float,
    out: Tensor,
    log_totals: Tensor,
    biases: Tensor | None = None,
) -> None:
    """Gives outlier keys their true weight in attention's `out`; see csrc/outlier_keys.cuh."""
    _correct(*_steps(q, norm_rope), *blocks, length, fp8, multiplier, out, log_totals, biases)


def sage_quantize(
    x: Tensor, norm_rope: NormRope, group_tokens: int, padded_to: int, mean: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """SageAttention 2's codes, NHD, and its scales [batch, heads, groups], less `mean` [batch, heads, dim]."""
    batch, tokens, heads, _ = x.shape
    groups = ceil_div(tokens, padded_to) * padded_to // group_tokens
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(batch, heads, groups, dtype=torch.float32)
    _write_tokens(*_steps(x, norm_rope), SAGE, group_tokens, codes, scales, 0.0, mean, None)
    return codes, scales


def fusable(x: Tensor, norm_rope: NormRope) -> tuple[Tensor, NormRope]:
    """Does what the kernel cannot, or needs beforehand. Asking again about the result costs nothing."""
    if norm_rope.rope is not None and norm_rope.rope.shape[-3] % 16:
        notice("RoPE on a number of pairs that is no multiple of 16 runs unfused")
        return norm_rope.apply(x), NO_NORM_ROPE
    if norm_rope.weight is not None and norm_rope.weight.ndim == 2 and norm_rope.mean_square is None:
        return x, norm_rope._replace(mean_square=mean_square(x))
    return x, norm_rope


def _steps(x: Tensor, norm_rope: NormRope) -> tuple[Tensor, Tensor | None, Tensor | None, float, Tensor | None, bool]:
    """The norm and RoPE as an op's arguments."""
    x, norm_rope = fusable(x, norm_rope)
    return x, norm_rope.weight, norm_rope.mean_square, norm_rope.eps, norm_rope.rope, norm_rope.split_half


@launch_op("out")
def _mean_square(x: Tensor, out: Tensor) -> None:
    x = vectorizable(x)
    batch, tokens, heads, dim = x.shape
    launch(mean_square_variant(x.dtype, dim), x.device, (tokens, batch), (x, *x.stride()[:3], heads, out))


@launch_op("out", "scales")
def _write_tokens(
    x: Tensor,
    weight: Tensor | None,
    squares: Tensor | None,
    eps: float,
    rope: Tensor | None,
    split_half: bool,
    target: int,
    group_tokens: int,
    out: Tensor,
    scales: Tensor | None,
    multiplier: float,
    mean: Tensor | None,
    statistics: Tensor | None,
) -> None:
    groups = scales.shape[2] if target == SAGE and scales is not None else ceil_div(x.shape[1], group_tokens)
    mean = None if mean is None else vectorizable(mean.contiguous())
    key_heads = 0 if statistics is None else statistics.shape[1]
    destination = (out, scales, 0, float(multiplier), mean, 0, None, None, None, statistics, key_heads, 0, 0, None)
    _launch(x, weight, squares, eps, rope, split_half, target, group_tokens, groups, destination)


@launch_op("keys", "notes", "statistics")
def _write_keys(
    x: Tensor,
    weight: Tensor | None,
    squares: Tensor | None,
    eps: float,
    rope: Tensor | None,
    split_half: bool,
    keys: Tensor,
    values: Tensor,
    notes: Tensor,
    statistics: Tensor,
    start: int,
    length: int,
    order: Tensor | None,
) -> None:
    groups = (ceil_div(start + x.shape[1], BLOCK) - start // BLOCK) * BLOCK // _TOKENS_A_BLOCK
    destination = (None, None, 0, 0.0, None, start, *Blocks(keys, values, notes, statistics).fields(length), order)
    _launch(x, weight, squares, eps, rope, split_half, KEYS, _TOKENS_A_BLOCK, groups, destination)


@launch_op("out")
def _correct(
    x: Tensor,
    weight: Tensor | None,
    squares: Tensor | None,
    eps: float,
    rope: Tensor | None,
    split_half: bool,
    keys: Tensor,
    values: Tensor,
    notes: Tensor,
    statistics: Tensor,
    length: int,
    fp8: bool,
    multiplier: float,
    out: Tensor,
    log_totals: Tensor,
    biases: Tensor | None,
) -> None:
    groups, blocks = ceil_div(x.shape[1], _TOKENS_A_BLOCK), Blocks(keys, values, notes, statistics)
    destination = (out, log_totals, fp8, float(multiplier), biases, 0, *blocks.fields(length), None)
    _launch(
        x, weight, squares, eps, rope, split_half, CORRECT, _TOKENS_A_BLOCK, groups, destination, biases is not None
    )


def _launch(
    x: Tensor,
    weight: Tensor | None,
    squares: Tensor | None,
    eps: float,
    rope: Tensor | None,
    split_half: bool,
    target: int,
    group_tokens: int,
    groups: int,
    destination: Sequence[Field],
    key_biases: bool = False,
) -> None:
    x = vectorizable(x)
    batch, tokens, heads, dim = x.shape
    norm = NO_NORM if weight is None else EACH_HEAD if squares is None else ALL_HEADS
    weight = None if weight is None else vectorizable(weight.to(x.dtype).contiguous())
    squares = None if squares is None else squares.contiguous()
    table: tuple[Field, ...] = (None, 0, 0, 0)
    if rope is None:
        kernel = variant(x.dtype, dim, target, norm, tokens=group_tokens, key_biases=key_biases)
    else:
        rope = rope if rope.dtype == x.dtype else rope.float()
        rope = vectorizable(rope.flatten(-3))
        size = rope.element_size()
        table = (rope, rope.stride(0) * size if rope.shape[0] > 1 else 0, rope.stride(1) * size)
        table += (rope.stride(2) * size if rope.ndim == 4 else 0,)
        kernel = variant(
            x.dtype, dim, target, norm, rope.shape[-1] // 4, split_half, size == 4, group_tokens, key_biases
        )
    enough_blocks = _BLOCKS_A_MULTIPROCESSOR * card_of(x.device).multiprocessors
    heads_a_block = max(1, min(1 if table[3] else _MOST_HEADS_A_BLOCK, batch * groups * heads // enough_blocks))
    fields = (x, *x.stride()[:3], tokens, heads, heads_a_block, weight, squares, float(eps), *table, *destination)
    launch(kernel, x.device, (groups, ceil_div(heads, heads_a_block), batch), fields)
