"""Everything that knows ComfyUI. A node only records its settings; they take effect as the model loads and samples."""

import uuid
from dataclasses import replace
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..kernels import attention, dispatch, linear
from ..kernels.attention.backend import PRECISIONS
from ..kernels.tensors import check_choice
from .blocks.chunks import MEMORY_MODES
from .hosts import trials
from .hosts import wan_wrapper as wrapper
from .hosts.comfy import hooks as install
from .hosts.comfy import patcher
from .hosts.comfy.memory_estimate import with_lower_estimate
from .models import family_of, linear_names
from .settings import ERROR_BUDGET, KEY, Linears, Patcher, settings_of
from .weights.layer_patterns import matching_layers

__all__ = ["ERROR_BUDGET", "MEMORY_MODES", "PRECISIONS", "patch_attention", "patch_linears", "select_backends"]


def patch_attention(model: Patcher, precision: str, memory: str, error_budget: float = ERROR_BUDGET) -> Patcher:
    _check_model(model)
    check_choice("precision", precision, PRECISIONS)
    check_choice("memory", memory, MEMORY_MODES)
    return _clone_with(model, precision=precision, memory=memory, attention_budget=_checked_budget(error_budget))


def patch_linears(model: Patcher, keep_exact: str, error_budget: float = ERROR_BUDGET) -> Patcher:
    _check_model(model)
    budget = _checked_budget(error_budget)
    if wrapper.owns(model):
        return wrapper.patch_linears(model, keep_exact, budget)
    network = model.model.diffusion_model
    family = family_of(network)
    if family is None:
        raise ValueError(
            f"Thyme's INT8 linears are for Wan and MiniMax H3, and this model is {type(model.model).__name__}. "
            "Remove this node; Thyme's INT8 attention works with any model."
        )
    every_layer = linear_names(network)
    layers = [name for name in every_layer if family.quantizes(name)]
    exact = matching_layers(keep_exact, every_layer, examples=layers)
    earlier = settings_of(model).linears
    source_bytes = model.model_size() if earlier is None else earlier.source_bytes
    clone = _clone_with(model, linears=Linears(tuple(layers), frozenset(exact), source_bytes), linear_budget=budget)
    clone.patches_uuid = uuid.uuid4()  # the host must not take these weights for the source's
    _once(clone.callbacks, CallbacksMP.ON_CLONE, patcher.extend_clone)
    patcher.extend(clone)
    trials.hold_for(clone.load_device, clone.model.get_dtype_inference(), settings_of(clone))
    clone.choose_int8_layers()
    return clone


def select_backends(
    model: Patcher, attention_backend: str, linear_backend: str, measure_again: bool = False
) -> Patcher:
    _check_model(model)
    attention.dispatcher.require(attention_backend, model.load_device)
    linear.dispatcher.require(linear_backend, model.load_device)
    if measure_again:
        dispatch.measure_again()
    return _clone_with(model, attention_backend=attention_backend, linear_backend=linear_backend)


def _check_model(model: object) -> None:
    """The server does not check what is linked to a socket that takes several types."""
    if not isinstance(model, ModelPatcher):
        raise TypeError(f"model must be a MODEL or a WANVIDEOMODEL, not a {type(model).__name__}")


def _checked_budget(budget: float) -> float:
    if not 0 <= budget <= 1:
        raise ValueError(f"error_budget is a relative error from 0 to 1, such as {ERROR_BUDGET}, not {budget}")
    return budget


def _clone_with(model: Patcher, **changes: Any) -> Patcher:
    if wrapper.owns(model):
        return wrapper.clone_with(model, **changes)
    clone = model.clone()
    clone.set_attachments(KEY, replace(settings_of(model), **changes))
    _once(clone.wrappers, WrappersMP.PREPARE_SAMPLING, trials.before_loading, with_lower_estimate)
    _once(clone.callbacks, CallbacksMP.ON_PRE_RUN, install.begin_sampling)
    _once(clone.wrappers, WrappersMP.APPLY_MODEL, install.around_forward)
    _once(clone.wrappers, WrappersMP.CALC_COND_BATCH, install.around_prediction)
    _once(clone.callbacks, CallbacksMP.ON_CLEANUP, install.end_sampling)
    return clone


def _once(registry: dict[str, dict[str, list[Any]]], event: str, *functions: Any) -> None:
    registry.setdefault(event, {})[KEY] = list(functions)
