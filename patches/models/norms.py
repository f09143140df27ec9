"""The RMS norms of a model that has no family, in one pass. The host's copy the heads first, or go through float32.

A norm is known by what it computes. Each kind is run once a plan, on the CPU, as a stand-in: its class and its
settings, with a random weight and without its hooks or patches.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels import attention
from ...kernels.attention.backend import AttentionBackend
from ...kernels.attention.blocks import HEAD_DIMS
from ...kernels.attention.norm_rope import NormRope
from ...kernels.notices import Journal
from ..blocks.context import BlockContext, Config
from ..blocks.host import eps_of
from ..hosts.foreign import Inspector
from ..settings import Module
from .replacement import Replacement

_MOST_HEADS = 1 << 18  # a grid's height is limited, and the host may have its tokens in that place
_SETTINGS = (bool, int, float, str, tuple, type(None))
_TOLERANCE = 0.02


class NormForward(Replacement):
    def __init__(self, module: Module, context: BlockContext, backend: AttentionBackend) -> None:
        super().__init__(module, context)
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.dtype != self.context.config.dtype or not x.numel():
            return self.host(x)
        weight, eps = self.context.host.plain(_weight(self.host, x)), eps_of(self.module)
        if x.ndim == 4 and x.shape[2] < _MOST_HEADS and x.shape[3] in HEAD_DIMS:
            return self.backend.apply_norm_rope(x, NormRope(weight, eps))
        return F.rms_norm(x, weight.shape, weight, eps)


class Norms:
    def __init__(self, config: Config, inspector: Inspector) -> None:
        self.config, self.inspector = config, inspector
        self._is_rms: dict[object, bool] = {}

    def forwards(self, block: Module, context: BlockContext) -> list[Replacement]:
        """None where attention is exact, as no trial has then checked the kernel."""
        found = ((part, self._backend(width, context)) for part in block.modules() if (width := self._width(part)))
        return [NormForward(part, context, backend) for part, backend in found if backend is not attention.EXACT]

    def _backend(self, width: int, context: BlockContext) -> AttentionBackend:
        config, head_size = self.config, width if width in HEAD_DIMS else HEAD_DIMS[-1]
        call = attention.call_of(config.device, config.dtype, head_size, context.precision)
        with Journal(quiet=True).open():  # no attention runs by this choice
            return attention.dispatcher.choose(context.attention_backend, call)

    def _width(self, module: Module) -> int | None:
        """Of an RMS norm that can gain. PyTorch's own is slow only for rows as short as a head."""
        if not hasattr(module, "eps") or [*module.children(), *module.buffers()]:
            return None
        if [each.ndim for each in module.parameters()] != [1]:
            return None
        ((name, weight),) = module.named_parameters()
        if isinstance(module, nn.RMSNorm) and len(weight) not in HEAD_DIMS:
            return None
        settings = {key: value for key, value in vars(module).items() if isinstance(value, _SETTINGS) and key[0] != "_"}
        if (kind := (type(module), len(weight), repr(settings))) not in self._is_rms:
            self._is_rms[kind] = self._computes_rms_norm(type(module), settings, name, len(weight))
        return len(weight) if self._is_rms[kind] else None

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _computes_rms_norm(self, kind: type[Module], settings: dict[str, Any], name: str, width: int) -> bool:
        noise = torch.randn(9, width, generator=torch.Generator().manual_seed(0))
        # With a mean, which a layer norm would remove, and of sizes at which `eps` and a clamp show.
        x = ((noise[1:] + 1) * torch.logspace(-4, 3, 8)[:, None]).to(self.config.dtype)[None, None]
        norm = object.__new__(kind)
        nn.Module.__init__(norm)
        vars(norm).update(settings)
        norm.register_parameter(name, nn.Parameter(noise[0].to(x.dtype)))
        if not self.inspector.watch(norm, "forward", [])():  # another pack's code is not run: it may count its calls
            with contextlib.suppress(Exception):  # it needs more than a stand-in has, so it is something else
                found, weight = norm.forward(x.clone()), _weight(norm.forward, x)
                expected = F.rms_norm(x, (width,), weight.to(x.dtype), eps_of(norm))
                return found.shape == x.shape and torch.allclose(found, expected, _TOLERANCE, 1e-5)
        return False


def _weight(norm: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """An RMS norm gives it for a constant row, however it is stored, patched or offloaded."""
    return norm(like.new_full((1, like.shape[-1]), 64.0))[0]
