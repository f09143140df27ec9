"""Finds the MLPs and RMS norms in the blocks of a model that has no family, by what they compute.

Each kind of module is run once a plan, on the CPU, as a stand-in: its class and its settings, without its weights,
hooks or patches. The numbers range widely, so that a clamp shows.
"""

import contextlib
import inspect
from collections.abc import Callable
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import attention
from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.blocks import HEAD_DIMS
from ...kernels.linear.operands import ACTIVATIONS, Rows
from ...kernels.notices import Journal
from ..blocks.context import BlockContext, Config
from ..blocks.mlp import Mlp
from ..models.parts import FoundMlpForward, NormForward, eps_of, weight_of
from ..models.replacement import Replacement
from ..models.transformer import is_linear, large_linears
from ..settings import Module
from .foreign import Inspector

_SETTINGS = (bool, int, float, str, tuple, type(None))
_ROWS, _TOLERANCE = 8, 0.02


class _MlpShape(NamedTuple):
    """Linears go by their place among the module's."""

    ups: tuple[int, ...]
    activation: str
    down: int


class _Linear(nn.Module):
    """Notes what it is given, and returns noise."""

    def __init__(self, like: Module, calls: list["_Linear"]) -> None:
        super().__init__()
        self.width, self.outputs, self.calls = like.in_features, like.out_features, calls

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append(self)
        self.given, self.result = x.clone(), _noise(self.outputs, x.dtype, -1, 5, seed=len(self.calls))
        return self.result.clone()


class Parts:
    def __init__(self, config: Config, inspector: Inspector) -> None:
        self.config, self.inspector = config, inspector
        self._found: dict[object, Any] = {}

    def forwards(self, block: Module, context: BlockContext) -> list[Replacement]:
        settings, large = self.config.settings, set(large_linears(block))
        forwards: list[Replacement] = []
        for part in block.modules():
            linears = [each for each in part.modules() if is_linear(each)]
            if settings.linears and len(linears) in (2, 3) and large.issuperset(linears) and not _vectors(part):
                if shape := self._probed(part, _mlp_shape):
                    ups = [linears[at] for at in shape.ups]
                    forwards.append(FoundMlpForward(Mlp(part, ups, shape.activation, linears[shape.down], context)))
            elif settings.precision and (width := _norm_width(part)) and self._probed(part, _is_rms_norm):
                backend = self._attention(width if width in HEAD_DIMS else HEAD_DIMS[-1], context.precision)
                forwards += [] if backend is attention.EXACT else [NormForward(part, context, backend)]
        return forwards

    def _attention(self, head_size: int, precision: str) -> AttentionBackend:
        call = attention.call_of(self.config.device, self.config.dtype, head_size, precision)
        with Journal(quiet=True).open():  # no attention runs by this choice
            return attention.dispatcher.choose(self.config.settings.attention_backend, call)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _probed(self, module: Module, probe: Callable[[Module, torch.dtype], Any]) -> Any:
        key = tuple((type(each), repr(_settings(each))) for each in module.modules())
        if key not in self._found:
            stand_in, self._found[key] = _stand_in(module, self.config.dtype, []), None
            # Another pack's code is not run, as it may count its calls.
            if not self.inspector.watch(stand_in, "forward", [*stand_in.modules()][1:])():
                with contextlib.suppress(Exception):  # it needs more than a stand-in has, so it is something else
                    self._found[key] = probe(stand_in, self.config.dtype)
        return self._found[key]


def _vectors(module: Module) -> list[Tensor]:
    """What it holds outside its linears."""
    others = (each for each in module.modules() if not is_linear(each))
    return [tensor for each in others for tensor in (*each.parameters(False), *each.buffers(False))]


def _norm_width(module: Module) -> int | None:
    """PyTorch's own kernel is slow only for rows as short as a head."""
    if not hasattr(module, "eps") or [*module.children()] or [each.ndim for each in _vectors(module)] != [1]:
        return None
    width = len(_vectors(module)[0])
    return width if width in HEAD_DIMS or not isinstance(module, nn.RMSNorm) else None


def _settings(module: Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, _SETTINGS) and name[0] != "_"}


def _stand_in(module: Module, dtype: torch.dtype, calls: list[_Linear]) -> Module:
    if is_linear(module):
        return _Linear(module, calls)
    copy = object.__new__(type(module))
    nn.Module.__init__(copy)
    vars(copy).update(_settings(module))
    for name, parameter in module.named_parameters(recurse=False):
        copy.register_parameter(name, nn.Parameter(_noise(len(parameter), dtype, 0, 0, seed=1)[0, 0]))
    for name, child in module.named_children():
        copy.add_module(name, _stand_in(child, dtype, calls))
    return copy


def _mlp_shape(module: Module, dtype: torch.dtype) -> _MlpShape | None:
    if len(inspect.signature(module.forward).parameters) != 1:
        return None
    linears = [each for each in module.modules() if isinstance(each, _Linear)]
    x = _noise(min(each.width for each in linears), dtype, -1, 5)
    result = module(x.clone())
    *ups, down = linears[0].calls
    plain = _is_close(result, down.result) and all(_is_close(each.given, x) for each in ups)
    if not plain or len(ups) != len(linears) - 1 or result.shape != x.shape:
        return None
    for order, activation in product(permutations(ups), filter(None, ACTIVATIONS)):
        rows = Rows(torch.cat([each.result[0] for each in order], 1), activation)
        if rows.width == down.width <= order[0].outputs and _is_close(down.given, rows.dense()[None]):
            return _MlpShape(tuple(map(linears.index, order)), activation, linears.index(down))
    return None


def _is_rms_norm(module: Module, dtype: torch.dtype) -> bool:
    x = _noise(len(_vectors(module)[0]), dtype, -4, 3).abs()[None]  # with a mean, which a layer norm would remove
    return _is_close(module(x.clone()), F.rms_norm(x, x.shape[-1:], weight_of(module, x), eps_of(module)))


def _noise(width: int, dtype: torch.dtype, least: int, most: int, seed: int = 0) -> Tensor:
    """[1, rows, width], whose rows range in size between these powers of ten."""
    noise = torch.randn(1, _ROWS, width, generator=torch.Generator().manual_seed(seed))
    return (noise * torch.logspace(least, most, _ROWS)[:, None]).to(dtype)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return alike and torch.allclose(found, expected, _TOLERANCE, 1e-5, equal_nan=True)
