"""An INT8 linear that the wrapper loads, swaps, offloads and gives LoRAs to as one of its own."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import linear
from ...kernels.linear.operands import DenseWeight, Int8Weight, LowRank, Rows, Weight
from ...kernels.notices import notice
from ..settings import Module

# The wrapper takes only floating-point parameters off the card, so the codes travel as one, four to an element.
CARRIER = torch.float32


class Int8Layer:
    """Mixed into the wrapper's `CustomLinear`, the only class that it hands unmerged LoRAs to."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    compute_dtype: torch.dtype
    backend: str

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rows = Rows(x.reshape(-1, x.shape[-1]).to(self.compute_dtype))
            y = linear.apply(rows, self.operand(x.device), backend=self.backend)
        return y.view(*x.shape[:-1], y.shape[1])

    def operand(self: Module, device: torch.device) -> Weight:
        """The weight, with its LoRAs at this step's strengths."""
        codes, scales = self.codes.to(device).view(torch.int8), self.scales.to(device)
        bias = None if self.bias is None else self.bias.to(device, self.compute_dtype)
        if not hasattr(self, "lora_diff_0_0"):  # the wrapper removes a LoRA's tensors, but not their names
            return Int8Weight(codes, scales, bias)
        if all(isinstance(names, tuple) for names in self.lora_diffs):
            return Int8Weight(codes, scales, bias, _side_branch(self, device))
        notice("layers with a weight patch that is no plain LoRA run in 16 bits, so that it keeps its effect")
        weight = linear.dequantize_weight(codes, scales).to(self.compute_dtype)
        return DenseWeight(self._get_weight_with_lora(weight), bias)


def int8_layer(model: Module, source: Module, codes: nn.Parameter, scales: nn.Parameter, backend: str) -> Module:
    """What stands for `source`, a linear of the wrapper's `model`."""
    layer_class = _layer_class(type(model).__module__.rpartition(".")[0])
    layer = layer_class(codes.view(torch.int8).shape[1], len(codes), compute_dtype=model["base_dtype"], device="meta")
    # LoRAs find a layer by this name. As a buffer, it is not looked for in the checkpoint.
    del layer.weight
    layer.register_buffer("weight", torch.empty(0))
    layer.codes, layer.scales, layer.bias, layer.backend = codes, scales, source.bias, backend
    return layer.eval()


@functools.cache
def _layer_class(package: str) -> Any:
    return type("Int8Linear", (Int8Layer, importlib.import_module(f"{package}.custom_linear").CustomLinear), {})


def _side_branch(layer: Module, device: torch.device) -> LowRank:
    downs, ups = [], []
    for index, names in enumerate(layer.lora_diffs):
        up, down, alpha = (getattr(layer, name) for name in names)
        strength = layer._get_lora_strength(index).float() * (float(alpha) / len(down) if alpha else 1.0)
        downs.append(down.flatten(1))
        ups.append(up.flatten(1).float() * strength)
    return linear.low_rank(
        torch.cat(downs).to(device, torch.float16), torch.cat(ups, 1).to(device, layer.compute_dtype)
    )
