"""MiniMax H3's video VAE. The host's code still cuts the tiles and blends them; ours runs each tile."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any

import torch
from comfy.ldm.minimax import vae as host
from comfy.model_management import intermediate_device
from torch import Tensor

from ....kernels import convolution
from ....kernels.convolution.operands import Frames, GroupNorm
from ....kernels.tensors import ceil_div
from ....kernels.trials import Trial
from ...settings import Module
from ...vae.coder import Coder, Estimate, channels_last, expect, with_attributes
from ...vae.context import VaeContext
from ...vae.convolutions import Convolution, NormedConvolution, ResidualBlock
from ...vae.downloads import Buffer, Downloads
from ...vae.layer import Chain, Layer, Shape
from . import vae_blocks

NETWORKS = (host.MiniMaxH3VideoVAE,)
_USUAL_TILES = 8  # at once: what the host is asked to make room for
_TILE_ELEMENTS = 12 * vae_blocks.TILE_TOKENS * vae_blocks.HEADS * vae_blocks.HEAD_SIZE  # a block holds 12 such tensors


class H3Coder(Coder):
    title, replaced = "MiniMax H3", ("encode", "decode", "tiled_decode", "_decode_pixels", "_encode_moments")

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        self.stride = network.vae_ratio

    def tiny_network(self) -> Module:
        sizes = {"ch": 32, "ch_mult": (1, 2), "num_res_blocks": 1, "space_down": (2, 2), "time_down": (2, 2)}
        network = type(self.network)(**sizes, tile_size=12, tile_overlap_min=4)
        network.decoder = host.ViT3DDecoder(patch_size=4, num_layers=2, heads=2)
        return network


class H3Decoder(H3Coder):
    method = "decode"

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        self.blocks = list(expect(getattr(network, "decoder", None), host.ViT3DDecoder).transformer_blocks)
        for block in self.blocks:
            expect(expect(block, host.TransformerBlock).attn, host.Attention, dim_head=vae_blocks.HEAD_SIZE)
            expect(block.ff, host.FeedForward)

    def bypassed(self) -> list[Module]:
        return [part for block in self.blocks for part in block.modules()]

    def trials(self, context: VaeContext) -> list[Trial | None]:
        return vae_blocks.trials(context)

    def count_int8(self, context: VaeContext) -> tuple[int, str]:
        layers = [layer for block in self.blocks for layer in vae_blocks.linears_of(block)]
        return sum(vae_blocks.runs_in_int8(context, layer) for layer in layers), f"{len(layers)} linears"

    def memory(self, hosts: Estimate, shape: Sequence[int], dtype: torch.dtype) -> float:
        return hosts(shape, dtype) + _USUAL_TILES * _TILE_ELEMENTS * dtype.itemsize

    def stand_in(self, context: VaeContext, remark: Callable[[str], None]) -> Module:
        blocks = functools.partial(vae_blocks.run, context, self.blocks)
        network = with_attributes(
            self.network, decoder=with_attributes(self.network.decoder, transformer_blocks=[blocks])
        )
        most = max(
            1, min(context.free_bytes() // 2 // (_TILE_ELEMENTS * context.dtype.itemsize), vae_blocks.MOST_TILES)
        )
        progress = TileProgress(context)

        def tiled_decode(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            tiles, decoded = self._tiles(z), deque[Tensor]()
            count, waiting = ceil_div(len(tiles), ceil_div(len(tiles), max(most // len(z), 1))), iter(tiles)
            remark(f"{len(tiles)} tile{'s' * (len(tiles) > 1)}, {count} at a time")

            def next_tile() -> Tensor:
                if not decoded:
                    decoded.extend(network._decode_pixels(torch.cat(list(islice(waiting, count)))).split(len(z)))
                progress.advance(1 / len(tiles))
                return decoded.popleft()

            def decode_pixels(asked: Tensor) -> Tensor:
                return next_tile() if len(asked) == len(z) else torch.cat([next_tile() for _ in asked[:: len(z)]])

            return with_attributes(network, _decode_pixels=decode_pixels).tiled_decode(z, *args, **kwargs)

        def decode(z: Tensor, output_buffer: Tensor | None = None) -> Tensor:
            progress.begin(z.shape[2] // network.tokens_chunk_size)
            hosts = with_attributes(network, tiled_decode=tiled_decode).decode
            if not hasattr(network, "decode_output_shape"):  # ComfyUI 0.30 keeps the whole clip on the card
                return hosts(z)
            if output_buffer is None:
                output_buffer = torch.empty(network.decode_output_shape(z.shape), device=intermediate_device())
            with Downloads(2) as downloads:
                hosts(z, output_buffer=Buffer(output_buffer, downloads))
            return output_buffer

        return with_attributes(network, decode=decode)

    def tiny(self) -> tuple[Module, Sequence[int]]:
        return self.tiny_network(), (1, 24, 2, 4, 6)

    def _tiles(self, z: Tensor) -> list[Tensor]:
        """In the order in which the host asks for them."""
        cuts = [
            [
                slice(start // self.stride, (start + size) // self.stride)
                for start, size in zip(*tiling[:2], strict=True)
            ]
            for tiling in (self.network.split_tiles(side * self.stride) for side in z.shape[3:])
        ]
        return [z[..., rows, columns] for rows, columns in product(*cuts)]


class H3Encoder(H3Coder):
    method = "encode"

    def __init__(self, network: Module) -> None:
        super().__init__(network)
        encoder = expect(getattr(network, "encoder", None), host.EncoderFCN3D)
        self.layers: list[Layer] = [Convolution(_causal(encoder.conv_in), reflect=True)]
        for level in encoder.down:
            for block in level.block:
                expect(block, host.ResnetBlock3D)
                shortcut = Convolution(block.nin_shortcut) if hasattr(block, "nin_shortcut") else None
                self.layers.append(
                    ResidualBlock(_normed(block.norm1, block.conv1), _normed(block.norm2, block.conv2), shortcut)
                )
            if hasattr(level, "downsample"):
                self.layers.append(
                    Convolution(expect(level.downsample, host.Downsample3D, space_stride=2).conv, reflect=True)
                )
        self.layers.append(_normed(encoder.norm_out, encoder.conv_out))

    def bypassed(self) -> list[Module]:
        return list(self.network.encoder.modules())

    def trials(self, context: VaeContext) -> list[Trial | None]:
        return [
            convolution.dispatcher.trial(
                context.backend, convolution.call_of(context.device, context.dtype, 96, 96, False)
            )
        ]

    def stand_in(self, context: VaeContext, remark: Callable[[str], None]) -> Module:
        progress = TileProgress(context)

        def encoded(tile: Tensor) -> Tensor:
            """A group norm needs whole frames, and a tile is small enough to go as one chunk."""
            context.host.check_interrupt()
            chain, frames = Chain(self.layers, Shape(*tile.shape)), Frames(tile.contiguous())
            if min(chain.shapes[-1][1:3]) < 2:
                raise ValueError(f"MiniMax H3's VAE cannot encode a side of under {2 * self.stride} pixels")
            for step in chain.steps(context, range(chain.shapes[-1].height)):
                frames = step(frames)
            progress.advance(1)
            return frames.summed().movedim(3, 0)

        network = with_attributes(self.network, encoder=lambda x: torch.stack([*map(encoded, channels_last(x))]))

        def encode(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            rows, columns = (len(network.split_tiles(side)[0]) for side in x.shape[-2:])
            progress.begin(len(x) * rows * columns * (ceil_div(x.shape[2], network.clip_length) if x.ndim == 5 else 1))
            remark(f"{rows * columns} tile{'s' * (rows * columns > 1)}")
            return network.encode(x, *args, **kwargs)

        return with_attributes(network, encode=encode)

    def tiny(self) -> tuple[Module, Sequence[int]]:
        return self.tiny_network(), (1, 3, 5, 8, 16)


class TileProgress:
    def __init__(self, context: VaeContext) -> None:
        self.show, self.done, self.total = context.progress, 0.0, 1

    def begin(self, total: int) -> None:
        self.done, self.total = 0.0, max(total, 1)

    def advance(self, amount: float) -> None:
        self.done += amount
        self.show(min(self.done / self.total, 1))


def _causal(layer: Module) -> Module:
    return expect(layer, host.CausalConv3d, kernel_size=(3, 3, 3), stride=(1, 1, 1), causal_padding=(1, 1, 1))


def _normed(norm: Module, layer: Module) -> NormedConvolution:
    expect(norm, host.TemporalIsolatedGroupNorm)

    def loaded(context: VaeContext) -> GroupNorm:
        return context.load(
            norm,
            lambda gain, shift: GroupNorm(gain.to(torch.float32, copy=True), shift.float(), norm.num_groups, norm.eps),
        )

    return NormedConvolution(loaded, _causal(layer), exact=True)
