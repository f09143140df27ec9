"""One call of a VAE's encode or decode: its trials, the proof of `fast`, progress, and retries if memory runs out."""

import inspect
from typing import Any

import comfy.model_management
import comfy.utils
import psutil
from torch import Tensor

from ....kernels.dispatch import hold_trials
from ....kernels.notices import notice
from ...report.vae import VaeRecord, VaeRun
from ...settings import Module
from ...vae.coder import Coder, Estimate, with_attributes
from ...vae.context import VaeContext, unchanged
from ...vae.proof import LEAST_PSNR, psnr_of_fast
from ..trials import make_room
from .host import Comfy

HOST = Comfy(set(), {})
_TRIES = 3
_BAR = 200


class UnknownArgumentError(Exception):
    pass


class VaeCall:
    """`given` is the whole input, of which the network may see a tile at a time."""

    def __init__(self, vae: Any, coder: Coder, record: VaeRecord, run: VaeRun, estimate: Estimate, given: Any) -> None:
        self.vae, self.coder, self.run, self.estimate, self.given = vae, coder, run, estimate, given
        self.limit, self.is_proved, bar = float("inf"), False, comfy.utils.ProgressBar(_BAR)
        self.context = VaeContext(
            HOST,
            vae.device,
            vae.vae_dtype,
            record.backend,
            free_bytes=lambda: int(min(vae.patcher.get_free_memory(vae.device), self.limit)),
            ram_bytes=psutil.virtual_memory().available // 4,
            progress=lambda share: bar.update_absolute(round(_BAR * share)),
            fast=record.precision == "fast" and coder.method == "decode",
        )
        record.title = f"{coder.title}, {str(vae.vae_dtype).removeprefix('torch.')}"

    def network(self) -> Module:
        """Before the VAE is loaded, as a trial needs room on the card."""
        hold_trials(self.coder.trials(self.context), lambda: make_room(self.context.device))
        return with_attributes(self.coder.stand_in(self.context, self._remark), **{self.coder.method: self._call})

    def _call(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """If the last try fails too, the host turns to its tiles."""
        for _ in range(_TRIES - 1):
            try:
                return self._attempt(x, *args, **kwargs)
            except Exception as error:
                comfy.model_management.raise_non_oom(error)
            notice("VAE: the card ran out of memory, so it began again in smaller pieces")
            self.limit = min(self.estimate(x.shape, self.context.dtype), self.context.free_bytes()) / 2
            comfy.model_management.soft_empty_cache()
        return self._attempt(x, *args, **kwargs)

    def _attempt(self, *args: Any, **kwargs: Any) -> Tensor:
        context = self.context
        if context.fast and not self.is_proved:
            context.fast, self.is_proved = self._proves_fast(), True
        method = getattr(self.coder.stand_in(context, self._remark), self.coder.method)
        try:
            inspect.signature(method).bind(*args, **kwargs)
        except TypeError as error:
            raise UnknownArgumentError(f"it was called in a way that Thyme does not know ({error})") from None
        self.run.int8 = self.coder.count_int8(context)
        try:
            return method(*args, **kwargs)
        finally:
            context.loaded.clear()

    def _proves_fast(self) -> bool:
        if not self.coder.count_int8(self.context)[0]:
            notice("VAE: `fast` runs as `accurate`, as no INT8 kernel is faster here")
            return False

        def decode(context: VaeContext, piece: Tensor) -> Tensor:
            context.progress, context.convert_pixels = lambda _: None, unchanged
            pixels = self.coder.stand_in(context, lambda _: None).decode(piece.to(context.device, context.dtype))
            return self.vae.process_output(pixels.float())

        psnr = self.run.psnr = psnr_of_fast(self.context, decode, self.given, self.coder.stride, self.coder.calibrates)
        if not psnr >= LEAST_PSNR:
            notice(f"VAE: `fast` runs as `accurate`, as a piece of this clip came out under {LEAST_PSNR:g} dB")
        return psnr >= LEAST_PSNR

    def _remark(self, line: str) -> None:
        self.run.lines[line] = None
