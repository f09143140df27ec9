"""Tells the host's own code from what another pack has put in its place."""

from ..settings import Module


class Ours:
    """Marks a callable that Thyme puts on a module."""


def is_replaced(module: Module, method: str = "forward") -> bool:
    """Whether another pack has replaced the method, on the module or on its class."""
    function = getattr(module, method)
    if isinstance(function, Ours):
        return False
    bound_to_module = getattr(function, "__self__", None) is module
    return not (bound_to_module and function.__module__.startswith(("comfy.", "torch.nn.")))


def is_patched(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or is_replaced(module)


def chooses_sparse_attention(module: Module) -> bool:
    """Newer checkpoints name their attention. Dense INT8 is ours to replace; anything else changes the picture."""
    choice = getattr(module, "comfy_attention", None)
    if choice is None or choice.function is None:
        return False
    return getattr(choice, "method", None) != "comfy_kitchen_int8"
