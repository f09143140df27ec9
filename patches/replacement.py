"""A forward of ours on one of the host's modules. It hands any call that it cannot do exactly back to the host.

The host's forward then calls its parts, so the next level down takes over: block, attention and MLP, linears.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ..kernels.notices import notice
from .blocks.context import BlockContext
from .blocks.mlp import Mlp
from .blocks.sublayer import Sublayer
from .hosts.comfy.formats import is_traceable, plain, why_unstreamable
from .hosts.comfy.lease import WeightLease
from .hosts.comfy.override import foreign_override
from .hosts.foreign import Ours, chooses_sparse_attention
from .settings import Module, Options

_KNOWN_PATCHES = {"attn1_patch", "attn2_patch"}


class Replacement(Ours):
    method = "forward"
    arguments: tuple[str, ...] = ()  # those that `forward` knows, in the host's order

    def __init__(self, module: Module, run: BlockContext) -> None:
        self.module, self.run = module, run
        self.host = getattr(module, self.method)
        self.kind = type(module).__name__
        self.bypassed = self.bypassed_modules()
        forwards = {type(part).forward for part in (module, *self.bypassed)} if self.bypassed else set()
        self.unknown_patches = {name for forward in forwards for name in _unknown_patches(forward)}
        self.traceable = all(is_traceable(part) for part in self.bypassed if hasattr(part, "in_features"))
        self.patched_inside = False
        self.stepped_down = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(self.arguments, args, strict=False)) | kwargs
        cause: str | None
        if len(args) > len(self.arguments) or any(name not in self.arguments for name in kwargs):
            cause = "it was given an argument that Thyme does not know"
        elif self.patched_inside:
            cause = "another pack has patched inside it"
        elif self.unknown_patches and self._is_given_unknown_patch(call.get("transformer_options") or {}):
            cause = "it runs a kind of patch that Thyme does not know"
        elif not self.traceable and torch.compiler.is_compiling():
            cause = "torch.compile cannot trace Thyme's with weights in this format"
        else:
            cause = self.declines(**call)
        if cause is None:
            return self.forward(**{name: plain(value) for name, value in call.items()})
        self.report(cause)
        return self.host(*args, **kwargs)

    def _is_given_unknown_patch(self, options: Options) -> bool:
        return any(options.get("patches", {}).get(name) for name in self.unknown_patches)

    def report(self, cause: str) -> None:
        self.stepped_down = True
        notice(f"{self.kind} runs ComfyUI's own {self.method}: {cause}")

    def bypassed_modules(self) -> list[Module]:
        """The modules whose work `forward` does without calling them."""
        return list(self.module.modules())[1:]

    def why_unfit(self) -> str | None:
        """Why it cannot take any call in this run."""
        theirs = inspect.signature(self.host).parameters.values()
        ordered = [parameter.name for parameter in theirs if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        if any(name != ours for name, ours in zip(ordered[1:], self.arguments[1:], strict=False)):
            return "its arguments are not those that Thyme knows"
        for part in (self.module, *self.bypassed):
            if chooses_sparse_attention(part):
                return "the checkpoint chooses its own attention"
            if hasattr(part, "in_features") and (cause := why_unstreamable(part)):
                return f"its linears must be called, as {cause}"
        return None

    def declines(self, *args: Any, **kwargs: Any) -> str | None:
        """Why it cannot take this call."""
        return None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@functools.cache
def _unknown_patches(forward: Callable[..., Any]) -> set[str]:
    """The kinds of patch that a host's forward names, and ours would skip.

    Nodes such as NAG set one on any model, though only some read it, so its presence alone is no cause to step down.
    """
    constants = inspect.unwrap(forward).__code__.co_consts
    return {name for name in constants if isinstance(name, str) and name.endswith("_patch")} - _KNOWN_PATCHES


class OuterForward(Replacement):
    """One for what lies around the blocks, which skips none of the module's parts."""

    def bypassed_modules(self) -> list[Module]:
        return []


def why_attention_is_shared(options: Options | None, rope: Tensor | None) -> str | None:
    if options and (foreign_override(options) or options.get("patches", {}).get("attn1_patch")):
        return "another pack's attention patch needs whole Q and K"
    if rope is not None and (rope.ndim != 6 or rope.shape[2] != 1):
        return "its RoPE table has a shape that Thyme does not know"
    return None


class LinearForward(Replacement):
    arguments = ("x",)

    def __init__(self, module: Module, run: BlockContext) -> None:
        super().__init__(module, run)
        self.layer = run.layer(module)

    def forward(self, x: Tensor) -> Tensor:
        comfy.ops.run_every_op()
        with WeightLease(None, x) as held:
            return self.run.project_whole(x, held.linear(self.layer))


class MlpForward(Replacement):
    arguments = ("x",)

    def __init__(self, mlp: Mlp) -> None:
        super().__init__(mlp.group.module, mlp.run)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        source = x.reshape(-1, x.shape[-1])
        target = source.new_empty(source.shape)
        self.mlp.stream([Sublayer(source, target)])
        return target.view(x.shape)
