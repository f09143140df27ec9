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

_MASKS = ("attention_mask", "guide_attention_entries")  # what in a prompt's conditioning may become one


def hold_for(
    device: torch.device, dtype: torch.dtype, settings: Settings, dims: tuple[int, ...] = (128,), masked: bool = False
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
    wanted.append(requantize.trial(device))
    hold_trials(wanted, lambda: make_room(device))


def before_loading(
    executor: Any, model: Patcher, noise_shape: Any, conds: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    dims = family_of(model.model.diffusion_model).head_sizes
    masked = any(each.get(key) is not None for group in conds.values() for each in group or () for key in _MASKS)
    hold_for(model.load_device, model.model.get_dtype_inference(), settings_of(model), dims, masked)
    return executor(model, noise_shape, conds, *args, **kwargs)


def make_room(device: torch.device) -> Progress:
    comfy.model_management.free_memory(ROOM, device)
    bar = comfy.utils.ProgressBar(100)

    def show(share: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(100 * share))

    return show
