"""A forward of ours, for a method of one of the host's modules. The plan decides where it runs.

A call that it does not take goes to the host's code, which calls the module's parts. So the next level down takes over:
the block, then attention and the MLP, then single linears.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.linear.operands import Rows
from ..blocks.context import BlockContext
from ..blocks.kv_cache import KVCache
from ..blocks.mlp import Mlp
from ..blocks.self_attention import SelfAttention, segments_of_batch
from ..blocks.sublayer import Sublayer
from ..settings import Module, Options

BLOCK, ATTENTION, MLP, LINEAR, OUTER = "block", "attention", "MLP", "linear", "outer"
UNKNOWN_ROPE = "its RoPE table has a shape that Thyme does not know"
UNKNOWN_MASK = "its mask is more than a bias for each key, in a few ranges of queries"
Call = dict[str, Any]  # the arguments after the first, by the host's names for them


class Replacement:
    level = OUTER
    method = "forward"
    owner: type | None = None  # the base class whose method it stands for, where a subclass reaches that by `super()`
    patches: tuple[str, ...] = ()  # the kinds of model patch that it runs as the host would
    reads_weights = False  # whether it multiplies by the weights itself, or calls the host's layers
    makes_cache = False
    arguments: tuple[str, ...] = ()  # where `forward` takes them by `**`: those that it knows, if not all
    reimplements = False  # whether it needs the parity check

    def __init__(self, module: Module, context: BlockContext) -> None:
        self.module, self.context = module, context

    def forward(self, x: Any, *args: Any, **call: Any) -> Any:
        """Its parameters name the arguments that it knows."""
        raise NotImplementedError

    @property
    def hosts_method(self) -> Callable[..., Any]:
        """Looked up each time, as another pack may have patched the class since."""
        return getattr(self.owner or type(self.module), self.method)

    def host(self, *args: Any, **kwargs: Any) -> Any:
        return self.hosts_method(self.module, *args, **kwargs)

    def bypassed(self) -> list[Module]:
        """The modules whose work `forward` does without calling them."""
        return list(self.module.modules())[1:]

    def why_unfit(self) -> str | None:
        """Why it cannot take any call in this run."""
        parts = (self.module, *self.bypassed()) if self.reads_weights else ()
        return next(filter(None, map(self.context.host.why_unfit, parts)), None)

    def declines(self, x: Any, call: Call) -> str | None:
        """Why it cannot take this call."""
        return None


class BlockReplacement(Replacement):
    level, reads_weights, reimplements = BLOCK, True, True
    called: tuple[str, ...] = ()  # the block's parts that are still called as the host calls them

    def bypassed(self) -> list[Module]:
        return [
            part for name, child in self.module.named_children() if name not in self.called for part in child.modules()
        ]


def why_not_attention(attention: SelfAttention, x: Tensor, call: Call) -> str | None:
    rope, cache = call.get("freqs", call.get("rope_freqs", call.get("freqs_cis"))), call.get("kv_cache")
    if rope is not None and (rope.ndim != 6 or rope.shape[2] != 1 or rope.shape[1] < x.shape[-2]):
        return UNKNOWN_ROPE
    if cache is not None and (not isinstance(cache, KVCache) or "k" in cache):
        return "its cache is in ComfyUI's form"
    exact = cache is not None and not cache.prepared and attention.backend(x[0], x.shape[1], cache).name == "exact"
    return "its attention is exact" if exact else None


class LinearForward(Replacement):
    level, reads_weights = LINEAR, True

    def __init__(self, module: Module, context: BlockContext, weights: Module) -> None:
        super().__init__(module, context)
        self.weights, self.lease, self.layer = weights, context.host.lessor(), context.host.layer(weights)

    def why_unfit(self) -> str | None:
        return self.context.host.why_unfit(self.weights)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        with self.lease(x) as lease:
            weight = lease.linear(self.layer)
            if len(rows) and (sampler := self.context.sampler(x)):
                sampled = sampler.tokens(self.context.layout(len(rows)))
                sampled.linear(Rows(rows[sampled.index]), weight)
            y = self.context.project(Rows(rows), weight)
        return y.view(*x.shape[:-1], y.shape[1])


class Relay(Replacement):
    """On a converted layer. The call goes by way of its source, so that a patch or a hook on either has its effect."""

    def __init__(self, module: Module, context: BlockContext, source: Module) -> None:
        super().__init__(module, context)
        self.source = source

    def forward(self, x: Tensor, **call: Any) -> Tensor:
        return self.source(x, **call)


class MlpReplacement(Replacement):
    @torch.compiler.disable  # the host hands an INT8 weight to a function of kitchen's that cannot be traced
    def host(self, *args: Any, **kwargs: Any) -> Any:
        return super().host(*args, **kwargs)


class CalledMlp(MlpReplacement):
    """The host's MLP reads an INT8 layer's weight without calling it, and would skip a patch that the source ran."""

    def __init__(self, mlp: Mlp) -> None:
        super().__init__(mlp.module, mlp.context)
        self.up, self.down = mlp.linears
        self.activation = mlp.activation

    def bypassed(self) -> list[Module]:
        return [part for part in super().bypassed() if part not in (self.up, self.down)]

    def forward(self, x: Tensor) -> Tensor:
        wide = self.up(x)
        return self.down(Rows(wide.flatten(0, -2), self.activation).dense().unflatten(0, wide.shape[:-1]))


class MlpForward(MlpReplacement):
    level, reads_weights, reimplements = MLP, True, True

    def __init__(self, mlp: Mlp) -> None:
        super().__init__(mlp.module, mlp.context)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        source = x.reshape(-1, x.shape[-1])
        target = source.new_empty(source.shape)
        self.mlp.stream([Sublayer(source, target)])
        return target.view(x.shape)


class AttentionForward(Replacement):
    level, reads_weights, reimplements = ATTENTION, True, True

    def __init__(self, attention: SelfAttention) -> None:
        super().__init__(attention.module, attention.context)
        self.attention = attention

    def declines(self, x: Tensor, call: Call) -> str | None:
        return why_not_attention(self.attention, x, call)

    def forward(
        self,
        x: Tensor,
        freqs: Tensor | None = None,
        rope_freqs: Tensor | None = None,
        transformer_options: Options | None = None,
        kv_cache: KVCache | None = None,
    ) -> Tensor:
        out = x.new_empty(x.shape)
        sublayers = [Sublayer(x, out)] if x.ndim == 2 else [Sublayer(x[item], out[item]) for item in range(len(x))]
        self.attention.stream(segments_of_batch(sublayers, rope_freqs if freqs is None else freqs), kv_cache)
        return out
