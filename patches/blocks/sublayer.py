"""How attention or an MLP sits on one sequence of the residual."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.linear.operands import Modulation, Residual, Rows, Weight, finish
from .context import BlockContext


@dataclass(frozen=True)
class Sublayer:
    """target = source + gate * f(modulation(source)), or f(source) alone where there is no residual."""

    source: Tensor  # [tokens, width]
    target: Tensor  # may be the source
    modulation: Modulation | None = None
    residual: bool = False
    gate: Tensor | None = None  # a table that shares the modulation's index
    output_eps: float | None = None  # of an RMS norm of f's result, whose weight is folded into the gate

    def read(self, part: slice | Tensor) -> Rows:
        source, modulation = _part(self.source, part), self.modulation
        if modulation is not None and modulation.index is not None:
            index = _part(modulation.index, part).contiguous()
            modulation = Modulation(modulation.norm, modulation.eps, modulation.scale, modulation.shift, index)
        return Rows(source, modulation=modulation)

    def write(self, part: slice, rows: Rows, weight: Weight, context: BlockContext) -> None:
        """Runs the sublayer's last linear."""
        residual = None
        if self.residual:
            index = None if self.modulation is None or self.gate is None else self.modulation.index
            residual = Residual(_part(self.source, part), self.gate, None if index is None else _part(index, part))
        if self.output_eps is None:
            context.project(rows, weight, _part(self.target, part), residual)
        else:
            y = context.project(rows, weight)
            finish(F.rms_norm(y, y.shape[1:], eps=self.output_eps), residual, _part(self.target, part))


def columns(table: Tensor, dtype: torch.dtype, scales: slice = slice(1, None, 3)) -> tuple[Tensor, ...]:
    """Those of a new [batch or 1, rows, columns, width], with 1 added to the `scales`. By default, they are a shift, a
    scale and a gate for each sublayer."""
    table = table.to(dtype)
    table[:, :, scales].add_(1)
    return table.unbind(2)


def modulated(
    source: Tensor,
    target: Tensor,
    norm: tuple[str, float],
    tables: Sequence[Tensor],
    index: Tensor | None = None,
    output_eps: float | None = None,
) -> list[Sublayer]:
    """One for each sequence of a batch. `tables` are the shift, the scale and any gate, each [batch or 1, rows, width]
    in the source's dtype, and best views of one tensor."""
    shift, scale, gate = *tables[:2], tables[2] if len(tables) > 2 else None
    if gate is not None and gate.shape[1] != scale.shape[1]:
        gate = gate.expand(-1, scale.shape[1], -1)
    return [
        Sublayer(
            source[item],
            target[item],
            Modulation(*norm, of_item(scale, item), of_item(shift, item), index),
            True,
            None if gate is None else of_item(gate, item),
            output_eps,
        )
        for item in range(len(source))
    ]


def row_of_each_token(rows: int, tokens: int, device: torch.device) -> Tensor | None:
    """For tables with a row for each frame, as the hosts repeat them. None if there is only one."""
    return None if rows == 1 else torch.arange(tokens, dtype=torch.int32, device=device) // -(-tokens // rows)


def of_item(x: Tensor, item: int) -> Tensor:
    """From [batch or 1, ...]."""
    return x[item if x.shape[0] > 1 else 0]


def _part(x: Tensor, part: slice | Tensor) -> Tensor:
    # A short block is bound by Python's time, and a view costs some.
    return x if isinstance(part, slice) and part.step is None and part.stop - part.start == x.shape[0] else x[part]
