"""How the streamed branches read the wrapper's weights. Its block swap has put them on the card by then."""

from ....kernels.linear.operands import DenseWeight, Weight
from ...settings import Module
from ..comfy.lease import Layer, Norm, WeightLease
from .layer import Int8Layer


class WrapperWeightLease(WeightLease):
    def norm(self, module: Module) -> Norm:
        bias = getattr(module, "bias", None)
        return module.weight.to(self.device, self.dtype), None if bias is None else bias.to(self.device, self.dtype)

    def linear(self, layer: Layer) -> Weight:
        if isinstance(layer.module, Int8Layer):
            return layer.module.operand(self.device)
        return DenseWeight(*self.norm(layer.module))  # only the probe's block is streamed with such layers
