"""Tells the host how little a streamed model needs, so that it keeps more weights on the card."""

from typing import Any

from comfy.utils import set_attr

from ...settings import NETWORK, Patcher
from ...weights.lora import side_branch_bytes
from .host import is_compiled, patches_applied, plan_for

# Of the host's estimate, which is about twice the stock model's peak. Streaming over heads, or into a new residual for
# each block, stays below this too.
STREAMED_SHARE = 0.35


def with_lower_estimate(executor: Any, model: Patcher, *args: Any, **kwargs: Any) -> Any:
    with patches_applied(model):
        plan, hosts_estimate = plan_for(model), model.model.memory_required
        streams = plan.needs_little_memory(model.model_options["transformer_options"], is_compiled(model))
    side_branches = sum(side_branch_bytes(model.patches.get(f"{NETWORK}{name}.weight", [])) for name in plan.layers)

    def estimate(*args: Any, **kwargs: Any) -> float:
        return (STREAMED_SHARE if streams else 1) * hosts_estimate(*args, **kwargs) + side_branches

    # The host asks, and then undoes this along with the object patches, as it begins to load.
    model.object_patches_backup.setdefault("memory_required", set_attr(model.model, "memory_required", estimate))
    return executor(model, *args, **kwargs)
