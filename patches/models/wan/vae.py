"""The VAEs of Wan 2.1 and 2.2, as lists of layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import comfy.ops
import torch
from comfy.ldm.wan import vae as wan21
from comfy.ldm.wan import vae2_2 as wan22
from torch import Tensor, nn

from ....kernels import convolution
from ....kernels.convolution.operands import RmsNorm
from ....kernels.trials import Trial
from ...settings import Module
from ...vae import passes, strips
from ...vae.coder import Coder, Estimate, UnknownLayerError, channels_last, expect, with_attributes
from ...vae.context import VaeContext, unchanged
from ...vae.convolutions import Convolution, NormedConvolution, ResidualBlock
from ...vae.layer import Chain, Layer, Shape
from .vae_layers import (
    Attention,
    FirstHalf,
    Patchify,
    Stage,
    StageEnd,
    StageStart,
    TimeDownsample,
    TimeUpsample,
    Unpatchify,
    Upsample,
)

NETWORKS = (wan21.WanVAE, wan22.WanVAE)
_PLAIN = {"padding_mode": "zeros", "groups": 1}
_LEAST_ROOM = 256 << 20  # below which strips save nothing worth their time
_SHARE_OF_FREE = 0.8  # cuDNN wants some too


class WanCoder(Coder):
    converts_pixels = True
    bytes_a_pixel: ClassVar[int]  # in 16 bits; with the weights, under half of what the host's code takes
    layers: list[Layer]

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        self.is_22 = type(network) is wan22.WanVAE
        self.title, self.stride = ("Wan 2.2", 16) if self.is_22 else ("Wan 2.1", 8)
        self.half = getattr(network, f"{self.method}r")
        self.normed: list[NormedConvolution] = []

    def bypassed(self) -> list[Module]:
        return [self.network.conv1, self.network.conv2, *self.half.modules()]

    def trials(self, context: VaeContext) -> list[Trial | None]:
        calls = (convolution.call_of(context.device, context.dtype, 96, 96, fast) for fast in {False, context.fast})
        return [convolution.dispatcher.trial(context.backend, call) for call in calls]

    def count_int8(self, context: VaeContext) -> tuple[int, str]:
        return sum(each.backend(context)[1] for each in self.normed), f"{len(self.normed)} convolutions"

    def memory(self, hosts: Estimate, shape: Sequence[int], dtype: torch.dtype) -> float:
        return self._room(shape, dtype)

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        frames, height, width, channels = Chain(self.layers, Shape._make((*shape[2:], shape[1]))).shapes[-1]
        return shape[0], channels, frames, height, width

    def run(self, context: VaeContext, remark: Callable[[str], None], source: Tensor, target: Tensor) -> Tensor:
        room = min(self._room(source.shape, context.dtype), _SHARE_OF_FREE * context.free_bytes())
        plan = strips.plan(context, self.layers, Shape(*channels_last(source).shape[1:]), room)
        remark(strips.described(plan))
        converts = (
            (unchanged, context.convert_pixels) if self.method == "decode" else (context.convert_pixels, unchanged)
        )
        for clip, result in zip(channels_last(source), channels_last(target), strict=True):
            passes.run(context, plan, clip, result, *converts)
        return target

    def tiny_network(self) -> Module:
        sizes = {"dim": 4, "z_dim": 4, "num_res_blocks": 1, "temperal_downsample": self.network.temperal_downsample}
        return type(self.network)(**sizes | {"dec_dim": 4} if self.is_22 else sizes)

    def body(self, stages: Module) -> Iterator[Layer]:
        for part in stages:
            kind = type(part)
            if kind is wan21.AttentionBlock:
                yield Attention(part)
            elif kind in (wan21.Resample, wan22.Resample):
                yield from _resampling(part)
            elif kind in (wan22.Up_ResidualBlock, wan22.Down_ResidualBlock):
                inner = list(self.body(part.upsamples if kind is wan22.Up_ResidualBlock else part.downsamples))
                if part.avg_shortcut is None:
                    yield from inner
                elif kind is wan22.Up_ResidualBlock and part is stages[0]:  # later ones would pay more for the copy
                    blocks = len(part.upsamples) - 1
                    yield from (StageStart(inner[:blocks]), StageEnd(inner[blocks:], part.avg_shortcut.factor_t))
                else:
                    yield Stage(inner, part.avg_shortcut.factor_t)
            else:
                yield self._residual(expect(part, wan22.ResidualBlock if self.is_22 else wan21.ResidualBlock))

    def head(self) -> Layer:
        """Its error would go straight into the result."""
        return self._normed(*self.half.head, exact=True)

    def _room(self, shape: Sequence[int], dtype: torch.dtype) -> float:
        pixels = math.prod(shape[3:]) * (self.stride**2 if self.method == "decode" else 1)
        frames = pixels * self.bytes_a_pixel * dtype.itemsize / (2 if shape[2] > 1 else 4)
        return max(frames, _LEAST_ROOM) + sum(each.numel() for each in self.half.parameters()) * dtype.itemsize

    def _residual(self, block: Module) -> Layer:
        parts = [part for part in block.residual if type(part) is not nn.Dropout]
        shortcut = None if type(block.shortcut) is nn.Identity else Convolution(_causal(block.shortcut, 1, 1))
        return ResidualBlock(self._normed(*parts[:3]), self._normed(*parts[3:]), shortcut)

    def _normed(self, *parts: Module, exact: bool = False) -> NormedConvolution:
        if len(parts) != 3:
            raise UnknownLayerError("a block has layers that Thyme does not know")
        norm, _, layer = expect(parts[0], wan21.RMS_norm, bias=None), expect(parts[1], nn.SiLU), _causal(parts[2], 3, 3)

        def loaded(context: VaeContext) -> RmsNorm:
            return context.once(
                norm, lambda: RmsNorm(norm.gamma.to(context.device, torch.float32).flatten() * norm.scale)
            )

        self.normed.append(NormedConvolution(loaded, layer, exact))
        return self.normed[-1]


class WanDecoder(WanCoder):
    method, bytes_a_pixel, calibrates = "decode", 3300, True

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        half = expect(self.half, wan22.Decoder3d if self.is_22 else wan21.Decoder3d)
        self.layers = [Convolution(_causal(network.conv2, 1, 1)), Convolution(_causal(half.conv1, 3, 3))]
        self.layers += [*self.body(half.middle), *self.body(half.upsamples), self.head(), *[Unpatchify()] * self.is_22]

    def stand_in(self, context: VaeContext, remark: Callable[[str], None]) -> Module:
        def decode(z: Tensor, output_buffer: Tensor | None = None) -> Tensor:
            target = z.new_empty(self.output_shape(z.shape)) if output_buffer is None else output_buffer
            return self.run(context, remark, z, target)

        return with_attributes(
            self.network, decode=decode, comfy_has_chunked_io=True, decode_output_shape=self.output_shape
        )

    def tiny(self) -> tuple[Module, Sequence[int]]:
        return self.tiny_network(), (1, 4, 3, 2, 3)


class WanEncoder(WanCoder):
    method, bytes_a_pixel = "encode", 2000

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        half = expect(self.half, wan22.Encoder3d if self.is_22 else wan21.Encoder3d)
        self.layers = [*[Patchify()] * self.is_22, Convolution(_causal(half.conv1, 3, 3)), *self.body(half.downsamples)]
        self.layers += [*self.body(half.middle), self.head(), Convolution(_causal(network.conv1, 1, 1)), FirstHalf()]

    def stand_in(self, context: VaeContext, remark: Callable[[str], None]) -> Module:
        def encode(x: Tensor, device: Any = None) -> Tensor:
            x = x[:, :, : 1 + (x.shape[2] - 1) // 4 * 4]
            return self.run(context, remark, x, x.new_empty(self.output_shape(x.shape), dtype=context.dtype))

        return with_attributes(self.network, encode=encode, comfy_has_chunked_io=True)

    def tiny(self) -> tuple[Module, Sequence[int]]:
        return self.tiny_network(), (1, 3, 10, 2 * self.stride, 3 * self.stride)


def _causal(layer: Module, taps: int, side: int, time_stride: int = 1) -> Module:
    sizes = {"kernel_size": (taps, side, side), "stride": (time_stride, 1, 1), "padding": (0, side // 2, side // 2)}
    return expect(layer, wan21.CausalConv3d, **sizes, **_PLAIN, dilation=(1, 1, 1))


def _resampling(part: Module) -> Iterator[Layer]:
    is_up, (resize, layer) = part.mode.startswith("up"), part.resample
    sizes = {"kernel_size": (3, 3), "stride": (2 - is_up,) * 2, "padding": (int(is_up),) * 2, "dilation": (1, 1)}
    expect(layer, comfy.ops.disable_weight_init.Conv2d, **sizes, **_PLAIN)
    if is_up:
        expect(resize, nn.Upsample, scale_factor=(2, 2), mode="nearest-exact")
        yield from [TimeUpsample(_causal(part.time_conv, 3, 1))] if part.mode.endswith("3d") else []
        yield Upsample(layer)
    else:
        expect(resize, nn.ZeroPad2d, padding=(0, 1, 0, 1))
        yield Convolution(layer)
        yield from [TimeDownsample(_causal(part.time_conv, 3, 1, 2))] if part.mode.endswith("3d") else []
