"""What the nodes do: each only records its settings on a clone. They take effect as the model loads and samples."""

import uuid
from dataclasses import replace
from typing import Any

from comfy.model_patcher import ModelPatcher

from ..kernels import attention, dispatch, linear, sparse
from ..kernels.attention.backend import PRECISIONS
from ..kernels.notices import notice
from ..kernels.sparse.backend import KEEP
from ..kernels.tensors import check_choice
from .blocks.chunks import MEMORY_MODES
from .hosts import trials, wan_wrapper
from .hosts.comfy import hooks, patcher
from .models import family_of
from .models.family import Family
from .models.transformer import linear_names
from .settings import ERROR_BUDGET, KEY, SPARSE_BUDGET, Linears, Patcher, Sparse, settings_of
from .weights.layer_patterns import matching_layers

__all__ = [
    "ERROR_BUDGET",
    "KEEP",
    "MEMORY_MODES",
    "PRECISIONS",
    "SPARSE_BUDGET",
    "patch_attention",
    "patch_linears",
    "patch_sparse",
    "select_backends",
]


def patch_attention(model: Patcher, precision: str, memory: str, error_budget: float = ERROR_BUDGET) -> Patcher:
    _check_model(model)
    check_choice("precision", precision, PRECISIONS)
    check_choice("memory", memory, MEMORY_MODES)
    return _clone_with(model, precision=precision, memory=memory, attention_budget=_checked_budget(error_budget))


def patch_sparse(
    model: Patcher, keep: float, start_percent: float, end_percent: float, error_budget: float = SPARSE_BUDGET
) -> Patcher:
    """The dense steps run as the attention patch has it, or as it would by default."""
    _check_model(model)
    sparse.check_keep(keep)
    if not 0 <= start_percent <= end_percent <= 1:
        raise ValueError(
            "start_percent and end_percent are shares of the schedule from 0 to 1, the smaller first, "
            f"not {start_percent} and {end_percent}"
        )
    dense = (
        {}
        if settings_of(model).precision
        else {"precision": "fast", "attention_budget": ERROR_BUDGET * bool(error_budget)}
    )
    return _clone_with(model, sparse=Sparse(keep, start_percent, end_percent, _checked_budget(error_budget)), **dense)


def patch_linears(model: Patcher, keep_exact: str, error_budget: float = ERROR_BUDGET) -> Patcher:
    _check_model(model)
    budget = _checked_budget(error_budget)
    network = wan_wrapper.source_of(model).diffusion_model if wan_wrapper.owns(model) else model.model.diffusion_model
    if not (layers := _family(model).layers(network)):
        name = type(model.model.model_config).__name__
        notice(f"Thyme INT8 Linears leaves {name} as it is, as it has no repeated blocks with large linears")
        return _clone_with(model, linears=None)
    exact = matching_layers(keep_exact, linear_names(network), examples=layers)
    clone = _clone_with(model, linears=Linears(tuple(layers), frozenset(exact)), linear_budget=budget)
    if not wan_wrapper.owns(model):
        clone.patches_uuid = uuid.uuid4()  # the host must not take these weights for the source's
        patcher.extend(clone)
        trials.hold_for_model(clone)
        clone.convert_layers()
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


def _family(model: Patcher) -> Family:
    return wan_wrapper.FAMILY if wan_wrapper.owns(model) else family_of(model.model.diffusion_model)


def _checked_budget(budget: float) -> float:
    if not 0 <= budget <= 1:
        raise ValueError(f"error_budget is a relative error from 0 to 1, such as {ERROR_BUDGET}, not {budget}")
    return budget


def _clone_with(model: Patcher, **changes: Any) -> Patcher:
    clone, settings = model.clone(), replace(settings_of(model), **changes)
    if settings.precision and _family(model).why_accurate:
        settings = replace(settings, precision="accurate")
    clone.set_attachments(KEY, settings)
    (wan_wrapper.hook if wan_wrapper.owns(model) else hooks.hook)(clone)
    return clone
