"""Makes a ConvRot INT8 weight on the card, for one pass: from a smaller format, or with a patch merged into it."""

import torch
from torch import Tensor

from ..backend import Call
from ..dispatch import Dispatcher
from ..linear.operands import GROUP, Quantized
from ..trials import Trial
from .backend import RUN, RequantizeBackend
from .gguf import FORMATS
from .reference import ReferenceRequantize
from .thyme import ThymeRequantize
from .trial_spec import RequantizeTrialSpec

REFERENCE = ReferenceRequantize()
dispatcher = Dispatcher("requantising", (ThymeRequantize(), REFERENCE), RequantizeTrialSpec.of)


def call_of(device: torch.device, width: int = GROUP) -> Call:
    return Call(device, torch.float16, width)


def trial(device: torch.device) -> Trial | None:
    return dispatcher.trial("auto", call_of(device))


def widen_gguf(data: Tensor, form: str, width: int) -> Quantized:
    """Codes and scales, for uint8 [out, bytes] in one of `FORMATS`."""
    if data.dtype != torch.uint8 or data.shape[1:] != (FORMATS[form].row_bytes(width),):
        raise ValueError(f"{data.dtype} {list(data.shape)} is no {form} weight with {width} inputs")
    return _backend(data, width).widen_gguf(data, form, width)


def widen_w4a8(nibbles: Tensor, group_scales: Tensor, levels: Tensor | None) -> Tensor:
    """The codes, for int8 [out, in / 2], scales [out, groups], and 16 levels or else -8 to 7. Nothing is lost."""
    (outputs, groups), width = group_scales.shape, 2 * nibbles.shape[1]
    if outputs != len(nibbles) or width % (groups * RUN) or (levels is not None and levels.shape != (16,)):
        raise ValueError(f"W4A8 with {width} inputs needs 16 levels, and groups of a multiple of {RUN} in each row")
    if group_scales.dtype != torch.float8_e4m3fn:
        group_scales = group_scales.float()
    return _backend(nibbles, width).widen_w4a8(nibbles, group_scales, None if levels is None else levels.float())


def merge(dense: Tensor, base: Quantized | None = None) -> Quantized:
    """Codes and scales of a patched weight [out, in], or of a difference and the INT8 weight that it is added to.

    Unlike `quantize_weight`, it keeps in full a change that is far below one step of the weight's old codes.
    """
    if base is not None:
        if base[0].shape != dense.shape:
            raise ValueError(f"a difference of {list(dense.shape)} does not fit a weight of {list(base[0].shape)}")
        base = base[0], base[1].float().reshape(len(dense), 1)
    return _backend(dense, dense.shape[1]).merge(dense.to(torch.float16), base)


def _backend(like: Tensor, width: int) -> RequantizeBackend:
    if width % GROUP:
        raise ValueError(f"a weight's input width must be a multiple of {GROUP}, not {width}")
    return REFERENCE if like.is_cpu else dispatcher.choose("auto", call_of(like.device, width))
