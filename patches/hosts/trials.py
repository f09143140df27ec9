"""Has the kernels that a model may need checked and timed, before the model takes the card."""

from itertools import product
from typing import Any

import comfy.model_management
import comfy.utils
import torch

from ...kernels import attention, linear, requantize, sparse
from ...kernels.attention.backend import KEY_BIAS, PRECISIONS
from ...kernels.backend import Call
from ...kernels.dispatch import hold_trials
from ...kernels.linear.operands import GROUP
from ...kernels.trials import ROOM
from ...kernels.trials.supervisor import Progress
from ..models import family_of
from ..settings import Patcher, Settings, settings_of
from .comfy.formats import is_packed

_MASKS = ("attention_mask", "guide_attention_entries")  # what in a prompt's conditioning may become one


def hold_for(
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
    dims: tuple[int, ...] = (128,),
    masked: bool = False,
    requantizes: bool = False,
) -> None:
    """Whichever of our nodes asks, it is for all, as each child process costs seconds. `dims` are head sizes."""
    calls = product(dims, PRECISIONS)
    wanted = [
        attention.dispatcher.trial(settings.attention_backend, attention.call_of(device, dtype, *call))
        for call in calls
    ]
    if masked and settings.precision:
        asked = (attention.call_of(device, dtype, dim, "accurate", (KEY_BIAS,)) for dim in dims)
        wanted += [attention.dispatcher.trial(settings.attention_backend, call) for call in asked]
    if settings.sparse and settings.sparse_backend != "exact":
        asked = (attention.call_of(device, dtype, dim, settings.precision or "fast") for dim in dims)
        wanted += [sparse.dispatcher.trial(settings.sparse_backend, call) for call in asked]
    wanted.append(linear.dispatcher.trial(settings.linear_backend, Call(device, dtype, GROUP)))
    wanted.append(linear.dispatcher.trial("auto", Call(device, torch.float16, GROUP)))  # for weights and LoRAs
    wanted += [requantize.trial(device)] if requantizes else []
    hold_trials(wanted, lambda: make_room(device))


def hold_for_model(model: Patcher, masked: bool = False) -> None:
    network, settings = model.model.diffusion_model, settings_of(model)
    requantizes = bool(model.patches or model.hook_patches) or any(map(is_packed, network.modules()))
    dtype, dims = model.model.get_dtype_inference(), family_of(network).head_sizes
    hold_for(model.load_device, dtype, settings, dims, masked, requantizes)


def before_loading(
    executor: Any, model: Patcher, noise_shape: Any, conds: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    masked = any(each.get(key) is not None for group in conds.values() for each in group or () for key in _MASKS)
    hold_for_model(model, masked)
    return executor(model, noise_shape, conds, *args, **kwargs)


def make_room(device: torch.device) -> Progress:
    comfy.model_management.free_memory(ROOM, device)
    bar = comfy.utils.ProgressBar(100)

    def show(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(100 * share))

    return show
