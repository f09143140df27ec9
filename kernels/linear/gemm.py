"""Launches csrc/gemm_hopper.cu and csrc/gemm_mma.cu."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..cards import card_of
from ..jit import Variant, launch, launch_op
from ..jit.launcher import Field, TensorMap
from ..tensors import ceil_div, vectorizable


class MmaTile(NamedTuple):
    tile_rows: int
    tile_columns: int
    depth: int
    stages: int


# By the name of the backend that runs it. Two of the small ones share a multiprocessor.
MMA_TILES = {"thyme-mma": MmaTile(128, 256, 64, 4), "thyme-mma-small": MmaTile(128, 128, 64, 3)}
HOPPER = "thyme"
_HOPPER_COLUMNS = {HOPPER: 256, "thyme-narrow": 128}
_HOPPER_ROWS, _CLUSTER = 128, 2  # a cluster's blocks sit one above the other, and each fetches a share of B


def narrow(tile: str) -> str:
    """The tile for a side branch's down product, whose few columns would leave half of a wide one empty."""
    return "thyme-narrow" if tile == HOPPER else "thyme-mma-small"


@functools.cache
def variant(
    tile: str,
    dtype: torch.dtype,
    low_rank: bool = False,
    residual: bool = False,
    gate: bool = False,
    swiglu: bool = False,
    dense: bool = False,
) -> Variant:
    epilogue = {"low_rank": low_rank, "residual": residual, "gate": gate, "swiglu": swiglu, "dense": dense}
    if tile in _HOPPER_COLUMNS:
        return Variant.of("gemm_hopper", dtype, 384, 201 * 1024, **epilogue, tile_columns=_HOPPER_COLUMNS[tile])
    rows, columns, depth, stages = MMA_TILES[tile]
    shared_bytes = stages * depth * (rows + columns) + 8 * columns
    return Variant.of("gemm_mma", dtype, rows * columns // 128, shared_bytes, **epilogue, **MMA_TILES[tile]._asdict())


@launch_op("out")
def gemm(
    tile: str,
    codes: Tensor,
    row_scales: Tensor | None,
    weight_codes: Tensor,
    column_scales: Tensor | None,
    bias: Tensor | None,
    low_a: Tensor | None,
    low_b: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    gate_index: Tensor | None,
    out: Tensor,
) -> None:
    """The formula of csrc/gemm_epilogue.cuh: DENSE if there are no scales, and SWIGLU if `out` is half as wide."""
    rows, columns = out.shape
    if rows == 0 or columns == 0:
        return
    target = vectorizable(out)
    matrices = codes, weight_codes, low_a, low_b, residual, gate
    a, b, low_a, low_b, residual, gate = (None if matrix is None else vectorizable(matrix) for matrix in matrices)
    vectors = (None if vector is None else vector.contiguous() for vector in (row_scales, column_scales, bias))
    fields: list[Field] = [*_operands(a, b), *_operands(low_a, low_b), rows, columns, *vectors, *_strided(residual)]
    fields += [*_strided(gate), None if gate_index is None else gate_index.contiguous(), *_strided(target)]
    halves = len(weight_codes) // columns
    given = (each is not None for each in (low_a, residual, gate))
    kernel, columns = variant(tile, out.dtype, *given, halves == 2, row_scales is None), halves * columns
    if tile_columns := _HOPPER_COLUMNS.get(tile):
        boxes = zip((a, b, low_a, low_b), (_HOPPER_ROWS, tile_columns // _CLUSTER) * 2, strict=True)
        maps = [TensorMap(matrix, box_rows) for matrix, box_rows in boxes if matrix is not None]
        tiles = ceil_div(rows, _CLUSTER * _HOPPER_ROWS) * ceil_div(columns, tile_columns)
        clusters = min(tiles, card_of(out.device).multiprocessors // _CLUSTER)
        launch(kernel, out.device, (_CLUSTER * clusters,), fields, *maps[:2], *maps[-2:])
    else:
        tile_rows, tile_columns, *_ = MMA_TILES[tile]
        launch(kernel, out.device, (ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns),), fields)
    if target is not out:
        out.copy_(target)


def _operands(a: Tensor | None, b: Tensor | None) -> tuple[Field, ...]:
    if a is None or b is None:
        return None, 0, None, 0, 0
    size = a.element_size()
    return a, a.stride(0) * size, b, b.stride(0) * size, a.shape[1] * size


def _strided(matrix: Tensor | None) -> tuple[Field, int]:
    return matrix, 0 if matrix is None else matrix.stride(0)
