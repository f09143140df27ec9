"""Tells the host how little a streamed model needs, so that it keeps more weights on the card."""

from typing import Any

from comfy_api.torch_helpers.torch_compile import TORCH_COMPILE_KWARGS

from ...models import family_of
from ...settings import NETWORK, Linears, Patcher, settings_of
from ...weights.lora import side_branch_bytes
from .formats import is_traceable, why_unconvertible, why_unstreamable
from .override import foreign_override

# Of the host's estimate, which is about twice the stock model's peak. Streaming over heads, or into a new stream for
# each block, stays below this too.
STREAMED_SHARE = 0.35


def with_lower_estimate(executor: Any, model: Patcher, *args: Any, **kwargs: Any) -> Any:
    """The host asks before it applies object patches, so the answer changes only while it prepares to sample."""
    base, displaced = model.model, vars(model.model).get("memory_required")
    hosts_estimate = base.memory_required
    share, side_branches = STREAMED_SHARE if _will_stream(model) else 1.0, _side_branch_bytes(model)

    def estimate(*args: Any, **kwargs: Any) -> float:
        return share * hosts_estimate(*args, **kwargs) + side_branches

    base.memory_required = estimate
    try:
        return executor(model, *args, **kwargs)
    finally:
        # Loading may have put another pack's estimate in place, or kept ours as the one to restore later.
        if model.object_patches_backup.get("memory_required") is estimate:
            model.object_patches_backup["memory_required"] = hosts_estimate
        if vars(base).get("memory_required") is estimate:
            del base.memory_required
            if displaced is not None:
                base.memory_required = displaced


def _will_stream(model: Patcher) -> bool:
    settings, network = settings_of(model), model.model.diffusion_model
    family, options = family_of(network), model.model_options["transformer_options"]
    if family is None or settings.precision is None or settings.linears is None:
        return False
    if family.caches_keys(network):  # such a model's memory is its cache, which the host's estimate leaves out
        return False
    if _formats_step_down(model, settings.linears):
        return False
    plain_blocks = all(type(block) in family.fused_blocks for block in family.blocks(network))
    patched = any(path.startswith(NETWORK) for path in model.object_patches) or model.injections
    return plain_blocks and not (patched or options.get("patches") or foreign_override(options))


def _formats_step_down(model: Patcher, linears: Linears) -> bool:
    layers = {name: model.get_model_object(NETWORK + name) for name in linears.layers}
    kept = [layer for name, layer in layers.items() if name in linears.exact or why_unconvertible(layer)]
    compiled = TORCH_COMPILE_KWARGS in model.model_options
    return any(why_unstreamable(layer) or (compiled and not is_traceable(layer)) for layer in kept)


def _side_branch_bytes(model: Patcher) -> int:
    linears = settings_of(model).linears
    layers = () if linears is None else linears.layers
    return sum(side_branch_bytes(model.patches.get(f"{NETWORK}{name}.weight", [])) for name in layers)
