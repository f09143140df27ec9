"""A convolution's trial: each tile against float32, a chunk at a time, and then time over its channels."""

from collections.abc import Callable, Iterator
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import Call
from ..jit import Variant
from ..trials.spec import Check, Size, TrialSpec
from . import activate, thyme
from .backend import FAST, ConvolutionBackend
from .operands import Frames, GroupNorm, Norm, RmsNorm, later_history
from .reference import GROUP, step_for

LADDER = ((96, 256, 512), (4, 96, 256, 512))  # inputs and outputs
TIMED_FRAMES = (2, 240, 208)
_BOUNDS = {False: 0.012, True: 0.03}  # a right kernel gives 0.004 in BF16, and 0.015 in INT8


class ConvolutionTrialSpec(TrialSpec):
    @classmethod
    def of(cls, call: Call) -> "ConvolutionTrialSpec":
        return cls(Call(call.device, call.dtype, GROUP, call.needs), LADDER)

    @property
    def fast(self) -> bool:
        return FAST in self.call.needs

    def variants(self, arch: int) -> list[Variant]:
        dtype, both = self.call.dtype, (False, True)
        found = [activate.variant(dtype, planar) for planar in both]
        for hopper in {False, arch == 90}:
            found += [thyme.variant(hopper, dtype, tile, self.fast) for tile in thyme.TILES[hopper, self.fast]]
        return found + [activate.group_norm_variant(dtype, *each) for each in product(both, both) if not self.fast]

    def checks(self) -> Iterator[Check]:
        for inputs, outputs in ((96, 3), (192, 160), (32, 256)):
            yield self._check(f"{inputs} channels to {outputs}", self._rms_norm(inputs), outputs)
        if not self.fast:
            yield self._check(
                "a group norm", GroupNorm(1 + self.noise(96).float() / 4, self.noise(96).float(), 32, 1e-6), 64
            )

    def workload(self, size: Size) -> Callable[[ConvolutionBackend], object]:
        x, residual = (self.bulk(*TIMED_FRAMES, channels) for channels in size)
        weight, norm, prepared = self.bulk(size[1], size[0], 3, 3, 3) / 100, self._rms_norm(size[0]), {}
        step, bias = norm.gain.new_tensor(0.03) if self.fast else None, self.bulk(size[1])

        def run(backend: ConvolutionBackend) -> Frames:
            if backend not in prepared:
                prepared[backend] = backend.prepare(weight, step)
            inputs = backend.activate(Frames(x), norm, prepared[backend].step)
            return backend.convolve(inputs, inputs, prepared[backend], norm.border, bias, residual)

        return run

    def _rms_norm(self, channels: int) -> RmsNorm:
        return RmsNorm((1 + self.noise(channels).float() / 4) * channels**0.5)

    def _check(self, name: str, norm: Norm, outputs: int) -> Check:
        inputs, rows = len(norm.gain), slice(1, 28)
        x, residual, bias = self.noise(4, 29, 19, inputs), self.noise(4, 31, 19, inputs), self.noise(inputs)
        weight = self.noise(outputs, inputs, 3, 3, 3) * (27 * inputs) ** -0.5
        exact = norm.activated((x.float() + bias + residual[:, :29])[:, rows])
        step = step_for(exact) if self.fast else None
        own_bias, added = self.noise(outputs) / 4, (self.noise(4, 29, 19, outputs) / 4)[:, rows]

        def run(backend: ConvolutionBackend) -> Tensor:
            prepared, history, results = backend.prepare(weight, step), None, []
            frames = Frames(x.clone(), bias, residual[:, :29])
            for chunk in (slice(1), slice(1, 3), slice(3, 4)):
                part = backend.activate(frames.part(chunk, rows), norm, prepared.step)
                results.append(backend.convolve(history, part, prepared, norm.border, own_bias, added[chunk]).summed())
                history = later_history(history, part)
            return torch.cat(results)

        padded = F.pad(exact.cpu().movedim(3, 0), (1 - norm.border,) * 4 + (2, 0))
        expected = F.conv3d(padded, weight.float().cpu(), own_bias.float().cpu()).movedim(0, 3) + added.cpu()
        return Check(name, (residual, weight, added), run, expected, _BOUNDS[self.fast])
