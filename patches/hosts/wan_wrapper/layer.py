"""An INT8 linear that the wrapper loads, swaps, offloads and gives LoRAs to as one of its own."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....kernels import linear, requantize
from ....kernels.linear.operands import CalledWeight, Int8Weight, LowRank, Rows, Weight
from ...settings import Module

# The wrapper takes only floating-point parameters off the card, so the codes travel as one, four to an element.
CARRIER = torch.float32


class Int8Layer:
    """Mixed into the wrapper's `CustomLinear`, the only class that it hands unmerged LoRAs to."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    compute_dtype: torch.dtype
    load_device: torch.device
    ranks: list[int]  # of the LoRAs that are stacked, if they are

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y = linear.apply(Rows(x.to(self.compute_dtype).flatten(0, -2)), self.operand(x.device))
        return y.unflatten(0, x.shape[:-1])

    def operand(self: Module, device: torch.device) -> Weight:
        """The weight, with its LoRAs at this step's strengths."""
        codes, scales = self.codes.to(device).view(torch.int8), self.scales.to(device)
        bias = None if self.bias is None else self.bias.to(device, self.compute_dtype)
        if not hasattr(self, "lora_diff_0_0"):  # the wrapper removes a LoRA's tensors, but not their names
            return Int8Weight(codes, scales, bias)
        if self.ranks:
            return Int8Weight(codes, scales, bias, _side_branch(self, device))
        difference = self._get_weight_with_lora(torch.zeros_like(codes, dtype=self.compute_dtype))
        return Int8Weight(*requantize.merge(difference, (codes, scales)), bias)

    def set_lora_strengths(self: Module, strengths: list[Any], device: torch.device) -> None:
        """The wrapper calls this as a run begins, once it has given the layer its LoRAs."""
        super().set_lora_strengths(strengths, device)  # type: ignore[misc]
        self.ranks = []
        if self.lora_diffs and all(isinstance(names, tuple) for names in self.lora_diffs):
            _stack_loras(self, device)


@dataclass(frozen=True)
class CalledLayer(CalledWeight):
    layer: Module
    part: slice | None = None

    def multiply(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, x.dtype, enabled=x.itemsize == 2):  # as the wrapper's sampler has it
            return self.layer(x[None])[0, :, self.part or slice(None)]

    def outputs(self, start: int, stop: int) -> "CalledLayer":
        return CalledLayer(self.layer, slice(start, stop))


def int8_layer(
    model: Module, source: Module, codes: nn.Parameter, scales: nn.Parameter, load_device: torch.device
) -> Module:
    """What stands for `source`, a linear of the wrapper's `model`."""
    layer_class = _layer_class(type(model).__module__.rpartition(".")[0])
    layer = layer_class(codes.view(torch.int8).shape[1], len(codes), compute_dtype=model["base_dtype"], device="meta")
    # LoRAs find a layer by this name. As a buffer, it is not looked for in the checkpoint.
    del layer.weight
    layer.register_buffer("weight", torch.empty(0))
    layer.codes, layer.scales, layer.bias, layer.load_device = codes, scales, source.bias, load_device
    return layer.eval()


@functools.cache
def _layer_class(package: str) -> Any:
    return type("Int8Linear", (Int8Layer, importlib.import_module(f"{package}.custom_linear").CustomLinear), {})


def _stack_loras(layer: Module, device: torch.device) -> None:
    """One side branch takes the first LoRA's buffers, so that the wrapper swaps it with the block and removes it."""
    downs, ups = [], []
    for index, names in enumerate(layer.lora_diffs):
        up, down, alpha = (getattr(layer, name) for name in names)
        up = up.flatten(1).to(layer.load_device).float() * (float(alpha) / len(down) if alpha else 1.0)
        ups.append(up if any(layer._lora_strength_is_scheduled) else up * layer._get_lora_strength(index))
        downs.append(down.flatten(1).to(layer.load_device, torch.float16))
        layer.ranks.append(len(down))
        for name in names:
            delattr(layer, name)
    branch = linear.low_rank(torch.cat(downs), torch.cat(ups, 1).to(layer.compute_dtype))
    for name, tensor in zip(layer.lora_diffs[0], (branch.up, branch.down.codes, branch.down.scales), strict=True):
        layer.register_buffer(name, tensor.to(device))


def _side_branch(layer: Module, device: torch.device) -> LowRank:
    up, codes, scales = (getattr(layer, name).to(device) for name in layer.lora_diffs[0])
    if any(layer._lora_strength_is_scheduled):  # the step is a tensor on the card, and reading it would wait for that
        strengths = torch.cat([layer._get_lora_strength(index).expand(rank) for index, rank in enumerate(layer.ranks)])
        up = up * F.pad(strengths.to(device), (0, up.shape[1] - len(strengths)))
    return LowRank(Int8Weight(codes, scales), up)
