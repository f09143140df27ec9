"""How attention or an MLP sits on one sequence of the residual."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.linear.operands import Modulation, Residual, Rows, Weight
from .context import BlockContext


@dataclass(frozen=True)
class Sublayer:
    """target = source + gate * f(modulation(source)), or f(source) alone where there is no residual."""

    source: Tensor  # [tokens, width]
    target: Tensor  # may be the source
    modulation: Modulation | None = None
    residual: bool = False
    gate: Tensor | None = None  # a table that shares the modulation's index

    def read(self, part: slice | Tensor) -> Rows:
        source, modulation = _part(self.source, part), self.modulation
        if modulation is not None and modulation.index is not None:
            index = _part(modulation.index, part)
            modulation = Modulation(modulation.norm, modulation.eps, modulation.scale, modulation.shift, index)
        return Rows(source, modulation=modulation)

    def write(self, part: slice, rows: Rows, weight: Weight, context: BlockContext) -> None:
        """Runs the sublayer's last linear."""
        residual = None
        if self.residual:
            index = None if self.modulation is None or self.gate is None else self.modulation.index
            residual = Residual(_part(self.source, part), self.gate, None if index is None else _part(index, part))
        context.project(rows, weight, _part(self.target, part), residual)


def _part(x: Tensor, part: slice | Tensor) -> Tensor:
    # A short block is bound by Python's time, and a view costs some.
    return x if isinstance(part, slice) and part.step is None and part.stop - part.start == x.shape[0] else x[part]
