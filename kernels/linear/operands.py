"""What goes into a linear: out = residual + gate * (activation(modulate(x)) @ weight.T + bias + low_rank(x))."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 256  # channels that one Hadamard matrix rotates
RANK_STEP = 64  # the GEMMs take the low-rank term this many ranks at a time
ACTIVATIONS = (None, "gelu_tanh", "swiglu")

Quantized = tuple[Tensor, Tensor]  # int8 codes [rows, width] and float32 scales [rows, 1]


def table_rows(table: Tensor, index: Tensor | None) -> Tensor:
    return table[:1] if index is None else table[index]


@dataclass(frozen=True)
class Modulation:
    """norm(x) * scale[index] + shift[index]. The norm has no weights of its own: fold them into the tables."""

    norm: str  # "layer" or "rms"
    eps: float
    scale: Tensor  # [table rows, width], in x's dtype
    shift: Tensor  # like scale
    index: Tensor | None = None  # int32 [rows]: each row's table row. None means the first for all

    def apply(self, x: Tensor) -> Tensor:
        norm = F.layer_norm if self.norm == "layer" else F.rms_norm
        normed = norm(x, x.shape[-1:], eps=self.eps)
        return torch.addcmul(table_rows(self.shift, self.index), normed, table_rows(self.scale, self.index)).to(x.dtype)


@dataclass(frozen=True)
class HeadGates:
    """Scales each head of [rows, heads * head size] by a gate from 0 to 2."""

    logits: Tensor  # [rows, heads], in x's dtype

    def apply(self, x: Tensor) -> Tensor:
        gates = 2 * self.logits.to(x.dtype).sigmoid()
        return (x.unflatten(1, (gates.shape[1], -1)) * gates[..., None]).flatten(1)


class Rows:
    """A linear's input, and what happens to it on the way in. Linears that share one quantise it once."""

    def __init__(
        self, x: Tensor, activation: str | None = None, modulation: Modulation | HeadGates | None = None
    ) -> None:
        self.x = x  # [rows, width], or [rows, gate | up] for "swiglu"
        self.activation = activation
        self.modulation = modulation  # never together with an activation
        self.quantized: Quantized | None = None  # filled by the first backend that needs it
        self._dense: Tensor | None = None

    @property
    def width(self) -> int:
        return self.x.shape[1] // 2 if self.activation == "swiglu" else self.x.shape[1]

    def dense(self) -> Tensor:
        """The unfused input, in x's dtype."""
        if self.modulation is not None:
            return self.modulation.apply(self.x)
        if self.activation == "gelu_tanh":
            return F.gelu(self.x, approximate="tanh")
        if self.activation == "swiglu":
            return F.silu(self.x[:, : self.width]) * self.x[:, self.width :]
        return self.x

    def dense_once(self) -> Tensor:
        if self._dense is None:
            self._dense = self.dense()
        return self._dense


@dataclass(frozen=True)
class Int8Weight:
    codes: Tensor  # int8 [out, in], rotated; `in` is a multiple of GROUP
    scales: Tensor  # float32 [out, 1]
    bias: Tensor | None = None  # [out], in the input's dtype
    low_rank: "LowRank | None" = None
    sliced_from: int | None = None  # the whole layer's outputs, by which its backend is chosen
    bands: "tuple[Band, ...]" = ()  # in place of `low_rank`, where there are several. `apply` takes them in turn

    def beside(self, bands: "tuple[Band, ...]") -> "Int8Weight":
        """With the side branch that `side_branch()` gave."""
        return replace(self, low_rank=bands[0].low_rank) if len(bands) == 1 else replace(self, bands=bands)

    def outputs(self, start: int, stop: int) -> "Int8Weight":
        """A view that computes only these output channels."""
        part = slice(start, stop)
        bias = None if self.bias is None else self.bias[part]
        low_rank = None if self.low_rank is None else self.low_rank.outputs(start, stop)
        some = Int8Weight(self.codes[part], self.scales[part], bias, low_rank, self.sliced_from or len(self.codes))
        bands = [band.outputs(start, stop) for band in self.bands if band.start < stop and start < band.stop]
        return some.beside(tuple(bands)) if bands else some


@dataclass(frozen=True)
class LowRank:
    """A side branch, down(x) @ up.T, that is never rounded into the weight's codes. `low_rank()` builds one.

    `down` has scales of its own and reads the codes that the main weight reads, so x is quantised once.
    """

    down: Int8Weight  # [rank, in]; the rank is a multiple of RANK_STEP
    up: Tensor  # [out, rank], in the input's dtype

    def outputs(self, start: int, stop: int) -> "LowRank":
        return LowRank(self.down, self.up[start:stop])


@dataclass(frozen=True)
class Band:
    """Neighbouring output channels, with only those ranks of a side branch that reach them."""

    start: int
    stop: int
    low_rank: LowRank | None

    def outputs(self, start: int, stop: int) -> "Band":
        """What lies among these of the layer's outputs, counted from `start`."""
        first, last = max(self.start, start), min(self.stop, stop)
        low_rank = None if self.low_rank is None else self.low_rank.outputs(first - self.start, last - self.start)
        return Band(first - start, last - start, low_rank)


class CalledWeight(ABC):
    """A weight that other code multiplies by, so nothing is fused into its product."""

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """x @ weight.T + bias, [rows, out], in x's dtype."""

    @abstractmethod
    def outputs(self, start: int, stop: int) -> "CalledWeight":
        """A view that computes only these output channels."""


@dataclass(frozen=True)
class DenseWeight(CalledWeight):
    """An exact linear: its input is not quantised."""

    weight: Tensor  # [out, in], in the input's dtype
    bias: Tensor | None = None

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def outputs(self, start: int, stop: int) -> "DenseWeight":
        return DenseWeight(self.weight[start:stop], None if self.bias is None else self.bias[start:stop])


Weight = Int8Weight | CalledWeight


@dataclass(frozen=True)
class Residual:
    """stream + gate[index] * y. The stream may also be the output."""

    stream: Tensor  # [rows, out]
    gate: Tensor | None = None  # [table rows, out], in the stream's dtype
    index: Tensor | None = None  # as in Modulation

    def outputs(self, start: int, stop: int) -> "Residual":
        return Residual(self.stream[:, start:stop], None if self.gate is None else self.gate[:, start:stop], self.index)


def finish(y: Tensor, residual: Residual | None, out: Tensor | None) -> Tensor:
    """The GEMMs' epilogue, for a product `y` that was computed without it."""
    target = None if torch.compiler.is_compiling() else out  # it takes no `out` that is a view
    if residual is not None and residual.gate is not None:
        y = torch.addcmul(residual.stream, y, table_rows(residual.gate, residual.index), out=target)
    elif residual is not None:
        y = torch.add(residual.stream, y, out=target)
    return y if out is None or y is out else out.copy_(y)
