"""Holds several of the host's weights on the card for all the chunks of a pass, so that each crosses the bus once."""

from typing import Any

import comfy.model_prefetch
import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor
from comfy_aimdo import model_vbar
from torch import Tensor

from ..kernels.linear.operands import DenseWeight, Int8Weight, Weight
from .formats import is_convrot
from .lora import WeightPatches
from .settings import Module

Norm = tuple[Tensor, Tensor | None]  # weight and bias
Cast = tuple[Any, ...]  # the arguments of the host's `uncast_bias_weight`


class Layer:
    """A host's linear. An exact one has unquantised activations, and its weight dequantised if need be."""

    def __init__(self, module: Module, exact: bool) -> None:
        self.module = module
        convrot = is_convrot(module.weight)
        self.int8_dtype = module.weight.dtype if convrot and not (exact or module._full_precision_mm_config) else None


class Group:
    """A module whose weights are used together."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._dynamic_states = [vars(part) for part in module.modules() if "_v" in vars(part)]

    def awaits_transfer(self) -> bool:
        """Whether dynamic VRAM last found a weight off the card, and the host is not fetching it already."""
        return any(state["_v_signature"] is None and "_prefetch" not in state for state in self._dynamic_states)


class Held:
    """While this is open, the weights that it gave out stay valid.

    The host casts offloaded weights into two buffers in turn, so a third cast overwrites the first. Dynamic VRAM can
    fetch a whole group into one buffer, during the pass before. Any other weight that arrives in a buffer is copied.
    Ask for each weight once: the host patches a fetched weight in place, every time that it is cast.
    """

    def __init__(self, group: Group | None, like: Tensor) -> None:
        self.group, self.device, self.dtype = group, like.device, like.dtype
        self._queue: Any = None
        self._casts: list[Cast] = []
        self._pinned: list[Any] = []

    def __enter__(self) -> "Held":
        if self.group is not None and self.group.awaits_transfer():
            module = self.group.module
            self._queue = comfy.model_prefetch.make_prefetch_queue(
                [module], self.device, {"prefetch_dynamic_vbars": True}
            )
            comfy.model_prefetch.prefetch_queue_pop(self._queue, self.device, module)
        return self

    def __exit__(self, *_: object) -> None:
        for allocation in self._pinned:
            model_vbar.vbar_unpin(allocation)
        for cast in self._casts:
            comfy.ops.uncast_bias_weight(*cast)
        if self._queue is not None:
            comfy.model_prefetch.prefetch_queue_pop(self._queue, self.device, None)

    def norm(self, module: Module) -> Norm:
        return self._cast(module, self.dtype)

    def linear(self, layer: Layer) -> Weight:
        module = layer.module
        if layer.int8_dtype is None:
            return self._dense(*self._cast(module, self.dtype))
        functions = module.weight_function
        patches = functions[0] if len(functions) == 1 and isinstance(functions[0], WeightPatches) else None
        if patches is None or (patches.patches and patches.side_branch is None):
            patches = None
            weight, bias = self._cast(module, layer.int8_dtype, requantize=True)
        else:
            module.weight_function = []
            try:
                weight, bias = self._cast(module, layer.int8_dtype, requantize=True)
            finally:
                module.weight_function = functions
        if isinstance(weight, QuantizedTensor) and not getattr(weight._params, "tiled", False):
            return Int8Weight(
                weight._qdata, weight._params.scale, bias, None if patches is None else patches.side_branch
            )
        dense = self._dense(weight, bias)
        return dense if patches is None else DenseWeight(patches(dense.weight), bias)

    def _dense(self, weight: Tensor, bias: Tensor | None) -> DenseWeight:
        weight = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        return DenseWeight(weight.to(self.dtype), bias)

    def _pin_resident(self, module: Module, dtype: Any) -> tuple[Any, Tensor | None] | None:
        """What the host's cast gives for a weight that dynamic VRAM has on the card as it is needed, and else None.

        That cast takes a quarter of a short block's time.
        """
        state = vars(module)
        weight, bias, last = state.get("_v_weight"), state.get("_v_bias"), state.get("_v_signature")
        if weight is None or last is None or "_v" not in state or "_prefetch" in state:
            return None
        if module.weight_function or module.bias_function or weight.device != self.device:
            return None
        if weight.dtype != dtype or (bias is not None and bias.dtype != self.dtype):
            return None
        signature = model_vbar.vbar_fault(state["_v"])
        if signature is not None:
            self._pinned.append(state["_v"])
        return (weight, bias) if model_vbar.vbar_signature_compare(signature, last) else None

    def _cast(self, module: Module, dtype: Any, requantize: bool = False) -> tuple[Any, Tensor | None]:
        if not torch.compiler.is_compiling() and (resident := self._pin_resident(module, dtype)):
            return resident
        weight, bias, transfer = comfy.ops.cast_bias_weight(
            module,
            dtype=dtype,
            device=self.device,
            bias_dtype=self.dtype,
            offloadable=True,
            compute_dtype=self.dtype,
            want_requant=requantize,
        )
        if transfer[0] is None:  # no offload stream, so no shared buffer
            self._casts.append((module, weight, bias, transfer))
            return weight, bias
        copies = weight.clone(), None if bias is None else bias.clone()
        comfy.ops.uncast_bias_weight(module, weight, bias, transfer)
        return copies
