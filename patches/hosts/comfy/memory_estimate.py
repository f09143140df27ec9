"""Tells the host how little a fused model needs, so that it keeps more weights on the card."""

import functools
from typing import Any

from comfy.utils import ATTR_UNSET, set_attr

from ...models import family_of
from ...models.transformer import uncompiled
from ...settings import Patcher, settings_of
from . import adapters
from .host import is_compiled, plan_for
from .loaded_layers import withdraw_layers
from .other_packs import hidden_code
from .patcher import extend

FELL_BACK = "thyme_fell_back"  # on a patcher: whether a block did in its last run


def with_lower_estimate(executor: Any, model: Patcher, *args: Any, **kwargs: Any) -> Any:
    """Other packs' patches show only once the model is loaded. If they keep a block unfused, it is given more room."""
    if settings_of(model).linears:
        extend(model)  # another pack's patcher may have given its clone its own class
    prepare = functools.partial(executor, model, *args, **kwargs)
    try:
        share = family_of(model.model.diffusion_model).memory_share(uncompiled(model.model.diffusion_model))
        options = kwargs.get("model_options") or model.model_options
        lower = share < 1 and _may_fuse(model, options)
        result = _with_share(share if lower else 1.0, model, prepare)
        return _with_share(1.0, model, prepare) if lower and not _fuses(model, options) else result
    finally:
        withdraw_layers(model)


def _may_fuse(model: Patcher, options: dict[str, Any]) -> bool:
    """What another pack will do inside a forward cannot be known, but for what it did in the last run."""
    if not settings_of(model).fuses_blocks or "model_function_wrapper" in options:
        return False
    return not (hidden_code(options["transformer_options"]) or vars(model).get(FELL_BACK))


def _fuses(model: Patcher, options: dict[str, Any]) -> bool:
    plan = plan_for(model, only_blocks=True)
    return plan.needs_little_memory(options["transformer_options"], is_compiled(model))


def _with_share(share: float, model: Patcher, prepare: Any) -> Any:
    base, hosts_estimate, ours = model.model, model.get_model_object("memory_required"), sum(adapters.needs(model))

    def estimate(*args: Any, **kwargs: Any) -> float:
        return share * hosts_estimate(*args, **kwargs) + ours

    # The host asks, and then undoes this along with the object patches, as it begins to load.
    displaced = vars(base).get("memory_required", ATTR_UNSET)  # a bound method, put back, would keep the model alive
    base.memory_required = estimate
    model.object_patches_backup.setdefault("memory_required", displaced)
    try:
        return prepare()
    finally:
        if vars(base).get("memory_required") is estimate:
            set_attr(base, "memory_required", displaced)
            if displaced is ATTR_UNSET:
                model.object_patches_backup.pop("memory_required", None)
